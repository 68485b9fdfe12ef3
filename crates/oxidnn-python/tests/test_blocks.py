"""Chains that train as one node of autograd."""

import pytest
import torch
from compare import DEEP, assert_close, assert_modules_agree, converted_pair, exact_copy, random
from networks import Block, residual_network
from torch import nn
from torch.utils.checkpoint import checkpoint

from oxidnn.torch import convert


def count_blocks(y):
    seen, stack = set(), [y.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [following for following, _ in node.next_functions]
    return sum(node.name() == "OxidnnBlockBackward" for node in seen)


def test_a_residual_block_is_one_node_and_refuses_a_double_backward(device):
    x = random(device, 3, 3, 8, 8).requires_grad_()
    y = convert(residual_network().to(device))(x)
    assert count_blocks(y) == 3
    with pytest.raises(NotImplementedError, match="double backward"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


class Wired(nn.Module):
    def __init__(self):
        super().__init__()
        convolutions = {
            **{name: nn.Conv2d(4, 4, 3, padding=1, bias=False) for name in "abc"},
            "uneven": nn.Conv2d(4, 4, (2, 3), padding="same", dilation=(1, 2), groups=2, bias=False),
            "strided": nn.Conv2d(4, 4, 3, (2, 3), 1, bias=False),
            "sparse": nn.Conv2d(4, 4, 1, (2, 3), bias=False),
            "up": nn.ConvTranspose2d(4, 4, 3, padding=1, bias=False),
        }
        for name, conv in convolutions.items():
            self.add_module(name, nn.Sequential(conv, nn.BatchNorm2d(4)))


# Each forward, and the nodes that it takes.
WIRINGS = {
    "no activation": (lambda self, x: self.b(self.a(x).relu()) + x, 1),
    "own input": (lambda self, x: (self.a(x) + x).relu(), 1),
    "two branches": (lambda self, x: self.c(self.a(x).relu()).add(self.b(x)).tanh(), 1),
    "uneven padding": (lambda self, x: self.b(self.uneven(x)) + x, 1),
    "unread edges": (lambda self, x: self.a(self.strided(x)) + self.sparse(x), 1),
    "skipped pixels": (lambda self, x: self.a(self.sparse(x)) + self.strided(x), 1),
    "inner fork": (lambda self, x: self.c(self.b(y := self.a(x)).add(y).relu()) + x, 1),
    "outside residual": (lambda self, x: (z := x.sin(), self.c(self.b(self.a(x) + z)) + x)[1], 1),
    "residual twice": (lambda self, x: self.b(self.a(x) + x) + x, 2),
    "transposed first": (lambda self, x: self.b(self.up(x)) + x, 2),
    "transposed last": (lambda self, x: self.up(self.a(x)) + x, 1),
    "shared layer": (lambda self, x: self.a(self.a(x).relu()) + x, 2),
    "middle escapes": (lambda self, x: (self.b(y := self.a(x)) + x) * y, 2),
}


@pytest.mark.parametrize("wiring", WIRINGS)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_wirings(device, wiring):
    forward, nodes = WIRINGS[wiring]
    ours, theirs = converted_pair(type("Model", (Wired,), {"forward": forward})(), device)
    x = random(device, 2, 4, 6, 8, layout="channels_last")
    assert count_blocks(ours(x.requires_grad_())) == nodes
    assert_same_gradients(ours, theirs, x)


def assert_same_gradients(ours, theirs, x, tolerance=DEEP, call=lambda model, x: model(x)):
    x, exact = x.detach().requires_grad_(x.requires_grad), exact_copy(x).requires_grad_(x.requires_grad)
    y = call(ours, x)
    dy = torch.randn_like(y)
    y.backward(dy)
    theirs(exact).backward(exact_copy(dy))
    for tensor, wanted in zip([x, *ours.parameters()], [exact, *theirs.parameters()], strict=True):
        assert (tensor.grad is None) == (wanted.grad is None)
        if wanted.grad is not None:
            assert_close(tensor.grad, wanted.grad, tolerance)


@pytest.mark.parametrize("frozen", ["conv1", "norm1", "conv1 norm1", "conv1 norm1 conv2 norm2", "shortcut"])
@pytest.mark.parametrize("input_is_frozen", [False, True])
def test_partly_frozen(device, frozen, input_is_frozen):
    model = Block(4, 8)
    for name in frozen.split():
        model.get_submodule(name).requires_grad_(False)
    x = random(device, 3, 4, 5, 5).requires_grad_(not input_is_frozen)
    assert_same_gradients(*converted_pair(model, device), x)


CHANGES = {
    "momentum": lambda model: setattr(model.norm1, "momentum", 0.5),
    "cumulative": lambda model: setattr(model.norm2, "momentum", None),
    "epsilon": lambda model: setattr(model.norm1, "eps", 0.5),
    "padding": lambda model: setattr(model.conv1, "padding_mode", "reflect"),
    "list": lambda model: setattr(model.conv1, "stride", [1, 1]),
    "evaluation": lambda model: model.norm2.eval(),
    "frozen": lambda model: model.conv2.requires_grad_(False),
    "format": lambda model: model.conv2.to(memory_format=torch.channels_last),
    "bias": lambda model: setattr(model.conv1, "bias", nn.Parameter(torch.ones_like(model.norm1.bias), False)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_between_steps(device, change):
    ours, theirs = converted_pair(Block(4, 8), device)
    x = random(device, 3, 4, 5, 5)
    assert_modules_agree(ours, theirs, x, tolerance=DEEP)
    CHANGES[change](ours), CHANGES[change](theirs)
    assert_modules_agree(ours, theirs, x, tolerance=DEEP)


def with_contiguous_saves(model, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().contiguous(), lambda tensor: tensor):
        return model(x)


def with_a_checkpoint(model, x):
    return checkpoint(model, x, use_reentrant=False)


def with_a_transposed_gradient(model, x):
    y = model(x)
    y.register_hook(lambda dy: dy.mT.contiguous().mT)
    return y


def after_another_backward(model, x):
    y = model(x)
    torch.autograd.grad(y.sum(), x, retain_graph=True)
    return y


@pytest.mark.parametrize(
    "call", [with_contiguous_saves, with_a_checkpoint, with_a_transposed_gradient, after_another_backward]
)
def test_ways_to_go_back(device, call):
    ours, theirs = converted_pair(Block(4, 4).to(memory_format=torch.channels_last), device)
    assert_same_gradients(ours, theirs, random(device, 3, 4, 5, 5, layout="channels_last").requires_grad_(), call=call)


def test_a_weight_that_changes_before_the_backward_pass_is_noticed(device):
    model = convert(Block(4, 4).to(device))
    y = model(random(device, 3, 4, 5, 5))
    model.conv2.weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_autocast_from_float32(device, layout):
    def call(model, x):
        with torch.autocast(device.type, torch.float16):
            y = model(x)
        assert (y.dtype, count_blocks(y)) == (torch.float16, 1)
        return y

    # Rounding could flip the gradient of a ReLU.
    model = Block(64, 128, 2).to(memory_format=layout)
    model.relu = nn.SiLU()
    x = random(device, 4, 64, 8, 8).to(memory_format=layout).requires_grad_()
    assert_same_gradients(*converted_pair(model, device), x, 5e-3, call)
