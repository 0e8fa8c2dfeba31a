"""`fft.filter`: its route, which ends wherever the last transform does, and its bindings."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from distfft.api.binding import array_of, bind, scheduled, trace_call
from distfft.api.fields import Sides
from distfft.api.planar import Interleaved
from distfft.backends import Binding
from distfft.callbacks.device_map import callback_map
from distfft.callbacks.expression import Place
from distfft.callbacks.foreign import Foreign
from distfft.callbacks.forms import Function
from distfft.callbacks.tracing import trace
from distfft.errors import CallbackError
from distfft.execution.blueprint import Blueprint
from distfft.execution.executor import Bindings
from distfft.geometry.box import Box
from distfft.planning.route import Route, find_route
from distfft.planning.steps import CallerBrick


def with_free_spectrum(blueprint: Blueprint) -> Blueprint:
    def free(route: Route) -> Route:
        found = find_route(blueprint.problem, route[0].before, None, blueprint.topology)
        return found if found[-1].operations or len(found) == 1 else found[:-1]

    return replace(blueprint, routes=tuple(map(free, blueprint.routes)))


def filter_callback(callback: Any, blueprint: Blueprint) -> tuple[Function, Any]:
    """Its function, and its data as a device takes it."""
    if isinstance(callback, list | tuple):
        raise CallbackError("a filter takes one callback, for all bricks")
    entry = callback_map(None, callback, [], [(Box((), ()), 0)], blueprint.rank, blueprint.backend.adopt).get(0)
    if entry is None or entry.store_fn is None or isinstance(entry.store_fn, Foreign):
        raise CallbackError("a filter needs a Python callback; there is no buffer for a C++ one to load or store")
    return entry.store_fn, entry.store_data


def filter_bindings(blueprint: Blueprint, space: Sides, spectrum: Sides, x: Any, callback: Any, out: Any) -> Bindings:
    problem, backend, (function, data) = blueprint.problem, blueprint.backend, filter_callback(callback, blueprint)
    outputs, inputs = space.outputs("out", out), space.inputs("x", x)
    if any(isinstance(held, Interleaved) for held in inputs + outputs):
        raise CallbackError("callbacks cannot be used with planar data, as in rocFFT")
    target, types = space.as_output(), [array_of(held).dtype for held in inputs]
    traced = trace_call(space, types, target, {}, problem.norm_factor(inverse=True), backend.name)
    bindings, dtype = bind(space, inputs, target, outputs, traced), problem.spectrum_dtype
    for brick, place in _spectral_bricks(blueprint, spectrum):
        scale = problem.norm_factor(inverse=False)
        expression = trace(function, data, place, stored=dtype, computed=dtype, scale=scale)
        bindings[replace(brick, side="filter")] = Binding(None, expression)
    return bindings


def is_free(spectrum: Sides) -> bool:
    return all(field.layout.free for field in spectrum.fields)


def _spectral_bricks(blueprint: Blueprint, spectrum: Sides) -> Iterator[tuple[CallerBrick, Place]]:
    if is_free(spectrum):
        yield from ((brick, place) for brick, place, _ in scheduled(spectrum))
        return
    for field, route in enumerate(blueprint.routes):
        for worker in blueprint.topology.workers_of(blueprint.rank):
            for number, box in enumerate(route[-1].after.boxes_of(worker)):
                place = Place(
                    box, field, len(blueprint.routes), spectrum.shape, spectrum.fields[0].negative_from, False
                )
                yield CallerBrick("filter", worker, field, number), place
