"""Pooling. By default a window moves by its own size, and `padding_after` is the same as `padding`."""

from typing import Any

from .._dlpack import ArrayT, adopt, imported
from .._native import Plan
from .._request import request
from .._run import Like, PerAxis, evaluate, launch, per_axis

__all__ = ["adaptive_avg_pool", "adaptive_max_pool", "avg_pool", "max_pool", "max_pool_with_indices"]


def _window(
    window: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    padding_after: PerAxis | None = None,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> dict[str, Any]:
    return {
        "size": per_axis(window),
        "stride": per_axis(window if stride is None else stride),
        "padding": per_axis(padding),
        "padding_after": per_axis(padding if padding_after is None else padding_after),
        "dilation": per_axis(dilation),
        "ceil_mode": ceil_mode,
    }


def max_pool(
    x: ArrayT,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    padding_after: PerAxis | None = None,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> ArrayT:
    """The largest element of each window. By default a window moves by its own size."""
    settings = _window(window, stride, padding, padding_after, dilation, ceil_mode)
    return evaluate("pool.forward", x, {"x": x}, mode="max", **settings)


def max_pool_with_indices(x: ArrayT, window: PerAxis, **options: Any) -> tuple[ArrayT, ArrayT]:
    """`max_pool` with the same options, and each maximum's row-major place in its channel, as int64."""
    settings = {"mode": "max", **_window(window, **options)}
    shape = Plan.output_shape(request("pool.forward", [("x", *adopt("x", x).description)], settings), "y")
    results = launch("pool.forward", {"x": x, "indices": Like(shape, "int64")}, index_mode="image", **settings)
    return imported(results["y"], x), imported(results["indices"], x)


def avg_pool(
    x: ArrayT,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    padding_after: PerAxis | None = None,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_padding: bool = True,
) -> ArrayT:
    """The mean of each window, with the padding counted as zeros or left out."""
    settings = _window(window, stride, padding, padding_after, dilation, ceil_mode)
    return evaluate("pool.forward", x, {"x": x}, mode="avg_in" if count_padding else "avg", **settings)


def adaptive_max_pool(x: ArrayT, size: PerAxis) -> ArrayT:
    """The largest element of each of `size` windows that cover an axis. A size of 1 pools globally."""
    return evaluate("pool.forward", x, {"x": x}, mode="max", adaptive=True, **_window(size))


def adaptive_avg_pool(x: ArrayT, size: PerAxis) -> ArrayT:
    """The mean of each of those windows."""
    return evaluate("pool.forward", x, {"x": x}, mode="avg", adaptive=True, **_window(size))
