"""Bad input raises what PyTorch would, and names the cause."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

import oxidnn
import oxidnn.torch
from oxidnn._plans import plan_for

# A call on a library's functions, its modules and a maker of tensors, then words that our message must have.
BAD_CALLS = {
    "rank": (lambda f, m, t: f.conv2d(t(4, 4), t(2, 4, 3, 3)), r"3D \(unbatched\) or 4D"),
    "weight rank": (lambda f, m, t: f.conv2d(t(1, 4, 5, 5), t(2, 4, 3)), "convolution dimensions"),
    "channels": (lambda f, m, t: f.conv2d(t(1, 3, 5, 5), t(2, 4, 3, 3)), "to have 4 channels"),
    "groups": (lambda f, m, t: f.conv2d(t(1, 4, 5, 5), t(3, 2, 3, 3), groups=2), "divisible by 2"),
    "no groups": (lambda f, m, t: f.conv1d(t(1, 4, 5), t(2, 4, 3), groups=0), "groups"),
    "large filter": (lambda f, m, t: f.conv1d(t(1, 4, 2), t(2, 4, 3)), "Kernel size"),
    "stride": (lambda f, m, t: f.conv1d(t(1, 4, 5), t(2, 4, 3), stride=0), "stride"),
    "strides": (lambda f, m, t: f.conv2d(t(1, 4, 5, 5), t(2, 4, 3, 3), stride=(1, 1, 1)), "list of 2 values"),
    "float stride": (lambda f, m, t: f.conv1d(t(1, 4, 5), t(2, 4, 3), stride=1.5), "float"),
    "float groups": (lambda f, m, t: f.conv1d(t(1, 4, 5), t(2, 4, 3), groups=1.0), "float"),
    "padding": (lambda f, m, t: f.conv1d(t(1, 4, 5), t(2, 4, 3), padding=-1), "negative padding"),
    "padding name": (lambda f, m, t: f.conv1d(t(1, 4, 5), t(2, 4, 3), padding="full"), "'full'"),
    "strided same": (lambda f, m, t: f.conv1d(t(1, 4, 5), t(2, 4, 3), None, 2, "same"), "strided"),
    "output padding": (lambda f, m, t: f.conv_transpose1d(t(1, 4, 5), t(4, 2, 3), None, 2, 0, 2), "output padding"),
    "bias": (lambda f, m, t: f.conv1d(t(1, 4, 5), t(2, 4, 3), t(1)), r"of size \[2\]"),
    "mixed types": (lambda f, m, t: f.conv1d(t(1, 4, 5).half(), t(2, 4, 3)), "float16, got torch.float32"),
    "not a tensor": (lambda f, m, t: f.conv1d([1.0], t(2, 4, 3)), "got .list"),
    "sparse": (lambda f, m, t: f.glu(t(2, 4).to_sparse()), "(?i)sparse|storage"),
    "one value": (lambda f, m, t: f.batch_norm(t(1, 3), None, None, training=True), "more than 1 value"),
    "no statistics": (lambda f, m, t: f.batch_norm(t(2, 3), None, None), "must be defined"),
    "statistics": (lambda f, m, t: f.batch_norm(t(2, 3), t(4), t(4)), "running_mean should contain 3"),
    "norm rank": (lambda f, m, t: m.BatchNorm2d(3)(t(2, 3)), "expected 4D"),
    "one pixel": (lambda f, m, t: f.instance_norm(t(2, 3, 1)), "more than 1 spatial"),
    "normalized shape": (lambda f, m, t: f.layer_norm(t(2, 3), (4,)), "normalized_shape"),
    "norm weight": (lambda f, m, t: f.rms_norm(t(2, 3), (3,), t(4)), "shape of weight|weight of shape"),
    "norm groups": (lambda f, m, t: f.group_norm(t(2, 4, 3), 3), "num_groups"),
    "axis": (lambda f, m, t: f.softmax(t(2, 3), 2), "from -2 to 1, got 2"),
    "integers": (lambda f, m, t: f.softmax(t(2, 3).long(), 1), "int64"),
    "odd halves": (lambda f, m, t: f.glu(t(2, 3)), "even"),
    "rate": (lambda f, m, t: f.dropout(t(2), 1.5), "between 0 and 1"),
    "pool padding": (lambda f, m, t: f.max_pool2d(t(1, 1, 5, 5), 2, 1, 2), "at most half"),
    "large window": (lambda f, m, t: f.avg_pool2d(t(1, 1, 5, 5), 6), "too small"),
    "output size": (lambda f, m, t: f.adaptive_avg_pool2d(t(1, 1, 5, 5), -1), "output_size"),
    "ctc length": (lambda f, m, t: f.ctc_loss(t(4, 1, 3), t(1, 2).long(), [5], [2]), "input_lengths from 0 to 4"),
    "ctc spare targets": (lambda f, m, t: f.ctc_loss(t(4, 2, 3), t(4).long(), [4, 4], [1, 2]), "3 elements, got 4"),
    "ctc few targets": (lambda f, m, t: f.ctc_loss(t(4, 2, 3), t(2).long(), [4, 4], [1, 2]), "3 elements, got 2"),
    "ctc blank": (lambda f, m, t: f.ctc_loss(t(4, 1, 3), t(1, 2).long(), [4], [2], blank=3), "blank"),
    "ctc batch": (lambda f, m, t: f.ctc_loss(t(4, 1, 3), t(1, 2).long(), [4, 4], [2]), "input_lengths"),
    "reduction": (lambda f, m, t: f.ctc_loss(t(4, 1, 3), t(1, 2).long(), [4], [2], reduction="max"), "reduction"),
    "rnn width": (lambda f, m, t: m.GRU(3, 4).to(t())(t(5, 2, 4)), "input_size"),
    "rnn rank": (lambda f, m, t: m.GRU(3, 4).to(t())(t(5, 2, 1, 3)), "2D or 3D"),
    "rnn state": (lambda f, m, t: m.GRU(3, 4).to(t())(t(5, 2, 3), t(1, 3, 4)), r"\(1, 2, 4\)"),
    "rnn type": (lambda f, m, t: m.GRU(3, 4).to(t())(t(5, 2, 3).half()), "float16"),
    "rnn steps": (lambda f, m, t: m.GRU(3, 4).to(t())(t(0, 2, 3)), "sequence length"),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_bad_call(device, case):
    call, words = BAD_CALLS[case]
    with pytest.raises(Exception) as theirs:
        call(nn.functional, nn, lambda *shape: torch.ones(shape))
    with pytest.raises(RuntimeError if theirs.type is NotImplementedError else theirs.type, match=words) as ours:
        call(oxidnn.torch.functional, oxidnn.torch.nn, lambda *shape: torch.ones(shape, device=device))
    assert isinstance(ours.value, oxidnn.ArgumentError) or theirs.type not in (RuntimeError, ValueError)


@pytest.mark.parametrize("case", BAD_CALLS)
def test_bad_call_is_pytorchs_own_error_when_enabled(case):
    def error():
        with pytest.raises(Exception) as caught:
            BAD_CALLS[case][0](nn.functional, nn, lambda *shape: torch.ones(shape))
        return caught.type, str(caught.value).splitlines()[0][:100]

    theirs = error()
    with oxidnn.torch.enable():
        assert error() == theirs


def test_running_out_of_memory_is_pytorchs_own_error(gpu):
    with oxidnn.torch.enable(), pytest.raises(torch.OutOfMemoryError):
        torch.ones(1, 1 << 20, device=gpu).expand(1 << 20, -1).softmax(1)


def test_nothing_falls_back(device):
    x = torch.ones(1, 2, 3, device=device)
    with pytest.raises(RuntimeError, match=r"got torch\.float64"):
        oxidnn.torch.functional.conv1d(x.double(), x.double())
    with pytest.raises(oxidnn.ArgumentError, match=r"got torch\.float64"):
        oxidnn.torch.nn.GRU(3, 4).to(x.double())(x.double())


def test_a_refused_call_writes_nothing(device):
    mean, variance = torch.zeros(3, device=device), torch.ones(4, device=device)
    with pytest.raises(RuntimeError, match="running_var"):
        oxidnn.torch.functional.batch_norm(torch.ones(2, 3, device=device), mean, variance, training=True)
    assert not mean.any()


def test_label_out_of_range(device):
    x, labels = torch.ones(4, 1, 3, device=device), torch.tensor([[1, 3]])
    with pytest.raises(RuntimeError, match="classes below 3"):
        oxidnn.torch.functional.ctc_loss(x, labels, [4], [2])


X = np.ones((1, 2, 5), np.float32)
BAD_ARRAYS = {
    "float64": (lambda: oxidnn.softmax(np.ones(3)), ValueError, "got float64"),
    "list": (lambda: oxidnn.softmax([1.0]), TypeError, "x must be a NumPy array"),
    "none": (lambda: oxidnn.conv(None, X), TypeError, "x must be a NumPy array"),
    "no filter": (lambda: oxidnn.conv(X, None), ValueError, "the tensor w must be given"),
    "axis": (lambda: oxidnn.softmax(X, 3), IndexError, "got 3"),
    "rank": (lambda: oxidnn.conv(X[0], X[0]), ValueError, "rank"),
    "stride": (lambda: oxidnn.conv(X, X, stride=-1), ValueError, "stride"),
    "activation": (lambda: oxidnn.conv(X, X, activation="swish"), ValueError, "one of relu"),
    "shape": (lambda: oxidnn.conv_backward_data(X, X, (1, -2)), ValueError, "negative"),
    "seed": (
        lambda: oxidnn.dropout(X, 0.5, seed=-1),
        ValueError,
        r"seed and the offset must be from 0 to 2\^64 - 1, got -1",
    ),
    "memory": (lambda: oxidnn.softmax(np.broadcast_to(X, (1 << 40, 2, 5))), MemoryError, "bytes are needed"),
    "gradient": (lambda: oxidnn.softmax(torch.ones(2, requires_grad=True)), BufferError, "require gradient"),
    "negated": (lambda: oxidnn.softmax(torch.ones(2, dtype=torch.cfloat).conj().imag), ValueError, "resolve_neg"),
}


@pytest.mark.parametrize("case", BAD_ARRAYS)
def test_bad_arrays(case):
    call, kind, words = BAD_ARRAYS[case]
    with pytest.raises(kind, match=words):
        call()


@pytest.mark.parametrize(
    ("op", "tensor", "settings", "message"),
    [
        ("gul.forward", "x", {"axis": 0, "gate": "silu"}, "glu.*got gul"),
        ("glu.forward", "x", {"axsi": 0, "gate": "silu"}, "axsi.*axis"),
        ("glu.forward", "x", {"gate": "silu"}, "missing field `axis`"),
        ("glu.forward", "z", {"axis": 0, "gate": "silu"}, "the tensor x must be given"),
    ],
)
def test_a_misspelt_name_never_becomes_a_default(op, tensor, settings, message):
    with pytest.raises(oxidnn.ArgumentError, match=message):
        plan_for(op, "cpu", None, None, ((tensor, "fp32", (4,), (1,), 0),), **settings)


def test_stored_pickles_find_the_activation_modules():
    for name in ("GLU", "LogSoftmax", "Softmax"):
        assert pickle.loads(f"coxidnn.torch.nn._others\n{name}\n.".encode()) is getattr(oxidnn.torch.nn, name)
