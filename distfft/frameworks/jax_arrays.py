"""JAX arrays in and out, and a call as a linear primitive whose runs keep their order in compiled code."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import distfft
from distfft import DistFFTError

if TYPE_CHECKING:
    from distfft.api.plan_calls import PlanCall

# Passed from one callback to the next, so that XLA cannot reorder them.
_TICKET = jax.ShapeDtypeStruct((), np.int32)
# The effect that JAX keeps in program order.
_ORDERED = jax.make_jaxpr(lambda: io_callback(print, None, ordered=True))().effects
# One that it only waits for in `effects_barrier`.
_UNORDERED = jax.make_jaxpr(lambda: buffer_callback(print, _TICKET, has_side_effect=True)())().effects

primitive = Primitive("distfft")
primitive.multiple_results = True


def apply(call: "PlanCall", x: Any, out: Any) -> Any:
    """Runs the call on the caller's arrays, with lists and fields as its sides have them."""
    try:
        entries = call.source.flat("x", x)
        arrays = [jnp.asarray(entry) if isinstance(entry, list | tuple) else entry for entry in entries]
        is_traced = any(isinstance(array, jax.core.Tracer) for array in arrays)
        if out is None:
            _check_representable(call.target.dtype)
        if is_traced:
            if out is not None:
                raise DistFFTError("a traced JAX array cannot be transformed into out; use the result")
            _check_representable(call.source.dtype)
            call.check(arrays)
            call, arrays = call.recorded(), [jnp.asarray(array, call.source.dtype) for array in arrays]
    except Exception:
        call.fail()
    if out is not None:
        return _run_now(call, arrays, out)
    return call.target.nested(primitive.bind(*arrays, call=call) if is_traced else _evaluate(*arrays, call=call))


def _check_representable(dtype: np.dtype[Any]) -> None:
    if dtype == distfft.complex32:
        raise DistFFTError("JAX has no complex half; plan in single precision")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise DistFFTError(f'JAX has no {dtype} until jax.config.update("jax_enable_x64", True); or plan in single')


def _run_now(call: "PlanCall", arrays: Sequence[Any], out: Any = None) -> Any:
    # Compiled calls may still be running. The error of one that has failed would be raised here again and again.
    with suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()
    return call(call.source.nested(arrays), out)


@primitive.def_impl
def _evaluate(*arrays: Any, call: "PlanCall") -> list[Any]:
    results = call.target.flat("the result", _run_now(call, arrays))
    model = next((array for array in arrays if isinstance(array, jax.Array)), None)
    device = None if model is None else min(model.devices(), key=lambda each: each.id)
    on_gpu = device is not None and device.platform != "cpu"
    with jax.ensure_compile_time_eval():
        return [
            jnp.from_dlpack(result) if on_gpu and result.size else jax.device_put(np.asarray(result), device)
            for result in results
        ]


@primitive.def_effectful_abstract_eval
def _results(*arrays: Any, call: "PlanCall") -> tuple[list[Any], Any]:
    shapes = call.result_shapes([array.shape for array in arrays])
    effects = _UNORDERED if _is_alone(call) else _ORDERED
    return [jax.core.ShapedArray(shape, call.target.dtype) for shape in shapes], effects


def _compiled(*arrays: Any, call: "PlanCall", on_gpu: bool) -> list[Any]:
    """The call in compiled code: a buffer callback, which sees XLA's memory, between two ordered I/O callbacks."""

    def run(context: Any, outputs: Any, inputs: Any, *ticket: Any) -> None:
        view = partial(_in_stream, stream=context.stream) if on_gpu else np.asarray
        call(call.source.nested(list(map(view, inputs))), call.target.nested(list(map(view, outputs[0]))))

    wanted = _results(*arrays, call=call)[0]
    if _is_alone(call):
        return buffer_callback(run, (wanted,), has_side_effect=True)(arrays)[0]
    ticket = io_callback(lambda: np.int32(0), _TICKET, ordered=True)
    results, ticket = buffer_callback(run, (wanted, _TICKET))(arrays, ticket)
    io_callback(lambda _: None, None, ticket, ordered=True)
    return results


def _is_alone(call: "PlanCall") -> bool:
    """A single rank's calls are left unordered, since order makes the host wait for the device twice in each."""
    return call.plan.comm.size == 1


def _in_stream(buffer: Any, stream: int) -> Any:
    """A buffer that names the stream which fills or reads it, so that the plan orders its work with that."""
    if 0 in buffer.shape:
        return np.empty(buffer.shape, buffer.dtype)
    return SimpleNamespace(
        __cuda_array_interface__=buffer.__cuda_array_interface__ | {"version": 3, "stream": stream or 1},
        shape=tuple(buffer.shape),
    )


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: "PlanCall") -> tuple[Any, Any]:
    results = primitive.bind(*primals, call=call.linear())
    return results, primitive.bind(*[ad.instantiate_zeros(each) for each in tangents], call=call)


def _transpose(cotangents: Sequence[Any], *inputs: Any, call: "PlanCall") -> list[Any]:
    """JAX's gradient is the transpose, which is the adjoint between two conjugations."""
    results = primitive.bind(*[jnp.conj(ad.instantiate_zeros(each)) for each in cotangents], call=call.adjoint())
    return [jnp.conj(result) if ad.is_undefined_primal(x) else None for result, x in zip(results, inputs, strict=True)]


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, call: "PlanCall") -> tuple[Any, Any]:
    size = next(array.shape[axis] for array, axis in zip(arrays, axes, strict=True) if axis is not None)
    batches = [batching.bdim_at_front(array, axis, size) for array, axis in zip(arrays, axes, strict=True)]
    results = jax.lax.map(lambda entry: primitive.bind(*entry, call=call), batches)
    return results, [0] * len(results)


mlir.register_lowering(primitive, mlir.lower_fun(partial(_compiled, on_gpu=True)))
mlir.register_lowering(primitive, mlir.lower_fun(partial(_compiled, on_gpu=False)), platform="cpu")
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.primitive_batchers[primitive] = _batch
