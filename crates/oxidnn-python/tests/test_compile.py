"""The back end of `torch.compile` from end to end. Few of these graphs leave Inductor a kernel, which takes seconds."""

import importlib.metadata
import subprocess
import sys
import threading

import pytest
import torch
from compare import DEEP, assert_close, exact_copy
from compiling import (
    Function,
    assert_same_outputs,
    assert_same_step,
    compiled,
    infer,
    taken,
    with_reference,
)
from networks import residual_network
from torch import distributed, nn
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache, run_and_get_code

import oxidnn.torch
from oxidnn import _native
from oxidnn.torch._compile import ahead, inductor
from oxidnn.torch._compile.backend import backend
from oxidnn.torch._compile.notes import GRAPHS


@pytest.fixture(autouse=True)
def fresh_compiler():
    counters.clear()
    yield
    torch.compiler.reset()


def perceptron():
    return nn.Sequential(nn.Linear(8, 16, bias=False), nn.GELU(), nn.Linear(16, 8, bias=False))


def test_pytorch_finds_it_by_name():
    if not any(it.name == "oxidnn" for it in importlib.metadata.entry_points(group="torch_dynamo_backends")):
        pytest.skip("the package is not installed")
    program = """
import torch
with torch.no_grad():
    torch.compile(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()), backend="oxidnn")(torch.ones(2, 4))
import oxidnn.torch
print(oxidnn.torch.report())
"""
    assert "linear + bias + relu" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_generated_code_calls_the_native_module(device):
    model = perceptron().to(device)
    with torch.no_grad():
        _, (code,) = run_and_get_code(compiled(model), torch.randn(4, 8, device=device))
    assert sum(line.lstrip().startswith("oxidnn_linear_") and "(arg" in line for line in code.splitlines()) >= 1
    assert "torch.ops.oxidnn" not in "".join(line for line in code.splitlines() if not line.lstrip().startswith("#"))


def test_a_residual_network_trains_for_two_steps(device):
    model, reference = with_reference(residual_network(), device)
    ours = compiled(model)
    for _ in range(2):
        assert_same_step(ours, model, reference, torch.randn(4, 3, 9, 9).to(device))
    assert taken(model)["batch_norm+residual+relu"] == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_convolutions_write_into_a_cat(device, dynamic):
    def forward(self, x):
        parts = [self.stem(x)]
        for layer in self.layers:
            parts.append(layer(torch.cat(parts, 1)))
        # Nothing may write over the slices that the layers read, and twins must not share their memory.
        twins = [torch.cat([it(x), x], 1) for it in self.twins]
        return torch.cat(parts, 1).sin(), *twins

    def layer(channels):
        return nn.Sequential(nn.SiLU(), nn.Conv2d(channels, 8, 1), nn.ReLU(), nn.Conv2d(8, 4, 3, padding=1))

    twins = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(2))
    model = Function(forward, stem=nn.Conv2d(4, 4, 1), layers=nn.ModuleList(map(layer, (4, 8, 12))), twins=twins)
    found = infer(model, device, (3, 4, 5, 6), freezing=True, dynamic=dynamic)
    assert found["convolution+bias+cat"] == 5


def test_one_graph_serves_every_size(device):
    layers = (nn.Conv2d(8, 8, 3, bias=False), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 1, bias=False), nn.SiLU())
    model = nn.Sequential(*layers, nn.Conv2d(8, 8, 3, stride=2, bias=False)).to(memory_format=torch.channels_last)
    model, reference = with_reference(model, device)
    ours = compiled(model, dynamic=True)
    for shape in ((2, 8, 11, 12), (3, 8, 14, 9)):
        x = torch.randn(shape).to(device, memory_format=torch.channels_last)
        assert_same_step(ours, model, reference, x)
    assert counters["stats"]["unique_graphs"] == 1
    assert taken(model)["convolution_backward_data+silu_gradient"] == taken(model)["group_norm_backward"] == 1


def test_the_cache_keeps_ours_apart_from_inductors_own(device):
    model, reference = with_reference(perceptron(), device)
    x = torch.randn(4, 8, device=device)
    with fresh_cache():
        reports = []
        for _ in range(2):
            torch.compiler.reset()
            assert_same_step(compiled(model), model, reference, x)
            reports.append(oxidnn.torch.report(model).compiled)
        assert counters["aot_autograd"]["autograd_cache_hit"] == 1
        assert reports[0] == reports[1] and taken(model)["linear+save+gelu"] == 1

        with torch.no_grad():
            codes = [run_and_get_code(torch.compile(model[0], backend=it), x)[1][0] for it in (backend, "inductor")]
    assert ["oxidnn_linear" in code for code in codes] == [True, False]


def test_weights_are_read_on_every_call_unless_frozen(device):
    model, reference = with_reference(perceptron(), device)
    ours, x = compiled(model), torch.randn(32, 8, device=device)
    for _ in range(2):
        assert_same_outputs(ours, model, reference, x)
        for it in (model, reference):
            it[0].weight.data.neg_()


