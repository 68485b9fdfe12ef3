"""A forward with its chains fused, and the class that runs it for as long as it is true to the original."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .block import form_blocks
from .chain import Chain, fold
from .layout import keep_channels_last
from .patterns import fuse
from .trace import Trace

# A forward that reads an attribute which keeps changing is not worth tracing again and again.
_MOST_PROGRAMS = 8


class Program:
    """One trace of a module. Without `chains` it is only a record of that, and does not run."""

    def __init__(self, module: nn.Module) -> None:
        trace = Trace(module)
        self.guards, self.arity, self.obstacle = trace.guards, trace.arity, trace.obstacle
        self.chains: list[Chain] = []
        if self.obstacle is None:
            with trace.graph.inserting_before(None):
                folds = trace.graph.placeholder("folds")
            self.chains = fuse(trace, folds)
            keep_channels_last(trace)
            form_blocks(trace, folds)
            code = trace.graph.python_code("self")
            namespace = dict(code.globals)
            exec(compile(code.src, f"<fused {type(module).__name__}.forward>", "exec"), namespace)
            self.function: Callable[..., Any] = namespace["forward"]
            self.parts = SimpleNamespace(**trace.parts)

    def takes(self, args: tuple[Any, ...]) -> bool:
        return self.chains != [] and len(args) == self.arity and all(isinstance(value, Tensor) for value in args)

    def run(self, module: nn.Module, args: tuple[Tensor, ...]) -> Any:
        return self.function(self.parts, fold(self.chains), module, *args)


class Programs:
    """A module's traces, such as one for training and one for evaluation."""

    def __init__(self) -> None:
        self.known: list[Program] = []

    def current(self, module: nn.Module) -> Program | None:
        for program in self.known:
            if program.guards.hold(module):
                return program
        if torch.compiler.is_compiling() or len(self.known) >= _MOST_PROGRAMS:
            return None
        self.known.append(Program(module))
        return self.known[-1]

    def __reduce__(self) -> tuple[type["Programs"], tuple[()]]:
        """Copies of a model, and saved ones, trace again."""
        return Programs, ()


def programs_of(module: nn.Module) -> Programs:
    if "_oxidnn_programs" not in vars(module):
        vars(module)["_oxidnn_programs"] = Programs()
    programs: Programs = vars(module)["_oxidnn_programs"]
    return programs


def fusing(unfused: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a class's forward."""

    @functools.wraps(unfused)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # `DataParallel` makes new replicas for every call.
        program = None if kwargs or getattr(self, "_is_replica", False) else programs_of(self).current(self)
        return program.run(self, args) if program and program.takes(args) else unfused(self, *args, **kwargs)

    forward.unfused = unfused  # type: ignore[attr-defined]
    return forward


def is_fusing(module: nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule) and hasattr(type(module).forward, "unfused")
