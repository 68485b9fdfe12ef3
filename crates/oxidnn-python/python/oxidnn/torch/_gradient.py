"""Gradients for the composite ops, for which PyTorch has no formula that our kernels could stand beneath."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _private

Tensors = Sequence[Any]


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(it is not None and it.requires_grad for it in tensors)


class Passes(NamedTuple):
    """One call of an op, as functions of its input tensors. Any of those may be `None`."""

    # It is told whether a backward pass may follow, and returns the outputs and what that pass needs.
    forward: Callable[[bool, Tensors], tuple[Tensors, Tensors]]
    # It takes the inputs, what was saved, the outputs' gradients, and which of the inputs' gradients are wanted.
    backward: Callable[[Tensors, Tensors, Tensors, Sequence[bool]], Tensors]
    # The outputs by PyTorch's own ops.
    reference: Callable[[Tensors], Tensors]

    def apply(self, *inputs: Tensor | None) -> Tensors:
        if needs_gradient(*inputs):
            outputs: Tensors = Oxidnn.apply(self, *inputs)  # type: ignore[no-untyped-call]
            return outputs
        return self.forward(False, inputs)[0]


class Oxidnn(torch.autograd.Function):
    """Our backward pass gives first derivatives. For any higher one, PyTorch's ops run the forward pass again."""

    @staticmethod
    def forward(ctx: Any, passes: Passes, *inputs: Tensor | None) -> Tensors:
        outputs, saved = passes.forward(True, inputs)
        ctx.save_for_backward(*inputs, *saved)
        ctx.passes = passes
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensors:
        wanted = ctx.needs_input_grad[1:]
        tensors = ctx.saved_tensors
        inputs, saved = tensors[: len(wanted)], tensors[len(wanted) :]
        if torch.is_grad_enabled() or _private.is_transformed(gradients):
            return None, *_differentiable_gradients(ctx.passes.reference, inputs, gradients, wanted)
        return None, *ctx.passes.backward(inputs, saved, gradients, wanted)


def _differentiable_gradients(
    reference: Callable[[Tensors], Tensors], inputs: Tensors, gradients: Tensors, wanted: Sequence[bool]
) -> Tensors:
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Through views, each input gets only its own share, even if it is tied to another or was computed from one.
        views = [it.view_as(it) if is_wanted else it for it, is_wanted in zip(inputs, wanted, strict=True)]
        outputs = reference(views)
    leaves = [view for view, is_wanted in zip(views, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(outputs, leaves, gradients, create_graph=creates_graph, allow_unused=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]
