"""The two kinds of kernel that go into PyTorch's dispatcher."""

import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import _native
from . import _private
from ._outcomes import attribute_to_layer, outcome_number
from ._script import FLOATS, LeftToPyTorch, Policy, Results, Script

Function = Callable[..., Any]
# It takes a `Script`, and then the op's arguments with an `Operand` for each tensor.
Describe = Callable[..., Results]
DescribeT = TypeVar("DescribeT", bound=Describe)
FunctionT = TypeVar("FunctionT", bound=Function)

DEVICES = ("cpu", "cuda")


class Override(NamedTuple):
    """Our kernel for one of ATen's ops."""

    op: str
    devices: Sequence[str]
    # A leaf runs beneath autograd, which differentiates it by PyTorch's own formula. A composite has no formula, since
    # PyTorch builds it from other ops.
    is_composite: bool
    # It takes PyTorch's kernel.
    make_kernel: Callable[[Function], Function]


class Call(NamedTuple):
    """What a composite's function is told besides the arguments."""

    original: Function
    policy: Policy


OVERRIDES: list[Override] = []

_native.attach(
    SimpleNamespace(
        **vars(_private),
        tensor_type=Tensor,
        any_tensor=torch.empty(0, device="cpu"),
        is_grad_enabled=torch.is_grad_enabled,
        record_function=torch.profiler.record_function,
        attribute_to_layer=attribute_to_layer,
    )
)


def leaf(
    *ops: str, name: str | None = None, devices: Sequence[str] = DEVICES, types: Collection[torch.dtype] = FLOATS
) -> Callable[[DescribeT], DescribeT]:
    """Runs ATen's `ops` as the function describes them. Reports call them `name`, or else by the function's name."""

    def register(describe: DescribeT) -> DescribeT:
        make_kernel = _kernel_maker(name or describe.__name__, describe, types, has_original=True)
        OVERRIDES.extend(Override(op, devices, False, make_kernel) for op in ops)
        return describe

    return register


def standalone(name: str, describe: Describe, types: Collection[torch.dtype] = FLOATS) -> Function:
    """A function on tensors that runs what is described, with no gradient. It raises rather than declines."""
    return _kernel_maker(name, describe, types, has_original=False)(None)


def _kernel_maker(
    name: str, describe: Describe, types: Collection[torch.dtype], has_original: bool
) -> Callable[[Function | None], Function]:
    write_recipe = functools.partial(_write_recipe, name, describe, types, has_original)
    return functools.partial(_native.Kernel, f"oxidnn::{name}", write_recipe)


def _write_recipe(
    name: str,
    describe: Describe,
    types: Collection[torch.dtype],
    has_original: bool,
    policy: int,
    arguments: Sequence[Any],
    has_keywords: bool,
) -> _native.Recipe:
    script = Script(Policy(policy), arguments)
    script.may_compile_in_background = has_original and script.is_on_gpu
    try:
        if has_keywords:
            raise LeftToPyTorch("oxidnn takes it only with the defaults of its keyword arguments")
        return script.recipe(outcome_number(name), describe(script, *script.operands(types)))
    except (LeftToPyTorch, RuntimeError, IndexError) as error:
        return _native.Recipe(_decline(name, error, policy), script.guards, None)


def _decline(name: str, error: Exception, policy: int) -> int:
    """The outcome of a call that PyTorch gets. If its arguments are bad, PyTorch then says so in its own way."""
    if policy == Policy.RAISE and not isinstance(error, LeftToPyTorch):
        raise error
    if type(error) is RuntimeError:
        # This is no property of the call, but a missing compiler or the like.
        warnings.warn(f"oxidnn leaves {name} to PyTorch: {error}", stacklevel=1)
    return outcome_number(name, str(error))


def composite(*ops: str, devices: Sequence[str] = DEVICES) -> Callable[[FunctionT], FunctionT]:
    """Runs ATen's `ops` by a function of a `Call` and their arguments.

    The function may raise `ArgumentError` or `LeftToPyTorch` for as long as it has changed nothing.
    """

    def register(function: FunctionT) -> FunctionT:
        OVERRIDES.extend(Override(op, devices, True, functools.partial(_composite_kernel, op, function)) for op in ops)
        return function

    return register


def overload_of(op: str) -> Any:
    name, _, overload = op.partition(".")
    return getattr(getattr(torch.ops.aten, name), overload or "default")


def _composite_kernel(op: str, function: Function, original: Function) -> Function:
    name = op.partition(".")[0]
    overloaded = overload_of(op)
    calls = [Call(original, policy) for policy in Policy]

    def kernel(*arguments: Any, **keywords: Any) -> Any:
        # Without this kernel in the way, the compiler would have found its own.
        if decomposition := _private.python_decomposition(overloaded):
            return decomposition(*arguments, **keywords)
        policy = _native.Scope.policy()
        if policy is None:
            return original(*arguments, **keywords)
        try:
            if _private.is_transformed(_tensors_among(arguments)):
                raise LeftToPyTorch("a transform, a mode or a tracer must see the ops that it is made of")
            if arguments[0].numel() == 0:
                raise LeftToPyTorch("the input is empty")
            return function(calls[policy], *arguments, **keywords)
        except (LeftToPyTorch, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            _native.Scope.count(_decline(name, error, policy))
        return original(*arguments, **keywords)

    return _native.Untraced(kernel)


def _tensors_among(arguments: Sequence[Any]) -> list[Tensor]:
    lists = (argument if isinstance(argument, list) else [argument] for argument in arguments)
    return [value for values in lists for value in values if isinstance(value, Tensor)]
