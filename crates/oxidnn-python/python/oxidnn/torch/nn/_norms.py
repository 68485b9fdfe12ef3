"""Normalisation."""

from torch import Tensor, nn

from .. import functional
from .._batch_norm import normalise
from .._layer import Layer

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
]


class BatchNorm(Layer, nn.modules.batchnorm._BatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        return self._normalise(input)

    def _normalise(
        self, input: Tensor, residual: Tensor | None = None, activation: str | None = None, alpha: float = 0.0
    ) -> Tensor:
        self._check_input_dim(input)  # type: ignore[no-untyped-call]
        tracks = self.track_running_stats or not self.training
        mean, variance = (self.running_mean, self.running_var) if tracks else (None, None)
        settings = (self.training or mean is None, self._count_batch(), self.eps)
        return normalise(input, mean, variance, self.weight, self.bias, *settings, residual, activation, alpha)

    def _count_batch(self) -> float:
        """Returns the batch's weight in the running statistics."""
        batches = self._buffers.get("num_batches_tracked")
        if self.training and self.track_running_stats and batches is not None:
            batches.add_(1)
            if self.momentum is None:
                return 1 / float(batches)
        return self.momentum or 0.0


class _InstanceNorm(Layer, nn.modules.instancenorm._InstanceNorm):
    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        measures, tensors = self.training or not self.track_running_stats, (self.weight, self.bias)
        statistics = (self.running_mean, self.running_var)
        return functional.instance_norm(input, *statistics, *tensors, measures, self.momentum or 0.0, self.eps)


class BatchNorm1d(BatchNorm, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`."""


class BatchNorm2d(BatchNorm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`."""


class BatchNorm3d(BatchNorm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`."""


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`."""


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`."""


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`."""


class LayerNorm(Layer, nn.LayerNorm):
    """`torch.nn.LayerNorm`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Layer, nn.RMSNorm):
    """`torch.nn.RMSNorm`."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Layer, nn.GroupNorm):
    """`torch.nn.GroupNorm`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
