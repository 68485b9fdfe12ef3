import os

import pytest
import torch

import oxidnn.torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where oxidnn runs: cpu, cuda or cuda:N")
    parser.addoption("--families", type=int, default=8, help="how many of timm's families to try; 0 for all")


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        if os.environ.get("OXIDNN_REQUIRE_GPU", "") not in ("", "0"):
            pytest.fail(f"OXIDNN_REQUIRE_GPU is set, but the device is {device}; pass --device cuda")
        pytest.skip("needs --device cuda")
    return device


@pytest.fixture(autouse=True)
def repeatable():
    torch.manual_seed(0)
    oxidnn.torch.compile_in_background(False)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
