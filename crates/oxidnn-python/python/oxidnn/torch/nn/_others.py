"""Linear layers, softmax, gated linear units, dropout and the CTC loss."""

from torch import Tensor, nn

from .. import functional
from .._strict import Layer

__all__ = ["CTCLoss", "Dropout", "GLU", "Linear", "LogSoftmax", "Softmax"]


class Linear(Layer, nn.Linear):
    """`torch.nn.Linear`."""


class Softmax(Layer, nn.Softmax):
    """`torch.nn.Softmax`."""


class LogSoftmax(Layer, nn.LogSoftmax):
    """`torch.nn.LogSoftmax`."""


class GLU(Layer, nn.GLU):
    """`torch.nn.GLU`."""


class CTCLoss(Layer, nn.CTCLoss):
    """`torch.nn.CTCLoss`."""


class Dropout(Layer, nn.Dropout):
    """`torch.nn.Dropout`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout(input, self.p, self.training, self.inplace)
