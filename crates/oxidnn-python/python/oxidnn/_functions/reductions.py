"""Reductions. As in NumPy, no `axis` means all axes, and `keepdims` leaves the reduced ones with the length 1."""

from typing import Literal

from .._dlpack import ArrayT, SupportsDLPack, imported, shape_of
from .._errors import ArgumentError, checked_axis
from .._run import Like, PerAxis, Tensors, launch, per_axis

__all__ = ["argmax", "argmin", "kth_value", "reduce"]

Reduction = Literal["sum", "product", "min", "max", "max_abs", "mean", "norm1", "norm2"]


def reduce(
    x: ArrayT, op: Reduction, axis: PerAxis | None = None, *, keepdims: bool = False, ignore_nan: bool = False
) -> ArrayT:
    """Reduces `x` over one axis, several or all. It also takes float64."""
    axes = _axes(x, axis)
    results = launch("reduce", {"x": x}, op=op, axes=axes, nans=_nan_mode(ignore_nan))
    return imported(results["y"].squeeze(() if keepdims else axes), x)


def argmax(x: ArrayT, axis: PerAxis | None = None, *, keepdims: bool = False, ignore_nan: bool = False) -> ArrayT:
    """The row-major place of the first largest element among the reduced axes, as int64."""
    return _place(x, "max", axis, keepdims, ignore_nan)


def argmin(x: ArrayT, axis: PerAxis | None = None, *, keepdims: bool = False, ignore_nan: bool = False) -> ArrayT:
    """The same for the smallest."""
    return _place(x, "min", axis, keepdims, ignore_nan)


def kth_value(x: ArrayT, k: int, axis: int = -1, *, keepdims: bool = False) -> tuple[ArrayT, ArrayT]:
    """The `k`-th smallest element along an axis, counted from 1, and the first place that holds it."""
    axis = checked_axis(axis, len(shape_of("x", x)))
    results = launch("kthvalue", {"x": x}, axis=axis, k=k)
    dropped = () if keepdims else (axis,)
    return imported(results["y"].squeeze(dropped), x), imported(results["indices"].squeeze(dropped), x)


def _place(x: ArrayT, op: str, axis: PerAxis | None, keepdims: bool, ignore_nan: bool) -> ArrayT:
    axes = _axes(x, axis)
    shape = [1 if index in axes else length for index, length in enumerate(shape_of("x", x))]
    tensors: Tensors = {"x": x, "indices": Like(shape, "int64")}
    results = launch("reduce", tensors, op=op, axes=axes, nans=_nan_mode(ignore_nan), indices_only=True)
    return imported(results["indices"].squeeze(() if keepdims else axes), x)


def _axes(x: SupportsDLPack, axis: PerAxis | None) -> list[int]:
    rank = len(shape_of("x", x))
    axes = list(range(rank)) if axis is None else sorted(checked_axis(it, rank) for it in per_axis(axis))
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"each axis must be given once, got {axis}")
    return axes


def _nan_mode(ignore_nan: bool) -> str:
    return "ignore" if ignore_nan else "propagate"
