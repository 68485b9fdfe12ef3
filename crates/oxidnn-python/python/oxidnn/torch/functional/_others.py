"""Softmax, gated linear units, dropout and the CTC loss."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._errors import ArgumentError, checked_axis
from .. import _ctc, _pointwise
from .._op import autocast_type, cast, check_tensors, full_precision_on, needs_gradient


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.nn.functional.softmax`."""
    return _softmax(input, dim, _stacklevel, dtype, False)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.log_softmax`."""
    return _softmax(input, dim, _stacklevel, dtype, True)


def _softmax(input: Tensor, dim: int | None, stacklevel: int, dtype: torch.dtype | None, log: bool) -> Tensor:
    check_tensors((input,))
    if dim is None:
        warnings.warn("Implicit dimension choice for softmax has been deprecated: pass dim", stacklevel=stacklevel)
        dim = 0 if input.dim() in (0, 1, 3) else 1
    x = full_precision_on("cuda", input)[0] if dtype is None else input.to(dtype)
    y: Tensor = _pointwise.softmax(x if x.dim() else x.unsqueeze(0), checked_axis(dim, max(x.dim(), 1)), log)
    return y if x.dim() else y.squeeze(0)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """`torch.nn.functional.glu`."""
    check_tensors((input,))
    if input.dim() == 0:
        raise ArgumentError("glu does not support scalars because halving size must be even")
    y: Tensor = _pointwise.glu(input, checked_axis(dim, input.dim()))
    return y


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`torch.nn.functional.dropout`. The mask is oxidnn's own, seeded from PyTorch's generator for the device."""
    check_tensors((input,))
    if not 0 <= p <= 1:
        raise ArgumentError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not training or p == 0:
        return input
    # Drawn on the device, so that a replayed graph gets a new mask.
    y: Tensor = _pointwise.dropout(input, torch.randint(2**62, (2,), device=input.device), p)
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
