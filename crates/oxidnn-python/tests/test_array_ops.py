"""Every registered op through the functions for arrays, and its gradients through `run`, against PyTorch."""

import numpy as np
import pytest
import torch
from compare import assert_close, exact_copy, random
from torch.nn import functional

import oxidnn
from oxidnn import Like, _run

X, C = (2, 4, 7, 6), (4,)
CLASSES = torch.tensor([2, 0, 1, 3, 3])
SEEN = torch.arange(49).view(7, 7) % 4 != 1
LABELS, STEPS, COUNTS = torch.tensor([[1, 2, 2], [3, 1, 0]]), torch.tensor([7, 5]), torch.tensor([3, 2])


def beside(array, tensor):
    """The tensor in the library and on the device of the array."""
    return tensor.numpy() if isinstance(array, np.ndarray) else tensor.to(array.device)


def training_batch_norm(x, scale, bias, mean):
    mean, variance = mean.clone(), abs(mean)
    return functional.relu(functional.batch_norm(x, mean, variance, scale, bias, True, 0.3) + x), mean, variance


def adam(param, grad, exp_avg):
    optimiser = torch.optim.AdamW([param], lr=0.1, weight_decay=0.5)
    state = {"step": torch.tensor(2.0), "exp_avg": exp_avg, "exp_avg_sq": abs(exp_avg)}
    param.grad, optimiser.state[param] = grad, state
    optimiser.step()
    return param, state["exp_avg"], state["exp_avg_sq"]


