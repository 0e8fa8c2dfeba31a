"""Callbacks of every form as the device functions that rocFFT calls, and which of them it can be given.

rocFFT may call any brick's function on any element, at an offset into a buffer of its own. So it gets only a callback
that ignores position and is the same on all bricks.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from distfft.callbacks.expression import Expression, Node, Place, index_axes
from distfft.callbacks.forms import Function
from distfft.callbacks.tracing import trace
from distfft.codegen.cpp import declaration, definition, header
from distfft.geometry.box import Box
from distfft.geometry.dtypes import DType
from distfft.gpu.kernels.expressions import function_source

SYMBOL = "distfft_{}_callback"
_SIGNATURES = {
    "load": "Value distfft_load_callback(Value* buffer, size_t offset, void* data, void*)",
    "store": "void distfft_store_callback(Value* buffer, size_t offset, Value value, void* data, void*)",
}
_TRACED = {
    "load": "return on_load(buffer[offset], nullptr, nullptr, *(const LoadParameters*)data);",
    "store": "buffer[offset] = on_store(value, nullptr, nullptr, *(const StoreParameters*)data);",
}
# What `pack_values` makes of a C++ callback's expression.
_CPP_PARAMETERS = "struct Parameters { alignas(16) int64 function; alignas(16) Real scale; Table<1> data; };"
_CPP_ARGUMENTS = "int64(buffer), offset, p.data.shape[0] ? int64(p.data.address) : 0, p.function"
_CPP = {
    "load": f"const Parameters& p = *(const Parameters*)data; return distfft_load({_CPP_ARGUMENTS});",
    "store": f"const Parameters& p = *(const Parameters*)data; distfft_store({_CPP_ARGUMENTS}, value * p.scale);",
}
LOADING_KERNEL = """
struct Loading { Value* values; void* data; size_t count; };
extern "C" __global__ void kernel(Loading a) {
    size_t at = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (at < a.count) a.values[at] = distfft_load_callback(a.values, at, a.data, nullptr);
}"""


class Offer(NamedTuple):
    """What one rank's bricks on one side would have rocFFT do. Ranks compare these."""

    expression: Expression | None = None  # None if the bricks have no callback
    refusal: str = ""  # why rocFFT cannot have it


def offer_of(bricks: Sequence[tuple[Any, Expression | None]], dtype: DType) -> Offer | None:
    """Returns the offer for these arrays and their expressions, or None if there are none."""
    scale_alone = placeless(None, dtype, scale=2).nodes
    callbacks = [each if each and each.nodes != scale_alone else None for _, each in bricks]
    if not any(callbacks):
        return Offer() if bricks else None
    for (array, _), each in zip(bricks, callbacks, strict=True):
        if each is None:
            continue
        if each.cpp and not each.cpp.elementwise:
            return Offer(refusal="it is in C++ and not declared elementwise=True")
        if each.cpp and not array.dtype == each.cpp.element == dtype:
            return Offer(refusal="it is in C++, and its array is not of the type that rocFFT computes with")
        if not each.cpp and (index_axes(each.nodes) or each.tables):
            return Offer(refusal="it reads its position or a table")
    return common_offer(list(map(Offer, callbacks)))


def common_offer(offers: Sequence[Offer | None]) -> Offer:
    """Returns what all of them agree on."""
    given = [offer for offer in offers if offer is not None]
    if refused := next((offer for offer in given if offer.refusal), None):
        return refused
    if len({offer.expression and _identity(offer.expression) for offer in given}) > 1:
        return Offer(refusal="its function or data is not the same on all bricks")
    return given[0] if given else Offer()


def _identity(expression: Expression) -> Hashable:
    """A pointer's address is left out, since each device has its own."""
    numbers = expression.constants[bool(expression.cpp) :] + expression.tables
    return tuple(expression.nodes), tuple(each.tobytes() for each in numbers)


def is_pointer(expression: Expression) -> bool:
    return bool(expression.cpp and expression.cpp.source is None)


def with_address(expression: Expression, own: Mapping[int, Expression], worker: int) -> Expression:
    """Returns the common expression, with a pointer callback's address for this worker's device."""
    if not is_pointer(expression):
        return expression
    return replace(expression, constants=[own[worker].constants[0], *expression.constants[1:]])


def callback_source(direction: str, nodes: Sequence[Node], kernel: str = "") -> str:
    """Returns source that defines `SYMBOL`, whose data is the expression's packed parameters."""
    dtype, code = nodes[-1].dtype, nodes[-1].code
    parts = [header("codegen/numerics"), f"typedef {dtype.name} Value; typedef {np.finfo(dtype).dtype.name} Real;"]
    parts += (
        [f"{declaration(code)};", _CPP_PARAMETERS] if code else [function_source(direction, tuple(nodes), dtype, {})]
    )
    parts.append(
        f'extern "C" __device__ {_SIGNATURES[direction]} {{ {(_CPP if code else _TRACED)[direction]} }}{kernel}'
    )
    return "\n".join(parts + ([header("codegen/prelude"), definition(code)] if code else []))


def placeless(function: Function | None, dtype: DType, scale: float = 1.0) -> Expression:
    """Traces a function that ignores position, or a scale alone."""
    expression = trace(function, None, Place(Box((), ()), 0, 1, (), ()), dtype, scale=scale)
    return expression or Expression([Node("value", dtype)])
