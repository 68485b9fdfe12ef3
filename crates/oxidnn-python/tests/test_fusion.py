"""What `convert` fuses, and that every forward keeps its meaning."""

import random as python_random

import pytest
import torch
from compare import (
    agree_in_both_modes,
    assert_close,
    assert_modules_agree,
    converted_pair,
    exact_copy,
    placements,
    random,
)
from networks import Block, residual_network
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from oxidnn.torch import convert, report


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced", "empty"])
def test_residual_network(device, layout):
    ours, theirs = converted_pair(residual_network(), device)
    agree_in_both_modes(ours, theirs, random(device, 4, 3, 12, 12, layout=layout))


@pytest.mark.parametrize("training", [True, False])
def test_only_fused_kernels_touch_the_images(device, training):
    class Census(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if args and torch.is_tensor(args[0]) and args[0].dim() == 4 and not function.is_view:
                names.append(function.name())
            return function(*args, **kwargs or {})

    model, names = convert(Block(4, 8).to(device, memory_format=torch.channels_last).train(training)), []
    x = random(device, 2, 4, 6, 6)
    with Census(), torch.set_grad_enabled(training):
        model(x)
    assert names == (["oxidnn::conv", "oxidnn::batch_norm_training"] if training else ["oxidnn::conv_fused"]) * 3
    assert placements(model)["conv2"].fused == "conv + batch norm + residual + relu"


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("filters", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_memory_format_is_pytorchs(device, layout, filters, training):
    ours, theirs = converted_pair(residual_network()[:3].train(training).to(memory_format=filters), device)
    x = random(device, 2, 3, 12, 12, layout=layout).requires_grad_(training)
    with torch.set_grad_enabled(training):
        y = ours(x)
        assert y.stride() == theirs(exact_copy(x)).stride()
    if training:
        weight = ours[1].conv1.weight
        assert torch.autograd.grad(y.sum(), weight)[0].stride() == weight.stride()


class Pyramid(nn.Module):
    """Shows its activations to code that would notice their format, and that changes one in place."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(Block(4, 4), nn.MaxPool2d(2, 1), Block(4, 8), Block(8, 4)) for _ in "12"
        )

    def forward(self, x):
        middle = self.first(x)
        flat = middle.view(x.size(0), -1) * 2
        middle += 1
        return flat, self.second(middle).view(-1), middle


def test_hidden_activations_are_channels_last(device):
    class Formats(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.name() == "oxidnn::conv_fused":
                formats.append(args[0].is_contiguous(memory_format=torch.channels_last))
            return function(*args, **kwargs or {})

    model, formats = Pyramid(), []
    for block in (model.first[3], model.second[3]):
        block.relu = nn.SiLU()
    ours, theirs = converted_pair(model, device)
    agree_in_both_modes(ours, theirs, random(device, 2, 4, 7, 7))
    with Formats(), torch.no_grad():
        ours(random(device, 2, 4, 7, 7))
    assert formats == [True] * 16


@pytest.mark.parametrize("training", [True, False])
def test_autocast(device, training):
    ours, theirs = converted_pair(Block(64, 64).train(training).to(memory_format=torch.channels_last), device)
    x = random(device, 4, 64, 8, 8, layout="channels_last", dtype=torch.float16)
    with torch.autocast(device.type, torch.float16), torch.set_grad_enabled(training):
        y, exact = ours(x), theirs(exact_copy(x))
    assert y.dtype == torch.float16
    assert_close(y, exact, 5e-3)
    if training:
        for loss in (y.float().square().mean(), exact.square().mean()):
            (1000 * loss).backward()
        assert_close(ours.conv2.weight.grad, theirs.conv2.weight.grad, 5e-3)


ACTIVATIONS = [nn.ReLU6(), nn.LeakyReLU(0.2, True), nn.ELU(0.5), nn.GELU(), nn.GELU("tanh"), nn.SiLU(True), nn.Mish()]


@pytest.mark.parametrize("activation", [*ACTIVATIONS, nn.Hardswish(), nn.Sigmoid(), nn.Tanh()], ids=repr)
def test_activations(device, activation):
    layers = (nn.Conv1d(3, 4, 3), activation, nn.ConvTranspose1d(4, 4, 2, bias=False), nn.BatchNorm1d(4), activation)
    ours, theirs = converted_pair(nn.Sequential(*layers), device)
    assert all(placement.fused for placement in report(ours))
    agree_in_both_modes(ours, theirs, 8 * random(device, 3, 3, 9))


def test_bias_and_padding_mode_before_a_norm(device):
    layers = (nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4, eps=0.1))
    ours, theirs = converted_pair(nn.Sequential(*layers, nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, affine=False)), device)
    assert_modules_agree(ours.eval(), theirs.eval(), random(device, 2, 3, 6, 6))


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.gain, self.seen, self.offset = 2.0, [], nn.Parameter(torch.randn(4, 1, 1))


def reuses_the_middle(self, x):
    y = self.conv(x)
    return self.norm(y).relu() + y


def broadcasts(self, x):
    return torch.relu(self.offset + self.norm(self.conv(x)))


def is_broadcast(self, x):
    return functional.relu(self.norm(self.conv(x[:, :, :1, :2])) + x[..., :2])


def adds_into_the_residual(self, x):
    total = x * 1
    alias = total.view(x.shape)
    total += self.norm(self.conv(x)).relu()
    return alias


def activates_as_a_statement(self, x):
    y = self.norm(self.conv(x))
    y.relu_()
    return y


def reads_attributes(self, x):
    return self.norm(self.conv(x)).relu() * (self.gain if self.training else 1)


def stops_gradients(self, x):
    with torch.no_grad():
        frozen = self.conv(x).relu()
    return self.norm(self.conv(x)).relu() + frozen


def branches_on_data(self, x):
    return self.norm(self.conv(x)).relu() if x.sum() > 0 else -self.norm(self.conv(x))


def asks_for_none(self, x):
    first = (x * 1).grad_fn
    return self.norm(self.conv(x)).relu() + (1 if first is None else 2)


TRACEABLE = [reuses_the_middle, broadcasts, is_broadcast, adds_into_the_residual, activates_as_a_statement]
TRACEABLE += [reads_attributes]
UNTRACEABLE = [stops_gradients, branches_on_data, asks_for_none]


def with_forward(forward):
    model = type("Model", (Base,), {"forward": forward})()
    model.offset.requires_grad_(forward is broadcasts)
    return model


@pytest.mark.parametrize("forward", TRACEABLE + UNTRACEABLE)
def test_forwards_keep_their_meaning(device, forward):
    ours, theirs = converted_pair(with_forward(forward), device)
    assert bool(placements(ours)["norm"].fused) == (forward in TRACEABLE)
    assert placements(ours)["conv"].on_oxidnn
    for gain in range(12):
        ours.gain = theirs.gain = gain
        agree_in_both_modes(ours, theirs, random(device, 2, 4, 5, 5))


def test_chain_does_not_wait_past_a_change_of_its_input(device):
    def forward(self, x):
        x = x * 1
        y = self.norm(self.conv(x))
        x += 1
        return y + x

    ours, theirs = converted_pair(with_forward(forward).eval(), device)
    assert placements(ours)["conv"].fused == "conv + batch norm"
    x = random(device, 2, 4, 5, 5)
    with torch.no_grad():
        assert_close(ours(x), theirs(exact_copy(x)))


def appends(self, x):
    self.seen.append(self.norm(self.conv(x)))
    return x


def counts(self, x):
    self.gain += 1
    return self.norm(self.conv(x))


def draws(self, x):
    return self.norm(self.conv(x)) * python_random.random()


def test_side_effects_happen_once_for_each_call(device):
    appending, counting, drawing = (convert(with_forward(it).to(device).eval()) for it in (appends, counts, draws))
    x = random(device, 2, 4, 5, 5)
    for _ in range(3):
        appending(x), counting(x)
    assert (len(appending.seen), counting.gain) == (3, 5)
    assert not torch.equal(drawing(x), drawing(x))
    assert "uses python_random" in placements(drawing)[""].reason


def test_forward_reads_what_a_hook_has_just_set(device):
    def forward(self, x):
        return self.norm(self.conv(x)).relu(), self.tapped

    model = with_forward(forward).to(device)
    model.tapped = None
    model.conv.register_forward_hook(lambda module, inputs, y: setattr(model, "tapped", y))
    assert convert(model)(random(device, 2, 4, 5, 5))[1] is model.tapped is not None
