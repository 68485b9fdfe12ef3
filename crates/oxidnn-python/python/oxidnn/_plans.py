"""Devices and plans, each made once."""

import contextlib
import ctypes
import functools
import glob
import os
import sys
from collections.abc import Callable, Hashable

from . import _native

# A tensor without its data: name, type, shape, strides in elements, and its address modulo 16.
Described = tuple[str, str, tuple[int, ...], tuple[int, ...], int]
Scalars = tuple[tuple[str, float], ...]

# An integer and its slot in a tuple.
_ITEM_BYTES = 40
# What the plans in the cache of `plan_for` hold, with their keys.
_cached_bytes = 0


@functools.cache
def load_nvrtc() -> None:
    """Loads pip's NVRTC, so that the library finds it by name even if this environment is not activated."""
    if os.environ.get("OXIDNN_NVRTC"):
        return
    for folder in sys.path:
        # The built-ins sort first, as they must be loaded.
        for library in sorted(glob.glob(f"{glob.escape(folder or '.')}/nvidia/*/lib/libnvrtc*.so.*")):
            if ".alt." not in library and os.path.isabs(library):
                with contextlib.suppress(OSError):
                    ctypes.CDLL(library)


@functools.cache
def _device(name: str, threads: int | None) -> _native.Device:
    if name != "cpu":
        load_nvrtc()
    return _native.Device(name, None if os.environ.get("OXIDNN_NUM_THREADS") else threads)


@functools.cache
def plan_for(
    op: str,
    device: str,
    threads: int | None,
    tune: Callable[[], bool] | None,
    tensors: tuple[Described, ...],
    /,
    **settings: Hashable,
) -> _native.Plan:
    """The plan for an op of `ops.rs`. `tune` is only asked if the plan is new.

    The cache starts afresh when it is full. That costs little, since kernels and tuning results are kept elsewhere.
    """
    global _cached_bytes
    plan = _native.Plan(_device(device, threads), op, tensors, dict(settings), tune is not None and tune())
    # A recurrent layer's key holds the batch size of every step.
    size = plan.host_bytes + _ITEM_BYTES * sum(len(value) for value in settings.values() if isinstance(value, tuple))
    _cached_bytes += size
    if _cached_bytes > _native.PLAN_CACHE_BYTES:
        plan_for.cache_clear()
        _cached_bytes = size
    return plan
