"""Sums and statistics of a product's output, from its own epilogue.

Those are a batch norm's statistics in training, a bias's gradient, and the mean of squeeze-and-excitation. Each is
taken only where the library has a kernel that spares a pass over the output.
"""

from collections.abc import Iterator

import torch
from torch.fx import Node

from .._operand import row_major
from .epilogue import Position
from .graph import CAST, RESHAPES, Editor, Like, Request, arguments, is_backward, item, value
from .inductor import aten
from .requests import pass_us, producer_of, rewrite_runs, takes_less

_PRODUCTS = ("conv.forward", "conv.backward_data", "linear.forward")
_REDUCTIONS = {aten.sum.dim_IntList: "sum", aten.mean.dim: "mean"}
# A reduction of its own only reads, and so would cost half of a pass.
_MOST_PASSES = 0.45


def _ending_with(request: Request, results: dict[str, Like]) -> Request:
    post_ops = (*request.settings.get("post_ops", ()), *results)
    return request._replace(outputs={**request.outputs, **results}, settings={**request.settings, "post_ops": post_ops})


def _statistics(editor: Editor, run: Node, norm: Request) -> None:
    x = norm.inputs["x"]
    producer = producer_of(x, ["conv.forward"])
    if not producer or not isinstance(x, Node) or not editor.may_join(producer, run):
        return
    product = Request.of(producer)
    if "mean" in product.outputs:
        return
    vector = Like(value(x).shape[1:2], torch.float32, (0,))
    measuring = _ending_with(product, {"mean": vector, "variance": vector})
    given = norm._replace(inputs={**norm.inputs, "batch_mean": vector, "batch_variance": vector})
    if takes_less([measuring, given], [product, norm]):
        results = editor.amend(producer, measuring, ["mean", "variance"])
        statistics = {"x": results["y"], "batch_mean": results["mean"], "batch_variance": results["variance"]}
        # The residual may be the same output.
        editor.amend(run, given._replace(inputs={**Request.of(run).inputs, **statistics}), [])


def _reductions(at: Position) -> Iterator[tuple[Node, Position]]:
    """Those that read the value at `at`, through views and widening."""
    for user in at.node.users:
        if user.target in _REDUCTIONS:
            yield user, at
        elif user.target is CAST and value(user).dtype is torch.float32:
            yield from _reductions(Position(user, at.channel_axis, at.views))
        elif user.target in (*RESHAPES, aten.permute.default) and (viewed := at.after_view(user)):
            yield from _reductions(viewed)


def _result(reduction: Node, at: Position, output: Like) -> Like | None:
    """If it is for each channel, or for each image and channel."""
    rank = value(at.node).dim()
    kept = set(range(rank)) - {axis % rank for axis in arguments(reduction)["dim"] or range(rank)}
    dtype = value(reduction).dtype
    if dtype not in (output.dtype, torch.float32):
        return None
    if kept == {at.channel_axis}:
        return Like(output.shape[1:2], dtype, (0,))
    is_by_image = kept == {0, 1} and rank > 2 and not at.views
    return Like([*output.shape[:2], *[1] * (rank - 2)], dtype, row_major(rank)) if is_by_image else None


def _reduce(editor: Editor, run: Node, product: Request) -> None:
    y = item(run, 0)
    output = next(iter(product.outputs.values()))
    for reduction, at in _reductions(Position(y, 1)) if y else ():
        name = _REDUCTIONS[reduction.target]
        result = _result(reduction, at, output)
        is_placed_alike = is_backward(reduction) == is_backward(run) and editor.may_join(run, reduction)
        if not result or not is_placed_alike or name in product.outputs:
            continue
        fused = _ending_with(product, {name: result})
        if takes_less([fused], [product], lambda: _MOST_PASSES * pass_us(y)):
            results = editor.amend(run, fused, [name], [reduction])
            with editor.before(reduction):
                editor.replace(reduction, results[name])
            editor.erase(reduction)
            return


def rewrite(editor: Editor) -> None:
    rewrite_runs(editor, ["batch_norm.training"], _statistics)
    rewrite_runs(editor, _PRODUCTS, _reduce)
