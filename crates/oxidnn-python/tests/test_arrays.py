"""The plain functions, on NumPy arrays and DLPack tensors."""

import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from compare import assert_close, exact_copy, random
from torch.nn import functional, grad

import oxidnn

X, W, Y, C = (2, 4, 7, 6), (6, 2, 3, 3), (2, 6, 4, 3), (4,)
CONV = {"stride": 2, "padding": 1, "groups": 2}
# The shapes of the arguments, our call, and PyTorch's.
CASES = {
    "conv": ([X, W, (6,)], lambda *args: oxidnn.conv(*args, **CONV), lambda *args: functional.conv2d(*args, **CONV)),
    "same": (
        [X, (3, 4, 3, 5)],
        lambda x, w: oxidnn.conv(x, w, padding="same"),
        lambda x, w: functional.conv2d(x, w, padding="same"),
    ),
    "transposed": (
        [Y, W],
        lambda y, w: oxidnn.conv(y, w, transposed=True, output_padding=(0, 1), **CONV),
        lambda y, w: functional.conv_transpose2d(y, w, output_padding=(0, 1), **CONV),
    ),
    "fused": (
        [X, W, (6,), Y],
        lambda x, w, scale, y: oxidnn.conv(x, w, scale=scale, residual=y, activation="leaky_relu", **CONV),
        lambda x, w, scale, y: functional.leaky_relu(functional.conv2d(x, w, **CONV) * scale[:, None, None] + y),
    ),
    "backward_data": (
        [Y, W],
        lambda dy, w: oxidnn.conv_backward_data(dy, w, X, **CONV),
        lambda dy, w: grad.conv2d_input(X, w, dy, **CONV),
    ),
    "backward_weights": (
        [Y, X],
        lambda dy, x: oxidnn.conv_backward_weights(dy, x, W, **CONV),
        lambda dy, x: grad.conv2d_weight(x, W, dy, **CONV),
    ),
    "batch_norm": (
        [X, C, C, C],
        lambda x, scale, bias, mean: oxidnn.batch_norm_inference(x, scale, bias, mean, abs(mean), eps=0.5),
        lambda x, scale, bias, mean: functional.batch_norm(x, mean, abs(mean), scale, bias, eps=0.5),
    ),
    "layer_norm": (
        [X, X[2:], X[2:]],
        lambda *args: oxidnn.layer_norm(*args, axis=-2),
        lambda x, *args: functional.layer_norm(x, X[2:], *args),
    ),
    "rms_norm": ([X, X[3:]], oxidnn.rms_norm, lambda x, weight: functional.rms_norm(x, X[3:], weight, 1e-5)),
    "group_norm": ([X], lambda x: oxidnn.group_norm(x, groups=2), lambda x: functional.group_norm(x, 2)),
    "softmax": ([X], lambda x: oxidnn.softmax(x, 1), lambda x: x.softmax(1)),
    "log_softmax": ([X], oxidnn.log_softmax, lambda x: x.log_softmax(-1)),
    "max_pool": (
        [X],
        lambda x: oxidnn.max_pool(x, 2, ceil_mode=True),
        lambda x: functional.max_pool2d(x, 2, ceil_mode=True),
    ),
    "avg_pool": (
        [X],
        lambda x: oxidnn.avg_pool(x, 3, stride=1, padding=1),
        lambda x: functional.avg_pool2d(x, 3, 1, 1),
    ),
    "glu": ([X], lambda x: oxidnn.glu(x, gate="silu"), lambda x: x[..., :3] * functional.silu(x[..., 3:])),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_functions(device, library, case):
    shapes, ours, theirs = CASES[case]
    tensors = [random(device if library == "torch" else "cpu", *shape) for shape in shapes]
    arrays = tensors if library == "torch" else [tensor.numpy() for tensor in tensors]
    y = ours(*arrays)
    assert type(y) is type(arrays[0]) and y.device == arrays[0].device
    assert_close(torch.as_tensor(y), theirs(*map(exact_copy, tensors)))


VIEWS = {
    "reversed": lambda x: x[..., ::-1],
    "broadcast_read_only": lambda x: np.broadcast_to(x[:1], x.shape),
    "fortran": np.asfortranarray,
    "half": lambda x: x.astype(np.float16),
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("view", VIEWS)
def test_numpy_views(view):
    x = VIEWS[view](torch.randn(3, 4, 5).numpy())
    y = oxidnn.softmax(x)
    assert y.dtype == x.dtype and y.flags.writeable
    assert_close(torch.from_numpy(y), torch.from_numpy(x.astype(np.float64)).softmax(-1))


def _in_record(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


def _at_odd_address(x):
    return np.frombuffer(bytes(1) + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize("place", [_in_record, _at_odd_address, lambda x: x.astype(x.dtype.newbyteorder())])
def test_arrays_that_need_a_copy(place):
    x, w = torch.randn(X).numpy(), torch.randn(W).numpy()
    assert np.array_equal(oxidnn.conv(place(x), place(w), **CONV), oxidnn.conv(x, w, **CONV))


def test_misaligned_tensor():
    x = torch.randn(4)
    odd = torch.frombuffer(bytearray(1) + x.numpy().tobytes(), dtype=x.dtype, offset=1)
    assert torch.equal(oxidnn.softmax(odd), oxidnn.softmax(x))


def test_another_stream_may_read_a_result_that_is_dropped(gpu):
    x, side = torch.zeros(1, 1 << 20, device=gpu), torch.cuda.Stream(gpu)
    y = oxidnn.softmax(x)
    with torch.cuda.stream(side):
        torch.cuda._sleep(500_000_000)
        copy = y.clone()
    del y
    oxidnn.log_softmax(x)
    side.synchronize()
    assert (copy == 2.0**-20).all()


def test_an_input_may_come_from_another_stream(gpu):
    x = torch.zeros(1, 2, device=gpu)
    oxidnn.softmax(x)
    with torch.cuda.stream(torch.cuda.Stream(gpu)):
        torch.cuda._sleep(500_000_000)
        x[0, 0].fill_(-torch.inf)
        assert oxidnn.softmax(x).tolist() == [[0, 1]]


def test_bfloat16_and_channels_last(device):
    x = random(device, *X, layout="channels_last", dtype=torch.bfloat16)
    y = oxidnn.max_pool(x, 2)
    assert torch.equal(y, functional.max_pool2d(x, 2)) and y.is_contiguous(memory_format=torch.channels_last)


def test_any_dlpack_tensor(device):
    x = random(device, 3, 4)

    class Foreign:
        __dlpack_device__ = x.__dlpack_device__

        def __dlpack__(self, stream=None):
            return x.__dlpack__(stream=stream)

    assert_close(torch.from_dlpack(oxidnn.softmax(oxidnn.softmax(Foreign()))), x.softmax(1).softmax(1))


def test_numpy_copies_nothing():
    x = np.ones((1024, 2048), np.float32)[:, ::2]
    tracemalloc.start()
    y = oxidnn.softmax(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10 and not y.flags.owndata


def test_dropout_follows_its_seed(device):
    x = torch.ones(4, device=device)
    assert oxidnn.dropout(x, 0.5, seed=0).tolist() == [0, 2, 2, 2]
    draws = [oxidnn.dropout(x.repeat(16), 0.5, seed=seed, offset=offset) for seed, offset in [(0, 0), (0, 1), (1, 0)]]
    masks = {tuple(draw.tolist()) for draw in draws}
    assert len(masks) == 3


def test_the_gil_is_released():
    x, w = np.ones((4, 64, 96, 96), np.float32), np.ones((64, 64, 5, 5), np.float32)
    oxidnn.conv(x, w)
    go, ran = threading.Event(), []
    thread = threading.Thread(target=lambda: (go.wait(), ran.append(True)))
    interval = sys.getswitchinterval()
    # Now the other thread only runs if this one lets go.
    sys.setswitchinterval(1000)
    try:
        thread.start()
        go.set()
        oxidnn.conv(x, w)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_threads_share_a_plan(device):
    inputs, w = [random(device, *X) for _ in range(16)], random(device, *W)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: oxidnn.conv(x, w, **CONV), inputs))
    assert all(torch.equal(y, oxidnn.conv(x, w, **CONV)) for x, y in zip(inputs, results, strict=True))
