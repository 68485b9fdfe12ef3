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


@functools.lru_cache(maxsize=8192)
def plan_for(
    op: str,
    device: str,
    threads: int | None,
    tune: Callable[[], bool] | None,
    tensors: tuple[Described, ...],
    /,
    **settings: Hashable,
) -> _native.Plan:
    """The plan for an op of `ops.rs`. `tune` is only asked if the plan is new."""
    return _native.Plan(_device(device, threads), op, tensors, dict(settings), tune is not None and tune())
