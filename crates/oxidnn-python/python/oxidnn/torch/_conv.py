"""Convolution. Its three passes are each other's gradients, so it can be differentiated any number of times."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._request import activation_settings
from ._launch import Job
from ._op import PerAxis, autocast_type, cast, is_batched, op, per_axis
from ._tensors import empty, is_channels_last


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    padding_after: tuple[int, ...]
    dilation: tuple[int, ...]
    output_padding: tuple[int, ...]
    groups: int
    transposed: bool


_GEOMETRY = ", ".join([*(f"int[] {name}" for name in Geometry._fields[:5]), "int groups", "bool transposed"])


def geometry(*settings: Any) -> Geometry:
    """`_geometry`, remembered unless a setting is a list or symbolic."""
    if not torch.compiler.is_compiling():
        try:  # noqa: SIM105 (`suppress` is slower)
            return _known_geometry(*settings)
        except TypeError:
            pass
    return _geometry(*settings)


def _geometry(
    axes: int,
    filters: Sequence[int],
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    groups: int,
    output_padding: PerAxis | None = None,
) -> Geometry:
    """Checks a layer's settings, given its weight's shape. With an output padding, it is transposed."""
    if len(filters) != axes + 2:
        raise ArgumentError(f"the weight must have {axes + 2} dimensions, got one of size {list(filters)}")
    if operator.index(groups) < 1:
        raise ArgumentError(f"groups must be at least 1, got {groups}")
    strides, dilations = per_axis("stride", stride, axes, 1), per_axis("dilation", dilation, axes, 1)
    before = after = none = (0,) * axes
    if not isinstance(padding, str) or output_padding is not None:
        before = after = per_axis("padding", padding, axes, 0)  # type: ignore[arg-type]
    elif padding == "same":
        if max(strides) > 1:
            raise ArgumentError("padding='same' is not supported for strided convolutions")
        totals = [gap * (int(taps) - 1) for gap, taps in zip(dilations, filters[2:], strict=True)]
        before, after = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    elif padding != "valid":
        raise ArgumentError(f"padding must be numbers, 'same' or 'valid', got {padding!r}")
    extra = none if output_padding is None else per_axis("output_padding", output_padding, axes, 0)
    return Geometry(strides, before, after, dilations, extra, groups, output_padding is not None)


_known_geometry = functools.lru_cache(maxsize=1024, typed=True)(_geometry)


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


def _settings(geometry: Sequence[Any]) -> dict[str, Any]:
    return Geometry(*geometry)._asdict()


def _forward(x: Tensor, w: Tensor, geometry: Sequence[Any], epilogue: dict[str, Tensor | None], **settings: Any) -> Job:
    y = empty(x, output_shape(x, w, geometry), is_channels_last(x) or is_channels_last(w))
    return Job(y, "conv.forward", {"x": x, "w": w, "y": y} | epilogue, _settings(geometry) | settings)


@op(f"(Tensor x, Tensor w, Tensor? bias, {_GEOMETRY}) -> Tensor")
def conv(x: Tensor, w: Tensor, bias: Tensor | None, *geometry: Any) -> Job:
    return _forward(x, w, geometry, {"bias": bias})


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
) -> Job:
    epilogue = {"scale": scale, "bias": bias, "residual": residual}
    return _forward(x, w, geometry, epilogue, **activation_settings(activation, alpha))


@op(f"(Tensor dy, Tensor w, SymInt[] shape, bool channels_last, {_GEOMETRY}) -> Tensor")
def conv_backward_data(dy: Tensor, w: Tensor, shape: Sequence[int], channels_last: bool, *geometry: Any) -> Job:
    dx = empty(dy, shape, channels_last)
    return Job(dx, "conv.backward_data", {"dy": dy, "w": w, "dx": dx}, _settings(geometry))


def add_data_gradient(dy: Tensor, w: Tensor, other: Tensor, channels_last: bool, geometry: Geometry) -> Job:
    """A plain convolution's data gradient plus `other`. That is its transpose going forward, with a residual."""
    dx = empty(dy, other.shape, channels_last)
    axes = zip(other.shape[2:], w.shape[2:], *geometry[:4], strict=True)
    unread = [
        (length + before + after - gap * (taps - 1) - 1) % stride for length, taps, stride, before, after, gap in axes
    ]
    settings = _settings(geometry._replace(transposed=True, output_padding=tuple(unread)))
    return Job(dx, "conv.forward", {"x": dy, "w": w, "y": dx, "residual": other}, settings)


