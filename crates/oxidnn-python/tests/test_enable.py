"""Switching oxidnn on and off, and what it takes in between."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from compare import DEEP, assert_close, ops_taken, random
from networks import residual_network
from torch.nn import functional

import oxidnn.torch
from oxidnn.torch import disable, enable, report

# These run in processes of their own, since any converted model keeps our kernels in the dispatcher.
LEAVES_NOTHING_BEHIND = """
import torch, oxidnn.torch
def tables():
    return [torch._C._dispatch_dump_table(f"aten::{op}") for op in ("_convolution", "_softmax", "lstm.input")]
before = tables()
with oxidnn.torch.enable():
    assert all(a != b for a, b in zip(tables(), before))
assert tables() == before
oxidnn.torch.revert(oxidnn.torch.convert(torch.nn.Softmax(0)))
assert tables() == before
"""


def test_the_dispatcher_is_left_as_it_was_and_nothing_is_printed():
    ran = subprocess.run([sys.executable, "-c", LEAVES_NOTHING_BEHIND], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")


COMPILES_BEFORE_AND_AFTER = """
import torch, oxidnn.torch
from torch import nn
model, x = nn.Sequential(nn.Conv1d(2, 2, 3), nn.RMSNorm(6), nn.Linear(6, 6), nn.Softmax(1)), torch.randn(4, 2, 8)
def gradients(run):
    return torch.autograd.grad(run(x).square().sum(), list(model.parameters()))
for switch in (oxidnn.torch.enable, oxidnn.torch.disable, oxidnn.torch.enable):
    switch()
    torch.compiler.reset()
    torch.testing.assert_close(gradients(torch.compile(model, backend="aot_eager")), gradients(model))