def rotated(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


# The shapes of the arguments, our call, and PyTorch's.
CASES = {
    "uneven padding": (
        [X, (3, 4, 2, 2)],
        lambda x, w: oxidnn.conv(x, w, padding=(0, 1), padding_after=(2, 0), activation="hardsigmoid"),
        lambda x, w: functional.hardsigmoid(functional.conv2d(functional.pad(x, (1, 0, 0, 2)), w)),
    ),
    "bias gradient": ([X], oxidnn.conv_backward_bias, lambda dy: dy.sum((0, 2, 3))),
    "conv_batch_norm": (
        [X, (4, 4, 3, 3), C, C, C],
        lambda x, w, s, b, m: oxidnn.conv_batch_norm(x, w, s, b, m, abs(m), padding=1, residual=x, activation="elu"),
        lambda x, w, s, b, m: functional.elu(
            functional.batch_norm(functional.conv2d(x, w, padding=1), m, abs(m), s, b) + x
        ),
    ),
    "matmul": ([(3, 4, 5), (5, 2)], oxidnn.matmul, torch.matmul),
    "broadcast matmul": ([(2, 1, 4, 5), (3, 5, 2)], oxidnn.matmul, torch.matmul),
    "linear": (
        [(2, 4, 5), (3, 5), (3,)],
        lambda x, w, b: oxidnn.linear(x, w, b, activation="gelu"),
        lambda x, w, b: functional.gelu(functional.linear(x, w, b)),
    ),
    "matmul with c": (
        [(4, 5), (5, 2), (4, 2)],
        lambda a, b, c: oxidnn.matmul(a, b, c, alpha=2, beta=-1),
        lambda a, b, c: 2 * a @ b - c,
    ),
    "batch_norm_training": (
        [X, C, C, C],
        lambda x, s, b, m: oxidnn.batch_norm_training(x, s, b, m, abs(m), momentum=0.3, residual=x, activation="relu"),
        training_batch_norm,
    ),
    "fused group norm": (
        [X, X, C],
        lambda x, r, w: oxidnn.group_norm(x, w, groups=2, residual=r, activation="silu"),
        lambda x, r, w: functional.silu(functional.group_norm(x + r, 2, w)),
    ),
    "lrn": (
        [X],
        lambda x: oxidnn.local_response_norm(x, 3, alpha=0.5),
        lambda x: functional.local_response_norm(x, 3, 0.5),
    ),
    "dilated mean": (
        [X],
        lambda x: oxidnn.avg_pool(x, 2, stride=1, dilation=2),
        lambda x: functional.conv2d(x, x.new_full((4, 1, 2, 2), 0.25), dilation=2, groups=4),
    ),
    "pool with indices": (
        [X],
        lambda x: oxidnn.max_pool_with_indices(x, 3, stride=2, padding=1, dilation=(1, 2)),
        lambda x: functional.max_pool2d(x, 3, 2, 1, (1, 2), return_indices=True),
    ),
    "adaptive mean": ([X], lambda x: oxidnn.adaptive_avg_pool(x, 4), lambda x: functional.adaptive_avg_pool2d(x, 4)),
    "adaptive max": ([X], lambda x: oxidnn.adaptive_max_pool(x, (1, 6)), lambda x: x.amax(2, keepdim=True)),
    "clamp": ([X], lambda x: oxidnn.activate(x, "clamp", -0.5, 0.25), lambda x: x.clamp(-0.5, 0.25)),
    "relu6": ([X], lambda x: oxidnn.activate(9 * x, "relu6"), lambda x: functional.relu6(9 * x)),
    "prelu": ([X, C], oxidnn.prelu, functional.prelu),
    "rope": ([X, X[2:], X[2:]], oxidnn.rope, rotated),
    **{
        name: ([(7, 1), (2, 1, 6)], getattr(oxidnn, name), getattr(torch, name))
        for name in ("add", "subtract", "multiply", "divide", "minimum", "maximum")
    },
    "cast": (
        [X],
        lambda x: oxidnn.cast(x, np.int8, scale=64),
        lambda x: (64 * x).round().clamp(-128, 127).to(torch.int8),
    ),
    "adam": (
        [X, X, X],
        lambda p, g, m: oxidnn.adam_step(p, g, m, abs(m), step=3, lr=0.1, weight_decay=0.5, form="adamw"),
        adam,
    ),
    "attention": (
        [X, (2, 2, 5, 6), (2, 2, 5, 3)],
        lambda q, k, v: oxidnn.attention(q, k, v, causal=True, scale=0.3),
        lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True),
    ),
    "masked attention": (
        [X, X, (4, 7, 7)],
        lambda q, k, bias: oxidnn.attention(q, k, k, mask=beside(q, SEEN), bias=bias, window=(2, None)),
        lambda q, k, bias: functional.scaled_dot_product_attention(q, k, k, bias.where(SEEN.triu(-2), -torch.inf)),
    ),
    "attention to lengths": (
        [X, X],
        lambda q, k: oxidnn.attention(q, k, k, key_lengths=beside(q, STEPS), dropout=1e-12, seed=3),
        lambda q, k: functional.scaled_dot_product_attention(q, k, k, torch.arange(7) < STEPS.view(2, 1, 1, 1)),
    ),
    "sum": ([X], lambda x: oxidnn.reduce(x, "sum"), torch.sum),
    "norm": ([X], lambda x: oxidnn.reduce(x, "norm2", (-1, 1), keepdims=True), lambda x: x.norm(2, (1, 3), True)),
    "argmax": ([X], lambda x: oxidnn.argmax(x, 2), lambda x: x.argmax(2)),
    "argmin": ([X], oxidnn.argmin, torch.argmin),
    "kth_value": ([X], lambda x: oxidnn.kth_value(x, 3, 2), lambda x: tuple(x.kthvalue(3, 2))),
    "soft margin": ([X, X], oxidnn.soft_margin_loss, functional.soft_margin_loss),
    "multi margin": (
        [(5, 4), C],
        lambda x, w: oxidnn.multi_margin_loss(x, beside(x, CLASSES), w, power=2, margin=0.5, reduction="none"),
        lambda x, w: functional.multi_margin_loss(x, CLASSES, 2, 0.5, w, reduction="none"),
    ),
    "ctc": (
        [(7, 2, 4)],
        lambda x: oxidnn.ctc_loss(x, *(beside(x, it) for it in (LABELS, STEPS, COUNTS)), logits=True),
        lambda x: functional.ctc_loss(x.log_softmax(2), LABELS, STEPS, COUNTS, reduction="none"),
    ),
    "concatenate": ([X, (2, 4, 1, 6)], lambda *xs: oxidnn.concatenate(xs, -2), lambda *xs: torch.cat(xs, -2)),
    "getitem": (
        [X],
        lambda x: oxidnn.getitem(x, slice(None), beside(x, CLASSES - 1), slice(-6, None, 2)),
        lambda x: x[:, CLASSES - 1, -6::2],
    ),
    "pad": ([X], lambda x: oxidnn.pad(x, [(1, 2), 3], value=7), lambda x: functional.pad(x, (3, 3, 1, 2), value=7)),
    "resize": ([X], lambda x: oxidnn.resize(x, (9, 4)), lambda x: functional.interpolate(x, (9, 4))),
}


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_functions(device, library, case):
    shapes, ours, theirs = CASES[case]
    tensors = [random(device if library == "torch" else "cpu", *shape) for shape in shapes]
    before = [tensor.clone() for tensor in tensors]
    arrays = tensors if library == "torch" else [tensor.numpy() for tensor in tensors]
    for result, exact in zip(as_tuple(ours(*arrays)), as_tuple(theirs(*map(exact_copy, tensors))), strict=True):
        assert type(result) is type(arrays[0]) and result.device == arrays[0].device
        assert_close(torch.as_tensor(result), exact)
    assert all(map(torch.equal, tensors, before))


