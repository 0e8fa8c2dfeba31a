"""NumPy's functions on traced arrays, other than ufuncs. Those that take an axis work along the leading ones."""

import re
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial, reduce, wraps
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from distfft.callbacks import symbols
from distfft.errors import CallbackError
from distfft.fusion.arrays import TracedArray, Unfusable

_HOW_TO_REDUCE = (
    "np.{0} over the grid would see only this rank's part; write fft.space.sum(a), .max(a) or .min(a), or the same on "
    "fft.spectrum. Along a leading axis of fields, write np.{0}(a, axis=0)"
)


def _traced(*operands: Any) -> list[TracedArray]:
    """Returns all as traced arrays. One of them, or an entry of one, is traced already."""
    entries = (each for operand in operands for each in (operand if isinstance(operand, list | tuple) else [operand]))
    recorder = next((each.recorder for each in entries if type(each) is TracedArray), None)
    arrays = [recorder.operand(each) for each in operands] if recorder else [None]
    if any(type(each) is not TracedArray for each in arrays):
        raise Unfusable("a number is given where an array is needed; write np.full_like(a, number)")
    return arrays  # type: ignore[return-value]


def _leading(array: TracedArray, axis: Any, refusal: str) -> tuple[int, ...]:
    axes = () if axis is None else normalize_axis_tuple(axis, array.ndim)
    if axis is None or any(each >= array.cells.ndim for each in axes):
        raise Unfusable(refusal)
    return axes


def _rearranged(function: Callable[..., Any], array: TracedArray, *args: Any) -> TracedArray:
    return TracedArray(array.recorder, function(array.cells, *args), array.grid, array.dtype)


def _concatenate(arrays: Sequence[Any], axis: Any = 0) -> TracedArray:
    first, *_ = parts = _traced(*arrays)
    (axis,) = _leading(first, axis, "arrays can be joined only along a leading axis of fields; write axis=0")
    if any(part.grid != first.grid for part in parts):
        raise CallbackError(f"arrays of the shapes {[part.shape for part in parts]} cannot be joined")
    dtype = np.result_type(*(part.dtype for part in parts))
    cells = np.concatenate([part.astype(dtype, copy=False).cells for part in parts], axis)
    return TracedArray(first.recorder, cells, first.grid, dtype)


def _expand_dims(a: TracedArray, axis: int) -> Any:
    return a[*[slice(None)] * normalize_axis_index(axis, a.ndim + 1), None]


def stack(arrays: Sequence[Any], axis: int = 0) -> TracedArray:
    parts = _traced(*arrays)
    if normalize_axis_index(axis, parts[0].ndim + 1) > parts[0].ndim - parts[0].recorder.axes:
        raise Unfusable("arrays of the grid's shape can be stacked only along a leading axis; write axis=0")
    return _concatenate([_expand_dims(part, axis) for part in parts], axis)


