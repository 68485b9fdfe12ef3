"""Dropout and the CTC loss."""

from torch import Tensor, nn

from .. import functional
from .._activations import *  # noqa: F403 (stored pickles of converted models name these classes here)
from .._layer import Layer

__all__ = ["CTCLoss", "Dropout"]


class Dropout(Layer, nn.Dropout):
    """`torch.nn.Dropout`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout(input, self.p, self.training, self.inplace)


class CTCLoss(Layer, nn.CTCLoss):
    """`torch.nn.CTCLoss`."""

    def forward(self, log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor) -> Tensor:
        settings = (self.blank, self.reduction, self.zero_infinity)
        return functional.ctc_loss(log_probs, targets, input_lengths, target_lengths, *settings)
