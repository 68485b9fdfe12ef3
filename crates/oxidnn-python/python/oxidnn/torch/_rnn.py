"""Stacks of recurrent layers, on PyTorch's own parameters."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._native import Plan
from .._request import request
from ._launch import Job
from ._op import op
from ._tensors import FLOATS, empty, is_fake


class Network(NamedTuple):
    cell: str
    hidden: int
    projection: int
    layers: int
    bidirectional: bool
    bias: bool
    layout: str
    batch_sizes: tuple[int, ...] | None

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    def weight_names(self) -> list[str]:
        """In the order of `torch.nn.RNNBase._flat_weights`."""
        stems = ["weight_ih", "weight_hh"] + ["bias_ih", "bias_hh"] * self.bias + ["weight_hr"] * bool(self.projection)
        suffixes = ["", "_reverse"][: self.directions]
        return [f"{stem}_l{layer}{suffix}" for layer in range(self.layers) for suffix in suffixes for stem in stems]

    def steps_and_batch(self, x: Tensor) -> tuple[int, int]:
        if self.batch_sizes:
            return len(self.batch_sizes), self.batch_sizes[0]
        return (x.shape[1], x.shape[0]) if self.layout == "batch_major" else (x.shape[0], x.shape[1])

    def new_states(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        leading = (self.layers * self.directions, self.steps_and_batch(x)[1])
        h = empty(x, (*leading, self.projection or self.hidden))
        return h, empty(x, (*leading, self.hidden)) if self.cell == "lstm" else None

    def new_tape(self, x: Tensor, op: str, name: str) -> Tensor:
        """`reserve` or `deltas`, which grow in step with the rows of `x`."""
        if x.dtype not in FLOATS:
            raise ArgumentError(f"oxidnn computes in float32, float16 and bfloat16, but the input is {x.dtype}")
        row = _tape_row(self._replace(layout="time_major", batch_sizes=None), int(x.shape[-1]), op, name)
        return empty(x, (math.prod(x.shape[:-1]) * row,))

    def launch(self, op: str, x: Tensor, tensors: dict[str, Tensor | None]) -> None:
        if is_fake(x):
            return
        steps, batch = self.steps_and_batch(x)
        dense = {name: _dense(tensor) for name, tensor in tensors.items() if tensor is not None}
        Job(None, op, {**dense}, self.settings(x.shape[-1], steps, batch)).run()

    def settings(self, width: int, steps: int, batch: int) -> dict[str, Any]:
        return self._asdict() | {"weight_layout": "pytorch", "input": width, "steps": steps, "batch": batch}


_NETWORK = "str cell, int hidden, int projection, int layers, bool bidirectional, bool bias, str layout, int[]? sizes"


@functools.cache
def _tape_row(network: Network, width: int, op: str, name: str) -> int:
    return Plan.output_shape(request(op, [("x", "fp32", (), (), 0)], network.settings(width, 1, 1)), name)[0]


def _dense(tensor: Tensor) -> Tensor:
    """The kernels take packed tensors at multiples of 16 bytes, as every new one is."""
    fits = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if fits else tensor.clone(memory_format=torch.contiguous_format)


@op(
    f"(Tensor x, Tensor? hx, Tensor? cx, Tensor[] weights, bool training, {_NETWORK})"
    " -> (Tensor, Tensor, Tensor?, Tensor?)"
)
def rnn(
    x: Tensor, hx: Tensor | None, cx: Tensor | None, weights: Sequence[Tensor], training: bool, *settings: Any
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    network = Network(*settings)
    y = empty(x, (*x.shape[:-1], network.directions * (network.projection or network.hidden)))
    hy, cy = network.new_states(x)
    name = "rnn.training" if training else "rnn.inference"
    reserve = network.new_tape(x, name, "reserve") if training else None
    tensors = {"x": x, "hx": hx, "cx": cx, "y": y, "hy": hy, "cy": cy, "reserve": reserve}
    network.launch(name, x, tensors | dict(zip(network.weight_names(), weights, strict=True)))
    return y, hy, cy, reserve


@op(
    f"(Tensor dy, Tensor? dhy, Tensor? dcy, Tensor x, Tensor reserve, Tensor[] weights, bool frozen, {_NETWORK})"
    " -> (Tensor, Tensor, Tensor?, Tensor[])",
    differentiable=False,
)
def _rnn_backward(
    dy: Tensor,
    dhy: Tensor | None,
    dcy: Tensor | None,
    x: Tensor,
    reserve: Tensor,
    weights: Sequence[Tensor],
    frozen: bool,
    *settings: Any,
) -> tuple[Tensor, Tensor, Tensor | None, list[Tensor]]:
    network = Network(*settings)
    names, dx, (dhx, dcx) = network.weight_names(), empty(x, x.shape), network.new_states(x)
    tape = {"reserve": reserve, "deltas": network.new_tape(x, "rnn.backward_data", "deltas")}
    tensors = {"dy": dy, "dhy": dhy, "dcy": dcy, "dx": dx, "dhx": dhx, "dcx": dcx}
    network.launch("rnn.backward_data", x, tensors | tape | dict(zip(names, weights, strict=True)))
    if frozen:
        return dx, dhx, dcx, []
    gradients = {f"d{name}": empty(weight, weight.shape) for name, weight in zip(names, weights, strict=True)}
    network.launch("rnn.backward_weights", x, {"x": x, **tape, **gradients})
    return dx, dhx, dcx, list(gradients.values())


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, _, _, weights, _, *ctx.settings = inputs
    ctx.save_for_backward(x, output[3], *weights)
    ctx.mark_non_differentiable(output[3])
    ctx.set_materialize_grads(False)
    ctx.shape = output[0].shape


def _gradients(ctx: Any, dy: Tensor | None, dhy: Tensor | None, dcy: Tensor | None, _: None) -> tuple[Any, ...]:
    (x, reserve, *weights), wanted = ctx.saved_tensors, ctx.needs_input_grad
    dy = x.new_zeros(ctx.shape) if dy is None else dy
    dx, dhx, dcx, dweights = _rnn_backward(dy, dhy, dcy, x, reserve, weights, not any(wanted[3]), *ctx.settings)
    return dx, dhx if wanted[1] else None, dcx if wanted[2] else None, dweights or [None] * len(weights)


rnn.differentiate(_save, _gradients)
