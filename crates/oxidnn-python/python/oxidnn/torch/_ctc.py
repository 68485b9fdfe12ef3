"""The CTC loss."""

from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError
from ._activations import softmax_backward
from ._launch import Job, is_capturing
from ._op import op
from ._tensors import empty, is_fake

# Batches whose longest labels are alike share a plan.
_LABEL_STEP = 32


@op(
    "(Tensor x, Tensor labels, Tensor steps, Tensor counts, int blank, bool zero_infinity, bool gradient)"
    " -> (Tensor, Tensor?)"
)
def ctc_loss(
    x: Tensor, labels: Tensor, steps: Tensor, counts: Tensor, blank: int, zero_infinity: bool, gradient: bool
) -> tuple[Tensor, Tensor | None]:
    y, dx = empty(x, (x.shape[1],)), empty(x, x.shape) if gradient else None
    if is_fake(x):
        return y, dx
    may_wait = not is_capturing()
    longest = labels.shape[-1]
    is_flat = labels.dim() == 1
    if is_flat and may_wait:
        lengths = counts.flatten().tolist()
        if sum(lengths) != labels.numel():
            expected = f"sum(target_lengths) = {sum(lengths)} elements"
            raise ArgumentError(f"targets in one dimension must have {expected}, got {labels.numel()}")
        longest = max(0, min(longest, -(-max(lengths, default=0) // _LABEL_STEP) * _LABEL_STEP))
    status = x.new_zeros(1, dtype=torch.int32)
    tensors = {"x": x, "labels": labels, "input_lengths": steps, "label_lengths": counts, "y": y, "dx": dx}
    settings = {"blank": blank, "infeasible": "zero" if zero_infinity else "infinite", "longest": longest}
    settings |= {"gradient": gradient, "input": "log_probabilities"}
    Job(None, "ctc", tensors | {"status": status}, settings).run()
    if may_wait and status.item():
        limits = (
            f"input_lengths from 0 to {x.shape[0]}, target_lengths within the targets, and classes below {x.shape[2]}"
        )
        raise ArgumentError(f"the CTC loss needs {limits}, got one outside")
    if is_flat and not may_wait:
        # A graph cannot raise, and there is no telling which labels are whose.
        y.masked_fill_(counts.sum() != labels.numel(), torch.nan)
    return y, dx


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], inputs[2], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor, ...]:
    if dy is None:
        return ()
    x, steps, dx = ctx.saved_tensors
    # PyTorch's gradient is that of the logits behind the log probabilities.
    gradient = softmax_backward(dx, x, 2, True) * dy.unsqueeze(1)
    # That formula reads x, which may hold anything beyond a sample's length.
    is_padding = torch.arange(x.shape[0], device=x.device).unsqueeze(1) >= steps
    return (gradient.masked_fill_(is_padding.unsqueeze(2), 0),)


ctc_loss.differentiate(_save, _gradients)
