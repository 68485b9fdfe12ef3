"""Dropout."""

from typing import Any

import torch
from torch import Tensor

from ._launch import Job
from ._op import op


@op("(Tensor x, Tensor counter, float rate) -> Tensor")
def dropout(x: Tensor, counter: Tensor, rate: float) -> Job:
    """The mask depends only on the two int64 of `counter`, so the gradient draws it again."""
    y = torch.empty_like(x)
    settings = {"mask": "none", "defaults": (("rate", rate),)}
    return Job(y, "dropout.forward", {"x": x, "counter": counter.view(torch.uint64), "y": y}, settings)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.rate = inputs[2]


dropout.differentiate(_save, lambda ctx, dy: (dropout(dy, *ctx.saved_tensors, ctx.rate),))
