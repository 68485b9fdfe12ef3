"""Devices and plans, each made once."""

import contextlib
import ctypes
import functools
import glob
import os
import sys
from collections.abc import Callable, Hashable

from . import _native
from ._request import Described, request

# An integer and its slot in a tuple.
_ITEM_BYTES = 40

CACHE = _native.PlanCache()


@functools.cache
def load_nvrtc() -> None:
    """Loads pip's NVRTC, so that the library finds it by name even if this environment is not activated."""
    if os.environ.get("OXIDNN_NVRTC"):
        return
    pattern = "bin/**/nvrtc*.dll" if sys.platform == "win32" else "lib/libnvrtc*.so.*"
    for folder in sys.path:
        # The built-ins sort first, as they must be loaded.
        for library in sorted(glob.glob(f"{glob.escape(folder or '.')}/nvidia/*/{pattern}", recursive=True)):
            if ".alt." not in library and os.path.isabs(library):
                with contextlib.suppress(OSError):
                    ctypes.CDLL(library)


@functools.cache
def _device(name: str, threads: tuple[int, int] | None, reserved_sms: int) -> _native.Device:
    if name != "cpu" and not name.startswith("hip"):
        load_nvrtc()
    return _native.Device(name, threads, reserved_sms)


@functools.lru_cache(maxsize=1024)
def estimate_us(op: str, device: str, tensors: tuple[Described, ...], /, **settings: Hashable) -> float:
    """What the library's cost model expects of a `request`. Nothing is compiled."""
    return _native.Plan.estimate(_device(device, None, 0), request(op, tensors, settings))


def _workspace_limit(avoids_workspace: bool) -> int:
    return 0 if avoids_workspace else sys.maxsize


def missing_kernels(
    op: str, device: str, tensors: tuple[Described, ...], avoids_workspace: bool, /, **settings: Hashable
) -> _native.MissingKernels | None:
    """What `plan_for` would have to compile, untuned."""
    asked = request(op, tensors, settings)
    return _native.MissingKernels.of(_device(device, None, 0), asked, _workspace_limit(avoids_workspace))


def plan_for(
    op: str,
    device: str,
    threads: tuple[int, int] | None,
    tune: Callable[[], bool] | None,
    tensors: tuple[Described, ...],
    avoids_workspace: bool = False,
    reserved_sms: int = 0,
    /,
    **settings: Hashable,
) -> _native.Plan:
    """The plan for a `request`. `tune` is only asked if the plan is new.

    `threads` and `reserved_sms` are as in `_native.Device`.
    """
    key = (op, device, threads, tune, tensors, avoids_workspace, reserved_sms, *settings.items())
    plan: _native.Plan | None = CACHE.get(key)
    if plan is None:
        options = (tune is not None and tune(), _workspace_limit(avoids_workspace))
        plan = _native.Plan(_device(device, threads, reserved_sms), request(op, tensors, settings), *options)
        # A recurrent layer's key holds the batch size of every step.
        items = sum(len(value) for value in settings.values() if isinstance(value, tuple))
        CACHE.insert(key, plan, plan.host_bytes + _ITEM_BYTES * items)
    return plan
