"""The global settings that choose a plan, and PyTorch's devices and threads."""

import ctypes
import functools
import os
from pathlib import Path
from typing import Any

import torch

_CUDNN: Any = torch.backends.cudnn
_is_winograd_allowed = False


def allow_winograd(allow: bool = True) -> None:
    """Lets 3x3 convolutions on the CPU use Winograd's method, in the whole process. It is off at first.

    The method is two to three times as fast, but zeros do not come out exact and a NaN spreads to the outputs around
    it.
    """
    global _is_winograd_allowed
    _is_winograd_allowed = bool(allow)


def is_winograd_allowed() -> bool:
    return _is_winograd_allowed


def is_tf32_allowed() -> bool:
    return bool(_CUDNN.conv.fp32_precision == "tf32")


def is_tf32_allowed_in_products() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def is_benchmarking() -> bool:
    return bool(_CUDNN.benchmark)


def is_deterministic() -> bool:
    return bool(_CUDNN.deterministic or torch.are_deterministic_algorithms_enabled())


def has_process_group() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def device_name(device: torch.device) -> str:
    """oxidnn's name for it. A ROCm build of PyTorch calls AMD's GPUs `cuda`."""
    return f"hip:{device.index}" if device.type == "cuda" and torch.version.hip else str(device)


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@functools.cache
def tuner(device: torch.device) -> functools.partial[bool]:
    """The `tune` of `plan_for`. It is part of a plan's key, so each device has one."""
    return functools.partial(_prepare_to_tune, device)


def _prepare_to_tune(device: torch.device) -> bool:
    """Timing needs an idle GPU, and cannot be part of a graph."""
    if is_capturing(device):
        return False
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return True


def lent_threads(count: int) -> tuple[int, int] | None:
    """PyTorch's threads as `_native.Device` takes them, unless the user has asked for a pool of ours."""
    return None if os.environ.get("OXIDNN_NUM_THREADS") else (count, _parallel_for())


@functools.cache
def _parallel_for() -> int:
    libraries = Path(torch.__file__).with_name("lib").glob("*torch_cpu.*")
    library = next(path for path in libraries if path.suffix in (".so", ".dylib", ".dll"))
    return ctypes.cast(ctypes.CDLL(str(library)).torch_parallel_for, ctypes.c_void_p).value or 0
