"""Convolutions, matrix products and attention."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

from .._dlpack import ArrayT, SupportsDLPack, shape_of
from .._errors import ArgumentError
from .._request import Activation, activation_settings
from .._run import Like, PerAxis, Tensors, evaluate, per_axis

__all__ = [
    "attention",
    "conv",
    "conv_backward_bias",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_batch_norm",
    "linear",
    "matmul",
]

Padding = PerAxis | Literal["same", "valid"]


def _convolution(
    stride: PerAxis = 1,
    padding: Padding = 0,
    padding_after: PerAxis | None = None,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    allow_winograd: bool = False,
    allow_tf32: bool = False,
) -> dict[str, Any]:
    if isinstance(padding, str) and padding not in ("same", "valid"):
        raise ArgumentError(f"the padding must be numbers, 'same' or 'valid', got {padding!r}")
    if isinstance(padding, str) and padding_after is not None:
        raise ArgumentError(f"padding_after must be left out if the padding is {padding!r}, got {padding_after}")
    zeros = (0,) if isinstance(padding, str) else per_axis(padding)
    return {
        "stride": per_axis(stride),
        "padding": zeros,
        "padding_after": zeros if padding_after is None else per_axis(padding_after),
        "same_padding": isinstance(padding, str) and padding == "same",
        "dilation": per_axis(dilation),
        "groups": groups,
        "transposed": transposed,
        "output_padding": per_axis(output_padding),
        "allow_winograd": allow_winograd,
        "allow_tf32": allow_tf32,
    }


def conv(
    x: ArrayT,
    w: SupportsDLPack,
    bias: SupportsDLPack | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    padding_after: PerAxis | None = None,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    scale: SupportsDLPack | None = None,
    residual: SupportsDLPack | None = None,
    activation: Activation | None = None,
    activation_alpha: float | None = None,
    allow_winograd: bool = False,
    allow_tf32: bool = False,
) -> ArrayT:
    """`activation(scale conv(x, w) + bias + residual)`, in one kernel.

    `w` is `[filters, channels / groups, taps...]`, or `[channels, filters / groups, taps...]` if transposed. `scale`,
    `bias` and `residual` each have a value for each channel, or the result's rank. `padding_after` is for the far end
    of each axis, if that differs. `activation_alpha` belongs to `leaky_relu` (0.01) and `elu` (1). `allow_winograd`
    speeds up 3x3 filters on a CPU, but zeros do not come out exact and a NaN spreads to the outputs around it.
    """
    tensors: Tensors = {"x": x, "w": w, "scale": scale, "bias": bias, "residual": residual}
    settings = _convolution(
        stride, padding, padding_after, dilation, groups, transposed, output_padding, allow_winograd, allow_tf32
    )
    return evaluate("conv.forward", x, tensors, **settings, **activation_settings(activation, activation_alpha))


def conv_backward_data(
    dy: ArrayT,
    w: SupportsDLPack,
    x_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    padding_after: PerAxis | None = None,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    allow_winograd: bool = False,
    allow_tf32: bool = False,
) -> ArrayT:
    """The gradient of the input of `conv`."""
    settings = _convolution(
        stride, padding, padding_after, dilation, groups, transposed, output_padding, allow_winograd, allow_tf32
    )
    return evaluate("conv.backward_data", dy, {"dy": dy, "w": w, "dx": Like(x_shape)}, **settings)


def conv_backward_weights(
    dy: ArrayT,
    x: SupportsDLPack,
    w_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    padding_after: PerAxis | None = None,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    allow_winograd: bool = False,
    allow_tf32: bool = False,
) -> ArrayT:
    """The gradient of the filter of `conv`."""
    settings = _convolution(
        stride, padding, padding_after, dilation, groups, transposed, output_padding, allow_winograd, allow_tf32
    )
    return evaluate("conv.backward_weights", dy, {"dy": dy, "x": x, "dw": Like(w_shape)}, **settings)


def conv_backward_bias(dy: ArrayT) -> ArrayT:
    """The gradient of the bias of `conv`: the sum of each channel."""
    return evaluate("bias_gradient", dy, {"dy": dy})


def conv_batch_norm(
    x: ArrayT,
    w: SupportsDLPack,
    scale: SupportsDLPack,
    bias: SupportsDLPack,
    mean: SupportsDLPack,
    variance: SupportsDLPack,
    *,
    eps: float = 1e-5,
    conv_bias: SupportsDLPack | None = None,
    residual: SupportsDLPack | None = None,
    activation: Activation | None = None,
    activation_alpha: float | None = None,
    **options: Any,
) -> ArrayT:
    """`conv`, `batch_norm_inference`, the residual and the activation, fused. `options` are the settings of `conv`."""
    norm = {"norm_scale": scale, "norm_bias": bias, "running_mean": mean, "running_variance": variance}
    tensors: Tensors = {"x": x, "w": w, "bias": conv_bias, "residual": residual, **norm}
    settings = activation_settings(activation, activation_alpha, defaults=(("epsilon", eps),))
    defaults = settings.pop("defaults")
    layer = {"pass": "forward", **_convolution(**options), **settings}
    return evaluate("conv_norm", x, tensors, conv=layer, defaults=defaults)


def linear(
    x: ArrayT,
    w: SupportsDLPack,
    bias: SupportsDLPack | None = None,
    *,
    scale: SupportsDLPack | None = None,
    residual: SupportsDLPack | None = None,
    activation: Activation | None = None,
    activation_alpha: float | None = None,
    allow_tf32: bool = False,
) -> ArrayT:
    """`activation(scale (x @ w.T) + bias + residual)`, in one kernel. `run` takes any other post-ops."""
    tensors: Tensors = {"x": x, "w": w, "scale": scale, "bias": bias, "residual": residual}
    settings = activation_settings(activation, activation_alpha)
    return evaluate("linear.forward", x, tensors, allow_tf32=allow_tf32, **settings)


def matmul(
    a: ArrayT,
    b: SupportsDLPack,
    c: SupportsDLPack | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    dtype: Any = None,
    allow_tf32: bool = False,
) -> ArrayT:
    """`alpha a @ b + beta c`, for matrices with any batch axes, which broadcast.

    `c` has the result's shape. The result has the type of `c`, or else `dtype`, which is that of `a` or float32.
    """
    result: SupportsDLPack | Like | None = c
    if dtype is not None:
        if c is not None:
            raise ArgumentError(f"dtype must be left out if c is given, whose type the result has, got {dtype}")
        rows, columns = shape_of("a", a), shape_of("b", b)
        pairs = itertools.zip_longest(reversed(rows[:-2]), reversed(columns[:-2]), fillvalue=1)
        batch = [second if first == 1 else first for first, second in pairs]
        result = Like((*reversed(batch), *rows[-2:-1], *columns[-1:]), dtype, channels_last=False)
    defaults = (("alpha", alpha), ("beta", 0.0 if c is None else beta))
    return evaluate("gemm", a, {"a": a, "b": b, "c": result}, allow_tf32=allow_tf32, defaults=defaults)


def attention(
    q: ArrayT,
    k: SupportsDLPack,
    v: SupportsDLPack,
    *,
    mask: SupportsDLPack | None = None,
    bias: SupportsDLPack | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] = (None, None),
    diagonal: Literal["top_left", "bottom_right"] = "top_left",
    query_lengths: SupportsDLPack | None = None,
    key_lengths: SupportsDLPack | None = None,
    q_scale: SupportsDLPack | None = None,
    k_scale: SupportsDLPack | None = None,
    v_scale: SupportsDLPack | None = None,
    dropout: float = 0.0,
    seed: int = 0,
    offset: int = 0,
) -> ArrayT:
    """`dropout(softmax(scale q k^T + bias)) v`, for arrays of `[batch, heads, tokens, size]`.

    `k` and `v` may have fewer heads. A query sees the keys where `mask` is true, within `window` before and after its
    diagonal, and if it is `causal` none after. By default `scale` is `1 / sqrt(size)`.

    `q_scale`, `k_scale` and `v_scale` multiply those arrays. They are float32, and broadcast to `[batch, key heads]`.
    With fp8 arrays the result is bfloat16.
    """
    lengths = {"query_lengths": query_lengths, "key_lengths": key_lengths}
    scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    tensors: Tensors = {"q": q, "k": k, "v": v, "mask": mask, "bias": bias, **lengths, **scales}
    scalars: dict[str, float] = {} if scale is None else {"scale": scale}
    if dropout:
        scalars |= {"rate": dropout, "seed": seed, "offset": offset}
    left, right = window
    settings = {"left": left, "right": 0 if causal else right, "diagonal": diagonal, "dropout": bool(dropout)}
    return evaluate("attention.forward", q, tensors, defaults=scalars.items(), **settings)
