"""Convolutions and linear layers, with their gradients."""

from typing import Any

from torch.fx import Node

from .._operand import Order, channels_last, row_major
from .._ops import convolution, products
from .._script import LeftToPyTorch
from . import upsampling
from .call import IN_ORDER
from .epilogue import Fusion, Position, Product
from .graph import Editor, Estimate, Like, Request, arguments, item, only_user, operand, order_of, value
from .inductor import aten, config, hint

_PER_AXIS = ("stride", "padding", "dilation", "output_padding")


def _zero_padding(node: Node | None, rank: int) -> list[int] | None:
    """What the node adds before and after each spatial axis, from the last to the first."""
    if node is None or node.target is not aten.constant_pad_nd.default:
        return None
    amounts, filling = list(arguments(node)["pad"]), arguments(node)["value"]
    if filling != 0 or len(amounts) > 2 * (rank - 2) or not all(isinstance(it, int) for it in amounts):
        return None
    return amounts + [0] * (2 * (rank - 2) - len(amounts))


class _Layer:
    """What the passes of one convolution share. Zeros that were added to its input become its own padding."""

    def __init__(self, node: Node, y: Node) -> None:
        given = arguments(node)
        self.x, self.w = given["input"], given["weight"]
        self.rank = value(self.x).dim()
        self.is_on_gpu = value(self.x).is_cuda
        if not all(isinstance(it, int) for name in _PER_AXIS for it in (*given[name], given["groups"])):
            raise LeftToPyTorch("its settings are symbolic")
        self.settings: dict[str, Any] = {"groups": given["groups"], "transposed": given["transposed"]}
        for name in _PER_AXIS:
            self.settings[name] = tuple(given[name]) * (self.rank - 2 if len(given[name]) == 1 else 1)
        self.settings["padding_after"] = self.settings["padding"]
        if not given["transposed"]:
            self.settings["output_padding"] = (0,) * (self.rank - 2)
        self.order: Order = channels_last(self.rank) if config.layout_optimization else order_of(value(y))

        pixels = operand(value(self.x if given["transposed"] else y))
        count = pixels.numel // pixels.shape[1] * hint(value(self.w).numel())
        estimate = Estimate([value(self.x), value(self.w), value(y)])
        work = convolution.Work(count, given["groups"], self.order, is_forward=node is y)
        convolution.leave_if_slower(estimate, operand(value(self.x)), operand(value(self.w)), work)
        self.added = None if given["transposed"] else _zero_padding(self.x, self.rank)
        if self.added and min(self.added) < 0:
            self.added = None

    def input(self, absorbs_padding: bool) -> tuple[Node, dict[str, Any]]:
        """The layer's x and its settings, with or without the added zeros."""
        if not (absorbs_padding and self.added):
            return self.x, self.settings
        sides = {"padding": self.added[-2::-2], "padding_after": self.added[::-2]}
        padding = {name: tuple(map(sum, zip(self.settings[name], it, strict=True))) for name, it in sides.items()}
        return self.x.args[0], self.settings | padding

    def aligned(self, **tensors: Node) -> list[str]:
        """The names of those that Inductor should write in the layer's order. The CPU packs its weights anyway."""

        def is_given_packed(x: Node) -> bool:
            return x.op == "placeholder" and operand(value(x)).is_packed(row_major(self.rank))

        names = [name for name, it in tensors.items() if not is_given_packed(it)]
        return [*names, "w"] if self.is_on_gpu else names


