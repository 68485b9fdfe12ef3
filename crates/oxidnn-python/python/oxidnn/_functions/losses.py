"""Losses. Labels, classes and lengths are int32 or int64 arrays on the device of `x`."""

from typing import Literal

from .._dlpack import ArrayT, SupportsDLPack, imported, shape_of
from .._errors import ArgumentError
from .._native import Array
from .._run import Tensors, evaluate, launch

__all__ = ["ctc_loss", "multi_margin_loss", "soft_margin_loss"]

Reduction = Literal["none", "sum", "mean"]


def soft_margin_loss(x: ArrayT, target: SupportsDLPack, *, reduction: Reduction = "mean") -> ArrayT:
    """`log(1 + exp(-target x))`"""
    results = launch("soft_margin.forward", {"x": x, "target": target}, reduction=reduction)
    return imported(_loss(results, reduction), x)


def multi_margin_loss(
    x: ArrayT,
    target: SupportsDLPack,
    weight: SupportsDLPack | None = None,
    *,
    power: int = 1,
    margin: float = 1.0,
    reduction: Reduction = "mean",
) -> ArrayT:
    """The hinge loss of each sample's scores `[samples, classes]` against its class, as in PyTorch."""
    tensors: Tensors = {"x": x, "target": target, "weight": weight}
    results = launch("multi_margin.forward", tensors, (("margin", margin),), power=power, reduction=reduction)
    return imported(_loss(results, reduction), x)


def ctc_loss(
    x: ArrayT,
    labels: SupportsDLPack,
    input_lengths: SupportsDLPack,
    label_lengths: SupportsDLPack,
    *,
    blank: int = 0,
    logits: bool = False,
    infeasible: Literal["error", "infinite", "zero"] = "error",
) -> ArrayT:
    """Each sample's negative log-likelihood.

    `x` is `[steps, samples, classes]`, and holds log probabilities or logits. `labels` is `[samples, longest]`.
    `infeasible` says what becomes of labels that no alignment gives.
    """
    shape = shape_of("labels", labels)
    if len(shape) != 2:
        raise ArgumentError(f"the shape of labels must be [samples, longest], got {shape}")
    tensors: Tensors = {"x": x, "labels": labels, "input_lengths": input_lengths, "label_lengths": label_lengths}
    settings = {"blank": blank, "infeasible": infeasible, "input": "logits" if logits else "log_probabilities"}
    return evaluate("ctc", x, tensors, gradient=False, longest=shape[1], **settings)


def _loss(results: dict[str, Array], reduction: Reduction) -> Array:
    """A total has no axes."""
    return results["y"].squeeze(() if reduction == "none" else (0,))