LAYERS = {
    "lstm": lambda: torch.nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2, batch_first=True),
    "gru": lambda: torch.nn.GRU(3, 5, bias=False),
    "relu": lambda: torch.nn.RNN(3, 5, 3, nonlinearity="relu"),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("cell", LAYERS)
def test_rnn(device, cell):
    layer, x, lengths = LAYERS[cell](), random(device, 4, 4, 3, layout="transposed"), [2, 4, 1, 4]
    weights = {name: weight.to(device) for name, weight in layer.state_dict().items()}
    hx = random(device, 3, 4, 5) if cell == "relu" else None
    results = oxidnn.rnn(x, weights, hx, cell=cell, batch_first=layer.batch_first, lengths=np.array(lengths))
    packed = torch.nn.utils.rnn.pack_padded_sequence(exact_copy(x), lengths, layer.batch_first, enforce_sorted=False)
    y, states = layer.double()(packed, None if hx is None else exact_copy(hx))
    y, _ = torch.nn.utils.rnn.pad_packed_sequence(y, layer.batch_first)
    for result, exact in zip(results, (y, *as_tuple(states)), strict=True):
        assert_close(result, exact)


def test_every_registered_op_has_a_function(monkeypatch):
    planned, plan_for = set(), _run.plan_for
    monkeypatch.setattr(_run, "plan_for", lambda op, /, *args, **named: planned.add(op) or plan_for(op, *args, **named))
    for shapes, ours, _ in CASES.values():
        ours(*(torch.randn(shape) for shape in shapes))
    x = torch.randn(X)
    for function in (oxidnn.softmax, oxidnn.layer_norm, oxidnn.glu, lambda x: oxidnn.dropout(x, 0.5, seed=1)):
        function(x)
    oxidnn.rnn(x[0, :, :, :3], LAYERS["gru"]().state_dict(), cell="gru")
    # That one exists for MIOpen's descriptors, which arrays do not have.
    assert {op.partition(".")[0] for op in planned} == set(oxidnn.ops()) - {"conv_formats"}


RESAMPLINGS = [
    *(
        ("pad", {"mode": mode, "before": [2, 0], "after": [1, 5]}, {"pad": (0, 5, 2, 1), "mode": mode})
        for mode in ("constant", "reflect", "replicate", "circular")
    ),
    *(
        ("resize", {"mode": ours, "size": size}, {"size": size, "mode": mode, "align_corners": align_corners})
        for size in ([14, 12], [3, 17], [7, 1])
        for ours, mode, align_corners in [
            ("nearest", "nearest", None),
            ("nearest_exact", "nearest-exact", None),
            ("linear", "bilinear", False),
            ("linear_align_corners", "bilinear", True),
        ]
    ),
]