"""


def test_a_model_that_is_compiled_after_disable_has_all_its_gradients():
    ran = subprocess.run([sys.executable, "-c", COMPILES_BEFORE_AND_AFTER], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def test_switching(device):
    x = random(device, 4)
    enable()
    with enable():
        x.softmax(0)
    with ThreadPoolExecutor() as pool:
        pool.submit(x.softmax, 0).result()
    disable()
    x.softmax(0)
    assert ops_taken() == {"softmax": 2}


@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
def test_one_library_runs_the_others_backward_pass(device, ours_first, training, dtype):
    model = residual_network().to(device, memory_format=torch.channels_last).train(training)
    x = random(device, 4, 3, 8, 8)

    def gradients(*switches):
        switches[0]()
        with torch.autocast(device.type, torch.float16, enabled=dtype is torch.float16):
            loss = model(x).float().square().sum()
        switches[1]()
        found = torch.autograd.grad(loss, list(model.parameters()))
        disable()
        return torch.cat([gradient.flatten() for gradient in found])

    mixed = gradients(enable, disable) if ours_first else gradients(disable, enable)
    assert ("batch_norm" if ours_first else "batch_norm_backward") in ops_taken()
    assert_close(mixed, gradients(disable, disable), DEEP if dtype is torch.float32 else 0.05)


def test_an_argument_that_is_given_twice(device):
    first, second, w = random(device, 3, 4), random(device, 3, 4), random(device, 4)
    wanted = [functional.layer_norm(first, (4,), w, w), functional.layer_norm(first, (4,), w, second[0])]
    with enable():
        assert_close(functional.layer_norm(first, (4,), w, w), wanted[0])
        assert_close(functional.layer_norm(first, (4,), w, second[0]), wanted[1])


def test_a_sample_that_cannot_be_aligned_keeps_pytorchs_gradient(device):
    x = random(device, 4, 2, 3).log_softmax(2).requires_grad_()

    def gradient(library):
        return torch.autograd.grad(library.ctc_loss(x, x.new_ones(2, 2).long(), [2, 4], [2, 2]), x)[0]

    wanted = gradient(functional)
    with enable():
        torch.testing.assert_close(gradient(functional), wanted, equal_nan=True)
    assert "ctc_loss" in ops_taken() and not gradient(oxidnn.torch.functional)[:, 0].any()


def test_a_slower_call_is_left_to_pytorch_unless_oxidnn_is_named(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    x, w = (random("cpu", *shape, dtype=torch.bfloat16) for shape in ((1, 129, 32, 32), (128, 129, 3, 3)))
    with enable():
        functional.conv2d(x, w, padding=1)
        oxidnn.torch.functional.conv2d(x, w, padding=1)
    assert [(it.count, it.reason) for it in report().calls] == [
        (1, None),
        (1, "oxidnn does not use this CPU's instructions for torch.bfloat16"),
    ]


@pytest.mark.parametrize(("rows", "inputs", "is_taken"), [(1, 8, True), (1, 512, False), (64, 512, True)])
def test_only_large_thin_products_are_left_to_pytorch(rows, inputs, is_taken):
    x, w = random("cpu", rows, inputs), random("cpu", 512, inputs)
    with enable():
        y = functional.linear(x, w)
    assert ("matmul" in ops_taken()) == is_taken
    assert_close(y, x.double() @ w.double().T)


@pytest.mark.parametrize(
    ("outputs", "layout", "is_taken"),
    [(3072, "contiguous", True), (16384, "contiguous", False), (512, "transposed", False)],
)
def test_on_hopper_a_thin_product_is_left_to_pytorch_if_large_or_transposed(gpu, outputs, layout, is_taken):
    if torch.version.hip or torch.cuda.get_device_capability(gpu) != (9, 0):
        pytest.skip("other GPUs leave all large products to PyTorch")
    x, w = random(gpu, 80, 1024, layout=layout, dtype=torch.bfloat16), random(gpu, outputs, 1024, dtype=torch.bfloat16)
    with enable():
        functional.linear(x, w)
    assert ("matmul" in ops_taken()) == is_taken


@pytest.mark.parametrize(
    ("length", "taken"), [(196, {"log_softmax", "log_softmax_backward"}), (77, {"log_softmax"}), (197, set())]
)
def test_on_a_gpu_odd_rows_of_a_log_softmax_are_left_to_pytorch(gpu, length, taken):
    x = random(gpu, 512, length).requires_grad_()
    with enable():
        x.log_softmax(-1).backward(x.detach())
    assert set(ops_taken()) == taken


@pytest.mark.parametrize(("side", "is_taken"), [(34, True), (35, False)])
def test_on_a_gpu_a_frozen_norm_of_a_view_with_odd_planes_is_left_to_pytorch(gpu, side, is_taken):
    x, statistic = random(gpu, 2, 64, side, side)[:, :32], torch.ones(32, device=gpu)
    with enable():
        functional.batch_norm(x, statistic, statistic)
    assert ("batch_norm" in ops_taken()) == is_taken


def test_with_avx512_bf16_only_a_convolutions_gradients_are_left_to_pytorch(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    x, w = (random("cpu", *shape, dtype=torch.bfloat16) for shape in ((1, 130, 32, 32), (128, 130, 3, 3)))
    with enable():
        y = functional.conv2d(x.requires_grad_(), w, padding=1)
        assert [it.reason for it in report().calls] == [None]
        y.backward(torch.ones_like(y))
    assert "oxidnn does not use this CPU's instructions for torch.bfloat16" in {it.reason for it in report().calls}


def test_cpu_kernels_run_on_pytorchs_threads():
    program = """
import os, torch, oxidnn.torch
torch.set_num_threads(2)
x = torch.ones(1, 64, 64, 64)
oxidnn.torch.functional.conv2d(x, torch.ones(64, 64, 3, 3))
print(*{open(f"/proc/self/task/{task}/comm").read().strip() for task in os.listdir("/proc/self/task")})
"""
    if sys.platform != "linux":
        pytest.skip("it reads /proc")
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "python" in ran.stdout and "oxidnn" not in ran.stdout
