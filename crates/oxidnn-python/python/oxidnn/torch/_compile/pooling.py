"""Max pooling in training. Its indices are a byte each, and only its gradient reads them."""

import torch
from torch.fx import Node

from .._ops import pooling
from .._script import LeftToPyTorch
from .graph import Editor, Estimate, Like, Request, arguments, item, only_user, operand, value
from .inductor import aten, hint

_FORWARD = aten.max_pool2d_with_indices.default
_BACKWARD = aten.max_pool2d_with_indices_backward.default
OPS = (_FORWARD, _BACKWARD)
_WINDOW = ("kernel_size", "stride", "padding", "dilation")


def _max_pool(editor: Editor, node: Node) -> None:
    given = arguments(node)
    x, y, backward = given["self"], item(node, 0), only_user(item(node, 1))
    if y is None or backward is None or backward.target is not _BACKWARD:
        raise LeftToPyTorch("only the gradient of a maximum gains")
    window = [[it] if isinstance(it := given[name], int) else list(it) for name in _WINDOW]
    if value(x).dim() != 4 or not all(isinstance(it, int) for lengths in window for it in lengths):
        raise LeftToPyTorch("it has no batch, or its settings are symbolic")
    size, stride, padding, dilation = window
    layer = pooling.maximum(2, operand(value(x)), size, stride, padding, dilation, given["ceil_mode"])
    settings = layer.settings | {"index_mode": "window"}
    is_unaligned = hint(value(x).shape[1]) * value(x).dtype.itemsize % 16 != 0
    Estimate([value(x)]).leave_if(value(x).is_cuda and is_unaligned, "its channels are not a multiple of 16 bytes")

    result = Like(value(y).shape, value(y).dtype)
    indices = result._replace(dtype=torch.uint8)
    forward = Request("max_pool", "pool.forward", {"x": x}, {"y": result, "indices": indices}, settings, (), ["x"])
    # The indices come first, so that dx is laid out as they are.
    inputs: dict[str, Node | Like] = {"indices": indices, "dy": backward.all_input_nodes[0]}
    dx = Like(value(x).shape, value(x).dtype)
    gradient = Request("max_pool_backward", "pool.backward", inputs, {"dx": dx}, settings, (), list(inputs))
    forward.check()
    gradient.check()
    with editor.before(node):
        results = editor.run(forward)
        editor.note(forward.label, [node])
        editor.replace(y, results["y"])
    with editor.before(backward):
        gradient = gradient._replace(inputs={"indices": results["indices"], "dy": backward.all_input_nodes[0]})
        editor.note(gradient.label, [backward])
        editor.replace(backward, editor.run(gradient)["dx"])
    editor.erase(y, backward)


def rewrite(editor: Editor) -> None:
    editor.rewrite_each("max_pool", [_FORWARD], _max_pool)