@pytest.mark.parametrize(("op", "settings", "options"), RESAMPLINGS, ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced"])
def test_padding_and_resizing_both_ways(device, op, settings, options, layout):
    x = random(device, *X, layout=layout)
    exact_x = exact_copy(x).requires_grad_()
    exact = (functional.pad if op == "pad" else functional.interpolate)(exact_x, **options)
    dy = random(device, *exact.shape, layout=layout)
    assert_close(oxidnn.run(f"{op}.forward", {"x": x}, **settings)["y"], exact)
    dx = oxidnn.run(f"{op}.backward", {"dy": dy, "dx": Like(X)}, **settings)["dx"]
    assert_close(dx, torch.autograd.grad(exact, exact_x, exact_copy(dy))[0])


def test_one_pass_feeds_the_next(device):
    x, weight, dy = random(device, 5, 8), random(device, 8), random(device, 5, 8)
    layer = {"kind": "layer", "extent": 1}
    saved = oxidnn.run("layer_norm.training", {"x": x, "weight": weight}, scalars={"eps": 0.5}, **layer)
    saved.pop("y")
    gradients = oxidnn.run("layer_norm.backward", {"x": x, "weight": weight, "dy": dy, **saved}, **layer)
    leaves = [exact_copy(it).requires_grad_() for it in (x, weight)]
    exact = torch.autograd.grad(functional.layer_norm(leaves[0], (8,), leaves[1], eps=0.5), leaves, exact_copy(dy))
    assert set(gradients) == {"dx", "dweight"}
    assert_close(gradients["dx"], exact[0])
    assert_close(gradients["dweight"], exact[1])


def test_other_types():
    assert oxidnn.reduce(np.array([1, 1e-12, np.nan]), "sum", ignore_nan=True) == 1 + 1e-12
    large = np.full((1, 2), 60000, np.float16)
    assert oxidnn.matmul(large, large.T, dtype="float32").tolist() == [[2 * 60000**2]]
    mask = oxidnn.dropout(np.ones((64, 3), np.float32), 0.5, seed=2**63, noise_shape=(64, 1))
    assert (mask == mask[:, :1]).all() and 0 < mask.mean() < 2


ONES = np.ones((1, 2, 3), np.float32)
REFUSALS = {
    "index": (lambda: oxidnn.getitem(ONES, np.array([1])), "every index or label must be within its range"),
    "reflection": (lambda: oxidnn.pad(ONES, [3], "reflect"), "padding of axis 2, whose length is 3, must be at most 2"),
    "negative padding": (lambda: oxidnn.pad(ONES, [(-1, 0)]), "before.*-1"),
    "value": (lambda: oxidnn.pad(ONES, [1], "circular", value=1), "takes no scalars, got value"),
    "size": (lambda: oxidnn.resize(ONES, 0), r"from 1 to 2\^23, got 0"),
    "mode": (lambda: oxidnn.resize(ONES, 2, "bicubic"), "nearest, nearest_exact, linear, linear_align_corners"),
    "broadcast": (lambda: oxidnn.add(ONES, ONES[..., :2]), "broadcasts to 1x2x3"),
    "axis twice": (lambda: oxidnn.reduce(ONES, "sum", (2, -1)), "given once"),
    "integers": (lambda: oxidnn.activate(np.ones(2, np.int32), "relu"), "float32, float16 or bfloat16, got int32"),
    "complex": (lambda: oxidnn.cast(np.ones(2, np.complex64), "float32"), "got complex64"),
    "setting": (lambda: oxidnn.run("prelu.forward", {"x": ONES, "weight": ONES[0, 0, :1]}, slope=2), "slope"),
    "tensor": (lambda: oxidnn.run("softmax.forward", {"x": ONES, "z": ONES}, axes=[0, 1]), "got z"),
    "no data": (lambda: oxidnn.run("gemm", {"a": ONES[0], "b": Like((3, 2))}), "b must be given once"),
    "no array": (lambda: oxidnn.run("gemm", {}), "at least one array"),
    "step": (lambda: oxidnn.adam_step(ONES, ONES, ONES, ONES, step=0), "step must be at least 1"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals(case):
    call, words = REFUSALS[case]
    with pytest.raises(oxidnn.ArgumentError, match=words):
        call()
