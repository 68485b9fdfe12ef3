"""One small model of each of timm's families, under `enable()`. `--families=n` tries a fixed sample of them."""

import random
import re

import pytest
import torch
from compare import assert_close

import oxidnn.torch

timm = pytest.importorskip("timm")

# These words mark a family's small members.
SIZES = [
    "test",
    "zepto",
    "atto",
    "femto",
    "pico",
    "nano",
    "xxs",
    "xxt",
    "tiny",
    "mini",
    "xs",
    "small",
    "lite",
    "b0",
    "_s",
]


def small_model(family):
    def size(name):
        rank = next((rank for rank, word in enumerate(SIZES) if word in name), len(SIZES))
        return rank, re.search("large|huge|giant|xl", name) is not None, [int(it) for it in re.findall(r"\d+", name)]

    return min(timm.list_models(module=family), key=size)


def pytest_generate_tests(metafunc):
    if "family" not in metafunc.fixturenames:
        return
    families = [family for family in sorted(timm.list_modules()) if timm.list_models(module=family)]
    count = metafunc.config.getoption("--families") or len(families)
    metafunc.parametrize("family", random.Random(0).sample(families, count))


def test_family(device, family):
    model = timm.create_model(small_model(family)).to(device).eval()
    config = model.pretrained_cfg
    smallest = config["input_size"] if config.get("fixed_input_size") else config.get("min_input_size", (3, 224, 224))
    # With one sample, PyTorch 2.11's own batch norm on the CPU misreads the transposed gradient that LeViT gives it.
    x = torch.randn(2, *smallest, device=device, requires_grad=True)

    def run():
        y = model(x)
        return y, torch.autograd.grad(y.square().sum(), x)[0]

    wanted = run()
    with oxidnn.torch.enable():
        y, slope = run()
    assert_close(y, wanted[0], 1e-3)
    # Where rounding moves a ReLU across its corner, single gradients differ by much.
    assert (slope - wanted[1]).norm() <= 0.03 * wanted[1].norm()

    calls = [it for it in oxidnn.torch.report().calls if re.search("convolution|norm", it.op)]
    assert sum(it.count for it in calls if it.reason is None) >= 0.95 * sum(it.count for it in calls) > 0


def test_batch_norm_takes_levits_gradient_of_one_sample(device):
    norm = torch.nn.BatchNorm2d(8, eps=3.0).to(device).eval()
    x = torch.randn(1, 8, 5, 5, device=device, requires_grad=True)
    dy = torch.randn(200, device=device).as_strided(x.shape, (8, 1, 40, 8))
    with oxidnn.torch.enable():
        (dx,) = torch.autograd.grad(norm(x), x, dy)
    assert_close(dx, dy / 2)
