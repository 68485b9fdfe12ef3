"""Stacks of recurrent layers, on PyTorch's own parameters."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._native import Plan
from ..._request import request
from .._gradient import Passes, Tensors
from .._kernels import Call, Function, composite, standalone
from .._operand import Operand
from .._script import FLOATS, LeftToPyTorch, Policy, Results, Script, refuse

_CELLS = {"lstm": "lstm", "gru": "gru", "rnn_tanh": "tanh", "rnn_relu": "relu"}


class _Network(NamedTuple):
    """The fields are the op's settings."""

    cell: str
    hidden: int
    projection: int
    layers: int
    bidirectional: bool
    bias: bool
    # Each step's sequences if they are packed. Otherwise the steps are the first axis.
    batch_sizes: tuple[int, ...] | None

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    def weight_names(self) -> list[str]:
        """In the order of ATen's list."""
        stems = ["weight_ih", "weight_hh"] + ["bias_ih", "bias_hh"] * self.bias + ["weight_hr"] * bool(self.projection)
        suffixes = ["", "_reverse"][: self.directions]
        return [f"{stem}_l{layer}{suffix}" for layer in range(self.layers) for suffix in suffixes for stem in stems]

    def settings(self, shape: Sequence[int]) -> dict[str, Hashable]:
        """For an input of this shape."""
        steps, batch = (len(self.batch_sizes), self.batch_sizes[0]) if self.batch_sizes else shape[:2]
        sequences = {"layout": "packed" if self.batch_sizes else "time_major", "steps": steps, "batch": batch}
        return self._asdict() | sequences | {"weight_layout": "pytorch", "input": shape[-1]}

    def tape_shape(self, x: Operand, op: str, name: str) -> list[int]:
        """That of `reserve` or `deltas`."""
        return Plan.output_shape(request(op, [("x", FLOATS[x.dtype], (), (), 0)], self.settings(x.shape)), name)

    def run(self, script: Script, op: str, x: Operand, tensors: dict[str, Operand | None]) -> None:
        dense = {name: _dense(script, it) for name, it in tensors.items() if it}
        script.run(op, {**dense}, (), **self.settings(x.shape))


def _dense(script: Script, x: Operand) -> Operand:
    """The kernels take packed tensors at multiples of 16 bytes, as every new one is."""
    return script.copy(x, script.temporary(x.shape, x.dtype)) if x.misalignment else script.packed(x)


def _forward(
    script: Script, x: Operand, network: _Network, training: bool, hx: Operand, cx: Operand | None, *weights: Operand
) -> Results:
    op = "rnn.training" if training else "rnn.inference"
    y = script.result((*x.shape[:-1], network.directions * (network.projection or network.hidden)), x.dtype)
    hy, cy = (state and script.result(state.shape, x.dtype) for state in (hx, cx))
    reserve = script.result(network.tape_shape(x, op, "reserve"), x.dtype) if training else None
    tensors = {"x": x, "hx": hx, "cx": cx, "y": y, "hy": hy, "cy": cy, "reserve": reserve}
    network.run(script, op, x, tensors | dict(zip(network.weight_names(), weights, strict=True)))
    return y, hy, cy, reserve


def _backward(
    script: Script,
    x: Operand,
    network: _Network,
    is_frozen: bool,
    reserve: Operand,
    dy: Operand,
    dhy: Operand,
    dcy: Operand | None,
    *weights: Operand,
) -> Results:
    named = dict(zip(network.weight_names(), weights, strict=True))
    dx, dhx, dcx = (like and script.result(like.shape, x.dtype) for like in (x, dhy, dcy))
    deltas = script.temporary(network.tape_shape(x, "rnn.backward_data", "deltas"), x.dtype)
    tape = {"reserve": reserve, "deltas": deltas}
    tensors = {"dy": dy, "dhy": dhy, "dcy": dcy, "dx": dx, "dhx": dhx, "dcx": dcx}
    network.run(script, "rnn.backward_data", x, tensors | tape | named)
    if is_frozen:
        return dx, dhx, dcx, *[None] * len(weights)
    gradients = {f"d{name}": script.result(weight.shape, x.dtype) for name, weight in named.items()}
    network.run(script, "rnn.backward_weights", x, {"x": x, **tape, **gradients})
    return dx, dhx, dcx, *gradients.values()


