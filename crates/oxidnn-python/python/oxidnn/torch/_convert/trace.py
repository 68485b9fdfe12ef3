"""Tracing a module's forward into a graph, or refusing to.

`torch.fx` alone would silently freeze whatever a forward reads or does besides computing with tensors: a flag, a random
number, a `with torch.no_grad()`, an append to a list. Here the function runs against stand-ins and sees nothing else.
Calls into PyTorch are recorded, plain attributes are guarded, and anything else ends the trace.
"""

import contextlib
import dis
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from .._layer import Layer
from ..nn._convolutions import Convolution
from ..nn._norms import BatchNorm
from .guards import Guards, is_unwatched

_PLAIN = (type(None), bool, int, float, str, torch.dtype)
_BUILTINS = {function.__name__: function for function in (enumerate, getattr, len, list, range, reversed, tuple, zip)}
_UNSEEN = {
    "STORE_ATTR": "sets an attribute",
    "DELETE_ATTR": "deletes an attribute",
    "STORE_GLOBAL": "sets a global",
    "IMPORT_NAME": "has an import statement",
    "PUSH_EXC_INFO": "has a with or a try statement",
    "MATCH_SEQUENCE": "has a match statement",
    "MATCH_MAPPING": "has a match statement",
}


class UntraceableError(Exception):
    """Says what the forward does that a graph could not."""


class Trace(fx.proxy.GraphAppendingTracer):
    """A graph that takes the module and then `arity` tensors. Its nodes call and fetch `parts` by name."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__(fx.Graph())
        self.root, self.guards, self.arity = root, Guards(), 0
        self.parts: dict[str, Any] = {}
        self.obstacle: str | None = None
        # What code that was not traced may have changed by now: the modules that ran it, or through a hook any.
        self._unsettled: set[nn.Module] = set()
        self._hooks_ran = False
        self._root_value = self.create_proxy("placeholder", "root", (), {})
        try:
            forward = self._confined(type(root).forward)
            self.arity = forward.__code__.co_argcount - len(forward.__defaults__ or ()) - 1
            inputs = [self.create_proxy("placeholder", f"x{index}", (), {}) for index in range(self.arity)]
            self.graph.output(self.create_arg(forward(_Module(self, root), *inputs)))
        except fx.proxy.TraceError:
            self.obstacle = "branches or loops on a computed value"
        except NameError as error:
            self.obstacle = f"uses {error.name}"
        except Exception as error:
            self.obstacle = str(error) if isinstance(error, UntraceableError) else f"raised {error!r} when traced"
        self.guards.seal(root)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Value(node, self)

    def name(self, part: object) -> str:
        name = f"part{len(self.parts)}"
        self.parts[name] = part
        return name

    def _record(self, part: object, /, *args: Any, **kwargs: Any) -> fx.Proxy:
        result: fx.Proxy = self.create_proxy("call_module", self.name(part), args, kwargs)
        return result

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Traces into a child if nobody could tell, and if it may hold a part of a chain."""
        if any(isinstance(argument, (list, dict)) for argument in (*args, *kwargs.values())):
            raise UntraceableError("passes a list or a dict to a module")
        self.guards.on_call(module)
        is_leaf = not module._modules and not module._parameters
        if not isinstance(module, Layer) and is_unwatched(module) and (is_leaf or has_chain_heads(module)):
            count = len(self.graph.nodes)
            with contextlib.suppress(Exception):
                result = self._confined(type(module).forward)(_Module(self, module), *args, **kwargs)
                if is_leaf and len(self.graph.nodes) == count + 1 and isinstance(result, _Value):
                    result.node.meta["module"] = module
                return result
            for node in reversed(list(self.graph.nodes)[count:]):
                self.graph.erase_node(node)
        self._unsettled.update(module.modules())
        self._hooks_ran |= not all(map(is_unwatched, module.modules()))
        return self._record(module, *args, **kwargs)

    def children(self, module: nn.Module) -> Any:
        if type(module).__len__ not in (nn.Sequential.__len__, nn.ModuleList.__len__):  # type: ignore[attr-defined]
            raise UntraceableError(f"looks into a {type(module).__name__}")
        self.guards.on_children(None if module is self.root else module)
        return [_Module(self, child) for child in module._modules.values() if child is not None]

    def attribute(self, module: nn.Module, name: str) -> Any:
        owner = None if module is self.root else module
        if name in module._modules:
            self.guards.on_children(owner)
            child = module._modules[name]
            return None if child is None else _Module(self, child)
        if isinstance(inspect.getattr_static(module, name, None), property) or not hasattr(module, name):
            raise UntraceableError(f"reads {name}, which is a property or missing")
        value = getattr(module, name)
        if isinstance(value, MethodType) and value.__self__ is module:
            return MethodType(self._confined(value.__func__), _Module(self, module))
        self.guards.on_attribute(owner, name)
        if isinstance(value, Tensor):
            holder = self._root_value if owner is None else self.create_proxy("get_attr", self.name(module), (), {})
            return self.create_proxy("call_function", getattr, (holder, name), {})
        if (
            (self._hooks_ran or module in self._unsettled)
            and not _is_pytorch(type(module))
            and not isinstance(module, Layer)
        ):
            raise UntraceableError(f"reads {name} after a hook or a child that may have set it")
        return value if _is_plain(value) else self.library(name, value)

    def library(self, name: str, value: object) -> Any:
        """The stand-in for one of PyTorch's namespaces, functions or constants."""
        if isinstance(value, (torch.dtype, torch.memory_format, float)):
            return value
        if not _is_pytorch(value):
            raise UntraceableError(f"uses {name}, a {type(value).__name__}")
        return _Namespace(self, value) if isinstance(value, ModuleType) else functools.partial(self._record, value)

    def _confined(self, function: Any) -> FunctionType:
        """The function, with stand-ins for PyTorch as its only globals."""
        function = getattr(function, "unfused", function)
        if not isinstance(function, FunctionType) or function.__closure__:
            raise UntraceableError("is decorated, or uses super() or a closure")
        if not all(map(_is_plain, (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))):
            raise UntraceableError("has a default that is not a plain value")
        used = {name: function.__globals__.get(name) for name in _checked_globals(function.__code__)}
        visible = {name: self.library(name, value) for name, value in used.items() if _is_pytorch(value)}
        visible["__builtins__"] = {name: value for name, value in _BUILTINS.items() if used.get(name) is None}
        confined = FunctionType(function.__code__, visible, None, function.__defaults__)
        confined.__kwdefaults__ = function.__kwdefaults__
        return confined


