"""One plan of the library as one node of a graph, and the kernel that runs it."""

import ast
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._request import Scalars
from .. import _settings
from .._kernels import Function, standalone
from .._operand import Order, channels_last, row_major
from .._ops.products import allows_tf32
from .._script import FLOATS, Results, Script
from .inductor import hint

# Pooling's indices are bytes.
TYPE_NAMES = FLOATS | {torch.uint8: "uint8"}
_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}


class Output(NamedTuple):
    name: str
    dtype: str
    rank: int
    # Without one, its channels are last if those of the first input are.
    order: tuple[int, ...] | None


class Call(NamedTuple):
    """All of a call but its sizes. Graphs, caches and generated code hold it as text."""

    # What the profiler calls it.
    label: str
    # As in `request`.
    op: str
    settings: dict[str, Any]
    scalars: Scalars
    inputs: tuple[str, ...]
    outputs: tuple[Output, ...]
    # The inputs that must be packed in the order of the first output.
    aligned: tuple[str, ...]

    def __str__(self) -> str:
        return repr(tuple(self._replace(outputs=tuple(map(tuple, self.outputs)))))  # type: ignore[arg-type]

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Call":
        call = Call(*ast.literal_eval(text))
        return call._replace(outputs=tuple(Output(*output) for output in call.outputs))

    def describe(self, script: Script, *arguments: Any) -> Results:
        """The arguments are the inputs, the outputs, and for frozen weights a `PackedWeights`."""
        names = (*self.inputs, *(output.name for output in self.outputs))
        tensors: dict[str, Any] = dict(zip(names, arguments, strict=False))
        settings = dict(self.settings)
        if len(arguments) > len(names):
            settings["packed_weights"] = True
        if self.op.startswith("linear."):
            settings["allow_tf32"] = allows_tf32(script, arguments[0])
        elif self.op.startswith("conv.") and not script.is_on_gpu:
            settings["allow_winograd"] = script.setting(_settings.is_winograd_allowed)
        elif self.op.startswith("conv.") and arguments[0].dtype is torch.float32:
            settings["allow_tf32"] = script.setting(_settings.is_tf32_allowed)
        script.run(self.op, tensors, self.scalars, **settings)
        return ()

    def allocate(self, first_input: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """`sizes` holds the shapes of all outputs in turn."""
        lengths = iter(sizes)
        return [
            torch.empty_permuted(
                [next(lengths) for _ in range(output.rank)],
                tuple(image_order(first_input) if output.order is None else output.order),
                dtype=_TYPES[output.dtype],
                device=first_input.device,
            )
            for output in self.outputs
        ]


def image_order(x: Tensor) -> Order:
    has_channels_last = hint(x.stride(1)) == 1 and hint(x.shape[1]) > 1
    return (channels_last if has_channels_last else row_major)(x.dim())


@functools.cache
def kernel(text: str) -> Function:
    """What generated code calls. It is native, and runs no Python code for shapes that it has seen."""
    call = Call.parse(text)
    return standalone(call.label, call.describe, TYPE_NAMES)


def _run(inputs: Sequence[Tensor], sizes: Sequence[int], text: str) -> list[Tensor]:
    """Only for the compiler itself, as it folds constants."""
    outputs = _allocate(inputs, sizes, text)
    kernel(text)(*inputs, *outputs)
    return outputs


def _allocate(inputs: Sequence[Tensor], sizes: Sequence[int], text: str) -> list[Tensor]:
    return Call.parse(text).allocate(inputs[0], sizes)


def _allocate_in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    return torch.empty_permuted(x.shape, tuple(order), dtype=x.dtype, device=x.device)


def _room(beside: Tensor, sizes: Sequence[int], order: Sequence[int], dtype: torch.dtype, _name: str) -> Tensor:
    return torch.empty_permuted(sizes, tuple(order), dtype=dtype, device=beside.device)


def _put(whole: Tensor, part: Tensor, axis: int, start: int) -> Tensor:
    result = whole.clone()
    result.narrow(axis, start, part.shape[axis]).copy_(part)
    return result


def _run_into(inputs: Sequence[Tensor], whole: Tensor, text: str, axis: int, start: int, end: int) -> Tensor:
    result = whole.clone()
    kernel(text)(*inputs, result.narrow(axis, start, end - start))
    return result


def _define(name: str, schema: str, real: Function, fake: Function) -> Any:
    torch.library.define(f"oxidnn::{name}", schema, tags=(torch.Tag.flexible_layout,))
    torch.library.impl(f"oxidnn::{name}", "CompositeExplicitAutograd", real)
    torch.library.register_fake(f"oxidnn::{name}", fake)
    return getattr(torch.ops.oxidnn, name).default


RUN = _define("run", "(Tensor[] inputs, SymInt[] sizes, str call) -> Tensor[]", _run, _allocate)
# A packed tensor with its axes in this order. Inductor copies only if it cannot write its input so.
IN_ORDER = _define(
    "in_order",
    "(Tensor x, int[] order) -> Tensor",
    lambda x, order: _allocate_in_order(x, order).copy_(x),
    _allocate_in_order,
)
# An empty tensor for the next two to fill. Its name keeps it from being taken for another of the same shape.
ROOM = _define(
    "room", "(Tensor beside, SymInt[] sizes, int[] order, ScalarType dtype, str name) -> Tensor", _room, _room
)
# `whole` with a slice of it replaced, by a tensor or by a call's output. In generated code, they write in place.
PUT = _define(
    "put", "(Tensor whole, Tensor part, int axis, int start) -> Tensor", _put, lambda whole, *_: torch.empty_like(whole)
)
RUN_INTO = _define(
    "run_into",
    "(Tensor[] inputs, Tensor whole, str call, int axis, int start, int end) -> Tensor",
    _run_into,
    lambda _, whole, *__: torch.empty_like(whole),
)