@op(f"(Tensor dy, Tensor x, SymInt[] shape, bool channels_last, {_GEOMETRY}) -> Tensor")
def conv_backward_weights(dy: Tensor, x: Tensor, shape: Sequence[int], channels_last: bool, *geometry: Any) -> Job:
    return weights_gradient(dy, x, shape, channels_last, geometry, dy.dtype)


def weights_gradient(
    dy: Tensor, x: Tensor, shape: Sequence[int], channels_last: bool, geometry: Sequence[Any], dtype: torch.dtype
) -> Job:
    dw = empty(dy, shape, channels_last, dtype)
    return Job(dw, "conv.backward_weights", {"dy": dy, "x": x, "dw": dw}, _settings(geometry))


@op("(Tensor dy) -> Tensor")
def _conv_backward_bias(dy: Tensor) -> Job:
    db = empty(dy, (dy.shape[1],))
    return Job(db, "bias_gradient", {"dy": dy, "db": db}, {})


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Each pass is a product of two tensors, and the gradient of one needs only the other."""
    (first, second), wanted = inputs[:2], ctx.needs_input_grad
    ctx.save_for_backward(first if wanted[1] else None, second if wanted[0] else None)
    ctx.like = [(tensor.shape, is_channels_last(tensor)) for tensor in (first, second)]
    ctx.geometry = inputs[-len(Geometry._fields) :]


def _forward_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, w = ctx.saved_tensors
    return (
        None if w is None else conv_backward_data(dy, w, *ctx.like[0], *ctx.geometry),
        None if x is None else conv_backward_weights(dy, x, *ctx.like[1], *ctx.geometry),
        _conv_backward_bias(dy) if ctx.needs_input_grad[2] else None,
    )


def _data_gradients(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
    dy, w = ctx.saved_tensors
    return (
        None if w is None else conv(ddx, w, None, *ctx.geometry),
        None if dy is None else conv_backward_weights(dy, ddx, *ctx.like[1], *ctx.geometry),
    )


def _weights_gradients(ctx: Any, ddw: Tensor) -> tuple[Tensor | None, ...]:
    dy, x = ctx.saved_tensors
    return (
        None if x is None else conv(x, ddw, None, *ctx.geometry),
        None if dy is None else conv_backward_data(dy, ddw, *ctx.like[1], *ctx.geometry),
    )


def _save_shape(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape = inputs[0].shape


def _bias_gradients(ctx: Any, ddb: Tensor) -> tuple[Tensor]:
    return (ddb.reshape(-1, *[1] * (len(ctx.shape) - 2)).expand(ctx.shape),)


conv.differentiate(_save, _forward_gradients)
conv_backward_data.differentiate(_save, _data_gradients)
conv_backward_weights.differentiate(_save, _weights_gradients)
_conv_backward_bias.differentiate(_save_shape, _bias_gradients)


def convolve(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    batched = is_batched(input, len(geometry.stride))
    input, weight, bias = cast(autocast_type(input), input, weight, bias)
    if bias is not None:
        channels = weight.shape[1] * geometry.groups if geometry.transposed else weight.shape[0]
        if bias.shape != (channels,) or bias.dtype != input.dtype:
            got = f"{bias.dtype} of size {list(bias.shape)}"
            raise ArgumentError(f"the bias must be {input.dtype} of size [{channels}], got {got}")
    x = input if batched else input.unsqueeze(0)
    y: Tensor = conv(x, weight, bias, *geometry)
    return y if batched else y.squeeze(0)
