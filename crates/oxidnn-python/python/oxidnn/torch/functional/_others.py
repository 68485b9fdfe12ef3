"""Dropout and the CTC loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._errors import ArgumentError
from .. import _ctc, _dropout
from .._op import autocast_type, cast, check_tensors, needs_gradient

__all__ = ["ctc_loss", "dropout"]


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`torch.nn.functional.dropout`. The mask is oxidnn's own, seeded from PyTorch's generator for the device."""
    check_tensors((input,))
    if not 0 <= p <= 1:
        raise ArgumentError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not training or p == 0:
        return input
    # Drawn on the device, so that a replayed graph gets a new mask.
    y: Tensor = _dropout.dropout(input, torch.randint(2**62, (2,), device=input.device), p)
    return input.copy_(y) if inplace else y


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """`torch.nn.functional.ctc_loss`. A sample that cannot be aligned has a gradient of zero, not NaN."""
    check_tensors((log_probs, targets))
    if reduction not in ("none", "mean", "sum"):
        raise ArgumentError(f"{reduction} is not a valid value for reduction")
    if log_probs.dim() not in (2, 3) or targets.dim() not in (1, 2):
        got = f"sizes {list(log_probs.shape)} and {list(targets.shape)}"
        raise ArgumentError(f"log_probs must be 2D (unbatched) or 3D, and targets 1D or 2D, got {got}")
    (x,) = cast(autocast_type(log_probs) and torch.float32, log_probs if log_probs.dim() == 3 else log_probs[:, None])
    labels = targets.to(x.device, torch.int32 if targets.dtype == torch.int32 else torch.int64)
    steps, counts = (torch.as_tensor(given, device=x.device).reshape(-1) for given in (input_lengths, target_lengths))
    losses: Tensor = _ctc.ctc_loss(x, labels, steps, counts, blank, zero_infinity, needs_gradient(x))[0]
    if reduction == "mean":
        return (losses / counts.clamp(min=1)).mean()
    return losses if reduction == "none" and log_probs.dim() == 3 else losses.sum()
