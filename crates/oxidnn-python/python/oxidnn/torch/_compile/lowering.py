"""Our nodes as lines of Inductor's generated code.

A line calls the native module directly, without PyTorch's dispatcher. Inductor allocates a single output itself, and so
reuses its memory as it does that of its own kernels.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from .._operand import Order
from .call import IN_ORDER, PUT, ROOM, RUN, RUN_INTO, Call
from .graph import is_view, item, order_of
from .inductor import V, aten, ir, is_frozen, lowering

_RUNNING_STATISTICS = ("running_mean", "running_variance")


def _write_call(node: Any, wrapper: Any, *outputs: str) -> None:
    # With CUDA graphs, the line may stand in a function of its own.
    root = wrapper
    while hasattr(root, "parent_wrapper"):
        root = root.parent_wrapper
    text = str(node.call)
    name = f"oxidnn_{node.call.label}_{hashlib.sha256(text.encode()).hexdigest()[:10]}"
    root.add_import_once("import oxidnn.torch._compile.call")
    root.add_import_once(f"{name} = oxidnn.torch._compile.call.kernel({text!r})")
    arguments = [*(it.codegen_reference() for it in node.inputs), *outputs]
    if node.packs_weights:
        # The loaded code owns them, as it does the frozen weights.
        arguments.append(f"{node.get_name()}_packed")
        root.add_import_once(f"{arguments[-1]} = oxidnn._native.PackedWeights()")
    wrapper.writeline(f"{name}({', '.join(arguments)})")


class _OneOutput(ir.ExternKernelOut):  # type: ignore[misc]
    def __init__(self, call: Call, packs_weights: bool, layout: Any, inputs: Sequence[Any]) -> None:
        super().__init__(layout, inputs, python_kernel_name=f"oxidnn_{call.label}")
        self.call = call
        self.packs_weights = packs_weights

    def codegen(self, wrapper: Any) -> None:
        self.codegen_comment(wrapper)
        _write_call(self, wrapper, self.codegen_reference())


class _SeveralOutputs(ir.ExternKernel):  # type: ignore[misc]
    """Its value is a tuple, which it allocates itself: Inductor would allocate empty buffers long before their use."""

    def __init__(
        self, call: Call, packs_weights: bool, layouts: Sequence[Any], inputs: Sequence[Any], updated: Sequence[Any]
    ) -> None:
        device = layouts[0].device
        name = f"oxidnn_{call.label}"
        super().__init__(
            None, ir.MultiOutputLayout(device=device), self.unwrap_storage(inputs), python_kernel_name=name
        )
        self.call = call
        self.packs_weights = packs_weights
        self._layouts = layouts
        nothing = ir.NoneLayout(device=device)
        self.mutation_outputs = [ir.MutationOutput(nothing, it, self) for it in self.unwrap_storage(updated)]
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        self.outputs = [ir.MultiOutput(layout, self, [(tuple, n)], True) for n, layout in enumerate(layouts)]

    def should_allocate(self) -> bool:
        return False

    def codegen(self, wrapper: Any) -> None:
        lines = (wrapper.make_allocation("_", it.device, it.dtype, it.size, it.stride) for it in self._layouts)
        self.codegen_comment(wrapper)
        wrapper.writeline(f"{self.get_name()} = ({''.join(line.removeprefix('_ = ') + ', ' for line in lines)})")
        _write_call(self, wrapper, f"*{self.get_name()}")


class _IntoSlice(ir.ExternKernel):  # type: ignore[misc]
    """Its last input is its output, which is a slice of `whole`."""

    def __init__(self, call: Call, packs_weights: bool, inputs: Sequence[Any], whole: Any) -> None:
        nothing = ir.NoneLayout(device=whole.get_device())
        super().__init__(None, nothing, self.unwrap_storage(inputs), python_kernel_name=f"oxidnn_{call.label}")
        self.call = call
        self.packs_weights = packs_weights
        self.mutation_outputs = [ir.MutationOutput(nothing, it, self) for it in self.unwrap_storage([whole])]
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)

    def should_allocate(self) -> bool:
        return False

    def codegen(self, wrapper: Any) -> None:
        self.codegen_comment(wrapper)
        _write_call(self, wrapper)


def _packed_strides(shape: Sequence[Any], order: Order) -> list[Any]:
    strides: list[Any] = ir.FlexibleLayout.fill_ordered(shape, list(reversed(order)))
    return strides


def _in_order(x: Any, order: Order) -> Any:
    if not isinstance(x.data, ir.BaseView):
        # Otherwise its other users would compute it again.
        x.realize()
    packed = ir.ExternKernel.require_exact_strides(x, _packed_strides(x.get_size(), order))
    return packed if isinstance(packed, ir.TensorBox) else ir.TensorBox(packed)


def _lower_in_order(x: Any, order: Order) -> Any:
    source = V.graph.current_node.args[0]
    # Inductor may write into the result, so that shares its memory with nothing that is still read.
    is_shared = len(source.users) > 1 or is_view(source) or source.op != "call_function"
    return _in_order(ir.ExternKernel.copy_input(x) if is_shared else x, order)


def _as_it_lies(x: Any) -> Any:
    stored = ir.ExternKernel.require_stride1(ir.ExternKernel.realize_input(x))
    ir.as_storage_and_layout(stored, freeze=True)
    return stored


def _layout(like: Tensor) -> Any:
    shape = ir.convert_shape_to_inductor(like.shape)
    return ir.FixedLayout(like.device, like.dtype, shape, _packed_strides(shape, order_of(like)))


def _updates_statistics(node: Node, call: Call, sources: dict[str, Node]) -> bool:
    """Whether a batch norm's new statistics are only copied over the old ones, which nothing else reads."""
    numbers = {output.name: number for number, output in enumerate(call.outputs)}
    for name in _RUNNING_STATISTICS:
        new = item(node, numbers.get(f"next_{name}", -1))
        if new is None or len(new.users) != 1 or sources[name].op != "placeholder":
            return False
        (copy,) = new.users
        is_update = copy.target is aten.copy_.default and copy.args[0] is sources[name]
        if not is_update or set(sources[name].users) != {node, copy} or sources[name].meta["val"].stride() != (1,):
            return False
    return True