def _fold(name: str, ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    (a,) = _traced(a)
    axes = _leading(a, axis, _HOW_TO_REDUCE.format(name))
    result = a.astype(ufunc.reduce(np.zeros(1, a.dtype), dtype=dtype).dtype)
    for each in sorted(axes, reverse=True):
        result = reduce(ufunc, _rearranged(np.moveaxis, result, each, 0))
    return _rearranged(np.expand_dims, result, axes) if keepdims else result


def _inexact(a: Any) -> TracedArray:
    """Integers become doubles, so that their sums do not wrap."""
    (array,) = _traced(a)
    return array.astype(float) if array.dtype.kind in "biu" else array


def _mean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    total = _fold("mean", np.add, _inexact(a), axis, keepdims=keepdims)
    return total / (_traced(a)[0].cells.size // total.cells.size)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None and not (ord == 2 and isinstance(axis, int)):
        raise Unfusable("np.linalg.norm can be fused only as the Euclidean norm; write it with abs and np.sum")
    return np.sqrt(_fold("linalg.norm", np.add, abs(_inexact(x)) ** 2, axis, keepdims=keepdims))


def _cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    refusal = "np.cross can be fused only along a leading axis of fields; write np.cross(a, b, axis=0)"
    u, v = (
        _rearranged(np.moveaxis, each, *_leading(each, along, refusal), 0)
        for each, along in zip(_traced(a, b), (axisa, axisb), strict=True)
    )
    if len(u) == len(v) == 2:
        return u[0] * v[1] - u[1] * v[0]
    if len(u) != 3 or len(v) != 3:
        raise CallbackError(f"np.cross needs vectors of three components, not {len(u)} and {len(v)}")
    return stack([u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc)


def _moveaxis(a: TracedArray, source: Any, destination: Any) -> TracedArray:
    refusal = "only leading axes of fields can change places; for another layout of the grid, plan with that layout"
    return _rearranged(np.moveaxis, a, _leading(a, source, refusal), _leading(a, destination, refusal))


def _reordered(function: Callable[..., Any], a: TracedArray, axis: Any, *args: Any) -> TracedArray:
    refusal = (
        f"np.{function.__name__} can be fused only along a leading axis of fields; on the grid, use a Halo outside"
    )
    return _rearranged(function, a, *args, _leading(a, axis, refusal))


def _einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Any:
    refusal = 'np.einsum can be fused only over leading axes of fields; write it as in "i...,i...->..."'
    if not isinstance(subscripts, str) or not re.fullmatch(r"\w*\.{3}(,\w*\.{3})*->\w*\.{3}", subscripts):
        raise Unfusable(refusal)
    arrays, terms = _traced(*operands), re.split(",|->", subscripts)
    if any(term.index(".") > array.cells.ndim for term, array in zip(terms, arrays, strict=False)):
        raise Unfusable(refusal)
    dtype = np.result_type(*arrays)
    result = np.einsum(subscripts, *(array.astype(dtype, copy=False).cells for array in arrays))
    cells = result if isinstance(result, np.ndarray) else np.fromiter([result], object).reshape(())
    grid = np.broadcast_shapes(*(array.grid for array in arrays))
    return TracedArray(arrays[0].recorder, cells, grid).astype(dtype, copy=False)


def _broadcast_to(array: TracedArray, shape: Any) -> TracedArray:
    shape, axes = np.broadcast_shapes(shape), array.recorder.axes
    if np.broadcast_shapes(array.shape, shape) != shape:
        raise CallbackError(f"an array of shape {array.shape} does not broadcast to {shape}")
    return TracedArray(array.recorder, np.broadcast_to(array.cells, shape[:-axes]), shape[-axes:], array.dtype)


def _broadcast_arrays(*operands: Any) -> tuple[TracedArray, ...]:
    arrays = _traced(*operands)
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    return tuple(_broadcast_to(array, shape) for array in arrays)


def _full_like(a: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> TracedArray:
    a, *_ = _traced(a)
    result = a.recorder.zeros(a.shape if shape is None else np.broadcast_shapes(shape), dtype or a.dtype)
    result.assign(fill_value)
    return result


def _where(condition: Any, *choices: Any) -> Any:
    if len(choices) != 2:
        raise Unfusable("np.where with one argument lists positions; write np.where(condition, a, b)")
    recorder = next(each.recorder for each in (condition, *choices) if hasattr(each, "recorder"))
    where = partial(symbols.where, recorder.graph.expression)
    condition = recorder.operand(condition)
    return recorder.mapped(where, condition if np.result_type(condition) == np.bool_ else condition != 0, *choices)


def _copyto(dst: Any, src: Any, *, where: Any = True) -> None:
    recorder = next(each.recorder for each in (dst, src, where) if hasattr(each, "recorder"))
    recorder.store(src if where is True else np.where(where, src, dst), dst)


def _as_new_array(function: Callable[..., Any]) -> Callable[..., Any]:
    """A callback's helper may return its operand, which a later change in place must not reach."""
    return wraps(function)(lambda *args, **options: copy(function(*args, **options)))


_REDUCTIONS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_REDUCTIONS |= {"amax": np.maximum, "amin": np.minimum, "any": np.logical_or, "all": np.logical_and}
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{function: rewritten for function, rewritten in symbols.REWRITTEN.items() if function is not np.dot},
    **{getattr(np, name): partial(_fold, name, ufunc) for name, ufunc in _REDUCTIONS.items()},
    **{function: _as_new_array(symbols.REWRITTEN[function]) for function in (np.clip, np.round, np.around)},
    np.astype: TracedArray.astype,
    np.copy: TracedArray.copy,
    np.copyto: _copyto,
    np.where: _where,
    np.divmod: lambda a, b: (np.floor_divide(a, b), np.remainder(a, b)),
    **{ufunc.reduce: partial(_fold, name, ufunc, axis=0) for name, ufunc in _REDUCTIONS.items()},
    np.mean: _mean,
    np.einsum: _einsum,
    np.roll: lambda a, shift, axis=None: _reordered(np.roll, a, axis, shift),
    np.flip: lambda m, axis=None: _reordered(np.flip, m, axis),
    np.linalg.norm: _norm,
    np.cross: _cross,
    np.stack: stack,
    np.concatenate: _concatenate,
    np.expand_dims: _expand_dims,
    np.moveaxis: _moveaxis,
    np.broadcast_to: _broadcast_to,
    np.broadcast_arrays: _broadcast_arrays,
    np.full_like: _full_like,
    np.zeros_like: lambda a, dtype=None, shape=None: _full_like(a, 0, dtype, shape),
    np.empty_like: lambda a, dtype=None, shape=None: _full_like(a, 0, dtype, shape),
    np.ones_like: lambda a, dtype=None, shape=None: _full_like(a, 1, dtype, shape),
}
# These ask only for a shape or a type.
QUESTIONS = frozenset({np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj, np.result_type})
