"""Softmax, gated linear units, dropout and the CTC loss."""

from torch import Tensor, nn

from .. import functional
from ._layer import Layer


class Softmax(Layer, nn.Softmax):
    """`torch.nn.Softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.softmax(input, self.dim, _stacklevel=5)


class LogSoftmax(Layer, nn.LogSoftmax):
    """`torch.nn.LogSoftmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.log_softmax(input, self.dim, _stacklevel=5)


class GLU(Layer, nn.GLU):
    """`torch.nn.GLU`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.glu(input, self.dim)


class Dropout(Layer, nn.Dropout):
    """`torch.nn.Dropout`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout(input, self.p, self.training, self.inplace)


class CTCLoss(Layer, nn.CTCLoss):
    """`torch.nn.CTCLoss`."""

    def forward(self, log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor) -> Tensor:
        settings = (self.blank, self.reduction, self.zero_infinity)
        return functional.ctc_loss(log_probs, targets, input_lengths, target_lengths, *settings)