class _Value(fx.Proxy):
    """`fx.Proxy` would record `a += b` as `a + b`."""

    def __getattr__(self, name: str) -> "_Attribute":
        return _Attribute(self, name)

    def __format__(self, specification: str) -> NoReturn:
        raise UntraceableError("formats a computed value")


class _Attribute(_Value, fx.proxy.Attribute):
    pass


def _in_place(function: Callable[[Any, Any], Any]) -> Callable[[_Value, Any], fx.Proxy]:
    return lambda self, other: self.tracer.create_proxy("call_function", function, (self, other), {})


for _name in ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"):
    setattr(_Value, f"__{_name}__", _in_place(getattr(operator, _name)))


class _StandIn:
    """It answers every attribute for its subject, so its own state is only reached through `_opened`."""

    def __init__(self, trace: Trace, subject: Any) -> None:
        self.state = trace, subject


def _opened(stand_in: _StandIn) -> tuple[Trace, Any]:
    state: tuple[Trace, Any] = object.__getattribute__(stand_in, "state")
    return state


class _Namespace(_StandIn):
    def __getattribute__(self, name: str) -> Any:
        trace, namespace = _opened(self)
        return trace.library(name, getattr(namespace, name))


class _Module(_StandIn):
    def __getattribute__(self, name: str) -> Any:
        return Trace.attribute(*_opened(self), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return Trace.call(*_opened(self), args, kwargs)

    def __getitem__(self, index: int) -> Any:
        return Trace.children(*_opened(self))[index]

    def __len__(self) -> int:
        return len(Trace.children(*_opened(self)))

    def __bool__(self) -> bool:
        return not hasattr(_opened(self)[1], "__len__") or len(self) > 0

    def __eq__(self, other: object) -> NoReturn:
        raise UntraceableError("compares modules")


def has_chain_heads(module: nn.Module) -> bool:
    return any(isinstance(inner, (Convolution, BatchNorm)) for inner in module.modules())


def _is_plain(value: object) -> bool:
    return isinstance(value, _PLAIN) or (isinstance(value, tuple) and all(map(_is_plain, value)))


def _is_pytorch(value: object) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] == "torch"
    is_function = inspect.isroutine(value) or inspect.isclass(value)
    return is_function and str(getattr(value, "__module__", None)).partition(".")[0] == "torch"


def _checked_globals(code: CodeType) -> Iterator[str]:
    """The globals that the code loads. Refuses what no stand-in would notice."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "LOAD_CONST")]
    for index, step in enumerate(steps):
        if step.opname in _UNSEEN:
            raise UntraceableError(_UNSEEN[step.opname])
        if step.opname == "IS_OP" or step.opname.endswith("_NONE"):
            # A stand-in is never None, so only the module's own attributes get a true answer.
            owner, asked = steps[index - 2], steps[index - 1]
            if asked.opname != "LOAD_ATTR" or (owner.argval,) != code.co_varnames[:1]:
                raise UntraceableError("asks whether a variable is None")
        if step.opname == "LOAD_GLOBAL":
            yield step.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _checked_globals(constant)
