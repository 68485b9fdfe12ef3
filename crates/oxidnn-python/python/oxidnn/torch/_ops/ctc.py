"""The CTC loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _settings
from .._gradient import Passes, Tensors
from .._kernels import Call, composite, standalone
from .._operand import Operand
from .._script import Policy, Results, Script, refuse

# ATen's numbers for the reductions.
_NONE, _MEAN = 0, 1
# Batches whose longest labels are alike share a plan.
_LABEL_STEP = 32


def _losses(
    script: Script,
    x: Operand,
    labels: Operand,
    steps: Operand,
    counts: Operand,
    status: Operand,
    longest: int,
    blank: int,
    zero_infinity: bool,
    gradient: bool,
) -> Results:
    """Each sample's loss, and its gradient. `status` is set if a length or a label is out of range."""
    y = script.result(x.shape[1:2], x.dtype)
    tensors = {"x": x, "labels": labels, "input_lengths": steps, "label_lengths": counts, "status": status, "y": y}
    settings = {"gradient": gradient, "longest": longest, "blank": blank, "input": "log_probabilities"}
    settings["infeasible"] = "zero" if zero_infinity else "infinite"
    if not gradient:
        script.run("ctc", {**tensors}, (), **settings)
        return y, None
    dx = script.temporary(x.shape, x.dtype)
    script.run("ctc", {**tensors, "dx": dx}, (), **settings)
    # PyTorch's gradient is that of the logits behind the log probabilities.
    of_logits = script.result(x.shape, x.dtype)
    script.run("softmax.backward", {"dy": dx, "y": script.packed(x), "dx": of_logits}, axes=(2, 3), log=True)
    return y, of_logits


_run_losses = standalone("ctc_loss", _losses)


def _checked_losses(x: Tensor, labels: Tensor, steps: Tensor, counts: Tensor, *settings: Any) -> Tensors:
    may_wait = not _settings.is_capturing(x.device)
    is_flat = labels.dim() == 1
    longest = labels.shape[-1]
    if is_flat and may_wait:
        lengths = counts.tolist()
        if sum(lengths) != labels.numel():
            expected = f"sum(target_lengths) = {sum(lengths)} elements"
            refuse(f"targets in one dimension must have {expected}, got {labels.numel()}")
        longest = max(0, min(longest, -(-max(lengths, default=0) // _LABEL_STEP) * _LABEL_STEP))
    status = x.new_zeros(1, dtype=torch.int32)
    losses, gradient = _run_losses(x, labels, steps, counts, status, longest, *settings)
    if may_wait and status.item():
        limits = f"input_lengths from 0 to {len(x)}, target_lengths within the targets, and classes below {x.shape[2]}"
        refuse(f"the CTC loss needs {limits}, got one outside")
    if is_flat and not may_wait:
        # A graph cannot raise, and there is no telling which labels are whose.
        losses.masked_fill_(counts.sum() != labels.numel(), torch.nan)
    return losses, gradient


@composite("ctc_loss.IntList", "ctc_loss.Tensor")
def ctc_loss(
    call: Call,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | list[int],
    target_lengths: Tensor | list[int],
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Any:
    if log_probs.dim() not in (2, 3) or targets.dim() not in (1, 2):
        got = f"sizes {list(log_probs.shape)} and {list(targets.shape)}"
        refuse(f"log_probs must be 2D (unbatched) or 3D, and targets 1D or 2D, got {got}")
    x = log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(1)
    labels = targets.to(x.device, torch.int32 if targets.dtype is torch.int32 else torch.int64)
    steps, counts = (torch.as_tensor(it, device=x.device).reshape(-1) for it in (input_lengths, target_lengths))

    def forward(needs_gradient: bool, inputs: Tensors) -> tuple[Tensors, Tensors]:
        losses, gradient = _checked_losses(inputs[0], labels, steps, counts, blank, zero_infinity, needs_gradient)
        if needs_gradient:
            # `oxidnn.torch.functional` promises zeros for a sample that cannot be aligned.
            if not zero_infinity and call.policy is Policy.DECLINE:
                gradient.masked_fill_(losses.isinf().unsqueeze(1), torch.nan)
            # The softmax's gradient has read x, which may hold anything beyond a sample's length.
            is_padding = torch.arange(len(gradient), device=steps.device).unsqueeze(1) >= steps
            gradient.masked_fill_(is_padding.unsqueeze(2), 0)
        return [losses], [gradient]

    def backward(_: Tensors, saved: Tensors, gradients: Tensors, __: Sequence[bool]) -> Tensors:
        return [saved[0] * gradients[0].unsqueeze(1)]

    def reference(inputs: Tensors) -> Tensors:
        return [call.original(inputs[0], targets, input_lengths, target_lengths, blank, _NONE, zero_infinity)]

    (losses,) = Passes(forward, backward, reference).apply(x)
    if reduction == _MEAN:
        return (losses / counts.clamp(min=1)).mean()
    return losses if reduction == _NONE and log_probs.dim() == 3 else losses.sum()
