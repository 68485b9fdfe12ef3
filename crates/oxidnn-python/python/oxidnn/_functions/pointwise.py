"""Element-wise ops."""

from collections.abc import Sequence
from typing import Any, Literal

from .._dlpack import ArrayT, SupportsDLPack, imported, shape_of
from .._errors import ArgumentError, checked_axis
from .._request import Activation, activation_settings
from .._run import Like, Tensors, evaluate, launch

__all__ = [
    "activate",
    "adam_step",
    "add",
    "cast",
    "divide",
    "dropout",
    "glu",
    "maximum",
    "minimum",
    "multiply",
    "prelu",
    "rope",
    "subtract",
]

_PARAMETERS = ("activation_alpha", "activation_beta", "activation_gamma")


def activate(x: ArrayT, activation: str, *parameters: float) -> ArrayT:
    """Any activation of the manual's table, with its parameters a, b and g in that order, or `relu6`."""
    if len(parameters) > len(_PARAMETERS):
        raise ArgumentError(f"an activation takes at most {len(_PARAMETERS)} parameters, got {len(parameters)}")
    mode = "clipped_relu" if activation == "relu6" and not parameters else activation
    return evaluate("activation.forward", x, {"x": x}, mode=mode, defaults=zip(_PARAMETERS, parameters, strict=False))


def glu(x: ArrayT, axis: int = -1, *, gate: Activation = "sigmoid", activation_alpha: float | None = None) -> ArrayT:
    """The first half of an axis times the gate of its second half. `silu` gives SwiGLU, and `gelu` GeGLU."""
    split = checked_axis(axis, len(shape_of("x", x)))
    return evaluate("glu.forward", x, {"x": x}, axis=split, **activation_settings(gate, activation_alpha, "gate"))


def prelu(x: ArrayT, weight: SupportsDLPack) -> ArrayT:
    """Multiplies the negative elements by `weight`, a vector of one element or of the channels."""
    return evaluate("prelu.forward", x, {"x": x, "weight": weight})


def rope(x: ArrayT, cos: SupportsDLPack, sin: SupportsDLPack) -> ArrayT:
    """Rotates each pair of neighbours on the last axis. Both tables broadcast to `x`."""
    return evaluate("rope.forward", x, {"x": x, "cos": cos, "sin": sin})


def dropout(x: ArrayT, rate: float, *, seed: int, offset: int = 0, noise_shape: Sequence[int] | None = None) -> ArrayT:
    """Zeroes elements at `rate`, and scales the others up. The same call on `dy` gives the gradient.

    Each pair of `seed` and `offset` gives an independent mask, which is the same on every device. The mask has
    `noise_shape`, which broadcasts to `x`.
    """
    if not (0 <= seed < 2**64 and 0 <= offset < 2**64):
        raise ArgumentError(f"the seed and the offset must be from 0 to 2^64 - 1, got {seed} and {offset}")
    defaults = (("rate", rate), ("seed", seed), ("offset", offset))
    return evaluate("dropout.forward", x, {"x": x}, mask="none", noise_shape=noise_shape, defaults=defaults)


def add(a: ArrayT, b: SupportsDLPack) -> ArrayT:
    """`a + b`. The arrays broadcast, and the result has the type of `a`."""
    return evaluate("tensor_op", a, {"a": a, "b": b}, kind="add")


def subtract(a: ArrayT, b: SupportsDLPack) -> ArrayT:
    """`a - b`, as for `add`."""
    return evaluate("tensor_op", a, {"a": a, "b": b}, kind="sub")


def multiply(a: ArrayT, b: SupportsDLPack) -> ArrayT:
    """`a * b`, as for `add`."""
    return evaluate("tensor_op", a, {"a": a, "b": b}, kind="mul")


def divide(a: ArrayT, b: SupportsDLPack) -> ArrayT:
    """`a / b`, as for `add`."""
    return evaluate("tensor_op", a, {"a": a, "b": b}, kind="div")


def minimum(a: ArrayT, b: SupportsDLPack) -> ArrayT:
    """The smaller of two elements, or NaN if either is, as for `add`."""
    return evaluate("tensor_op", a, {"a": a, "b": b}, kind="min")


def maximum(a: ArrayT, b: SupportsDLPack) -> ArrayT:
    """The larger of two elements, or NaN if either is, as for `add`."""
    return evaluate("tensor_op", a, {"a": a, "b": b}, kind="max")


def cast(x: ArrayT, dtype: Any = None, *, scale: float = 1.0, channels_last: bool | None = None) -> ArrayT:
    """A packed copy of `scale x`, between any of float32, float16, bfloat16, int8 and uint8.

    An integer result is rounded to the nearest and saturates. The type and the layout are by default those of `x`.
    """
    tensors: Tensors = {"x": x, "y": Like(shape_of("x", x), dtype, channels_last)}
    return evaluate("tensor_op", x, tensors, kind="transform", defaults=(("alpha", scale),))


def adam_step(
    param: ArrayT,
    grad: SupportsDLPack,
    exp_avg: SupportsDLPack,
    exp_avg_sq: SupportsDLPack,
    max_exp_avg_sq: SupportsDLPack | None = None,
    *,
    step: int,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    form: Literal["adam", "adamw", "transformersadamw"] = "adam",
    maximize: bool = False,
    correct_bias: bool = True,
) -> tuple[ArrayT, ...]:
    """The parameter and its moments after the step with this number, from 1. `max_exp_avg_sq` makes it AMSGrad."""
    moments = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq, "max_exp_avg_sq": max_exp_avg_sq}
    state: dict[str, SupportsDLPack | None] = {"param": param, **moments}
    beta1, beta2 = betas
    scalars = {"step": step, "lr": lr, "beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": weight_decay}
    rule = {"form": form, "maximize": maximize, "correct_bias": correct_bias}
    results = launch("adam", {**state, "grad": grad}, scalars.items(), **rule)
    return tuple(imported(results[name], param) for name in state if name in results)
