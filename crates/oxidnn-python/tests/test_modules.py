"""Each module against PyTorch's."""

import pytest
import torch
from compare import assert_close, assert_modules_agree, converted_pair, ops_taken, random
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import oxidnn.torch

IMAGES = {1: (11,), 2: (9, 8), 3: (5, 6, 7)}
FAMILIES = {
    "Conv": (4, 6, 3),
    "ConvTranspose": (4, 6, 3, 2, 1, 1),
    "BatchNorm": (4,),
    "InstanceNorm": (4, 1e-5, 0.1, True, True),
    "MaxPool": (3, 2, 1),
    "AvgPool": (3, 2, 1),
    "AdaptiveMaxPool": (3, True),
    "AdaptiveAvgPool": (3,),
}
MODULES = [(f"{name}{axes}d", axes, arguments) for name, arguments in FAMILIES.items() for axes in IMAGES] + [
    ("BatchNorm2d", 2, (4, 1e-5, None)),
    ("BatchNorm2d", 2, (4, 1e-5, 0.1, False, False)),
    ("InstanceNorm2d", 2, (4,)),
    ("LayerNorm", 2, ((9, 8),)),
    ("RMSNorm", 2, (8, 1e-4)),
    ("GroupNorm", 2, (2, 4)),
    ("Softmax", 2, (1,)),
    ("LogSoftmax", 2, (2,)),
    ("GLU", 2, ()),
]


@pytest.mark.parametrize(("name", "axes", "arguments"), MODULES)
def test_module(device, name, axes, arguments):
    ours, theirs = getattr(oxidnn.torch.nn, name)(*arguments).to(device), getattr(nn, name)(*arguments).double()
    theirs.load_state_dict(ours.state_dict())
    assert repr(ours) == repr(theirs)
    taken = oxidnn.torch.report().taken
    for training in (True, False):
        assert_modules_agree(ours.train(training), theirs.train(training), random(device, 3, 4, *IMAGES[axes]))
    # In each mode there is a forward pass, a backward pass, and another forward pass.
    assert oxidnn.torch.report().taken - taken == 6


@pytest.mark.parametrize("axes", IMAGES)
@pytest.mark.parametrize("padding", [2, "same"])
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes(device, mode, padding, axes):
    ours, theirs = converted_pair(getattr(nn, f"Conv{axes}d")(3, 4, 4, padding=padding, padding_mode=mode), device)
    assert_modules_agree(ours.eval(), theirs.eval(), random(device, 2, 3, *IMAGES[axes]))
    assert_modules_agree(ours, theirs, random(device, 3, *IMAGES[axes]))


def test_output_size_of_transposed_convolution(device):
    ours, theirs = converted_pair(nn.ConvTranspose2d(2, 3, 3, stride=3), device)
    assert_modules_agree(ours, theirs, random(device, 1, 2, 4, 4), [13, 14])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_16_bit_batch_norm_far_from_zero(device, dtype):
    ours, theirs = converted_pair(nn.BatchNorm2d(8), device, dtype)
    assert_modules_agree(ours, theirs, random(device, 4, 8, 5, 5, dtype=dtype) + 30)


def test_ctc_loss(device):
    ours, theirs = converted_pair(nn.CTCLoss(blank=1, reduction="sum"), device)
    labels, lengths = torch.randint(2, 5, (2, 3), device=device), torch.tensor([3, 2])
    assert_modules_agree(ours, theirs, random(device, 8, 2, 5).log_softmax(2), labels, lengths + 5, lengths)


RECURRENT = {
    "tanh": lambda **more: nn.RNN(5, 7, **more),
    "relu": lambda **more: nn.RNN(5, 7, nonlinearity="relu", bias=False, **more),
    "gru": lambda **more: nn.GRU(5, 7, **more),
    "lstm": lambda **more: nn.LSTM(5, 7, **more),
    "projected": lambda **more: nn.LSTM(5, 7, proj_size=3, **more),
}
every_cell = pytest.mark.parametrize("cell", RECURRENT)


def initial_state(model, device, *batch):
    leading = (model.num_layers * (1 + model.bidirectional), *batch)
    h = random(device, *leading, model.proj_size or 7, layout="sliced")
    return (h, random(device, *leading, 7)) if isinstance(model, nn.LSTM) else h


@every_cell
@pytest.mark.parametrize("batch_first", [False, True])
def test_recurrent(device, cell, batch_first):
    ours, theirs = converted_pair(RECURRENT[cell](num_layers=2, bidirectional=True, batch_first=batch_first), device)
    x = random(device, 6, 4, 5, layout="transposed")
    assert_modules_agree(ours, theirs, x)
    assert_modules_agree(ours, theirs, x, initial_state(ours, device, 6 if batch_first else 4))
    assert_modules_agree(ours, theirs, x[0], initial_state(ours, device))


@every_cell
def test_recurrent_empty_batch(device, cell):
    ours, theirs = converted_pair(RECURRENT[cell](batch_first=True), device)
    assert_modules_agree(ours, theirs, random(device, 0, 4, 5))


@every_cell
@pytest.mark.parametrize("lengths", [[6, 4, 4, 1], [2, 6, 1, 4]], ids=["sorted", "unsorted"])
def test_packed_sequences(device, cell, lengths):
    class Packing(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = RECURRENT[cell](num_layers=2, bidirectional=True)

        def forward(self, x, hx):
            y, state = self.rnn(pack_padded_sequence(x, lengths, enforce_sorted=lengths[0] == 6), hx)
            assert isinstance(y, PackedSequence)
            return nn.utils.rnn.pad_packed_sequence(y)[0], state

    ours, theirs = converted_pair(Packing(), device)
    assert_modules_agree(ours, theirs, random(device, 6, 4, 5), initial_state(ours.rnn, device, 4))


@pytest.mark.parametrize("used", [0, 1, 2], ids=["y", "h", "c"])
def test_gradient_of_one_output_with_frozen_weights(device, used):
    class Picking(nn.LSTM):
        def forward(self, x):
            y, state = super().forward(x)
            return (y, *state)[used]

    ours, theirs = converted_pair(Picking(5, 7).requires_grad_(used == 1), device)
    assert_modules_agree(ours, theirs, random(device, 4, 3, 5))
    assert ops_taken(ours) == {"rnn": 2, "rnn_backward": 1}


def test_dropout_between_layers(device):
    ours, theirs = converted_pair(nn.LSTM(5, 7, num_layers=3, bidirectional=True, dropout=1.0), device)
    x = random(device, 4, 3, 5)
    # At this rate the masks agree.
    assert_modules_agree(ours, theirs, x, initial_state(ours, device, 3))
    ours.dropout = 0.5
    results = [(torch.manual_seed(seed), ours(x)[0])[1] for seed in (1, 1, 2)]
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])
    assert_modules_agree(ours.eval(), theirs.eval(), x)


def test_recurrent_autocast(device):
    ours, theirs = oxidnn.torch.nn.LSTM(16, 32, device=device), nn.LSTM(16, 32).double()
    theirs.load_state_dict(ours.state_dict())
    x = random(device, 6, 4, 16)
    with torch.autocast(device.type, torch.float16):
        y = ours(x)[0]
    y.sum().backward()
    exact = theirs(x.cpu().double())[0]
    exact.sum().backward()
    assert y.dtype == torch.float16
    assert_close(y, exact)
    assert_close(ours.weight_hh_l0.grad, theirs.weight_hh_l0.grad, 2e-3)
