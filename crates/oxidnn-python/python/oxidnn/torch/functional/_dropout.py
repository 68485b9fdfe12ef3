"""Dropout with oxidnn's own masks. It stands beneath none of ATen's ops, whose masks users expect to stay the same."""

from typing import Any

import torch
from torch import Tensor

from .. import _private
from .._kernels import standalone
from .._operand import Operand
from .._script import Results, Script, refuse


def _masked(script: Script, x: Operand, counter: Operand, rate: float) -> Results:
    y = script.result(x.shape, x.dtype, x.order)
    script.run("dropout.forward", {"x": x, "counter": counter, "y": y}, (("rate", rate),), mask="none")
    return y


_run_masked = standalone("dropout", _masked)


class _Dropout(torch.autograd.Function):
    """The mask depends only on the counter, so every derivative draws it again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, counter: Tensor, rate: float) -> Any:
        ctx.save_for_backward(counter)
        ctx.rate = rate
        return _run_masked(x, counter, rate)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        if not _private.is_transformed([dy]):
            return _Dropout.apply(dy, *ctx.saved_tensors, ctx.rate), None, None  # type: ignore[no-untyped-call]
        ones = torch.ones(dy.shape, dtype=dy.dtype, device=dy.device)
        return dy * _run_masked(ones, *ctx.saved_tensors, ctx.rate), None, None


def draw_counter(device: torch.device) -> Tensor:
    """A seed and an offset. They are drawn on the device, so that a replayed graph gets a new mask."""
    return torch.randint(2**62, (2,), device=device).view(torch.uint64)


def drop(x: Tensor, counter: Tensor, rate: float) -> Tensor:
    y: Tensor = _Dropout.apply(x, counter, float(rate))  # type: ignore[no-untyped-call]
    return y


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`torch.nn.functional.dropout`. The mask is oxidnn's own, seeded from PyTorch's generator for the device."""
    if not 0 <= p <= 1:
        refuse(f"dropout probability has to be between 0 and 1, but got {p}")
    if not training or p == 0 or _private.is_transformed([input]) or input.is_meta or input.numel() == 0:
        return torch.nn.functional.dropout(input, p, training, inplace)
    y = drop(input, draw_counter(input.device), p)
    return input.copy_(y) if inplace else y
