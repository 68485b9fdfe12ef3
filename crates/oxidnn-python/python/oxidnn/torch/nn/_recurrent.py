"""Recurrent layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..._errors import ArgumentError
from .. import functional
from .._layer import Layer
from .._op import autocast_type, cast, check_tensors, needs_gradient
from .._rnn import Network, rnn

__all__ = ["GRU", "LSTM", "RNN"]

_CELLS = {"RNN_TANH": "tanh", "RNN_RELU": "relu", "LSTM": "lstm", "GRU": "gru"}


class _Recurrent(Layer, nn.RNNBase):
    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read each parameter where it lies."""

    def forward(self, input: Any, hx: Any = None) -> Any:
        # By name, so that parametrisations and replaced parameters count.
        weights = [getattr(self, name) for name in self._flat_weights_names]
        states = [] if hx is None else list(hx) if self.mode == "LSTM" else [hx]
        if isinstance(input, PackedSequence):
            x, sizes, order, inverse = input
            self._check(x, states, 2, [int(sizes[0])])
            states = states if order is None else [state.index_select(1, order) for state in states]
            y, states = self._run(x, states, weights, "packed", tuple(sizes.tolist()))
            y = PackedSequence(y, sizes, order, inverse)
            states = states if inverse is None else [state.index_select(1, inverse) for state in states]
        elif isinstance(input, Tensor) and input.dim() == 2:
            self._check(input, states, 2, [])
            y, states = self._run(input.unsqueeze(1), [state.unsqueeze(1) for state in states], weights, "time_major")
            y, states = y.squeeze(1), [state.squeeze(1) for state in states]
        else:
            check_tensors((input,))
            self._check(input, states, 3, input.shape[:1] if self.batch_first else input.shape[1:2])
            y, states = self._run(input, states, weights, "batch_major" if self.batch_first else "time_major")
        return y, tuple(states) if self.mode == "LSTM" else states[0]

    def _check(self, x: Tensor, states: list[Tensor], rank: int, batch: Sequence[int]) -> None:
        check_tensors(states)
        if x.dim() != rank or x.shape[-1] != self.input_size:
            expected = f"2D or 3D, with input_size {self.input_size} last"
            raise ArgumentError(f"Expected the input to be {expected}, got one of size {list(x.shape)}")
        widths = [self.proj_size or self.hidden_size, self.hidden_size][: 2 if self.mode == "LSTM" else 1]
        expected_sizes = [(self.num_layers * (2 if self.bidirectional else 1), *batch, width) for width in widths]
        sizes = [tuple(state.shape) for state in states]
        if states and sizes != expected_sizes:
            raise ArgumentError(f"Expected hidden states of the sizes {expected_sizes}, got {sizes}")

    def _run(
        self, x: Tensor, states: list[Tensor], weights: list[Tensor], layout: str, sizes: tuple[int, ...] | None = None
    ) -> tuple[Any, list[Tensor]]:
        dtype = autocast_type(x)
        (x,), states, weights = cast(dtype, x), list(cast(dtype, *states)), list(cast(dtype, *weights))
        shape = (self.hidden_size, self.proj_size, self.num_layers, bool(self.bidirectional), bool(self.bias))
        network = Network(_CELLS[self.mode], *shape, layout, sizes)
        if network.steps_and_batch(x)[0] == 0:
            raise ArgumentError("Expected sequence length to be larger than 0 in RNN")
        if not self.training or self.dropout == 0:
            return _stack(x, states, weights, network)

        # A layer at a time, so that the masks come from `dropout`, whose seed lies on the device.
        finals, count, directions = [], len(weights) // self.num_layers, network.directions
        for layer in range(self.num_layers):
            initial = [state[layer * directions : (layer + 1) * directions] for state in states]
            x = functional.dropout(x, self.dropout) if layer else x
            x, final = _stack(x, initial, weights[layer * count : (layer + 1) * count], network._replace(layers=1))
            finals.append(final)
        return x, [torch.cat(parts) for parts in zip(*finals, strict=True)]


def _stack(x: Tensor, states: list[Tensor], weights: list[Tensor], network: Network) -> tuple[Tensor, list[Tensor]]:
    hx, cx = [*states, None, None][:2]
    y, hy, cy, _ = rnn(x, hx, cx, weights, needs_gradient(x, *states, *weights), *network)
    return y, [hy] if cy is None else [hy, cy]


class RNN(_Recurrent, nn.RNN):
    """`torch.nn.RNN`."""


class LSTM(_Recurrent, nn.LSTM):
    """`torch.nn.LSTM`."""


class GRU(_Recurrent, nn.GRU):
    """`torch.nn.GRU`."""
