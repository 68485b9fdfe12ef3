"""Normalisations."""

from typing import Any, Literal

from .._dlpack import ArrayT, SupportsDLPack, imported, shape_of
from .._errors import checked_axis
from .._request import Activation, activation_settings
from .._run import Tensors, evaluate, launch

__all__ = [
    "batch_norm_inference",
    "batch_norm_training",
    "group_norm",
    "layer_norm",
    "local_response_norm",
    "log_softmax",
    "rms_norm",
    "softmax",
]


def batch_norm_inference(
    x: ArrayT,
    scale: SupportsDLPack,
    bias: SupportsDLPack,
    mean: SupportsDLPack,
    variance: SupportsDLPack,
    *,
    eps: float = 1e-5,
    per_activation: bool = False,
    residual: SupportsDLPack | None = None,
    activation: Activation | None = None,
    activation_alpha: float | None = None,
) -> ArrayT:
    """`activation(scale (x - mean) / sqrt(variance + eps) + bias + residual)`.

    Each of the four is a packed vector of the channels, or with `per_activation` has the shape of a batch of one.
    """
    statistics = {"running_mean": mean, "running_variance": variance}
    tensors: Tensors = {"x": x, "scale": scale, "bias": bias, "residual": residual, **statistics}
    settings = activation_settings(activation, activation_alpha, defaults=(("epsilon", eps),))
    return evaluate("batch_norm.inference", x, tensors, per_activation=per_activation, **settings)


def batch_norm_training(
    x: ArrayT,
    scale: SupportsDLPack,
    bias: SupportsDLPack,
    mean: SupportsDLPack,
    variance: SupportsDLPack,
    *,
    eps: float = 1e-5,
    momentum: float = 0.1,
    per_activation: bool = False,
    residual: SupportsDLPack | None = None,
    activation: Activation | None = None,
    activation_alpha: float | None = None,
) -> tuple[ArrayT, ArrayT, ArrayT]:
    """`batch_norm_inference` with the batch's own statistics, and the running mean and variance after this batch."""
    statistics = {"running_mean": mean, "running_variance": variance}
    tensors: Tensors = {"x": x, "scale": scale, "bias": bias, "residual": residual, **statistics}
    settings = activation_settings(activation, activation_alpha, defaults=(("epsilon", eps), ("momentum", momentum)))
    results = launch("batch_norm.training", tensors, per_activation=per_activation, **settings)
    return imported(results["y"], x), imported(results["running_mean"], x), imported(results["running_variance"], x)


def layer_norm(
    x: ArrayT,
    weight: SupportsDLPack | None = None,
    bias: SupportsDLPack | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    residual: SupportsDLPack | None = None,
    activation: Activation | None = None,
    activation_alpha: float | None = None,
) -> ArrayT:
    """Normalises `x + residual` over `axis` and all later axes, whose shape the weight and the bias have."""
    tensors: Tensors = {"x": x, "weight": weight, "bias": bias, "residual": residual}
    settings = activation_settings(activation, activation_alpha, defaults=(("eps", eps),))
    return evaluate("layer_norm.forward", x, tensors, kind="layer", extent=_axis(x, axis), **settings)


def rms_norm(
    x: ArrayT,
    weight: SupportsDLPack | None = None,
    bias: SupportsDLPack | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    residual: SupportsDLPack | None = None,
    activation: Activation | None = None,
    activation_alpha: float | None = None,
) -> ArrayT:
    """`layer_norm` with the mean taken to be zero."""
    tensors: Tensors = {"x": x, "weight": weight, "bias": bias, "residual": residual}
    settings = activation_settings(activation, activation_alpha, defaults=(("eps", eps),))
    return evaluate("layer_norm.forward", x, tensors, kind="rms", extent=_axis(x, axis), **settings)


def group_norm(
    x: ArrayT,
    weight: SupportsDLPack | None = None,
    bias: SupportsDLPack | None = None,
    *,
    groups: int,
    eps: float = 1e-5,
    residual: SupportsDLPack | None = None,
    activation: Activation | None = None,
    activation_alpha: float | None = None,
) -> ArrayT:
    """Normalises each group of each sample's channels. The weight and the bias have a value for each channel."""
    tensors: Tensors = {"x": x, "weight": weight, "bias": bias, "residual": residual}
    settings = activation_settings(activation, activation_alpha, defaults=(("eps", eps),))
    return evaluate("group_norm.forward", x, tensors, kind="group", extent=groups, **settings)


def softmax(x: ArrayT, axis: int = -1) -> ArrayT:
    """`exp(x) / sum(exp(x))` along an axis."""
    first = _axis(x, axis)
    return evaluate("softmax.forward", x, {"x": x}, axes=(first, first + 1))


def log_softmax(x: ArrayT, axis: int = -1) -> ArrayT:
    """The logarithm of `softmax`, accurate where that would round to zero."""
    first = _axis(x, axis)
    return evaluate("softmax.forward", x, {"x": x}, axes=(first, first + 1), log=True)


def local_response_norm(
    x: ArrayT,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    mode: Literal["cross", "within"] = "cross",
) -> ArrayT:
    """`x (k + alpha mean(x^2))^-beta`, over a window across the channels or a square within each.

    A window of even size reaches one element further forward than back, where PyTorch's reaches further back.
    """
    defaults = (("alpha", alpha), ("beta", beta), ("k", k))
    return evaluate("lrn.forward", x, {"x": x}, mode=mode, size=size, defaults=defaults)


def _axis(x: Any, axis: int) -> int:
    return checked_axis(axis, len(shape_of("x", x)))
