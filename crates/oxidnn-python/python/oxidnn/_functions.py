"""One call on arrays.

Each function reads float32, float16 or bfloat16 arrays in place, on the CPU or a GPU, and returns a new array of
the first one's library. It releases the GIL, and returns when the work is done. Shapes are `[batch, channels,
spatial...]` with one to three spatial axes, whatever the strides.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from ._dlpack import ArrayT, Inputs, SupportsDLPack, evaluate, packed, shape_of
from ._errors import ArgumentError, checked_axis
from ._request import Activation, activation_settings

__all__ = [
    "avg_pool",
    "batch_norm_inference",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "dropout",
    "glu",
    "group_norm",
    "layer_norm",
    "log_softmax",
    "max_pool",
    "rms_norm",
    "softmax",
]

PerAxis = int | Sequence[int]
Padding = PerAxis | Literal["same", "valid"]


def _per_axis(value: PerAxis) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, Iterable) else (value,)


def _convolution(
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    transposed: bool,
    output_padding: PerAxis,
    allow_winograd: bool,
) -> dict[str, Any]:
    if isinstance(padding, str) and padding not in ("same", "valid"):
        raise ArgumentError(f"the padding must be numbers, 'same' or 'valid', got {padding!r}")
    zeros = (0,) if isinstance(padding, str) else _per_axis(padding)
    return {
        "stride": _per_axis(stride),
        "padding": zeros,
        "padding_after": zeros,
        "same_padding": isinstance(padding, str) and padding == "same",
        "dilation": _per_axis(dilation),
        "groups": groups,
        "transposed": transposed,
        "output_padding": _per_axis(output_padding),
        "allow_winograd": allow_winograd,
    }


def conv(
    x: ArrayT,
    w: SupportsDLPack,
    bias: SupportsDLPack | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    scale: SupportsDLPack | None = None,
    residual: SupportsDLPack | None = None,
    activation: Activation | None = None,
    activation_alpha: float | None = None,
    allow_winograd: bool = False,
) -> ArrayT:
    """`activation(scale conv(x, w) + bias + residual)`, in one kernel.

    `w` is `[filters, channels / groups, taps...]`, or `[channels, filters / groups, taps...]` if transposed. `scale`,
    `bias` and `residual` each have a value for each channel, or the result's rank. `activation_alpha` belongs to
    `leaky_relu` (0.01) and `elu` (1). `allow_winograd` speeds up 3x3 filters on a CPU, but zeros do not come out exact
    and a NaN spreads to the outputs around it.
    """
    inputs: Inputs = {"x": x, "w": w, "scale": scale, "bias": bias, "residual": residual}
    settings = _convolution(stride, padding, dilation, groups, transposed, output_padding, allow_winograd)
    return evaluate("conv.forward", x, inputs, **settings, **activation_settings(activation, activation_alpha))


def conv_backward_data(
    dy: ArrayT,
    w: SupportsDLPack,
    x_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    allow_winograd: bool = False,
) -> ArrayT:
    """The gradient of the input of `conv`."""
    settings = _convolution(stride, padding, dilation, groups, transposed, output_padding, allow_winograd)
    return evaluate("conv.backward_data", dy, {"dy": dy, "w": w}, packed("dx", dy, tuple(x_shape)), **settings)


def conv_backward_weights(
    dy: ArrayT,
    x: SupportsDLPack,
    w_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    allow_winograd: bool = False,
) -> ArrayT:
    """The gradient of the filter of `conv`."""
    settings = _convolution(stride, padding, dilation, groups, transposed, output_padding, allow_winograd)
    return evaluate("conv.backward_weights", dy, {"dy": dy, "x": x}, packed("dw", dy, tuple(w_shape)), **settings)


def batch_norm_inference(
    x: ArrayT,
    scale: SupportsDLPack,
    bias: SupportsDLPack,
    mean: SupportsDLPack,
    variance: SupportsDLPack,
    *,
    eps: float = 1e-5,
) -> ArrayT:
    """`scale (x - mean) / sqrt(variance + eps) + bias`, where each of the four is a packed vector of the channels."""
    inputs: Inputs = {"x": x, "scale": scale, "bias": bias, "running_mean": mean, "running_variance": variance}
    return evaluate("batch_norm.inference", x, inputs, defaults=(("epsilon", eps),))


def layer_norm(
    x: ArrayT,
    weight: SupportsDLPack | None = None,
    bias: SupportsDLPack | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
) -> ArrayT:
    """Normalises over `axis` and all later axes, whose shape the weight and the bias have."""
    first = checked_axis(axis, len(shape_of("x", x)))
    return evaluate(
        "layer_norm.forward",
        x,
        {"x": x, "weight": weight, "bias": bias},
        kind="layer",
        extent=first,
        defaults=(("eps", eps),),
    )


def rms_norm(x: ArrayT, weight: SupportsDLPack | None = None, *, axis: int = -1, eps: float = 1e-5) -> ArrayT:
    """`layer_norm` with the mean taken to be zero."""
    first = checked_axis(axis, len(shape_of("x", x)))
    return evaluate(
        "layer_norm.forward", x, {"x": x, "weight": weight}, kind="rms", extent=first, defaults=(("eps", eps),)
    )


def group_norm(
    x: ArrayT,
    weight: SupportsDLPack | None = None,
    bias: SupportsDLPack | None = None,
    *,
    groups: int,
    eps: float = 1e-5,
) -> ArrayT:
    """Normalises each group of each sample's channels. The weight and the bias have a value for each channel."""
    return evaluate(
        "layer_norm.forward",
        x,
        {"x": x, "weight": weight, "bias": bias},
        kind="group",
        extent=groups,
        defaults=(("eps", eps),),
    )


