"""`fft.filter`: its route, which ends wherever the last transform does, and its bindings."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from distfft.api.binding import array_of, bind, scheduled, trace_call
from distfft.api.fields import Sides
from distfft.api.planar import Interleaved
from distfft.callbacks.cpp import CppCallback
from distfft.callbacks.device_map import callback_map
from distfft.callbacks.expression import Place
from distfft.callbacks.forms import Function
from distfft.callbacks.tracing import trace
from distfft.errors import CallbackError
from distfft.geometry.box import Box
from distfft.planner.route import Route, find_route
from distfft.planner.steps import CallerBrick
from distfft.runtime.backend import Binding
from distfft.runtime.executor import Bindings
from distfft.runtime.specification import PlanSpec


def with_free_spectrum(spec: PlanSpec) -> PlanSpec:
    def free(route: Route) -> Route:
        found = find_route(spec.problem, route[0].before, None, spec.topology)
        return found if found[-1].operations or len(found) == 1 else found[:-1]

    return replace(spec, routes=tuple(map(free, spec.routes)))


def filter_callback(callback: Any, spec: PlanSpec) -> tuple[Function, Any]:
    """Its function, and its data as a device takes it."""
    if isinstance(callback, list | tuple):
        raise CallbackError("a filter takes one callback, for all bricks")
    entry = callback_map(None, callback, [], [(Box((), ()), 0)], spec.rank, spec.backend.adopt).get(0)
    if entry is None or entry.store_fn is None or isinstance(entry.store_fn, CppCallback):
        raise CallbackError("a filter needs a Python callback; there is no buffer for a C++ one to load or store")
    return entry.store_fn, entry.store_data


def filter_bindings(spec: PlanSpec, space: Sides, spectrum: Sides, x: Any, callback: Any, out: Any) -> Bindings:
    problem, backend, (function, data) = spec.problem, spec.backend, filter_callback(callback, spec)
    outputs, inputs = space.outputs("out", out), space.inputs("x", x)
    if any(isinstance(held, Interleaved) for held in inputs + outputs):
        raise CallbackError("callbacks cannot be used with planar data, as in rocFFT")
    target, types = space.as_output(), [array_of(held).dtype for held in inputs]
    traced = trace_call(space, types, target, {}, problem.norm_factor(inverse=True), backend.name)
    bindings, dtype = bind(space, inputs, target, outputs, traced), problem.spectrum_dtype
    for brick, place in _spectral_bricks(spec, spectrum):
        scale = problem.norm_factor(inverse=False)
        expression = trace(function, data, place, stored=dtype, computed=dtype, scale=scale)
        bindings[replace(brick, side="filter")] = Binding(None, expression)
    return bindings


def is_free(spectrum: Sides) -> bool:
    return all(field.layout.free for field in spectrum.fields)


def _spectral_bricks(spec: PlanSpec, spectrum: Sides) -> Iterator[tuple[CallerBrick, Place]]:
    if is_free(spectrum):
        yield from ((brick, place) for brick, place, _ in scheduled(spectrum))
        return
    for field, route in enumerate(spec.routes):
        for worker in spec.topology.workers_of(spec.rank):
            for number, box in enumerate(route[-1].after.boxes_of(worker)):
                place = Place(box, field, len(spec.routes), spectrum.shape, spectrum.fields[0].negative_from, False)
                yield CallerBrick("filter", worker, field, number), place
