"""What a trace took for granted, checked before each use of it."""

from typing import Any

from torch import Tensor, nn

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, "_global" + name) for name in _HOOKS]


def is_unwatched(module: nn.Module) -> bool:
    """Whether calling it only calls its class's forward."""
    plain_call = type(module).__call__ is nn.Module.__call__ and module._compiled_call_impl is None
    hooked = any(_GLOBAL_HOOKS) or any(getattr(module, name) for name in _HOOKS)
    return plain_call and not hooked and "forward" not in vars(module)


class Guards:
    """`None` stands for the traced module, which holds this and must not be held in turn."""

    def __init__(self) -> None:
        self.hooks: list[dict[int, Any]] = [*_GLOBAL_HOOKS]
        self.namespaces: list[dict[str, Any]] = []
        self.children: list[dict[str, Any]] = []
        self.attributes: list[tuple[nn.Module | None, str]] = []
        self.expected: list[Any] = []

    def on_call(self, module: nn.Module) -> None:
        self.hooks += [getattr(module, name) for name in _HOOKS]
        self.namespaces.append(vars(module))

    def on_children(self, module: nn.Module | None) -> None:
        if module is not None and not any(children is module._modules for children in self.children):
            self.children.append(module._modules)

    def on_attribute(self, module: nn.Module | None, name: str) -> None:
        self.attributes.append((module, name))

    def seal(self, root: nn.Module) -> None:
        *others, children = self._observe(root)
        self.expected = [*others, [dict(modules) for modules in children]]

    def hold(self, root: nn.Module) -> bool:
        return self._observe(root) == self.expected

    def _observe(self, root: nn.Module) -> list[Any]:
        values = [getattr(root if module is None else module, name, ...) for module, name in self.attributes]
        return [
            [Tensor if isinstance(value, Tensor) else value for value in values],
            list(map(bool, self.hooks)),
            ["forward" in namespace for namespace in self.namespaces],
            [root._modules, *self.children],
        ]
