"""Recurrent layers."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Literal

from .._dlpack import ArrayT, SupportsDLPack, imported, shape_of
from .._errors import ArgumentError
from .._run import Like, launch
from .pointwise import cast

__all__ = ["rnn"]


def rnn(
    x: ArrayT,
    weights: Mapping[str, SupportsDLPack],
    hx: SupportsDLPack | None = None,
    cx: SupportsDLPack | None = None,
    *,
    cell: Literal["relu", "tanh", "lstm", "gru"],
    batch_first: bool = False,
    lengths: Sequence[int] | None = None,
) -> tuple[ArrayT, ...]:
    """Runs a stack of recurrent layers, and returns `y`, the last hidden state, and for an LSTM the last cell state.

    `weights` is the `state_dict()` of PyTorch's layer, whose names and shapes give the layers, the directions, the
    biases and the projection. `x` is `[steps, batch, width]`, or with `batch_first` `[batch, steps, width]`. `lengths`
    has each sequence's steps, beyond which `y` is zero. The states are `[layers * directions, batch, width]`.
    """
    shape = shape_of("x", x)
    if len(shape) != 3:
        raise ArgumentError(f"x must have three axes, got the shape {shape}")
    if "weight_hh_l0" not in weights or len(shape_of("weight_hh_l0", weights["weight_hh_l0"])) != 2:
        raise ArgumentError(f"the weights must have the matrix weight_hh_l0, got {', '.join(weights)}")
    steps, batch = (shape[1], shape[0]) if batch_first else shape[:2]
    rows, state_width = shape_of("weight_hh_l0", weights["weight_hh_l0"])
    hidden = rows // {"lstm": 4, "gru": 3}.get(cell, 1)
    layers = next(layer for layer in itertools.count() if f"weight_hh_l{layer}" not in weights)
    bidirectional = "weight_hh_l0_reverse" in weights
    states = (layers * (2 if bidirectional else 1), batch)

    given = {"x": x, "hx": hx, "cx": cx, **weights}
    # The kernels take only packed tensors, and a copy costs little beside the products.
    packed = {name: cast(array, channels_last=False) for name, array in given.items() if array is not None}
    last = {"hy": Like((*states, state_width), channels_last=False)}
    if cell == "lstm":
        last["cy"] = Like((*states, hidden), channels_last=False)
    results = launch(
        "rnn.inference",
        {**packed, **last},
        cell=cell,
        input=shape[2],
        hidden=hidden,
        projection=state_width if "weight_hr_l0" in weights else 0,
        layers=layers,
        bidirectional=bidirectional,
        bias="bias_hh_l0" in weights,
        weight_layout="pytorch",
        layout="batch_major" if batch_first else "time_major",
        steps=steps,
        batch=batch,
        lengths=lengths,
    )
    return tuple(imported(results[name], x) for name in ("y", *last))
