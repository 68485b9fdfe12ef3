"""Tensors without their data, and the layouts that PyTorch gives its results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

Shape = tuple[int, ...]
# Axes from the slowest in memory to the fastest.
Order = Sequence[int]


@dataclass(frozen=True, slots=True)
class Operand:
    """An argument or an allocation of a recipe, or a view of one."""

    slot: int
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    # In bytes from the slot's address.
    offset: int = 0
    # The address modulo 16.
    misalignment: int = 0
    # An argument itself, for questions to PyTorch. Its data must not be read, since later calls bring other data.
    tensor: Tensor | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> Order:
        """Its axes by falling stride. A broadcast axis keeps its place."""
        moving = [axis for axis, stride in enumerate(self.strides) if stride]
        by_stride = iter(sorted(moving, key=lambda axis: (-self.strides[axis], -self.shape[axis])))
        return [next(by_stride) if stride else axis for axis, stride in enumerate(self.strides)]

    @property
    def suggested_order(self) -> Order:
        """That of `Tensor.suggest_memory_format` in C++, which most of PyTorch's kernels give their results."""
        if self.rank not in (4, 5):
            return row_major(self.rank)
        order = channels_last(self.rank)
        least = self.strides[1]
        for axis in reversed(order):
            # With one channel and one pixel, both formats may have the same strides.
            if self.strides[axis] < max(least, 1) or (axis == 0 and least == self.strides[1]):
                return row_major(self.rank)
            least = self.strides[axis] * self.shape[axis]
        return order

    def is_packed(self, order: Order) -> bool:
        expected = packed_strides(self.shape, order)
        return all(self.shape[axis] == 1 or self.strides[axis] == expected[axis] for axis in order)

    def unsqueezed(self) -> "Operand":
        """With a leading axis of length 1."""
        return replace(self, shape=(1, *self.shape), strides=(self.numel, *self.strides))

    def viewed(self, shape: Sequence[int]) -> "Operand":
        """With another shape. It must be packed in row-major order."""
        assert self.is_packed(row_major(self.rank)) and math.prod(shape) == self.numel
        return replace(self, shape=tuple(shape), strides=packed_strides(shape, row_major(len(shape))))


def row_major(rank: int) -> Order:
    return range(rank)


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def packed_strides(shape: Sequence[int], order: Order) -> Shape:
    strides = [0] * len(shape)
    stride = 1
    for axis in reversed(order):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return tuple(strides)