_run_forward = standalone("rnn", _forward)
_run_backward = standalone("rnn_backward", _backward)


def _stack(original: Function, network: _Network, x: Tensor, states: Tensors, weights: Tensors) -> Tensors:
    """The output and the last states of layers with no dropout between them."""
    count = len(states)

    def forward(needs_gradient: bool, inputs: Tensors) -> tuple[Tensors, Tensors]:
        *outputs, reserve = _run_forward(inputs[0], network, needs_gradient, *inputs[1:])
        return outputs[: 1 + count], [reserve]

    def backward(inputs: Tensors, saved: Tensors, gradients: Tensors, wanted: Sequence[bool]) -> Tensors:
        is_frozen = not any(wanted[3:])
        found: Tensors = _run_backward(inputs[0], network, is_frozen, *saved, *[*gradients, None][:3], *inputs[3:])
        return found

    def reference(inputs: Tensors) -> Tensors:
        x, hx, cx, *weights = inputs
        arguments = [hx if cx is None else [hx, cx], weights, network.bias, network.layers, 0.0, True]
        if network.batch_sizes:
            found: Tensors = original(x, torch.tensor(network.batch_sizes), *arguments, network.bidirectional)
        else:
            found = original(x, *arguments, network.bidirectional, False)
        return found

    return Passes(forward, backward, reference).apply(x, *[*states, None][:2], *weights)


def _autocast(call: Call, x: Tensor, tensors: Tensors) -> Tensors:
    """PyTorch's result type under autocast depends on the library that it would choose, except in one case."""
    if not torch.is_autocast_enabled(x.device.type):
        return tensors
    dtype = torch.get_autocast_dtype(x.device.type)
    if call.policy is Policy.DECLINE and not (x.is_cuda and dtype is torch.float16):
        raise LeftToPyTorch("under autocast, oxidnn takes recurrent layers only in float16 on a GPU")
    return [it if it.dtype is torch.float64 else it.to(dtype) for it in tensors]


def _layers(
    cell: str,
    call: Call,
    x: Tensor,
    batch_sizes: Tensor | None,
    hx: Tensor | list[Tensor],
    weights: Tensors,
    bias: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> Tensors:
    if x.is_cuda and not torch.backends.cudnn.enabled and call.policy is Policy.DECLINE:
        raise LeftToPyTorch("cuDNN is switched off, which asks for PyTorch's own cells")
    states: Tensors = hx if isinstance(hx, list) else [hx]
    if x.dim() != (3 if batch_sizes is None else 2) or len(states) != 1 + (cell == "lstm") or layers < 1:
        refuse(f"the input, the states or the layers do not suit the op: got an input of size {list(x.shape)}")
    hidden, width = states[-1].shape[-1], states[0].shape[-1]
    sizes = None if batch_sizes is None else tuple(batch_sizes.tolist())
    network = _Network(cell, hidden, 0 if width == hidden else width, layers, bidirectional, bias, sizes)
    if len(weights) != len(network.weight_names()):
        refuse(f"these layers have {len(network.weight_names())} weights and biases, got {len(weights)}")
    (x,), states, weights = (_autocast(call, x, tensors) for tensors in ([x], states, weights))
    if not training or dropout == 0:
        return tuple(_stack(call.original, network, x, states, weights))

    # A layer at a time, so that the masks come from PyTorch's generator.
    finals = []
    for layer in range(layers):
        initial = [state.chunk(layers)[layer] for state in states]
        own_weights = weights[layer * len(weights) // layers : (layer + 1) * len(weights) // layers]
        x = torch.dropout(x, dropout, True) if layer else x
        x, *final = _stack(call.original, network._replace(layers=1), x, initial, own_weights)
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))


def _padded_layers(cell: str, call: Call, x: Tensor, *arguments: Any) -> Tensors:
    *settings, batch_first = arguments
    y, *states = _layers(cell, call, x.transpose(0, 1) if batch_first else x, None, *settings)
    return y.transpose(0, 1) if batch_first else y, *states


for _op, _cell in _CELLS.items():
    composite(f"{_op}.input")(functools.partial(_padded_layers, _cell))
    composite(f"{_op}.data")(functools.partial(_layers, _cell))
