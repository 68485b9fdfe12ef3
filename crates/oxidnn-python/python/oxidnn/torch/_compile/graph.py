"""Reading and editing a graph of ATen's ops, whose nodes carry fake tensors."""

import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from ... import _native
from ..._errors import ArgumentError
from ..._plans import estimate_us, plan_for
from ..._request import Described, Scalars, request
from .. import _settings
from .._kernels import DEVICES
from .._operand import Operand, Order, packed_strides, row_major
from .._script import FEW_ELEMENTS, FLOATS, LeftToPyTorch, Policy, Script
from . import inductor
from .call import RUN, TYPE_NAMES, Call, Output, image_order
from .inductor import aten, hint, prims
from .notes import Note

CAST = prims.convert_element_type.default
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
# What a new node takes over from the one that it stands for. The partitioner reads the first three.
_PLACEMENT = ("partitioner_tag", "recompute", "ac_graph_id")
_ORIGIN = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "source_fn_stack", "original_aten", "from_node")
_INHERITED = (*_PLACEMENT, *_ORIGIN, "seq_nr", "custom", "autograd_backward")


def value(node: Any) -> Any:
    """A node's fake result. Anything else stands for itself."""
    return node.meta.get("val") if isinstance(node, Node) else node


def arguments(node: Node) -> dict[str, Any]:
    """By their names in the op's schema, with its defaults."""
    declared = inductor.schema_of(node).arguments
    given = {it.name: argument for it, argument in zip(declared, node.args, strict=False)}
    return {it.name: it.default_value for it in declared} | given | dict(node.kwargs)


def item(node: Node, index: int) -> Node | None:
    """The node that takes one of several results, if anything uses that."""
    return next((it for it in node.users if it.target is operator.getitem and it.args[1] == index), None)


def only_user(node: Node | None) -> Node | None:
    return next(iter(node.users)) if node is not None and len(node.users) == 1 else None


