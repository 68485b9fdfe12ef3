"""ATen's activations and their gradients, as the library names them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..._request import Scalars
from .graph import arguments, is_number
from .inductor import aten, without_modes

_PARAMETERS = ("activation_alpha", "activation_beta")


class Activation(NamedTuple):
    mode: str
    parameters: tuple[float, ...] = ()

    @property
    def scalars(self) -> Scalars:
        return tuple(zip(_PARAMETERS, map(float, self.parameters), strict=False))

    @property
    def for_gradient(self) -> "Activation":
        """At a clamp's upper bound, PyTorch's gradient is zero and the library's is not, so the bound moves down."""
        if self.mode != "clamp":
            return self
        with without_modes():
            lowest, highest = torch.tensor(self.parameters, dtype=torch.float32, device="cpu")
            return self._replace(parameters=(self.parameters[0], highest.nextafter(lowest).item()))


Reader = Callable[[dict[str, Any]], Activation | None]


def _plain(mode: str) -> Reader:
    return lambda _: Activation(mode)


def _gelu(given: dict[str, Any]) -> Activation:
    return Activation("gelu_tanh" if given["approximate"] == "tanh" else "gelu")


def _clamp(given: dict[str, Any]) -> Activation | None:
    bounds = (given["min_val"], given["max_val"])
    # A 16-bit input is compared with rounded bounds, so only those that no type rounds are taken.
    is_exact = all(is_number(it) and abs(it) <= 128 and it * 2 == int(it * 2) for it in bounds)
    return Activation("clamp", bounds) if is_exact and bounds[0] < bounds[1] else None


def _leaky_relu(given: dict[str, Any]) -> Activation:
    return Activation("leaky_relu", (given["negative_slope"],))


def _elu(given: dict[str, Any]) -> Activation | None:
    return Activation("elu", (given["alpha"],)) if given["scale"] == given["input_scale"] == 1 else None


_SIMPLE = ("silu", "mish", "hardswish", "hardsigmoid")
_FORWARD: dict[Any, Reader] = {
    **{getattr(aten, mode).default: _plain(mode) for mode in ("relu", "sigmoid", "tanh", *_SIMPLE)},
    aten.gelu.default: _gelu,
    aten.hardtanh.default: _clamp,
    aten.leaky_relu.default: _leaky_relu,
    aten.elu.default: _elu,
}
# Each takes dy, and then the activation's input. Where that has the sign of the output, it may be the output.
_BACKWARD: dict[Any, Reader] = {
    **{getattr(aten, f"{mode}_backward").default: _plain(mode) for mode in _SIMPLE},
    aten.threshold_backward.default: lambda given: Activation("relu") if given["threshold"] == 0 else None,
    aten.gelu_backward.default: _gelu,
    aten.hardtanh_backward.default: _clamp,
    aten.leaky_relu_backward.default: _leaky_relu,
}
OPS = (*_FORWARD, *_BACKWARD)


def _read(table: dict[Any, Reader], node: Node | None) -> Activation | None:
    found = table[node.target](arguments(node)) if node is not None and node.target in table else None
    return found if found and all(map(is_number, found.parameters)) else None


def activation_of(node: Node | None) -> Activation | None:
    return _read(_FORWARD, node)


def gradient_of(node: Node | None) -> Activation | None:
    """The activation whose gradient the node is."""
    return _read(_BACKWARD, node)
