"""Convolution. Its three passes are each other's gradients, so it can be differentiated any number of times."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError
from ._launch import empty, is_channels_last, launch
from ._op import PerAxis, autocast_type, cast, is_batched, op, per_axis
from ._packing import PackedFilter


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    padding_after: tuple[int, ...]
    dilation: tuple[int, ...]
    output_padding: tuple[int, ...]
    groups: int
    transposed: bool


_GEOMETRY = ", ".join([*(f"int[] {name}" for name in Geometry._fields[:5]), "int groups", "bool transposed"])


def geometry(
    axes: int,
    weight: Tensor,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    groups: int,
    output_padding: PerAxis | None = None,
) -> Geometry:
    """Checks a layer's settings. With an output padding, it is transposed."""
    if weight.dim() != axes + 2:
        raise ArgumentError(f"the weight must have {axes + 2} dimensions, got one of size {list(weight.shape)}")
    if operator.index(groups) < 1:
        raise ArgumentError(f"groups must be at least 1, got {groups}")
    strides, dilations = per_axis("stride", stride, axes, 1), per_axis("dilation", dilation, axes, 1)
    before = after = none = (0,) * axes
    if not isinstance(padding, str) or output_padding is not None:
        before = after = per_axis("padding", padding, axes, 0)  # type: ignore[arg-type]
    elif padding == "same":
        if max(strides) > 1:
            raise ArgumentError("padding='same' is not supported for strided convolutions")
        totals = [gap * (int(taps) - 1) for gap, taps in zip(dilations, weight.shape[2:], strict=True)]
        before, after = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    elif padding != "valid":
        raise ArgumentError(f"padding must be numbers, 'same' or 'valid', got {padding!r}")
    extra = none if output_padding is None else per_axis("output_padding", output_padding, axes, 0)
    return Geometry(strides, before, after, dilations, extra, groups, output_padding is not None)


def output_shape(x: Tensor, w: Tensor, geometry: Sequence[Any]) -> list[int]:
    strides, before, after, dilations, extra, groups, transposed = geometry
    image, taps = x.shape, w.shape
    shape = [image[0], taps[1] * groups if transposed else taps[0]]
    for axis, stride in enumerate(strides):
        reach, padding = dilations[axis] * (taps[axis + 2] - 1) + 1, before[axis] + after[axis]
        if transposed:
            length = (image[axis + 2] - 1) * stride + reach + extra[axis] - padding
        else:
            length = (image[axis + 2] + padding - reach) // stride + 1
        if length < 1:
            sizes = f"an input of size {list(image)} and a weight of size {list(taps)}"
            raise ArgumentError(f"the output is too small: with this padding, {sizes} give it the length {length}")
        shape.append(length)
    return shape


def _launch(name: str, first: Tensor, tensors: dict[str, Tensor | None], geometry: Sequence[Any], **more: Any) -> None:
    tf32 = first.dtype is torch.float32 and first.is_cuda and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    stride, padding, padding_after, dilation, output_padding, groups, transposed = geometry
    launch(
        name,
        tensors,
        tunable=True,
        stride=stride,
        padding=padding,
        padding_after=padding_after,
        dilation=dilation,
        output_padding=output_padding,
        groups=groups,
        transposed=transposed,
        allow_tf32=tf32,
        **more,
    )


def _new_output(x: Tensor, w: Tensor, geometry: Sequence[Any]) -> Tensor:
    return empty(x, output_shape(x, w, geometry), is_channels_last(x) or is_channels_last(w))


