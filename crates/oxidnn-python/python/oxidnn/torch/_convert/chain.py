"""Convolution, batch norm, residual and activation as one step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._conv import conv_fused, output_shape
from .._op import autocast_type, cast, check_tensors, needs_gradient
from ..nn._convolutions import Convolution
from ..nn._norms import BatchNorm

# A convolution's scale and bias, for each chain whose batch norm is folded.
Folds = dict[int, tuple[Tensor, Tensor]]


class Activation(NamedTuple):
    name: str
    alpha: float
    # The call as the model made it, for where there is nothing to fuse it into.
    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The module that made it, if one did.
    module: nn.Module | None


@dataclass
class Chain:
    """Any part may be absent, but not both the convolution and the norm. Each call fuses what its mode allows."""

    number: int
    conv: Convolution | None = None
    norm: BatchNorm | None = None
    add: Callable[[Tensor, Any], Tensor] | None = None
    activation: Activation | None = None

    def __call__(self, x: Tensor, folds: Folds, residual: Any = None) -> Tensor:
        conv, norm = self.conv, self.norm
        if conv is not None:
            check_tensors((x,))
            # Each is read once: a parametrisation computes it anew, and may take a step as it does.
            weight, bias, fold = conv.weight, conv.bias, folds.get(self.number)
            tracked = needs_gradient(x, weight, bias, residual if isinstance(residual, Tensor) else None)
            if not tracked and x.dim() == weight.dim() and (norm is None or fold is not None):
                scale, bias = (None, bias) if fold is None else fold
                return self._infer(conv, x, weight, scale, bias, residual)
            x = conv._conv_forward(x, weight, bias)
        if norm is None:
            return self._finish(x, residual)
        if not self._takes(residual, x, x.shape):
            return self._finish(norm._normalise(x), residual)
        return norm._normalise(x, residual, *self.epilogue())

    def _infer(
        self, conv: Convolution, x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, residual: Any
    ) -> Tensor:
        if self.norm is not None:
            self.norm._check_input_dim(x)  # type: ignore[no-untyped-call]
        x, geometry = conv._padded(x, weight, conv.output_padding)
        x, weight = cast(autocast_type(x), x, weight)
        whole = self.add is None or self._takes(residual, x, output_shape(x, weight, geometry))
        tail = (residual, *self.epilogue()) if whole else (None, None, 0.0)
        y: Tensor = conv_fused(x, weight, scale, bias, *tail, *geometry)
        return y if whole else self._finish(y, residual)

    def _takes(self, residual: Any, like: Tensor, shape: Sequence[int]) -> bool:
        """Whether adding it needs no broadcast and no promotion."""
        if self.add is None:
            return True
        return isinstance(residual, Tensor) and residual.dtype == like.dtype and residual.shape == tuple(shape)

    def epilogue(self) -> tuple[str | None, float]:
        return (None, 0.0) if self.activation is None else (self.activation.name, self.activation.alpha)

    def _finish(self, y: Tensor, residual: Any) -> Tensor:
        y = y if self.add is None else self.add(y, residual)
        last = self.activation
        return y if last is None else last.function(y, *last.args, **last.kwargs)

    def modules(self) -> list[nn.Module]:
        parts = (self.conv, self.norm, self.activation.module if self.activation else None)
        return [part for part in parts if part is not None]

    def __str__(self) -> str:
        parts = {"conv": self.conv, "batch norm": self.norm, "residual": self.add}
        names = [name for name, part in parts.items() if part is not None]
        return " + ".join(names + ([self.activation.name] if self.activation else []))


def vectors_of(norm: BatchNorm) -> list[Tensor | None]:
    """Its weight, bias, mean and variance. One that is parametrised counts as absent."""
    parameters, buffers = norm._parameters, norm._buffers
    return [parameters.get("weight"), parameters.get("bias"), buffers.get("running_mean"), buffers.get("running_var")]


def fold(chains: Sequence[Chain]) -> Folds:
    """Turns each frozen batch norm into a scale and a bias for the convolution before it.

    This is done anew for each call, so nothing can go stale, even in a replayed graph. Norms that are alike are folded
    together, so a whole network takes a handful of small launches.
    """
    alike: dict[tuple[Any, ...], list[tuple[int, list[Tensor]]]] = {}
    for chain in chains:
        conv, norm = chain.conv, chain.norm
        if conv is None or norm is None or norm.training or norm.num_features != conv.out_channels:
            continue
        vectors = vectors_of(norm)
        if all(vector is not None for vector in vectors):
            present: list[Any] = vectors + ([] if conv.bias is None else [conv.bias])
            if not needs_gradient(*present):
                alike.setdefault((norm.eps, len(present), present[0].device), []).append((chain.number, present))

    folds = {}
    for (eps, count, _), members in alike.items():
        joined = torch.cat([vectors[row] for row in range(count) for _, vectors in members])
        weight, bias, mean, variance, *offset = joined.float().view(count, -1).unbind()
        scale = weight * (variance + eps).rsqrt()
        shift = torch.addcmul(bias, mean - offset[0] if offset else mean, scale, value=-1)
        lengths = [vectors[0].shape[0] for _, vectors in members]
        pairs = zip(scale.split_with_sizes(lengths), shift.split_with_sizes(lengths), strict=True)
        folds.update({number: pair for (number, _), pair in zip(members, pairs, strict=True)})
    return folds
