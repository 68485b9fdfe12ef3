"""PyTorch's tools work, whichever way a model came onto oxidnn."""

import copy
import functools
import io

import pytest
import torch
from compare import DEEP, assert_close, ops_taken, random
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import oxidnn.torch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Mixed(nn.Module):
    """It has an op of each kind of kernel."""

    def __init__(self, recurrent=False):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.LeakyReLU(0.2), nn.MaxPool2d(2))
        self.norms = nn.Sequential(nn.GroupNorm(2, 8), nn.Tanh(), nn.Flatten(2), nn.LayerNorm(9), nn.RMSNorm(9))
        self.lstm = nn.LSTM(9, 9, batch_first=True) if recurrent else None

    def forward(self, x):
        y = self.norms(self.stem(x))
        if self.lstm is not None:
            y = self.lstm(y)[0]
        return y.log_softmax(1)


@pytest.fixture(params=["enable", "convert"])
def way_in(request):
    yield oxidnn.torch.convert if request.param == "convert" else lambda model: (oxidnn.torch.enable(), model)[1]
    oxidnn.torch.disable()


def gradients(model, x, run=lambda model, x: model(x)):
    """All in one tensor, since a norm leaves those of the weights before it near zero."""
    return [
        torch.cat([it.flatten() for it in torch.autograd.grad(run(model, x).sin().sum(), list(model.parameters()))])
    ]


def penalty(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), model.stem[0].weight)


def per_sample_gradients(model, x):
    def loss(weights, sample):
        return torch.func.functional_call(model, weights, sample[None]).sin().sum()

    return list(torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x).values())


def jacobian(model, x):
    return [torch.autograd.functional.jacobian(lambda it: model(it)[0, 0], x, vectorize=True)]


def autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        y = model(x)
    return [y, torch.tensor(y.element_size())]


def inference_mode(model, x):
    with torch.inference_mode():
        return [model(x)]


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        gradients(model, x)
    return [torch.tensor(float(counter.get_total_flops()))]


# These run eagerly, so oxidnn must take their convolutions.
EAGER = {
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x.cos(),)),
    "vmap": lambda model, x: [torch.vmap(model)(x[:, None])],
    "checkpoint": lambda model, x: gradients(model, x, functools.partial(checkpoint, use_reentrant=False)),
    **{it.__name__: it for it in (gradients, penalty, per_sample_gradients, jacobian, autocast, inference_mode, flops)},
}


def assert_same(use, way_in, model, x, tolerance=DEEP):
    wanted = use(model, x)
    for found, plain in zip(use(way_in(model), x), wanted, strict=True):
        assert_close(found, plain, tolerance)


@pytest.mark.parametrize("use", EAGER)
def test_eager_use(device, way_in, use):
    model = Mixed().to(device).eval()
    assert_same(EAGER[use], way_in, model, random(device, 2, 3, 8, 8), 0.05 if use == "autocast" else DEEP)
    assert ops_taken(model)["convolution"] > 0


@pytest.mark.parametrize("use", ["gradients", "penalty", "jacobian", "checkpoint", "inference_mode", "flops"])
def test_eager_use_of_a_recurrent_layer(way_in, use):
    model = Mixed(recurrent=True).eval()
    assert_same(EAGER[use], way_in, model, random("cpu", 2, 3, 8, 8))
    assert ("rnn" in ops_taken(model)) == (use != "flops")


def compiled(model, x):
    torch.compiler.reset()
    return gradients(torch.compile(model, fullgraph=model.lstm is None, backend="aot_eager"), x)


def exported(model, x):
    program = torch.export.export(model, (x,))
    decomposed = program.run_decompositions()
    sizes = [len(it.graph.nodes) for it in (program, decomposed)]
    return [program.module()(x), decomposed.module()(x), torch.tensor(sizes)]


def onnx(model, x):
    program = torch.onnx.export(model, (x,), dynamo=True, verbose=False, optimize=False)
    return [*program(x.cpu()), torch.tensor(len(program.model.graph))]


def scripted(model, x):
    return [torch.jit.script(model.stem)(x), torch.jit.script(nn.Sequential(model.stem))(x)]


def traced(model, x):
    return [torch.jit.trace(model, x)(x)]


def fx(model, x):
    return [torch.fx.symbolic_trace(model)(x)]


def fused(model, x):
    return [torch.ao.quantization.fuse_modules(model, [["stem.0", "stem.1"]])(x)]


def other_types_and_devices(model, x):
    shape = copy.deepcopy(model).to("meta")(x.to("meta")).shape
    return [copy.deepcopy(model).double()(x.double()), torch.tensor(shape)]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("use", [compiled, exported, onnx, scripted, traced, fx, fused, other_types_and_devices])
def test_other_tools(device, way_in, use):
    if use in (scripted, traced) and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript")
    # The compiler steps around a recurrent layer, and runs it eagerly.
    model = Mixed(recurrent=device.type == "cpu").to(device).eval()
    if use is onnx and device.type != "cpu":
        # With or without oxidnn, PyTorch 2.11 cannot export an RMS norm from a GPU.
        del model.norms[-1]
    assert_same(use, way_in, model, random(device, 2, 3, 8, 8))


def test_a_whole_graph_is_compiled(device, way_in):
    assert_same(compiled, way_in, Mixed().to(device).eval(), random(device, 2, 3, 8, 8))


def test_inductor_calls_our_convolutions(device):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, bias=False)).to(device), random(device, 2, 3, 8, 8)
    wanted = gradients(model, x)
    with oxidnn.torch.enable():
        for found, plain in zip(gradients(torch.compile(model), x), wanted, strict=True):
            assert_close(found, plain, DEEP)
    assert ops_taken() == {"convolution": 2, "convolution_backward": 2}


def test_our_own_layers_compile(device):
    layers = (oxidnn.torch.nn.Conv2d(3, 4, 3), oxidnn.torch.nn.Dropout(1.0), oxidnn.torch.nn.LogSoftmax(1))
    model, x = nn.Sequential(*layers).to(device), random(device, 2, 3, 8, 8)

    def run(x):
        return oxidnn.torch.functional.max_pool2d(oxidnn.torch.functional.glu(model(x), 1), 2)

    assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(x), run(x))


def test_jagged_tensors(device, way_in):
    batch = torch.nested.nested_tensor([random(device, length, 16) for length in (3, 5)], layout=torch.jagged)
    model = nn.Sequential(nn.LayerNorm(16), nn.RMSNorm(16), nn.Softmax(-1)).to(device)
    assert_same(lambda model, x: [model(x).values()], way_in, model, batch)


def test_the_profiler_sees_our_work(device, way_in):
    model, x = way_in(Mixed().to(device)), random(device, 2, 3, 8, 8)
    with torch.profiler.profile() as profile:
        gradients(model, x)
    names = {event.name for event in profile.events()}
    assert {"aten::convolution", "oxidnn::convolution", "oxidnn::convolution_backward"} <= names


def test_a_saved_state_is_plain(way_in):
    file = io.BytesIO()
    torch.save(way_in(Mixed()).state_dict(), file)
    assert b"oxidnn" not in file.getvalue()
    Mixed().load_state_dict(torch.load(io.BytesIO(file.getvalue())))
