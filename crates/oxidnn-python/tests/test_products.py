"""Fused linear layers, and products of 8-bit types."""

import pytest
import torch
from compare import DEEP, assert_close, random
from torch.nn import functional as theirs

import oxidnn
from oxidnn.torch import functional as ours

FUNCTIONS = {None: torch.clone, "relu": torch.relu, "gelu": theirs.gelu, "silu": theirs.silu}


def unfused(x, w, bias, residual, activation, gated):
    sums = theirs.linear(x, w, bias) + residual
    values, gates = sums.chunk(2, -1)
    return values * FUNCTIONS[activation](gates) if gated else FUNCTIONS[activation](sums)


def fused(x, w, bias, residual, activation, gated):
    return ours.fused_linear(x, w, bias, residual=residual, activation=activation, gated=gated)


@pytest.mark.parametrize(("activation", "gated"), [(None, False), ("relu", False), ("gelu", False), ("silu", True)])
@pytest.mark.parametrize("leading", [(), (3, 50)])
@pytest.mark.parametrize("order", [1, 2])
def test_fused_linear(device, activation, gated, leading, order):
    def derivatives(function, tensors):
        leaves = [it.requires_grad_() for it in tensors]
        y = function(*leaves, activation, gated)
        slopes = torch.autograd.grad(y.sin().sum(), leaves, create_graph=order == 2)
        return [y, *(torch.autograd.grad(slopes[0].square().sum(), leaves) if order == 2 else slopes)]

    tensors = [
        random(device, *leading, 24),
        random(device, 40, 24) / 5,
        random(device, 40),
        random(device, *leading, 40),
    ]
    wanted = derivatives(unfused, [it.double() for it in tensors])
    for found, exact in zip(derivatives(fused, tensors), wanted, strict=True):
        assert_close(found, exact, DEEP)


def test_fused_linear_under_autocast_and_transforms(device):
    x, w = random(device, 5, 16), random(device, 8, 16)
    wanted = theirs.gelu(theirs.linear(x, w))
    with torch.autocast(device.type, torch.bfloat16):
        y = ours.fused_linear(x, w, activation="gelu")
    assert y.dtype is torch.bfloat16
    assert_close(y, wanted, 0.05)
    assert_close(torch.vmap(lambda row: ours.fused_linear(row, w, activation="gelu"))(x), wanted, DEEP)
    with pytest.raises(oxidnn.ArgumentError, match="ends with the 16 inputs of w"):
        ours.fused_linear(x[:, 1:], w)


def test_int8_is_exact(device):
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((70, 96), (40, 96)))
    assert torch.equal(ours.int_mm(a.to(device), b.to(device).t()).cpu(), a.int() @ b.int().t())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_fp8_value_is_pytorchs(device, dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype).view(256, 1)
    rows, columns = torch.arange(1.0, 257).view(256, 1), torch.tensor([[0.5]])
    operands = (values, torch.ones(1, 1).to(dtype), rows, columns)
    found = ours.scaled_matmul(*(it.to(device) for it in operands), out_dtype=torch.float32)
    torch.testing.assert_close(found.cpu(), values.float() * rows * columns, rtol=0, atol=0, equal_nan=True)
