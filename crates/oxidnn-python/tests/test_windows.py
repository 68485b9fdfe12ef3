"""A convolution's output depends only on its own window, unless Winograd's method is allowed."""

import pytest
import torch
from compare import assert_close
from torch.nn import functional

import oxidnn
import oxidnn.torch


@pytest.fixture
def image():
    """Positive pixels, zeros to the right of them, and positive filters."""
    x = torch.rand(1, 32, 32, 32)
    x[..., 14:] = 0
    return x, torch.rand(32, 32, 3, 3)


def test_zeros_stay_exact(device, image):
    x, w = (tensor.to(device) for tensor in image)
    for y in (oxidnn.conv(x, w, padding=1), oxidnn.torch.functional.conv2d(x, w, padding=1)):
        assert (y[..., :15] > 0).all() and not y[..., 15:].any()


@pytest.mark.parametrize("groups", [1, 4, 16, 32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_nan_stays_in_its_windows_and_its_group(device, groups, dtype, layout):
    x, w = torch.randn(2, 32, 12, 12), torch.randn(32, 32 // groups, 3, 3)
    x[0, 9, 5, 6] = torch.nan
    y = oxidnn.conv(*(it.to(device, dtype, memory_format=layout) for it in (x, w)), padding=1, groups=groups)
    reached = functional.conv2d(x.isnan().double(), torch.ones_like(w).double(), padding=1, groups=groups) > 0
    assert torch.equal(y.isnan().cpu(), reached)


def test_winograd_on_request(image):
    x, w = image
    direct = oxidnn.torch.functional.conv2d(x, w, padding=1)
    oxidnn.torch.allow_winograd(True)
    try:
        switched = oxidnn.torch.functional.conv2d(x, w, padding=1)
    finally:
        oxidnn.torch.allow_winograd(False)
    for y in (switched, oxidnn.conv(x, w, padding=1, allow_winograd=True)):
        assert_close(y, direct)
        assert y[..., 15].any(), "the method leaves noise in a tile that it shares with other values"
    assert torch.equal(oxidnn.torch.functional.conv2d(x, w, padding=1), direct)
