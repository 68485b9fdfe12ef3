"""Putting our kernels into PyTorch's dispatcher, and taking them out again."""

import functools
import threading
import warnings
from collections.abc import Iterator
from types import TracebackType
from typing import Any
from weakref import WeakSet

import torch

from .. import _native
from . import (
    _ops,  # noqa: F401 (it fills the tables)
    _private,
)
from ._kernels import OVERRIDES, Function, Override, overload_of

_LOCK = threading.RLock()
_library: torch.library.Library | None = None
# Besides `enable`, these need the kernels for as long as they live.
_holders: WeakSet[object] = WeakSet()
# Another thread may still be inside a kernel that has just been taken out, and these keep it alive.
_last_kernels: list[object] = []
# Those of our ops that this release of PyTorch has.
_registered_ops: set[str] = set()


def hold(holder: object) -> None:
    """Keeps our kernels in the dispatcher for `holder`. They hand every call that is in no scope on to PyTorch."""
    _holders.add(holder)
    update()


def update() -> None:
    """Puts the kernels in if anything needs them, and takes them out if nothing does."""
    global _library
    with _LOCK:
        is_needed = bool(_holders) or _native.Scope.is_process_enabled()
        if is_needed == (_library is not None):
            return
        _library = _register() if is_needed else None
        # The compiler remembers which keys have kernels. Sent to one of ours that has gone, it would drop the gradient.
        for op in _registered_ops:
            _private.forget_dispatch(overload_of(op))


def _register() -> Any:
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    kernels = [(override.op, *entry) for override in OVERRIDES for entry in _entries(override)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op, key, kernel in kernels:
            library.impl(op, kernel, key, with_keyset=key == "BackendSelect", allow_override=True)
    _last_kernels[:] = [torch.library.get_kernel(f"aten::{op}", key) for op, key, _ in kernels]
    _registered_ops.update(op for op, _, _ in kernels)
    return library


def _entries(override: Override) -> Iterator[tuple[str, Function]]:
    """Each dispatch key that the op's kernel goes under, and that kernel."""
    backends = [device.upper() for device in override.devices]
    originals = {backend: original for backend in backends if (original := _original(override.op, backend))}
    kernels = {backend: override.make_kernel(original) for backend, original in originals.items()}
    if not override.is_composite:
        yield from kernels.items()
    elif kernels:
        yield from ((f"Autograd{backend}", kernel) for backend, kernel in kernels.items())
        # Inference mode skips those keys. Under a back end's own, tracers would no longer take the op apart.
        yield "BackendSelect", _native.Untraced(functools.partial(_select_backend, overload_of(override.op), kernels))


def _select_backend(op: Any, kernels: dict[str, Function], keys: Any, *arguments: Any, **keywords: Any) -> Any:
    keys = keys.remove(torch.DispatchKey.BackendSelect)
    kernel = kernels.get(keys.highestPriorityTypeId().name) or _private.python_decomposition(op)
    return kernel(*arguments, **keywords) if kernel else op.redispatch(keys, *arguments, **keywords)


def _original(op: str, backend: str) -> Function | None:
    """PyTorch's kernel, if this release has the op for this back end."""
    try:
        kernel = torch.library.get_kernel(f"aten::{op}", backend)
    except RuntimeError:
        return None
    return functools.partial(kernel.call_boxed, torch.DispatchKeySet(getattr(torch.DispatchKey, backend)))


def _set_enabled(is_enabled: bool) -> bool:
    was_enabled = _native.Scope.enable_process(is_enabled)
    update()
    return was_enabled


class Enabled:
    """What `enable` returns. As a context manager, it restores the earlier state at the end of its block."""

    def __init__(self, was_enabled: bool) -> None:
        self._was_enabled = was_enabled

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        _set_enabled(self._was_enabled)


def enable() -> Enabled:
    """Runs PyTorch's own ops on oxidnn from now on, in every thread and whoever calls them.

    A call that oxidnn cannot take, or would run slower, goes on to PyTorch's kernel. `report()` counts both kinds from
    here on.
    """
    was_enabled = _set_enabled(True)
    if not was_enabled:
        _native.Scope.process().reset()
    return Enabled(was_enabled)


def disable() -> None:
    """Undoes `enable`. Converted models stay on oxidnn."""
    _set_enabled(False)
