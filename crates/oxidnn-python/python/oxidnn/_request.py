"""Asking for a registered op by its name, its tensors and its settings."""

import json
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ._errors import ArgumentError

# A tensor without its data: name, type, shape, strides in elements, and its address modulo 16.
Described = tuple[str, str, tuple[int, ...], tuple[int, ...], int]
Scalars = tuple[tuple[str, float], ...]
Activation = Literal[
    "relu",
    "relu6",
    "leaky_relu",
    "elu",
    "gelu",
    "gelu_tanh",
    "silu",
    "mish",
    "hardswish",
    "hardsigmoid",
    "sigmoid",
    "tanh",
]


def request(
    op: str, tensors: Sequence[Described], settings: Mapping[str, Any]
) -> tuple[str, Sequence[Described], str, Scalars]:
    """What `_native.Plan` takes.

    `op` is a registered name, or `NAME.PASS`. The settings are the fields of that op's `Settings` in Rust, and
    `defaults`, which gives some of its scalars their values.
    """
    name, _, which = op.partition(".")
    fields = {**settings, "pass": which} if which else dict(settings)
    defaults = fields.pop("defaults", ())
    for scalar, value in defaults:
        if not hasattr(value, "__float__"):
            raise ArgumentError(f"{scalar} must be a number, got {value!r}")
    return name, tensors, json.dumps(fields, default=_plain), defaults


def _plain(value: Any) -> Any:
    """A scalar of NumPy or PyTorch as one of Python."""
    if not hasattr(value, "item"):
        raise ArgumentError(f"a setting must be a number, a string or a sequence of numbers, got {value!r}")
    return value.item()


def activation_settings(
    name: str | None, alpha: float | None, setting: str = "activation", defaults: Scalars = ()
) -> dict[str, Any]:
    """The settings for an activation, with its parameter added to the op's other `defaults`."""
    if name is not None and name not in typing.get_args(Activation):
        raise ArgumentError(f"the activation must be one of {', '.join(typing.get_args(Activation))}, got {name}")
    if name in ("leaky_relu", "elu") and alpha is not None:
        defaults = (*defaults, ("activation_alpha", alpha))
    return {setting: "clipped_relu" if name == "relu6" else name or "identity", "defaults": defaults}
