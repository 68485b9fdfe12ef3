"""Sharing a GPU with other work, having several GPUs, and the kinds of memory that DLPack names."""

import contextlib
import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from compare import random

import oxidnn
import oxidnn.torch
from oxidnn._dlpack import adopt
from oxidnn.torch import _settings

CUDA, CUDA_PINNED, OPENCL, ROCM_PINNED, CUDA_MANAGED = 2, 3, 4, 11, 13
# Where a `DLManagedTensor` has the type and the number of its device.
DEVICE_OFFSET = 8
# About a second. A test passes as soon as its own work is done, however long that takes within this.
SLEEP_CYCLES = 2_000_000_000

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Relabelled:
    """A NumPy array that claims to be in another kind of memory."""

    def __init__(self, array, kind, number=0):
        self.array = array
        self.device = (kind, number)
        self.streams = []

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream=None, **_):
        self.streams.append(stream)
        capsule = self.array.__dlpack__()
        (ctypes.c_int32 * 2).from_address(capsule_pointer(capsule, b"dltensor") + DEVICE_OFFSET)[:] = self.device
        return capsule


def test_pytorch_runs_a_call_while_its_kernel_is_compiled(gpu, tmp_path):
    program = """
import sys, time, torch, oxidnn.torch
x = torch.ones(4, 64, 32, 32, device=sys.argv[1], dtype=torch.float16)
def is_taken(taps):
    with oxidnn.torch.enable():
        y = torch.nn.functional.conv2d(x, x.new_ones(64, 1, taps, taps), groups=64)
        assert y.eq(taps * taps).all()
        return oxidnn.torch.report().taken == 1
assert [is_taken(taps) for taps in (2, 3, 4)] == [True, True, False]
deadline = time.monotonic() + 120
while not is_taken(4):
    assert time.monotonic() < deadline
torch.backends.cudnn.deterministic = True
assert is_taken(5)
"""
    environment = os.environ | {"OXIDNN_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program, str(gpu)], env=environment, check=True)


def results_beside_busy_multiprocessors(function):
    """Fails if `function` waits for other streams, each of which holds a multiprocessor. Runs it alone first."""
    own, *others = (torch.cuda.Stream() for _ in range(4))
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(own):
        alone = function()
        function()
        torch.cuda.synchronize()
        for other in others:
            with torch.cuda.stream(other):
                torch.cuda._sleep(SLEEP_CYCLES)
        beside = function()
    own.synchronize()
    assert not any(other.query() for other in others), "it ended only after the other work"
    torch.cuda.synchronize()
    return alone, beside


def training_step(layer, x):
    y = layer(x)
    y = y[0] if isinstance(y, tuple) else y
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], y)


def assert_same_bits(results, expected):
    assert all(torch.equal(*pair) for pair in zip(results, expected, strict=True))


@pytest.fixture
def batch_norm_step(gpu):
    layer = oxidnn.torch.nn.BatchNorm2d(256).to(gpu)
    x = random(gpu, 64, 256, 56, 56).half().contiguous(memory_format=torch.channels_last).requires_grad_()
    with torch.cuda.device(gpu):
        yield lambda: training_step(layer, x)


def test_batch_norm_makes_progress_beside_other_work(batch_norm_step):
    assert_same_bits(*results_beside_busy_multiprocessors(batch_norm_step))


def test_batch_norm_repeats_whichever_of_its_blocks_start_late(gpu, batch_norm_step):
    alone = batch_norm_step()
    other = torch.cuda.Stream(priority=-1)
    matrix = torch.ones(4096, 4096, dtype=torch.half, device=gpu)
    torch.cuda.synchronize()
    for rows in range(128, 4096, 256):
        with torch.cuda.stream(other):
            for _ in range(20):
                matrix[:rows] @ matrix
        assert_same_bits(batch_norm_step(), alone)


@pytest.mark.parametrize("hidden", [256, 1024])
def test_recurrent_layers_leave_room_in_a_process_group(gpu, hidden):
    layer = oxidnn.torch.nn.LSTM(hidden, hidden).to(gpu, torch.half)
    x = random(gpu, 16, 64, hidden).half().requires_grad_()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with torch.cuda.device(gpu):
            assert_same_bits(*results_beside_busy_multiprocessors(lambda: training_step(layer, x)))
    finally:
        torch.distributed.destroy_process_group()


def test_tuning_asks_about_the_tensors_gpu(monkeypatch):
    """A stand-in for two GPUs, of which the first is current and the second is capturing."""
    current, synchronized = [0], []

    @contextlib.contextmanager
    def made_current(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", made_current)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: current[-1] == 1)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronized.append)
    gpus = [torch.device("cuda", index) for index in range(3)]
    assert [_settings.tuner(gpu)() for gpu in gpus] == [True, False, True]
    assert synchronized == [gpus[0], gpus[2]]


@pytest.mark.parametrize("kind", [CUDA_PINNED, ROCM_PINNED])
def test_pinned_memory_is_the_cpus(kind):
    x = Relabelled(np.zeros((2, 4), np.float32), kind)
    assert np.from_dlpack(oxidnn.softmax(x)).tolist() == [[0.25] * 4] * 2
    assert set(x.streams) == {None}


def test_managed_memory_is_its_gpus_unless_numpy_holds_it():
    x = Relabelled(np.zeros((2, 4), np.float32), CUDA_MANAGED, 1)
    assert adopt("x", x).device == "cuda:1"
    assert x.streams == [1]
    view = np.from_dlpack(x)
    assert view.__dlpack_device__() == (CUDA_MANAGED, 1)
    assert oxidnn.softmax(view).tolist() == [[0.25] * 4] * 2


def test_other_memory_is_refused():
    with pytest.raises(oxidnn.ArgumentError, match="must be on the CPU or a CUDA or ROCm device"):
        oxidnn.softmax(Relabelled(np.zeros(4, np.float32), OPENCL))


def test_real_pinned_and_managed_memory(gpu):
    assert oxidnn.softmax(torch.zeros(2, 4).pin_memory()).tolist() == [[0.25] * 4] * 2
    if torch.version.hip:
        pytest.skip("DLPack has no managed memory for ROCm")
    index = torch.zeros(1, device=gpu).device.index
    driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuMemAllocManaged(ctypes.byref(address), ctypes.c_size_t(32), 1) == 0
    managed = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), (2, 4))
    managed[:] = 3
    y = oxidnn.softmax(Relabelled(managed, CUDA_MANAGED, index))
    assert y.__dlpack_device__() == (CUDA, index)
    assert torch.from_dlpack(y).tolist() == [[0.25] * 4] * 2
    assert driver.cuMemFree_v2(address) == 0
