"""`convert`, which changes the classes of a model's modules."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from .. import nn as ours
from .._layer import Layer
from .._tensors import FLOATS, device_obstacle, is_fake, is_misaligned, warn_if_untuned
from .program import Program, fusing, is_fusing, programs_of
from .trace import has_chain_heads

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_NAMES: list[str] = vars(ours)["__all__"]
_REPLACEMENTS: dict[type, type[Layer]] = {getattr(nn, name): getattr(ours, name) for name in _NAMES}
_HANDED_ON = {"super", "_conv_forward"}


def convert(model: ModuleT) -> ModuleT:
    """Makes a model run on oxidnn, in place as `model.to` does, and returns it.

    Its modules, parameters, buffers and hooks stay the same objects. What oxidnn does not support stays on PyTorch, and
    `report` says what and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, got {type(model).__name__}")
    for device in {tensor.device for tensor in _tensors(model)}:
        if device_obstacle(device) is None:
            warn_if_untuned(device)
    context = tensor_obstacle(model)
    for module in model.modules():
        if not isinstance(module, Layer) and obstacle(module, context) is None:
            _change_class(module, _on_oxidnn)
            _align(module)
    for module in filter(may_hold_chains, model.modules()):
        program = Program(module)
        if program.chains:
            programs_of(module).known = [program]
            if not is_fusing(module):
                _change_class(module, _fusing)
    return model


def may_hold_chains(module: nn.Module) -> bool:
    return not isinstance(module, Layer) and has_chain_heads(module) and type(module).forward is not nn.Module.forward


def obstacle(module: nn.Module, context: str | None) -> str | None:
    """Why a module must stay on PyTorch, if it must. One without tensors goes by the model's `context`."""
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript"
    base = _base_of(type(module))
    if base is None:
        return "oxidnn has no such layer"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy: run it once, and then convert"
    forward = type(module).forward
    names = forward.__code__.co_names if inspect.isfunction(forward) else ()
    if forward is not base.forward and _HANDED_ON.isdisjoint(names):
        return "its class has a forward of its own"
    if getattr(module, "divisor_override", None) and getattr(module, "ceil_mode", False):
        return "oxidnn cannot pool with both divisor_override and ceil_mode"
    return tensor_obstacle(module) if _tensors(module) else context


def tensor_obstacle(module: nn.Module) -> str | None:
    for tensor in _tensors(module):
        if reason := device_obstacle(tensor.device):
            return reason
    # A model may keep a table in float64 without computing in it, so buffers count only where there is nothing else.
    for tensor in [*module.parameters()] or module.buffers():
        if (tensor.is_floating_point() or tensor.is_complex()) and tensor.dtype not in FLOATS:
            return f"oxidnn does not compute in {tensor.dtype}"
    return None


def _tensors(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def _align(module: nn.Module) -> None:
    """Moves the tensors that every call would otherwise have to copy."""
    for tensor in _tensors(module):
        if type(tensor) in (torch.Tensor, nn.Parameter) and not is_fake(tensor) and is_misaligned(tensor):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.data.clone()


def _base_of(kind: type) -> Any:
    """The nearest of PyTorch's classes that oxidnn has too."""
    return next((base for base in kind.__mro__ if base in _REPLACEMENTS), None)


def _change_class(module: nn.Module, derive: Callable[[type], type]) -> None:
    kind: type = type(module)
    if parametrize.is_parametrized(module):
        # Its class is its own, and removing the parametrisation goes back to that class's first base.
        module.__class__ = type(kind.__name__, (derive(kind.__bases__[0]),), dict(vars(kind)))
    else:
        module.__class__ = derive(kind)


@functools.cache
def _on_oxidnn(kind: type) -> type:
    """Our layer, placed between a subclass and PyTorch's so that `super()` reaches it."""
    return _REPLACEMENTS.get(kind) or _derived(_on_oxidnn, (kind, _REPLACEMENTS[_base_of(kind)]), {})


@functools.cache
def _fusing(kind: Any) -> type:
    return _derived(_fusing, (kind,), {"forward": fusing(kind.forward)})


def _derived(derive: Callable[[type], type], bases: tuple[type, ...], members: dict[str, Any]) -> type:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (derive, bases[0]), self.__getstate__()  # type: ignore[no-untyped-call]

    return type(bases[0].__name__, bases, {"__module__": bases[0].__module__, "__reduce_ex__": reduce, **members})


def _blank(derive: Callable[[type], type], kind: type) -> object:
    """For pickle, which cannot find a class that was made at run time. Saved models name this and `derive`."""
    return object.__new__(derive(kind))
