"""`convert`, which puts one model on oxidnn through hooks that open and close a scope."""

import copy
from collections.abc import Iterator
from typing import Any, TypeVar
from weakref import WeakSet, ref

import torch
from torch import nn

from ... import _native
from .. import _dispatch, _private

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class Conversion:
    """What the hooks of one model share. Saved models name this class and its two hooks."""

    def __init__(self) -> None:
        self.scope = _native.Scope()
        self._called: WeakSet[nn.Module] = WeakSet()
        _dispatch.hold(self)

    def __reduce__(self) -> tuple[type["Conversion"], tuple[()]]:
        """A copy of a model, or a loaded one, counts its own calls."""
        return Conversion, ()

    def enter(self, module: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling():
            is_first_call = module not in self._called
            if is_first_call:
                self._called.add(module)
            self.scope.enter(module, is_first_call)

    def leave(self, module: nn.Module, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.scope.leave(module)


class WithoutHooks:
    """A module's `__prepare_scriptable__`, since TorchScript would try to compile our hooks. Saved models name this."""

    def __init__(self, module: nn.Module) -> None:
        # With a cycle, a deleted model would keep its memory until the next collection.
        self._module = ref(module)

    def __reduce__(self) -> tuple[type["WithoutHooks"], tuple[Any]]:
        return WithoutHooks, (self._module(),)

    def __call__(self) -> nn.Module | None:
        module = self._module()
        return None if module is None else _reverted_copy(module)


def _reverted_copy(module: nn.Module) -> nn.Module:
    """It shares the parameters and the buffers."""
    if not any(map(conversion_of, module.modules())):
        return module
    twin = copy.copy(module)
    attributes = vars(twin)
    attributes.update({table: attributes[table].copy() for table in _private.HOOK_TABLES})
    children: dict[str, nn.Module | None] = attributes[_private.CHILDREN]
    attributes[_private.CHILDREN] = {name: it if it is None else _reverted_copy(it) for name, it in children.items()}
    _unhook(twin)
    return twin


def convert(model: ModuleT) -> ModuleT:
    """Makes a model run on oxidnn, backward pass included. It works in place as `model.to` does, and returns the model.

    Classes, parameters and buffers stay as they are. A call that oxidnn cannot take, or would run slower, goes on to
    PyTorch's kernel, and `report` says which and why. `revert` undoes it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, got {type(model).__name__}")
    conversion = conversion_of(model) or Conversion()
    for module in model.modules():
        _unhook(module)
    # Hooks on every layer would cost more than our kernels save the host. Those on the children serve methods such as
    # `decode` and `forward_features`, which do not pass the model's own.
    hooked: list[nn.Module] = [model, *_callable_children(model)]
    for module in dict.fromkeys(hooked):
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(conversion.enter, prepend=True)
            module.register_forward_hook(conversion.leave, always_call=True)
            if not hasattr(module, "__prepare_scriptable__"):
                vars(module)["__prepare_scriptable__"] = WithoutHooks(module)
    return model


def revert(model: ModuleT) -> ModuleT:
    """Undoes `convert`, in place, and returns the model."""
    for module in model.modules():
        _unhook(module)
    _dispatch.update()
    return model


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_container = type(child).forward is nn.Module.forward
        yield from _callable_children(child) if is_container else [child]


def _our_hooks(module: nn.Module) -> dict[int, Conversion]:
    hooks = (item for table in _private.HOOK_TABLES for item in vars(module).get(table, {}).items())
    owners = {handle: getattr(hook, "__self__", None) for handle, hook in hooks if callable(hook)}
    return {handle: owner for handle, owner in owners.items() if isinstance(owner, Conversion)}


def conversion_of(module: nn.Module) -> Conversion | None:
    return next(iter(_our_hooks(module).values()), None)


def _unhook(module: nn.Module) -> None:
    """The hooks are found by what they are, since copies of a model have no handles."""
    for handle in _our_hooks(module):
        for table in _private.HOOK_TABLES:
            vars(module)[table].pop(handle, None)
    if isinstance(vars(module).get("__prepare_scriptable__"), WithoutHooks):
        del vars(module)["__prepare_scriptable__"]
