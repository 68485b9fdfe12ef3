"""Ops that PyTorch knows: registration, autograd, and what their public functions do with arguments first."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from .._errors import ArgumentError
from ._launch import Job, Kernel
from ._tensors import check_devices

Function = Callable[..., Any]
Save = Callable[[Any, tuple[Any, ...], Any], None]
PerAxis = int | Sequence[int]

_LIBRARY = torch.library.Library("oxidnn", "DEF")  # type: ignore[no-untyped-call]
PLAIN = frozenset((Tensor, torch.nn.Parameter))


def is_observed(tensors: Sequence[Tensor | None]) -> bool:
    """Whether a compiler, a mode or a special kind of tensor needs to see this call go through the dispatcher."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    ):
        return True
    for tensor in tensors:  # noqa: SIM110 (a generator is slower)
        if tensor is not None and (type(tensor) not in PLAIN or tensor.is_neg() or tensor.is_meta):
            return True
    return False


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return forward_ad._current_level >= 0


def _hashable(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The dispatcher passes lists, and settings become part of a plan's key."""
    return tuple(tuple(value) if isinstance(value, list) else value for value in arguments)


class Op:
    """The op `torch.ops.oxidnn.NAME`, whose schema lists its tensors first.

    Calling it skips the dispatcher when nothing is watching: two trips between C++ and Python cost more than a launch.
    """

    def __init__(self, name: str, schema: str, function: Function) -> None:
        def fake(*arguments: Any) -> Any:
            check_devices([value for value in tree_leaves(arguments) if isinstance(value, Tensor)])
            outcome = function(*_hashable(arguments))
            return outcome.results if isinstance(outcome, Job) else outcome

        def real(*arguments: Any) -> Any:
            return self.kernel(*_hashable(arguments))

        _LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
        _LIBRARY.impl(name, real, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        torch.library.register_fake(f"oxidnn::{name}", fake, lib=_LIBRARY)
        self.name, self.function = name, function
        self.registered = getattr(torch.ops.oxidnn, name).default
        kinds = [str(argument.type) for argument in self.registered._schema.arguments]
        self.tensors = sum(kind in ("Tensor", "Optional[Tensor]") for kind in kinds)
        self.takes_list = "List[Tensor]" in kinds
        self.kernel: Function = function if self.takes_list else Kernel(function, self.tensors)

    def differentiate(self, save: Save, backward: Function) -> None:
        """`backward` returns the gradients of the leading arguments."""

        def padded(context: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
            found = backward(context, *gradients)
            return (*found, *[None] * (len(context.needs_input_grad) - len(found)))

        def dispatched_save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            save(ctx, _hashable(inputs), output)

        torch.library.register_autograd(self.registered, padded, setup_context=dispatched_save, lib=_LIBRARY)
        self.backward = padded
        self.tracked = autograd_function(self.name, self.kernel, save, padded)

    def gradient(self, schema: str) -> Callable[[Function], "Op"]:
        """Registers the op that gives the gradient of this op's first argument, from `dy` and all its arguments."""

        def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.save_for_backward(*inputs[: self.tensors])
            ctx.settings = inputs[self.tensors :]

        def register(function: Function) -> Op:
            backward = op(schema, differentiable=False)(function)
            self.differentiate(save, lambda ctx, dy: (backward(dy, *ctx.saved_tensors, *ctx.settings),))
            return backward

        return register

    def refuse_gradient(self) -> None:
        def backward(*_: object) -> NoReturn:
            raise NotImplementedError(f"oxidnn::{self.name} has no gradient: only linear ops have a double backward")

        self.differentiate(lambda ctx, inputs, output: None, backward)

    def __call__(self, *arguments: Any) -> Any:
        tensors = arguments[: self.tensors]
        if self.takes_list:
            tensors = (*tensors, *arguments[self.tensors])
        if is_observed(tensors):
            return self.registered(*arguments)
        if needs_gradient(*tensors):
            # Only the dispatcher's autograd looks into lists.
            return self.registered(*arguments) if self.takes_list else self.tracked(*arguments)
        return self.kernel(*arguments)


def op(schema: str, *, differentiable: bool = True) -> Callable[[Function], Op]:
    """Registers the function of a `Kernel` under its name. If it is differentiable, `Op.differentiate` must follow."""

    def register(function: Function) -> Op:
        registered = Op(function.__name__.lstrip("_"), schema, function)
        if not differentiable:
            registered.refuse_gradient()
        return registered

    return register


def autograd_function(name: str, kernel: Function, save: Save, backward: Function) -> Function:
    def forward(context: Any, *arguments: Any) -> Any:
        results = kernel(*arguments)
        save(context, arguments, results)
        return results

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return unchecked_apply(type("Oxidnn" + name.title().replace("_", ""), (torch.autograd.Function,), methods))


def unchecked_apply(function: Any) -> Function:
    """The public `apply` only adds what `torch.func` needs, and calls under that are observed."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def check_tensors(required: Sequence[object], optional: Sequence[object] = ()) -> None:
    for value in required:
        if not isinstance(value, Tensor):
            raise TypeError(f"expected a Tensor, got {type(value).__name__}")
    for value in optional:
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(f"expected a Tensor or None, got {type(value).__name__}")


def autocast_type(tensor: Tensor) -> torch.dtype | None:
    """The 16-bit type, if autocast is on for the tensor's device."""
    kind = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def cast(dtype: torch.dtype | None, *tensors: Any) -> Sequence[Any]:
    """Converts the tensors that autocast would."""
    if dtype is None:
        return tensors
    eligible = (torch.float32, torch.float16, torch.bfloat16)
    return [tensor.to(dtype) if tensor is not None and tensor.dtype in eligible else tensor for tensor in tensors]


def full_precision_on(kind: str, *tensors: Any) -> Sequence[Any]:
    """For ops that PyTorch's autocast runs in float32 on this kind of device."""
    return cast(torch.float32 if torch.is_autocast_enabled(kind) and tensors[0].device.type == kind else None, *tensors)


def per_axis(name: str, value: PerAxis, axes: int, least: int) -> tuple[int, ...]:
    values = tuple(map(operator.index, value)) if isinstance(value, (tuple, list)) else (operator.index(value),)  # type: ignore[arg-type]
    if len(values) not in (1, axes):
        raise ArgumentError(f"{name} must be one number, or one for each of the {axes} spatial axes, got {value}")
    if min(values) < least:
        raise ArgumentError(f"{name} must be at least {least}, got {value}")
    return values * (axes // len(values))


def is_batched(input: Tensor, axes: int) -> bool:
    if input.dim() not in (axes + 1, axes + 2):
        expected = f"{axes + 1}D (unbatched) or {axes + 2}D (batched)"
        raise ArgumentError(f"Expected {expected} input, got one of size {list(input.shape)}")
    return input.dim() == axes + 2
