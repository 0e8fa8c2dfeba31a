"""PyTorch tensors in and out, and a call as a function that autograd and `torch.func` can differentiate."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

import distfft
from distfft import DistFFTError
from distfft.array_libraries import has_tangent, refuse_tracing

if TYPE_CHECKING:
    from distfft.api.plan_calls import PlanCall, QuickCalls

_is_transforming = torch._C._are_functorch_transforms_active


@torch.compiler.disable  # a compiled graph ends here, so that all ranks' calls keep their order
def apply(call: "PlanCall", x: Any, out: Any) -> Any:
    """Runs the call on the caller's tensors, with lists and fields as its sides have them."""
    if out is None and type(x) is Tensor and x.is_cuda and not _is_transforming() and (restarts := call.restarts(x)):
        if x.requires_grad and x.dtype is _dtype(call.source.dtype):
            return _Restarted.apply(call, x, restarts)
        if (result := restarts.call(x)) is not None:
            return result
    try:
        tensors = [x] if type(x) is Tensor and call.source.is_single else list(map(_tensor, call.source.flat("x", x)))
        if out is not None and any(map(_is_tracked, tensors)):
            raise DistFFTError("a gradient cannot flow into out; use the result, or pass x.detach()")
    except Exception:
        call.fail()
    if out is not None:
        return _run_into(call, tensors, out)
    return call.target.nested(_differentiably(call, tensors))


def _differentiably(call: "PlanCall", tensors: Sequence[Any]) -> Sequence[Any]:
    """Runs the call into new tensors, through autograd if that tracks any of the inputs."""
    # Under `torch.func`, even a constant's result would be allocated without memory.
    if not (_is_transforming() or any(map(_is_tracked, tensors))):
        return _run(call, tensors)
    wanted = _dtype(call.source.dtype)
    if not (call.is_plain_and_alone and len(tensors) == 1 and tensors[0].dtype is wanted):
        # A rank that wants no gradient would leave the others waiting in the backward pass.
        with call.agreed("with a gradient"):
            call = call.recorded()
            if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
                call.check_linear()
            tensors = [each.to(torch.promote_types(each.dtype, wanted)) for each in tensors]
    return (_Transformable if _is_transforming() else _Function).apply(call, *tensors)


class _Function(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """PyTorch's gradient of a linear map is its adjoint. No tensor is saved."""

    @staticmethod
    def forward(ctx: Any, call: "PlanCall", *tensors: Any) -> tuple[Any, ...]:
        ctx.call = call
        return tuple(_run(call, tensors))

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return None, *_differentiably(ctx.call.adjoint(), gradients)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        return tuple(_differentiably(ctx.call.linear(), tangents))


class _Restarted(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """A plain call on one GPU, in as few of Python's steps as can be. No restart takes a tensor that is tracked."""

    @staticmethod
    def forward(ctx: Any, call: "PlanCall", x: Any, restarts: "QuickCalls") -> Any:
        ctx.call, ctx.restarts = call, restarts
        return _run(call, [x])[0] if (result := restarts.call(x)) is None else result

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:  # type: ignore[override, unused-ignore]
        result = ctx.restarts.adjoint(gradient)
        return None, _differentiably(ctx.call.adjoint(), [gradient])[0] if result is None else result, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _differentiably(ctx.call, tangents[1:2])[0]


class _Transformable(_Function):
    """The form that `torch.func` needs. PyTorch takes longer to apply it than to run a small transform."""

    @staticmethod
    def forward(call: "PlanCall", *tensors: Any) -> tuple[Any, ...]:  # type: ignore[override, unused-ignore]
        return tuple(_run(call, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.call = inputs[0]

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], call: "PlanCall", *tensors: Any) -> tuple[Any, ...]:
        batches = [
            [tensor] * info.batch_size if axis is None else tensor.unbind(axis)
            for tensor, axis in zip(tensors, axes[1:], strict=True)
        ]
        results = [_differentiably(call, entry) for entry in zip(*batches, strict=True)]
        stacks = tuple(torch.stack(batch) for batch in zip(*results, strict=True))
        return stacks, (0,) * len(stacks)


def _is_tracked(tensor: Any) -> bool:
    """Whether autograd, forward differentiation or `torch.func` records operations on it."""
    return (
        (tensor.requires_grad and torch.is_grad_enabled())
        or torch.func.debug_unwrap(tensor, recurse=False) is not tensor
        or has_tangent(tensor)
    )


def _run(call: "PlanCall", tensors: Sequence[Any]) -> list[Any]:
    """Runs the call into new tensors, without autograd."""
    source, target, model = call.source, call.target, tensors[0]
    try:
        refuse_tracing()
        shapes, dtype = call.result_shapes([model.shape]), _dtype(target.dtype)
        if source.is_single and target.is_single:  # the usual case, which must be quick
            results = [_empty(model, shapes[0], dtype, target.bricks[0].device)]
            x, out = _input(model), _memory(results[0])
        else:
            results = [
                _empty(model, shape, dtype, each.device) for each, shape in zip(target.bricks, shapes, strict=True)
            ]
            x, out = source.nested(list(map(_input, tensors))), target.nested(list(map(_memory, results)))
    except Exception:
        call.fail()
    call(x, out)
    return results


def _empty(model: Any, shape: tuple[int, ...], dtype: Any, device: int) -> Any:
    if type(model) is Tensor and model.get_device() == device:  # which is quicker than naming it
        return model.new_empty(shape, dtype=dtype)
    return torch.empty(shape, dtype=dtype, device=device if model.is_cuda else "cpu")


def _run_into(call: "PlanCall", tensors: Sequence[Any], out: Any) -> Any:
    try:
        refuse_tracing()
        x, memory, written = call.source.nested(list(map(_input, tensors))), call.target.flat("out", out), []
        for place, tensor in enumerate(memory):
            if isinstance(tensor, Tensor):
                if _is_tracked(tensor):
                    raise DistFFTError("out takes part in a gradient, which writing to it would cut; use the result")
                written.append(tensor)
                memory[place] = _memory(tensor)
    except Exception:
        call.fail()
    call(x, call.target.nested(memory))
    torch.autograd.graph.increment_version(written)
    return out


def _input(tensor: Any) -> Any:
    """The tensor as a plan reads it. Lazy conjugates, negatives and zeros, and bfloat16, take a copy."""
    if torch._C._functorch.is_legacy_batchedtensor(tensor):
        raise DistFFTError("vectorize=True and is_grads_batched=True are not supported; use torch.func.jacrev or vmap")
    if tensor._is_zerotensor():
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return _memory(tensor.float() if tensor.dtype is torch.bfloat16 else tensor)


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
    if isinstance(entry, Tensor):
        return entry
    # PyTorch has no negative strides, and aborts the process at a device array's.
    return torch.as_tensor(entry.copy() if min(getattr(entry, "strides", None) or [0]) < 0 else entry)


@cache
def _dtype(dtype: np.dtype[Any]) -> Any:
    return torch.complex32 if dtype == distfft.complex32 else getattr(torch, dtype.name)
