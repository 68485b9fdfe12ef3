"""Calling PyTorch's own functions so that they run on oxidnn or raise."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from .. import _native
from .._errors import ArgumentError
from . import _dispatch

P = ParamSpec("P")
T = TypeVar("T")


class _Strict:
    """The scope of `oxidnn.torch.functional`, which holds our kernels in the dispatcher from its first call on."""

    @functools.cached_property
    def scope(self) -> _native.Scope:
        _dispatch.hold(self)
        return _native.Scope(strict=True)


_STRICT = _Strict()


def call_strictly(function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    if torch.compiler.is_compiling():
        return function(*arguments, **keywords)
    try:
        result: T = _STRICT.scope.call(function, arguments, keywords)
    except (RuntimeError, ValueError) as error:
        if type(error) in (RuntimeError, ValueError):
            raise ArgumentError(str(error)) from error
        raise
    return result


def strict(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function, assigned=("__name__", "__qualname__", "__annotations__"))
    def on_oxidnn(*arguments: P.args, **keywords: P.kwargs) -> T:
        return call_strictly(function, *arguments, **keywords)

    on_oxidnn.__doc__ = f"`torch.nn.functional.{function.__name__}`."
    on_oxidnn.__module__ = "oxidnn.torch.functional"
    return on_oxidnn


class Layer(torch.nn.Module):
    """Comes before one of PyTorch's modules among a class's bases, and runs its `forward` on oxidnn."""

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return call_strictly(super().forward, *arguments, **keywords)
