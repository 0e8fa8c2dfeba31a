"""PyTorch tensors in and out, and a call as a function that autograd and `torch.func` can differentiate."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.autograd import forward_ad

import distfft
from distfft import DistFFTError

if TYPE_CHECKING:
    from distfft.api.plan_calls import PlanCall


@torch.compiler.disable  # a compiled graph ends here, so that all ranks' calls keep their order
def apply(call: "PlanCall", x: Any, out: Any) -> Any:
    """Runs the call on the caller's tensors, with lists and fields as its sides have them."""
    with call.preparing():
        tensors = [_tensor(entry) for entry in call.source.flat("x", x)]
        if out is not None and any(_is_followed(tensor) for tensor in tensors):
            raise DistFFTError("a gradient cannot flow into out; use the result, or pass x.detach()")
    if out is not None:
        return _run_into(call, tensors, out)
    return call.target.nested(_differentiably(call, tensors))


def _differentiably(call: "PlanCall", tensors: Sequence[Any]) -> Sequence[Any]:
    if not any(_is_followed(tensor) for tensor in tensors):
        return _run(call, tensors)
    # A rank that wants no gradient would leave the others waiting in the backward pass.
    with call.agreed("with a gradient"):
        call = call.recorded()
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            call.check_linear()
        wanted = _dtype(call.source.dtype)
        tensors = [tensor.to(torch.promote_types(tensor.dtype, wanted)) for tensor in tensors]
    return _Function.apply(call, *tensors)


class _Function(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """PyTorch's gradient of a linear map is its adjoint. No tensor is saved."""

    @staticmethod
    def forward(call: "PlanCall", *tensors: Any) -> tuple[Any, ...]:
        return tuple(_run(call, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.call = inputs[0]

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        with ctx.call.preparing():
            adjoint = ctx.call.adjoint()
        return None, *_differentiably(adjoint, gradients)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        with ctx.call.preparing():
            ctx.call.check_linear()
        return tuple(_differentiably(ctx.call, tangents))

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], call: "PlanCall", *tensors: Any) -> tuple[Any, ...]:
        batches = [
            [tensor] * info.batch_size if axis is None else tensor.unbind(axis)
            for tensor, axis in zip(tensors, axes[1:], strict=True)
        ]
        results = [_differentiably(call, entry) for entry in zip(*batches, strict=True)]
        stacks = tuple(torch.stack(batch) for batch in zip(*results, strict=True))
        return stacks, (0,) * len(stacks)


def _is_followed(tensor: Any) -> bool:
    """Whether autograd, forward differentiation or `torch.func` wants to hear what happens to it."""
    return (
        (tensor.requires_grad and torch.is_grad_enabled())
        or torch.func.debug_unwrap(tensor, recurse=False) is not tensor
        or forward_ad.unpack_dual(tensor).tangent is not None
    )


def _run(call: "PlanCall", tensors: Sequence[Any]) -> list[Any]:
    target = call.target
    with call.preparing():
        shapes, on_gpu = call.result_shapes([tensors[0].shape]), tensors[0].is_cuda
        results = [
            torch.empty(shape, dtype=_dtype(target.dtype), device=brick.device if on_gpu else "cpu")
            for brick, shape in zip(target.bricks, shapes, strict=True)
        ]
        x, out = _inputs(call, tensors), target.nested([_memory(result) for result in results])
    call(x, out)
    return results


def _run_into(call: "PlanCall", tensors: Sequence[Any], out: Any) -> Any:
    with call.preparing():
        x, outputs = _inputs(call, tensors), call.target.flat("out", out)
        written = [each for each in outputs if isinstance(each, torch.Tensor)]
        if any(_is_followed(tensor) for tensor in written):
            raise DistFFTError("out takes part in a gradient, which writing to it would cut; use the result")
        memory = [_memory(each) if isinstance(each, torch.Tensor) else each for each in outputs]
    call(x, call.target.nested(memory))
    torch.autograd.graph.increment_version(written)
    return out


def _inputs(call: "PlanCall", tensors: Sequence[Any]) -> Any:
    plain = (tensor.resolve_conj().resolve_neg() for tensor in tensors)
    return call.source.nested([_memory(each.float() if each.dtype == torch.bfloat16 else each) for each in plain])


def _memory(tensor: Any) -> Any:
    """The tensor as a plan takes it, without a copy."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.is_cuda:
        return tensor
    if tensor.dtype == torch.complex32:
        return tensor.view(torch.int32).numpy().view(distfft.complex32)
    return tensor.numpy()


def _tensor(entry: Any) -> Any:
    """A list stands for a leading axis of fields."""
    if isinstance(entry, list | tuple):
        return torch.stack([_tensor(each) for each in entry])
    return entry if isinstance(entry, torch.Tensor) else torch.as_tensor(entry)


@cache
def _dtype(dtype: np.dtype[Any]) -> Any:
    return torch.complex32 if dtype == distfft.complex32 else getattr(torch, dtype.name)