def softmax(x: ArrayT, axis: int = -1) -> ArrayT:
    """`exp(x) / sum(exp(x))` along an axis."""
    return _softmax(x, axis, log=False)


def log_softmax(x: ArrayT, axis: int = -1) -> ArrayT:
    """The logarithm of `softmax`, accurate where that would round to zero."""
    return _softmax(x, axis, log=True)


def _softmax(x: ArrayT, axis: int, log: bool) -> ArrayT:
    first = checked_axis(axis, len(shape_of("x", x)))
    return evaluate("softmax.forward", x, {"x": x}, axes=(first, first + 1), log=log)


def _window(window: PerAxis, stride: PerAxis | None, padding: PerAxis, dilation: PerAxis) -> dict[str, Any]:
    given = {"size": window, "stride": window if stride is None else stride, "padding": padding, "dilation": dilation}
    return {name: _per_axis(value) for name, value in given.items()}


def max_pool(
    x: ArrayT,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> ArrayT:
    """The largest element of each window. By default a window moves by its own size."""
    settings = _window(window, stride, padding, dilation)
    return evaluate("pool.forward", x, {"x": x}, mode="max", ceil_mode=ceil_mode, **settings)


def avg_pool(
    x: ArrayT,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
) -> ArrayT:
    """The mean of each window, with the padding counted as zeros or left out."""
    mode = "avg_in" if count_padding else "avg"
    return evaluate("pool.forward", x, {"x": x}, mode=mode, ceil_mode=ceil_mode, **_window(window, stride, padding, 1))


def glu(x: ArrayT, axis: int = -1, *, gate: Activation = "sigmoid", activation_alpha: float | None = None) -> ArrayT:
    """The first half of an axis times the gate of its second half. `silu` gives SwiGLU, and `gelu` GeGLU."""
    split = checked_axis(axis, len(shape_of("x", x)))
    return evaluate("glu.forward", x, {"x": x}, axis=split, **activation_settings(gate, activation_alpha, "gate"))


def dropout(x: ArrayT, rate: float, *, seed: int, offset: int = 0) -> ArrayT:
    """Zeroes elements at `rate`, and scales the others up. The same call on `dy` gives the gradient.

    Each pair of `seed` and `offset` gives an independent mask, which is the same on every device.
    """
    if not (0 <= seed < 2**64 and 0 <= offset < 2**64):
        raise ArgumentError(f"the seed and the offset must be from 0 to 2^64 - 1, got {seed} and {offset}")
    scalars = (("seed", seed), ("offset", offset))
    return evaluate("dropout.forward", x, {"x": x}, scalars=scalars, mask="none", defaults=(("rate", rate),))
