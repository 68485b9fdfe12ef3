"""The ops as PyTorch's compiler, graphs, streams and settings see them."""

import pytest
import torch
from compare import assert_agree, assert_close, assert_modules_agree, converted_pair, random
from networks import residual_network
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import oxidnn.torch
from oxidnn.torch import functional as ours


class Recorder(TorchDispatchMode):
    """Keeps the first call of each of our ops."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "oxidnn":
            self.calls.setdefault(function.name().removeprefix("oxidnn::"), args)
        return function(*args, **kwargs or {})


def everything(x, w, vector, mean, variance):
    y = ours.batch_norm(ours.conv2d(x, w, vector, padding=1), mean, variance, vector, vector, training=True)
    y = ours.batch_norm(y, mean.clone(), variance.clone(), vector, vector)
    y = ours.avg_pool2d(ours.max_pool2d(ours.group_norm(y, 2, vector, vector), 2, 1), 2, ceil_mode=True)
    y = ours.rms_norm(ours.layer_norm(y, y.shape[-1:]), y.shape[-1:], eps=0.1)
    return ours.log_softmax(ours.glu(ours.adaptive_avg_pool2d(y, (2, 3)), 1), 1)


def inputs_of_everything(device, batch=2, size=8):
    x = random(device, batch, 4, size, size, layout="channels_last")
    return x, random(device, 4, 4, 3, 3), random(device, 4), random(device, 4), random(device, 4).abs()


WITH_GRADIENT = ["conv", "conv_backward_data", "conv_backward_weights", "conv_backward_bias", "batch_norm_training"]
WITH_GRADIENT += [
    "batch_norm_inference",
    "norm",
    "pool",
    "pool_backward",
    "softmax",
    "glu",
    "dropout",
    "ctc_loss",
    "rnn",
]
WITHOUT = ["conv_fused", "batch_norm_backward", "norm_backward", "softmax_backward", "glu_backward", "rnn_backward"]


def record_every_op(device):
    *trained, mean, variance = inputs_of_everything(device)
    lstm, network = (
        oxidnn.torch.nn.LSTM(3, 4, device=device),
        oxidnn.torch.convert(residual_network().to(device).eval()),
    )
    with Recorder() as recorder:
        y = ours.dropout(everything(*[tensor.requires_grad_() for tensor in trained], mean, variance))
        y = lstm(y.flatten(0, 1))[0].log_softmax(2)
        ours.ctc_loss(y, torch.ones(2, 1, dtype=torch.long), [4, 3], [1, 1]).backward()
        with torch.no_grad():
            network(random(device, 1, 3, 8, 8))
    return recorder.calls


@pytest.mark.parametrize("name", WITH_GRADIENT + WITHOUT)
def test_opcheck(device, name):
    calls = record_every_op(device)
    assert sorted(calls) == sorted(WITH_GRADIENT + WITHOUT)
    arguments = list(tree_map_only(torch.Tensor, torch.Tensor.detach, calls[name]))
    if name in WITH_GRADIENT:
        for tensor in tree_leaves(arguments[:4]):
            if torch.is_tensor(tensor) and tensor.is_floating_point():
                tensor.requires_grad_()
    torch.library.opcheck(getattr(torch.ops.oxidnn, name).default, arguments)


@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_compiled_functions(device, backend, dynamic):
    def with_statistics(function):
        def run(x, w, vector):
            mean, variance = torch.zeros(4).to(x), torch.ones(4).to(x)
            return function(x, w, vector, mean, variance), mean, variance

        return run

    compiled = with_statistics(torch.compile(everything, fullgraph=True, backend=backend, dynamic=dynamic))
    for batch, size in [(2, 8), (3, 12)][: 1 + dynamic]:
        inputs = inputs_of_everything(device, batch, size)[:3]
        eager = with_statistics(everything)
        assert_agree(compiled, lambda *args, eager=eager: _in_float32(eager, device, *args), *inputs, tolerance=1e-4)


def _in_float32(function, device, *args):
    return [result.to("cpu", torch.float64) for result in function(*[it.to(device, torch.float32) for it in args])]


@pytest.mark.parametrize("training", [True, False])
def test_compiled_model_stays_fused(device, training):
    model, theirs = converted_pair(residual_network().train(training), device)
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    torch.compiler.reset()
    model.compile(fullgraph=True, backend=backend)
    assert_modules_agree(model, theirs, random(device, 4, 3, 8, 8), tolerance=1e-4)
    assert graphs and not any("relu" in str(node.target) for graph in graphs for node in graph.graph.nodes)


def test_compiled_recurrent_layer(device):
    model, theirs = converted_pair(nn.GRU(4, 6, num_layers=2), device)
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        parameters = (list(model.parameters()), list(theirs.parameters()))
        assert_agree(compiled, theirs, random(device, 5, 3, 4), parameters=parameters)


def test_export_and_meta_device(device):
    model, theirs = converted_pair(residual_network().eval(), device)
    x = random(device, 2, 3, 8, 8)
    assert_close(torch.export.export(model, (x,)).module()(x), theirs(x.cpu().double()))
    assert model.to("meta")(x.to("meta")).shape == (2, 5)


def test_checkpointing_draws_the_same_mask(device):
    x = random(device, 1000).requires_grad_()
    y = torch.utils.checkpoint.checkpoint(lambda it: ours.dropout(it).square(), x, use_reentrant=False)
    assert_close(torch.autograd.grad(y.sum(), x)[0], 8 * x * (y != 0))


def captured(function):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results


def test_graph_of_inference_follows_new_weights(gpu):
    model, _ = converted_pair(residual_network().eval(), gpu)
    _, theirs = converted_pair(residual_network().eval(), gpu)
    x = random(gpu, 4, 3, 8, 8)
    with torch.no_grad():
        graph, y = captured(lambda: model(x))
    model.load_state_dict(theirs.state_dict())
    x.normal_()
    graph.replay()
    assert_close(y, theirs(x.cpu().double()))


def test_graph_of_training(gpu):
    model, theirs = converted_pair(residual_network(), gpu)
    x = random(gpu, 4, 3, 8, 8)
    graph, gradients = captured(lambda: torch.autograd.grad(model(x).square().sum(), list(model.parameters())))
    x.normal_()
    graph.replay()
    wanted = torch.autograd.grad(theirs(x.cpu().double()).square().sum(), list(theirs.parameters()))
    for gradient, exact in zip(gradients, wanted, strict=True):
        assert_close(gradient, exact, 1e-4)


def test_graph_draws_new_masks(gpu):
    x = torch.ones(1000, device=gpu)
    graph, y = captured(lambda: ours.dropout(x))
    masks = [(graph.replay(), y.clone())[1] for _ in range(2)]
    assert 400 < (masks[0] != masks[1]).sum() < 600


def test_current_stream(gpu):
    x, stream = torch.zeros(4, 8, device=gpu), torch.cuda.Stream()
    ours.log_softmax(x, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        x[:, 0] = 100
        y = ours.log_softmax(x, 1)
    stream.synchronize()
    assert_close(y, x.log_softmax(1))
