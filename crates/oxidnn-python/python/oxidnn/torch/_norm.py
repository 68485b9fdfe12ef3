"""Layer, RMS and group norm."""

from typing import Any

import torch
from torch import Tensor

from ._launch import Job
from ._op import op
from ._tensors import empty, empty_like, in_format, is_channels_last

# `extent` is a group norm's number of groups, and the others' first normalised axis.
_LAYER = "Tensor x, Tensor? weight, Tensor? bias"


@op(f"({_LAYER}, str kind, int extent, float eps) -> (Tensor, Tensor?, Tensor)")
def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, kind: str, extent: int, eps: float) -> Job:
    y = empty_like(x) if kind == "group" else empty(x, x.shape)
    rstd = empty(x, (x.shape[0], extent) if kind == "group" else x.shape[:extent], dtype=torch.float32)
    mean = None if kind == "rms" else torch.empty_like(rstd)
    tensors = {"x": x, "weight": weight, "bias": bias, "y": y, "mean": mean, "rstd": rstd}
    return Job(
        (y, mean, rstd), "layer_norm.training", tensors, {"kind": kind, "extent": extent, "defaults": (("eps", eps),)}
    )


@op(
    f"(Tensor dy, {_LAYER}, Tensor? mean, Tensor rstd, str kind, int extent) -> (Tensor, Tensor?, Tensor?)",
    differentiable=False,
)
def _norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    kind: str,
    extent: int,
) -> Job:
    # dx takes the strides of x.
    x = in_format(x, is_channels_last(x))
    dx = torch.empty_like(x)
    dweight, dbias = (None if like is None else empty(like, like.shape) for like in (weight, bias))
    inputs = {"x": x, "dy": dy, "weight": weight, "bias": bias, "mean": mean, "rstd": rstd}
    tensors = inputs | {"dx": dx, "dweight": dweight, "dbias": dbias}
    return Job((dx, dweight, dbias), "layer_norm.backward", tensors, {"kind": kind, "extent": extent})


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output[1:])
    ctx.mark_non_differentiable(*[tensor for tensor in output[1:] if tensor is not None])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[3:5]


def _gradients(ctx: Any, dy: Tensor | None, *_: None) -> Any:
    return () if dy is None else _norm_backward(dy, *ctx.saved_tensors, *ctx.settings)


norm.differentiate(_save, _gradients)