def test_frozen_weights_are_packed_for_each_compiled_model(device):
    def build():
        return nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1)).eval()

    pairs = [with_reference(build().to(memory_format=torch.channels_last), device) for _ in range(2)]
    x = torch.randn(2, 8, 9, 9).to(device, memory_format=torch.channels_last)
    with inductor.config.patch(freezing=True), torch.no_grad():
        _, (code,) = run_and_get_code(compiled(pairs[0][0]), x)
        assert code.count("PackedWeights()") == (2 if device.type == "cpu" else 0)
        assert "async_compile.cpp" not in code and "async_compile.triton" not in code
        for model, reference in pairs * 2:
            for batch in (2, 3, 5):
                assert_same_outputs(compiled(model), model, reference, x[:1].repeat(batch, 1, 1, 1).to(x))
        torch.compiler.reset()
        for it in pairs[0]:
            it[3].weight.neg_()
        assert_same_outputs(compiled(pairs[0][0]), *pairs[0], x)


def test_inference_mode_and_enable_do_no_harm(device):
    model, reference = with_reference(perceptron(), device)
    with torch.inference_mode(), oxidnn.torch.enable():
        x = torch.randn(4, 8, device=device)
        assert_close(compiled(model)(x), reference(exact_copy(x)))
    assert taken(model) == {"linear+gelu": 1, "linear": 1}


def test_freezing_folds_layers_whose_input_is_constant(device):
    model = Function(lambda self, x: self.a(x) + self.b(self.step), a=nn.Linear(8, 8), b=perceptron())
    model.register_buffer("step", torch.randn(4, 8))
    assert infer(model, device, (4, 8), freezing=True)["linear+bias+residual"] == 1


def test_plans_are_made_while_inductor_compiles(device, monkeypatch):
    monkeypatch.setattr(ahead, "_gains", lambda _: True)
    threads, plan = [], _native.Plan

    class Plan:
        output_shape = plan.output_shape

        def __new__(cls, _device, request, *options):
            if request[0] == "conv":
                threads.append(threading.current_thread())
            return plan(_device, request, *options)

    monkeypatch.setattr(_native, "Plan", Plan)
    # No other test has these sizes, so no plan is known.
    model = nn.Sequential(nn.Conv2d(8, 24, 3), nn.ReLU(), nn.Conv2d(24, 8, 1)).to(memory_format=torch.channels_last)
    model, reference = with_reference(model, device)
    x = torch.randn(3, 8, 7, 13).to(device, memory_format=torch.channels_last)
    # A graph that an earlier run left in Inductor's cache would not be compiled.
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        assert_same_outputs(compiled(model), model, reference, x)
    assert len(threads) == 2 and threading.current_thread() not in threads


def test_modes_and_options_are_inductors(device):
    graphs = []
    options = {"joint_custom_pre_pass": graphs.append, "emulate_precision_casts": True}
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    assert infer(model, device, (4, 8), options=options) == {"linear+bias": 1}
    assert len(graphs) == 1
    for settings, message in (({"mode": "quick"}, "Unrecognized mode"), ({"options": {"speed": 1}}, "Unexpected")):
        with pytest.raises(RuntimeError, match=message):
            compiled(model, **settings)(torch.randn(4, 8, device=device))


def test_the_report_names_layers_and_reasons(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), Function(lambda _, x: x.addmm(x, x, beta=2)), nn.Flatten())
    infer(model, device, (8, 8))
    report = oxidnn.torch.report(compiled(model))
    assert [(it.name, it.on_oxidnn, it.fused or it.reason) for it in report] == [
        ("0", True, "linear + bias + relu"),
        ("1", True, "linear + bias + relu"),
        ("2", False, "it has an alpha or a beta"),
        ("3", False, "Inductor compiles it"),
    ]
    assert "oxidnn took 1 of 2 of its ops in compiled graphs." in str(report)
    assert not oxidnn.torch.report(perceptron()).compiled


def test_ddp_splits_the_graph(device, tmp_path):
    distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        # Each layer has a megabyte of weights, which fills a bucket.
        layers = [it for _ in range(3) for it in (nn.Linear(512, 512, bias=False), nn.GELU())]
        model, reference = with_reference(
            Function(lambda self, x: self.net(x), net=nn.Sequential(*layers[:-1])), device
        )
        ours = torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), backend=backend)
        x, seed = torch.randn(2, 16, 512).to(device)
        ours(x).backward(seed)
    finally:
        distributed.destroy_process_group()
    reference(exact_copy(x)).backward(exact_copy(seed))
    for found, exact in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(found.grad, exact.grad, DEEP)
    assert len(GRAPHS) > 1
    assert {it.layer for it in oxidnn.torch.report(model).compiled} == {"net.0", "net.2", "net.4"}


def test_cuda_graphs_replay_it(gpu):
    model, reference = with_reference(residual_network(), gpu)
    ours = compiled(model, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_step(ours, model, reference, torch.randn(4, 3, 9, 9).to(gpu))
    assert not counters["inductor"]["cudagraph_skips"]
    assert taken(model)["batch_norm+residual+relu"] == 2
