import os

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where oxidnn runs: cpu, cuda or cuda:N")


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
def repeatable(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
