"""Joining, indexing, padding and resizing."""

from collections.abc import Sequence
from typing import Literal

from .._dlpack import ArrayT, SupportsDLPack, shape_of
from .._errors import ArgumentError, checked_axis
from .._run import PerAxis, evaluate, per_axis

__all__ = ["concatenate", "getitem", "pad", "resize"]


def concatenate(arrays: Sequence[ArrayT], axis: int = 0) -> ArrayT:
    """Joins arrays of one type along an axis."""
    parts = {f"x{index}": array for index, array in enumerate(arrays)}
    if not parts:
        raise ArgumentError("the number of arrays to join must be at least 1, got 0")
    # A part that is None would otherwise be left out.
    rank, *_ = [len(shape_of(name, array)) for name, array in parts.items()]
    return evaluate("cat.forward", arrays[0], parts, axis=checked_axis(axis, rank))


def getitem(x: ArrayT, *key: slice | SupportsDLPack) -> ArrayT:
    """A copy of `x[key]`. Each part of the key is a slice with a positive step, or an array of int32 or int64.

    The arrays have one shape, and a negative index counts from the end.
    """
    shape = shape_of("x", x)
    if len(key) > len(shape):
        raise IndexError(f"the key must have at most {len(shape)} parts, got {len(key)}")
    tensors: dict[str, SupportsDLPack] = {"x": x}
    indexed_axes: list[int] = []
    slices = []
    for axis, part in enumerate(key):
        if isinstance(part, slice):
            start, end, step = part.indices(shape[axis])
            if step < 0:
                raise ArgumentError(f"the step of a slice must be positive, got {step}")
            slices.append((axis, start, max(start, end), step))
        else:
            tensors[f"index{len(indexed_axes)}"] = part
            indexed_axes.append(axis)
    return evaluate("getitem.forward", x, tensors, indexed_axes=indexed_axes, slices=slices)


def pad(
    x: ArrayT,
    widths: Sequence[int | tuple[int, int]],
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant",
    *,
    value: float | None = None,
) -> ArrayT:
    """Pads the last axes. `widths` has an entry for each, outermost first: one width, or those before and after.

    The modes are PyTorch's. `value`, by default 0, is what constant padding holds.
    """
    pairs = [per_axis(width) for width in widths]
    if any(len(pair) not in (1, 2) for pair in pairs):
        raise ArgumentError(f"each of the widths must be a number or a pair, got {widths}")
    before, after = [pair[0] for pair in pairs], [pair[-1] for pair in pairs]
    defaults = () if value is None else (("value", value),)
    return evaluate("pad.forward", x, {"x": x}, mode=mode, before=before, after=after, defaults=defaults)


def resize(
    x: ArrayT,
    size: PerAxis,
    mode: Literal["nearest", "nearest_exact", "linear", "linear_align_corners"] = "nearest",
) -> ArrayT:
    """Resizes the spatial axes to `size`, as PyTorch's `interpolate` does without antialiasing."""
    return evaluate("resize.forward", x, {"x": x}, mode=mode, size=per_axis(size))