def is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def is_view(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    target = getattr(source, "target", None)
    return target in RESHAPES or bool(getattr(target, "is_view", False))


def is_same(a: Any, b: Any) -> bool:
    """Whether two sizes, or two shapes, are equal for every input."""
    if isinstance(a, Sequence):
        return len(a) == len(b) and all(map(is_same, a, b))
    return bool(inductor.is_known_true(a == b))


def is_number(argument: Any) -> bool:
    return type(argument) in (int, float)


def order_of(x: Tensor) -> Order:
    return operand(x).order


def operand(x: Tensor) -> Operand:
    """With the sizes that it had while it was traced."""
    return Operand(0, tuple(map(hint, x.shape)), tuple(map(hint, x.stride())), x.dtype)


def lies_alike(a: Tensor, b: Tensor) -> bool:
    return all(
        is_same(length, 1) or is_same(p, q) for length, p, q in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


class Like(NamedTuple):
    """A packed tensor that does not exist yet. `order` is as in `Output`."""

    shape: Sequence[Any]
    dtype: torch.dtype
    order: Order | None = None

    @property
    def operand(self) -> Operand:
        shape = tuple(map(hint, self.shape))
        return Operand(0, shape, packed_strides(shape, self.order or row_major(len(shape))), self.dtype)


class Request(NamedTuple):
    """A `Call` with its tensors."""

    label: str
    op: str
    inputs: Mapping[str, Node | Like | None]
    outputs: Mapping[str, Like]
    settings: Mapping[str, Any]
    scalars: Scalars = ()
    aligned: Sequence[str] = ()

    @property
    def given(self) -> dict[str, Node | Like]:
        return {name: it for name, it in self.inputs.items() if it is not None}

    @property
    def call(self) -> Call:
        outputs = tuple(
            Output(name, TYPE_NAMES[it.dtype], len(it.shape), None if it.order is None else tuple(it.order))
            for name, it in self.outputs.items()
        )
        aligned = tuple(name for name in self.given if name in self.aligned)
        return Call(self.label, self.op, dict(self.settings), self.scalars, tuple(self.given), outputs, aligned)

    @staticmethod
    def of(run: Node) -> "Request":
        """That of a call which is in the graph."""
        call = Call.parse(str(run.args[2]))
        nodes: Any = run.args[0]
        inputs = dict(zip(call.inputs, nodes, strict=True))
        outputs = {it.name: Like(y.shape, y.dtype, it.order) for it, y in zip(call.outputs, value(run), strict=True)}
        return Request(call.label, call.op, inputs, outputs, call.settings, call.scalars, call.aligned)

    @property
    def _first_input(self) -> Tensor:
        first: Tensor = next(value(it) for it in self.given.values() if isinstance(it, Node))
        return first

    @property
    def operands(self) -> dict[str, Operand]:
        """As they are likely to be laid out. Inductor has the last word on the inputs that are not `aligned`."""
        outputs = {
            name: it._replace(order=it.order or image_order(self._first_input)) if len(it.shape) > 2 else it
            for name, it in self.outputs.items()
        }
        first = next(iter(outputs.values()))

        def laid_out(name: str, x: Node | Like) -> Operand:
            if isinstance(x, Like):
                return x.operand
            is_aligned = name in self.aligned and value(x).dim() == len(first.shape)
            return Like(value(x).shape, value(x).dtype, first.order).operand if is_aligned else operand(value(x))

        return {name: laid_out(name, it) for name, it in {**self.given, **outputs}.items()}

    def _described(self) -> tuple[Described, ...]:
        operands = self.operands
        for name, it in operands.items():
            if it.dtype not in FLOATS and name != "indices":
                raise ArgumentError(f"oxidnn computes in float32, float16 and bfloat16, got {it.dtype}")
        return tuple((name, TYPE_NAMES[it.dtype], it.shape, it.strides, 0) for name, it in operands.items())

    def check(self) -> None:
        """Raises `ArgumentError` unless the library takes it. Nothing is planned."""
        settings = {**self.settings, "defaults": self.scalars}
        _native.Plan.output_shape(request(self.op, self._described(), settings), next(iter(self.outputs)))

    def estimate_us(self) -> float:
        device = _settings.device_name(self._first_input.device)
        return estimate_us(self.op, device, self._described(), **self.settings)


class Estimate(Script):
    """Asks the rules by which eager mode leaves calls to PyTorch, of fake tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__(Policy.DECLINE, tensors)
        self._is_large = any(hint(it.numel()) > FEW_ELEMENTS for it in tensors)

    def leave_if(self, is_slower: bool, reason: str) -> None:
        if is_slower and self._is_large:
            raise LeftToPyTorch(reason)


@functools.cache
def _fault_of(device: torch.device) -> str | None:
    """Why no kernel can run there, if that is so. Compiled code has no other kernel to fall back on."""
    if device.type not in DEVICES:
        return f"oxidnn does not run on {device.type}"
    if device.type == "cuda":
        try:
            plan_for(
                "tensor_op", _settings.device_name(device), None, None, (("c", "fp32", (1,), (1,), 0),), kind="set"
            )
        except RuntimeError as error:
            warnings.warn(f"oxidnn leaves everything on {device} to Inductor: {error}", stacklevel=1)
            return str(error)
    return None


def _layers(nodes: Sequence[Node]) -> list[str]:
    stacks = (node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") for node in nodes)
    return list(dict.fromkeys(list(stack.values())[-1][0] if stack else "" for stack in stacks))


class Editor:
    """One graph, while one pass changes it. It must be used under the graph's fake mode."""

    def __init__(self, graph: fx.Graph, notes: list[Note]) -> None:
        self.graph = graph
        self.notes = notes
        # For each node that has taken another's place, what PyTorch's own op would have given.
        self.replaced: dict[Node, Tensor] = {}
        self._template: Node | None = None
        self._last_run: Node | None = None
        self._note_of: dict[Node, Note] = {}
        # What freezing will work out once.
        self.frozen = set(graph.find_nodes(op="placeholder")[: inductor.frozen_inputs()])
        for node in graph.nodes:
            self._mark_if_frozen(node)
        self._mutations = [it for it in graph.nodes if getattr(inductor.schema_of(it), "is_mutable", False)]

    def _mark_if_frozen(self, node: Node) -> None:
        if node.all_input_nodes and self.frozen.issuperset(node.all_input_nodes):
            self.frozen.add(node)

    def rewrite_each(self, label: str, targets: Sequence[Any], rewrite: Callable[["Editor", Node], None]) -> None:
        """`rewrite` may raise `LeftToPyTorch` or `ArgumentError` for as long as it has replaced nothing."""
        for node in [it for it in self.graph.nodes if it.target in targets]:
            if node.users:
                with self.leaving(label, node):
                    self._check_tensors(node)
                    rewrite(self, node)

    @contextmanager
    def leaving(self, label: str, node: Node) -> Iterator[None]:
        try:
            yield
        except (LeftToPyTorch, ArgumentError) as error:
            self.note(label, [node], reason=str(error))

    def _check_tensors(self, node: Node) -> None:
        for x in filter(torch.is_tensor, map(value, node.all_input_nodes)):
            if fault := _fault_of(x.device):
                raise LeftToPyTorch(fault)
            if x.layout is not torch.strided:
                raise LeftToPyTorch(f"oxidnn takes dense tensors, got {x.layout}")
            if inductor.unbacked_symbols(x):
                raise LeftToPyTorch("its sizes depend on data")
            if hint(x.numel()) == 0:
                raise LeftToPyTorch("a tensor is empty")

    def note(self, op: str, nodes: Sequence[Node], fused: Sequence[str] = (), reason: str | None = None) -> None:
        """Without a reason, it tells of the call that was added last."""
        self.notes.append(Note(op, is_backward(nodes[0]), _layers(nodes), list(fused), reason))
        if reason is None and self._last_run:
            self._note_of[self._last_run] = self.notes[-1]

    def note_more(self, run: Node, fused: Sequence[str], nodes: Sequence[Node]) -> None:
        """A call has taken in these nodes too."""
        note = self._note_of[run]
        note.fused.extend(fused)
        note.layers.extend(it for it in _layers(nodes) if it not in note.layers)

    def may_join(self, first: Node, last: Node) -> bool:
        """Whether `first` may run as late as `last`: in the same pass and checkpoint, and with no mutation between."""
        is_placed_alike = all(first.meta.get(key) == last.meta.get(key) for key in (*_PLACEMENT, "custom"))
        is_exact = inductor.config.emulate_precision_casts
        return is_placed_alike and not is_exact and not any(first < it < last for it in self._mutations)

    @contextmanager
    def before(self, place: Node, template: Node | None = None) -> Iterator[None]:
        """New nodes go there, and come from the same line of the model as `template`."""
        outer, self._template = self._template, template or place
        try:
            with self.graph.inserting_before(place):
                yield
        finally:
            self._template = outer

    def add(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        assert self._template is not None
        node = self.graph.call_function(target, args, kwargs)
        node.meta.update({key: self._template.meta[key] for key in _INHERITED if key in self._template.meta})
        self.evaluate(node)
        self._mark_if_frozen(node)
        return node

    @staticmethod
    def evaluate(node: Node) -> None:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), value)
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
        node.meta.pop("tensor_meta", None)

    def run(self, request: Request) -> dict[str, Node]:
        """Adds a call of the library, and returns its outputs by name."""
        sizes = [self.size(length) for output in request.outputs.values() for length in output.shape]
        node = self.add(RUN, list(request.given.values()), sizes, str(request.call))
        self._last_run = node
        return {name: self.add(operator.getitem, node, number) for number, name in enumerate(request.outputs)}

    def amend(self, run: Node, request: Request, fused: Sequence[str], nodes: Sequence[Node] = ()) -> dict[str, Node]:
        """Puts a call that also does the work of `nodes` in the place of one whose outputs it starts with."""
        with self.before(run):
            results = self.run(request)
            old = [item(run, number) for number in range(len(value(run)))]
            for node, new in zip(old, results.values(), strict=False):
                if node in self.replaced:
                    self.replaced[new] = self.replaced[node]
                if node:
                    node.replace_all_uses_with(new)
        assert self._last_run is not None
        self._note_of[self._last_run] = self._note_of.pop(run)
        self.note_more(self._last_run, fused, nodes)
        self.erase(*old)
        return results

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value(node).dtype == dtype else self.add(CAST, node, dtype)

    def reshaped(self, node: Node, shape: Sequence[Any]) -> Node:
        if is_same(value(node).shape, shape):
            return node
        return self.add(aten.reshape.default, node, [self.size(length) for length in shape])

    def size(self, length: Any) -> Any:
        """A length as an argument. A symbolic one is worked out from the graph's inputs."""
        return self._expression(length.node.expr) if isinstance(length, torch.SymInt) else length

    def _expression(self, expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        for source in itertools.filterfalse(is_backward, self.graph.find_nodes(op="placeholder")):
            given = value(source)
            if isinstance(given, torch.SymInt) and given.node.expr == expression:
                return source
            for axis, length in enumerate(given.shape if isinstance(given, Tensor) else ()):
                if isinstance(length, torch.SymInt) and length.node.expr == expression:
                    return self.add(aten.sym_size.int, source, axis)
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            combine, terms = operator.mul, [expression.base] * int(expression.exp)
        elif expression.is_Add or expression.is_Mul:
            combine, terms = operator.add if expression.is_Add else operator.mul, expression.args
        elif isinstance(expression, inductor.FloorDiv):
            combine, terms = operator.floordiv, expression.args
        else:
            raise LeftToPyTorch("its sizes do not follow simply from those of the inputs")
        return functools.reduce(functools.partial(self.add, combine), map(self._expression, terms))

    def replace(self, old: Node | None, new: Node) -> None:
        """Gives the users of `old`, if there are any, `new` in the same shape and type."""
        if old is None:
            return
        new = self.cast(self.reshaped(new, value(old).shape), value(old).dtype)
        self.replaced[new] = self.replaced.get(old, value(old))
        old.replace_all_uses_with(new)

    def erase(self, *nodes: Node | None) -> None:
        """Those that have no users, and what only they used. Dead users would stand in other patterns' way."""
        pending = dict.fromkeys(it for it in nodes if it is not None)
        while pending:
            node, _ = pending.popitem()
            if not node.users and node.op == "call_function" and not node.is_impure():
                pending.update(dict.fromkeys(node.all_input_nodes))
                self.graph.erase_node(node)
