"""CUDA graphs and streams."""

import torch
from compare import assert_close, converted_pair, ops_taken, random
from networks import residual_network

from oxidnn.torch import functional as ours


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
    assert ops_taken(model)["convolution_backward"] == 12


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
