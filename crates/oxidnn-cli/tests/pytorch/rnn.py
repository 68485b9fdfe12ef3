"""Recurrent layers: outputs, final states and every gradient, with inputs that saturate some gates."""

import torch
from recording import random, save
from torch.nn.utils import rnn

INPUT, HIDDEN, STEPS = 2, 3, 4
# The gate of PyTorch's that lies in each of MIOpen's places.
MIOPEN_GATES = {"lstm": [0, 1, 3, 2], "gru": [1, 0, 2], "tanh": [0], "relu": [0]}


def flatten(mode, layers, parameters):
    """MIOpen's buffer: each layer's W and R, forward before reverse, and then the biases likewise."""
    parts = []
    for kind in ("weight", "bias"):
        names = (f"{kind}_{side}_l{n}{way}" for n in range(layers) for side in ("ih", "hh") for way in ("", "_reverse"))
        parts += [
            parameters[name].unflatten(0, (-1, HIDDEN))[MIOPEN_GATES[mode]] for name in names if name in parameters
        ]
    return torch.cat([part.flatten() for part in parts])


def record(mode, layers, directions, layout, lengths, weights, bias=True, skip=False, projection=0):
    width, batch = HIDDEN if skip else INPUT, len(lengths)
    kind, options = {"lstm": (torch.nn.LSTM, {"proj_size": projection}), "gru": (torch.nn.GRU, {})}.get(
        mode, (torch.nn.RNN, {"nonlinearity": mode})
    )
    network = kind(width, HIDDEN, layers, bias=bias, bidirectional=directions == 2, **options).double()
    parameters = dict(network.named_parameters())
    for name, parameter in list(parameters.items()):
        parameter.data = random(*parameter.shape).data / 2
        if skip and name.startswith("weight_ih_l0"):
            parameters.pop(name).data = torch.eye(HIDDEN).double().repeat(len(MIOPEN_GATES[mode]), 1)

    def pack(padded):
        return rnn.pack_padded_sequence(padded, lengths, enforce_sorted=layout == 1)

    def laid_out(padded):
        return [pack(padded).data, padded, padded.transpose(0, 1)][layout - 1]

    x = (2 * random(STEPS, batch, width)).detach().requires_grad_()
    first = {"hx": random(layers * directions, batch, projection or HIDDEN)}
    if mode == "lstm":
        first["cx"] = random(layers * directions, batch, HIDDEN)
    y, states = network(pack(x), tuple(first.values()) if mode == "lstm" else first["hx"])
    last = dict(zip(("hy", "cy"), states, strict=True)) if mode == "lstm" else {"hy": states}
    inputs, outputs = {"x": x} | first | parameters, {"y": rnn.pad_packed_sequence(y, total_length=STEPS)[0]} | last

    given = {f"d{name}": random(*output.shape) for name, output in outputs.items()}
    gradients = torch.autograd.grad(list(outputs.values()), list(inputs.values()), list(given.values()))
    tensors = inputs | outputs | given | {f"d{name}": it for name, it in zip(inputs, gradients, strict=True)}
    tensors |= {name: laid_out(tensors[name]) for name in ("x", "y", "dx", "dy")}
    if weights == "miopen":
        for d in ("", "d"):
            tensors[f"{d}w"] = flatten(mode, layers, {name: tensors.pop(d + name) for name in parameters})
    command = (
        f"rnn_seq -m {mode} -n {batch} -k {STEPS} -K {','.join(map(str, lengths))} -I {layout} -W {width} -H {HIDDEN}"
        f" -l {layers} -r {directions - 1} -b {int(bias)} -p {int(skip)} --projection {projection}"
        f" --weight_layout {weights}"
    )
    return command, tensors


save(
    __file__,
    [
        record("relu", 2, 2, 1, [4, 2], "miopen"),
        record("tanh", 3, 1, 2, [2, 4, 1], "pytorch", bias=False),
        record("lstm", 2, 2, 3, [1, 3], "miopen"),
        record("lstm", 2, 2, 1, [4, 4], "pytorch", projection=2),
        record("lstm", 1, 2, 2, [4, 2], "miopen", skip=True),
        record("gru", 2, 2, 1, [4, 3, 1], "miopen"),
        record("gru", 2, 1, 3, [3, 4], "pytorch", skip=True),
    ],
)
