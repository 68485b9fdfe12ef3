"""A block of convolutions and batch norms as one node of autograd.

The kernels are those of the single ops. With a node for each op and a tensor for each value, the host would take longer
over a training step than a fast GPU does. And where a value has two users, the data gradient of one adds the other's
gradient as it writes its own, which saves two of the four trips through memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._errors import ArgumentError
from .._batch_norm import batch_norm_backward, train_in_place
from .._conv import Geometry, add_data_gradient, conv, conv_backward_data, weights_gradient
from .._launch import Job
from .._op import PLAIN, unchecked_apply
from .._script import Rehearsal, Script, without
from .._tensors import empty, is_channels_last

# The filter, the scale, the bias, the running mean and the running variance.
LAYER_TENSORS = 5


class Link(NamedTuple):
    """What a chain reads. Values are numbered: first the block's inputs, then each chain's result."""

    source: int
    residual: int | None


class Settings(NamedTuple):
    """One chain's. `norm` is epsilon, the activation and its parameter."""

    geometry: Geometry
    momentum: float
    norm: tuple[float, str | None, float]


class _Pass(NamedTuple):
    """What going forward through a chain leaves for going back."""

    x: Tensor
    residual: Tensor | None
    y: Tensor
    # The filter as it was given, and as it was read.
    weight: Tensor
    w: Tensor
    geometry: Geometry
    # The arguments of `batch_norm_backward` after dy.
    norm: tuple[Any, ...]


class _Tape:
    """Rehearses chains, and then their gradients. `wanted` and `gradients` go by a tensor's `id`."""

    def __init__(self, wanted: set[int]) -> None:
        self.forward, self.backward, self.wanted = Rehearsal(), Rehearsal(), wanted
        self.passes: list[_Pass] = []
        self.gradients: dict[int, Tensor] = {}

    def chain(self, settings: Settings, x: Tensor, residual: Tensor | None, weight: Tensor, *vectors: Tensor) -> Tensor:
        (geometry, momentum, norm), (scale, bias, *running), run, w = settings, vectors, self.forward, weight
        if weight.dtype is not x.dtype:
            w = run(_converted, weight, x.dtype, is_channels_last(x) or is_channels_last(weight))
        sums = run(conv.function, x, w, None, *geometry)
        if sums.numel() == sums.shape[1]:
            raise ArgumentError("Expected more than 1 value per channel when training")
        results: tuple[Tensor, ...] = run(
            train_in_place.function, sums, scale, bias, residual, *running, momentum, *norm
        )
        y, *saved = results[:3]
        if not self.wanted.isdisjoint(map(id, (x, residual, weight, scale, bias))):
            self.wanted.add(id(y))
            # Without an activation, the residual's gradient is dy itself.
            arguments = (sums, scale, bias, residual if norm[1] else None, *saved, True, *norm)
            self.passes.append(_Pass(x, residual, y, weight, w, geometry, arguments))
        return y

    def go_back(self, last: Tensor, dy: Tensor) -> None:
        run, found = self.backward, self.gradients
        found[id(last)] = dy
        for x, residual, y, weight, w, geometry, norm in reversed(self.passes):
            dy, (_, scale, bias, *_) = found[id(y)], norm
            dsums, found[id(scale)], found[id(bias)], dresidual = run(batch_norm_backward.function, dy, *norm)
            if residual is not None:
                found[id(residual)] = dy if dresidual is None else dresidual
            if id(x) in self.wanted and id(x) in found:
                found[id(x)] = run(add_data_gradient, dsums, w, found[id(x)], is_channels_last(x), geometry)
            elif id(x) in self.wanted:
                found[id(x)] = run(conv_backward_data.function, dsums, w, x.shape, is_channels_last(x), *geometry)
            if id(weight) in self.wanted:
                # Autograd converts from one 16-bit type to the other.
                dtype = torch.float32 if weight.dtype is torch.float32 else x.dtype
                found[id(weight)] = run(weights_gradient, dsums, x, w.shape, is_channels_last(weight), geometry, dtype)


def _converted(x: Tensor, dtype: torch.dtype, channels_last: bool) -> Job:
    y = empty(x, x.shape, channels_last, dtype)
    return Job(y, "tensor_op", {"x": x, "y": y}, {"kind": "transform"})


class Training:
    """Both directions of a block, for tensors like these: its inputs, and then each chain's `LAYER_TENSORS`.

    Each must be packed, and aligned to 16 bytes. Raises `ArgumentError` if the block cannot run as a whole.
    """

    def __init__(self, links: Sequence[Link], settings: Sequence[Settings], tensors: Sequence[Tensor]) -> None:
        # A tensor that is given twice gets two stand-ins.
        given, inputs = [tensor.detach() for tensor in tensors], len(tensors) - LAYER_TENSORS * len(links)
        tape = _Tape({id(stand_in) for stand_in, tensor in zip(given, tensors, strict=True) if tensor.requires_grad})
        values, starts = given[:inputs], range(inputs, len(given), LAYER_TENSORS)
        for (source, residual), chain, start in zip(links, settings, starts, strict=True):
            addend = None if residual is None else values[residual]
            values.append(tape.chain(chain, values[source], addend, *given[start : start + LAYER_TENSORS]))
        y, dy = values[-1], torch.empty_like(values[-1])
        tape.go_back(y, dy)

        read = set(map(id, tape.backward.tensors()))
        kept = [tensor for tensor in without(tape.forward.tensors(), given) if id(tensor) in read]
        self.forward = Script(tape.forward, given, kept, [y])
        # The places of the tensors that are saved besides the arena.
        self.saves = [place for place, tensor in enumerate(given) if id(tensor) in read]

        gradients = [tape.gradients[id(tensor)] if id(tensor) in tape.wanted else None for tensor in given]
        results = without([gradient for gradient in gradients if gradient is not None], [dy])
        incoming = [dy, *(given[place] for place in self.saves)]
        self.backward = Script(tape.backward, incoming, kept, results)
        self.layouts = [((self.forward.kept_bytes,), (1,), torch.uint8, dy.device, 0), *map(_layout, incoming)]
        # Where each tensor's gradient is, among `None`, dy and the results.
        self.returns = list(map([*map(id, (None, dy, *results))].index, map(id, gradients)))


def _layout(tensor: Tensor) -> tuple[Any, ...] | None:
    if type(tensor) not in PLAIN or tensor.is_neg():
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15


def _laid_out(tensor: Tensor, layout: Any) -> Tensor:
    shape, strides, dtype, device, _ = layout
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(tensor)


class OxidnnBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, training: Training, addresses: list[int], *tensors: Tensor) -> Tensor:
        kept = training.forward.allocate(training.forward.kept_bytes)
        ctx.training = training
        ctx.save_for_backward(kept, *[tensors[place] for place in training.saves])
        return training.forward.run(addresses, kept)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("oxidnn's batch norm has no double backward")
        training, (kept, *saved) = ctx.training, ctx.saved_tensors
        # dy may lie in any way, and so may what a hook on saved tensors gives back.
        kept, *tensors = [
            tensor if _layout(tensor) == layout else _laid_out(tensor, layout)
            for tensor, layout in zip((kept, dy, *saved), training.layouts, strict=True)
        ]
        gradients = [None, dy, *training.backward.run(list(map(Tensor.data_ptr, tensors)), kept)]
        return None, None, *map(gradients.__getitem__, training.returns)


train = unchecked_apply(OxidnnBlock)
