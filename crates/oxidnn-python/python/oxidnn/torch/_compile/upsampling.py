"""Nearest upsampling by two and then a 3x3 filter, as one transposed convolution.

Along an axis, each input element stands in two neighbouring places, so it meets the sum of two neighbouring taps. The
filter `[a, b, c]` thus becomes `[c, b + c, a + b, a]` at a stride of two. That takes 4 products for an output in place
of 9, and the upsampled image is never written.
"""

from typing import Any

import torch
from torch import fx
from torch.fx import Node

from .._script import FEW_ELEMENTS, FLOATS
from . import inductor
from .graph import CAST, Editor, value
from .inductor import aten, prims

_GEOMETRY = {"groups": 1, "transposed": False, "stride": (1, 1), "dilation": (1, 1), "padding": (1, 1)}
_TAPS = 16
TRANSPOSED = {"transposed": True, "stride": (2, 2)}
# PyTorch has already turned the upsampling into indexing, by what these make of a range.
_INDEX_ARITHMETIC = (prims.iota.default, CAST, aten.add.Tensor, aten.mul.Tensor, aten.unsqueeze.default)


def _indices(node: Any) -> Any:
    """Their values on the CPU. It raises `LookupError` if they depend on anything."""
    if node.target not in _INDEX_ARITHMETIC:
        raise LookupError
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), _indices)
    if node.target is prims.iota.default:
        kwargs = {**kwargs, "device": torch.device("cpu")}
    return node.target(*args, **kwargs)


def _before_copies(x: Node, dtype: torch.dtype) -> Node:
    """Through casts too, as far as they are between this type and float32."""
    while x.target in (CAST, aten.clone.default) and value(x.args[0]).dtype in (dtype, torch.float32):
        x = x.all_input_nodes[0]
    return x


def source_of(x: Node, w: Node, settings: dict[str, Any]) -> Node | None:
    """The image that `x` doubles, if the layer is of the kind that can read it instead."""
    dtype = value(x).dtype
    doubled = _before_copies(x, dtype)
    is_suited = value(w).shape[2:] == (3, 3) and all(settings[name] == it for name, it in _GEOMETRY.items())
    if not is_suited or settings["padding_after"] != (1, 1) or dtype not in FLOATS:
        return None
    if doubled.target is not aten._unsafe_index.Tensor or inductor.has_symbols(value(doubled)):
        return None
    source, by_axis = _before_copies(doubled.all_input_nodes[0], dtype), doubled.args[1]
    if not isinstance(by_axis, list | tuple) or [it is None for it in by_axis] != [True, True, False, False]:
        return None
    if inductor.has_symbols(value(source)) or value(source).dtype != dtype:
        return None
    # The new filter is kept beside the model's own, so it must be smaller than the image that it spares.
    if value(w).numel() * _TAPS // 9 > max(value(doubled).numel(), FEW_ELEMENTS):
        return None
    with inductor.without_modes():
        try:
            rows, columns = map(_indices, by_axis[2:])
        except LookupError:
            return None
        height, width = (torch.arange(2 * length, device="cpu") // 2 for length in value(source).shape[2:])
        return source if torch.equal(rows, height[:, None]) and torch.equal(columns, width) else None


def transposed_filter(editor: Editor, w: Node) -> Node:
    taps = editor.add(aten.flip.default, editor.cast(w, torch.float32), [2, 3])
    for unpadded in ([], [0, 0]):
        shifted = (editor.add(aten.constant_pad_nd.default, taps, [*unpadded, *side]) for side in ((0, 1), (1, 0)))
        taps = editor.add(aten.add.Tensor, *shifted)
    return editor.add(aten.permute.default, editor.cast(taps, value(w).dtype), [1, 0, 2, 3])