def _convolution(editor: Editor, node: Node) -> None:
    layer = _Layer(node, node)
    x, settings = layer.input(absorbs_padding=True)
    w, absorbed = layer.w, ["pad"] if layer.added else []
    with editor.before(node):
        if w in editor.frozen and (source := upsampling.source_of(x, w, settings)):
            x, w, settings = source, upsampling.transposed_filter(editor, w), settings | upsampling.TRANSPOSED
            absorbed.append("upsample")
        if w in editor.frozen and layer.is_on_gpu and not operand(value(w)).is_packed(layer.order):
            w = editor.add(IN_ORDER, w, list(layer.order))
    y = Like(value(node).shape, value(node).dtype, layer.order)
    request = Request("convolution", "conv.forward", {"x": x, "w": w}, {"y": y}, settings, (), layer.aligned(x=x))
    bias = arguments(node)["bias"]
    product = Product(request, Position(node, 1), bias, has_weights_by_channel=not settings["transposed"])
    Fusion(editor, product).apply(node, absorbed)


def _data_gradient(editor: Editor, node: Node, layer: _Layer, dy: Node, dx: Node) -> None:
    crop = only_user(dx)
    is_cropped = bool(layer.added and _zero_padding(crop, layer.rank) == [-it for it in layer.added])
    start = crop if crop and is_cropped else dx
    _, settings = layer.input(absorbs_padding=is_cropped)
    result = Like(value(start).shape, value(start).dtype, layer.order)
    request = Request(
        "convolution_backward_data", "conv.backward_data", {"dy": dy, "w": layer.w}, {"dx": result}, settings
    )
    request = request._replace(aligned=layer.aligned(dy=dy))
    Fusion(editor, Product(request, Position(start, 1))).apply(node, ["crop"] if is_cropped else [])


def _weight_gradient(editor: Editor, node: Node, layer: _Layer, dy: Node, dw: Node) -> None:
    x, settings = layer.input(absorbs_padding=True)
    result = Like(value(dw).shape, value(dw).dtype, layer.order)
    inputs = {"dy": dy, "x": x}
    request = Request("convolution_backward_weights", "conv.backward_weights", inputs, {"dw": result}, settings)
    request = request._replace(aligned=layer.aligned(**inputs))
    Fusion(editor, Product(request, Position(dw, 0))).apply(node, ["pad"] if layer.added else [])


def _convolution_backward(editor: Editor, node: Node) -> None:
    dy: Any = node.args[0]
    layer = _Layer(node, dy)
    dx, dw, db = (item(node, number) for number in range(3))
    if dx:
        _data_gradient(editor, node, layer, dy, dx)
    if dw:
        _weight_gradient(editor, node, layer, dy, dw)
    if db:
        # Inductor can fuse this into a kernel of its own that writes dy.
        with editor.before(db, node):
            editor.replace(db, editor.add(aten.sum.dim_IntList, dy, [0, *range(2, layer.rank)]))
        editor.erase(db)


def _linear(editor: Editor, node: Node) -> None:
    given = arguments(node)
    is_plain = node.target is aten.mm.default
    bias, a, b = (None, given["self"], given["mat2"]) if is_plain else (given["self"], given["mat1"], given["mat2"])
    if given.get("alpha", 1) != 1 or given.get("beta", 1) != 1:
        raise LeftToPyTorch("it has an alpha or a beta")
    estimate = Estimate([value(a), value(b), value(node)])
    products.leave_if_slower(estimate, operand(value(a)), operand(value(b)))
    with editor.before(node):
        w = editor.add(aten.permute.default, b, [1, 0])
    try:
        y = Like(value(node).shape, value(node).dtype, row_major(2))
        request = Request("linear", "linear.forward", {"x": a, "w": w}, {"y": y}, {})
        fusion = Fusion(editor, Product(request, Position(node, 1), bias, has_weights_by_channel=True))
        estimate.leave_if(estimate.is_on_gpu and not fusion.does_more, "with nothing to fuse, cuBLAS is as fast")
        fusion.apply(node)
    finally:
        editor.erase(w)


def rewrite(editor: Editor) -> None:
    editor.rewrite_each("convolution", [aten.convolution.default], _convolution)
    editor.rewrite_each("convolution_backward", [aten.convolution_backward.default], _convolution_backward)
    editor.rewrite_each("linear", [aten.mm.default, aten.addmm.default], _linear)