@op(f"(Tensor x, Tensor w, Tensor? bias, {_GEOMETRY}) -> Tensor")
def _conv(x: Tensor, w: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    y = _new_output(x, w, geometry)
    _launch("conv.forward", x, {"x": x, "w": w, "bias": bias, "y": y}, geometry)
    return y


@op(
    f"(Tensor x, Tensor w, Tensor? scale, Tensor? bias, Tensor? residual, str? activation, float alpha, {_GEOMETRY})"
    " -> Tensor",
    differentiable=False,
)
def conv_fused(
    x: Tensor,
    w: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    alpha: float,
    *geometry: Any,
    packed: PackedFilter | None = None,
) -> Tensor:
    y = _new_output(x, w, geometry)
    tensors = {"x": x, "w": w, "scale": scale, "bias": bias, "residual": residual, "y": y}
    constant = {"pack": packed.for_plan, "constant_weights": True} if packed else {}
    _launch("conv.forward", x, tensors, geometry, activation=activation, alpha=alpha, **constant)
    return y


@op(f"(Tensor dy, Tensor w, SymInt[] shape, bool channels_last, {_GEOMETRY}) -> Tensor")
def _conv_backward_data(dy: Tensor, w: Tensor, shape: Sequence[int], channels_last: bool, *geometry: Any) -> Tensor:
    dx = empty(dy, shape, channels_last)
    _launch("conv.backward_data", dy, {"dy": dy, "w": w, "dx": dx}, geometry)
    return dx


@op(f"(Tensor dy, Tensor x, SymInt[] shape, bool channels_last, {_GEOMETRY}) -> Tensor")
def _conv_backward_weights(dy: Tensor, x: Tensor, shape: Sequence[int], channels_last: bool, *geometry: Any) -> Tensor:
    dw = empty(dy, shape, channels_last)
    _launch("conv.backward_weights", dy, {"dy": dy, "x": x, "dw": dw}, geometry)
    return dw


@op("(Tensor dy) -> Tensor")
def _conv_backward_bias(dy: Tensor) -> Tensor:
    db = empty(dy, (dy.shape[1],))
    launch("conv.backward_bias", {"dy": dy, "db": db})
    return db


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Each pass is a product of two tensors, and the gradient of one needs only the other."""
    (first, second), wanted = inputs[:2], ctx.needs_input_grad
    ctx.save_for_backward(first if wanted[1] else None, second if wanted[0] else None)
    ctx.like = [(tensor.shape, is_channels_last(tensor)) for tensor in (first, second)]
    ctx.geometry = inputs[-len(Geometry._fields) :]


def _forward_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, w = ctx.saved_tensors
    return (
        None if w is None else _conv_backward_data(dy, w, *ctx.like[0], *ctx.geometry),
        None if x is None else _conv_backward_weights(dy, x, *ctx.like[1], *ctx.geometry),
        _conv_backward_bias(dy) if ctx.needs_input_grad[2] else None,
    )


def _data_gradients(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
    dy, w = ctx.saved_tensors
    return (
        None if w is None else _conv(ddx, w, None, *ctx.geometry),
        None if dy is None else _conv_backward_weights(dy, ddx, *ctx.like[1], *ctx.geometry),
    )


def _weights_gradients(ctx: Any, ddw: Tensor) -> tuple[Tensor | None, ...]:
    dy, x = ctx.saved_tensors
    return (
        None if x is None else _conv(x, ddw, None, *ctx.geometry),
        None if dy is None else _conv_backward_data(dy, ddw, *ctx.like[1], *ctx.geometry),
    )


def _save_shape(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape = inputs[0].shape


def _bias_gradients(ctx: Any, ddb: Tensor) -> tuple[Tensor]:
    return (ddb.reshape(-1, *[1] * (len(ctx.shape) - 2)).expand(ctx.shape),)


_conv.differentiate(_save, _forward_gradients)
_conv_backward_data.differentiate(_save, _data_gradients)
_conv_backward_weights.differentiate(_save, _weights_gradients)
_conv_backward_bias.differentiate(_save_shape, _bias_gradients)


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, packed: PackedFilter | None = None
) -> Tensor:
    batched = is_batched(input, len(geometry.stride))
    input, weight, bias = cast(autocast_type(input), input, weight, bias)
    if bias is not None:
        channels = weight.shape[1] * geometry.groups if geometry.transposed else weight.shape[0]
        if bias.shape != (channels,) or bias.dtype != input.dtype:
            got = f"{bias.dtype} of size {list(bias.shape)}"
            raise ArgumentError(f"the bias must be {input.dtype} of size [{channels}], got {got}")
    x = input if batched else input.unsqueeze(0)
    if packed:
        y: Tensor = conv_fused.kernel(x, weight, None, bias, None, None, 0.0, *geometry, packed=packed)
    else:
        y = _conv(x, weight, bias, *geometry)
    return y if batched else y.squeeze(0)