def _stored_inputs(call: Call, inputs: Sequence[Any], order: Order) -> list[Any]:
    named = zip(call.inputs, inputs, strict=True)
    return [_in_order(x, order) if name in call.aligned else _as_it_lies(x) for name, x in named]


def _packs_weights(call: Call, sources: Sequence[Node]) -> bool:
    """No GPU kernel reads weights in a form of its own."""
    w = dict(zip(call.inputs, sources, strict=True)).get("w")
    return w is not None and is_frozen(w) and w.meta["val"].device.type == "cpu"


def _lower_run(inputs: Sequence[Any], _sizes: object, text: str) -> list[Any]:
    node = V.graph.current_node
    call = Call.parse(text)
    sources = dict(zip(call.inputs, node.args[0], strict=True))
    given = dict(zip(call.inputs, inputs, strict=True))
    examples = node.meta["val"]
    stored = _stored_inputs(call, inputs, order_of(examples[0]))
    packs_weights = _packs_weights(call, node.args[0])
    layouts = [_layout(example) for example in examples]
    if len(layouts) == 1:
        return [ir.TensorBox.create(_OneOutput(call, packs_weights, layouts[0], stored))]

    updated = [given[name] for name in _RUNNING_STATISTICS] if _updates_statistics(node, call, sources) else []
    # The new statistics come last.
    count = len(layouts) - len(updated)
    call = call._replace(outputs=call.outputs[:count])
    kernel = _SeveralOutputs(call, packs_weights, layouts[:count], stored, updated)
    return [*map(ir.TensorBox.create, kernel.outputs), *updated]


def _lower_room(_beside: Any, sizes: Sequence[Any], order: Order, dtype: Any, _name: str) -> Any:
    empty = lowering.lowerings[aten.empty_strided.default]
    return empty(sizes, _packed_strides(sizes, order), dtype=dtype, device=V.graph.current_node.meta["val"].device)


def _slice(whole: Any, axis: int, start: int, end: int) -> Any:
    return lowering.lowerings[aten.slice.Tensor](whole, axis, start, end)


def _lower_put(whole: Any, part: Any, axis: int, start: int) -> Any:
    lowering.mutate_to(_slice(whole, axis, start, start + part.get_size()[axis]), part)
    return whole


def _lower_run_into(inputs: Sequence[Any], whole: Any, text: str, axis: int, start: int, end: int) -> Any:
    node = V.graph.current_node
    call = Call.parse(text)
    stored = _stored_inputs(call, inputs, order_of(node.meta["val"]))
    output = ir.ExternKernel.realize_input(_slice(whole, axis, start, end))
    _IntoSlice(call, _packs_weights(call, node.args[0]), [*stored, output], whole)
    return whole


lowering.register_lowering(ROOM, type_promotion_kind=None)(_lower_room)
lowering.register_lowering(PUT, type_promotion_kind=None)(_lower_put)
lowering.register_lowering(RUN_INTO, type_promotion_kind=None)(_lower_run_into)
lowering.register_lowering(RUN, type_promotion_kind=None)(_lower_run)
lowering.register_lowering(IN_ORDER, type_promotion_kind=None)(_lower_in_order)
lowering.add_needs_realized_inputs([RUN, RUN_INTO])
