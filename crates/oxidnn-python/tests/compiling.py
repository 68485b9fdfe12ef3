"""Models under the back end of `torch.compile`, against PyTorch in float64."""

import copy
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from compare import DEEP, assert_agree, assert_close, assert_same_layout, exact_copy
from torch import nn
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.utils._pytree import tree_leaves

import oxidnn.torch
from oxidnn.torch._compile import inductor
from oxidnn.torch._compile.backend import backend


class Function(nn.Module):
    """`function(self, *inputs)` as a module with these layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def _interpret(module, *_, **__):
    view_to_reshape(module)

    def run(inputs):
        return torch.fx.Interpreter(module).run(*inputs)

    run._boxed_call = True
    return run


@contextmanager
def interpreted():
    """Every pass up to the last graphs runs. Those are then interpreted, which spares the C++ compiler's seconds."""
    with (
        mock.patch.object(inductor, "compile_graph", _interpret),
        torch._functorch.config.patch(enable_autograd_cache=False),
        # On a GPU, Inductor pads odd products, and only its lowering restores the strides of their outputs.
        inductor.config.patch(shape_padding=False),
    ):
        yield


def compiled(model, **settings):
    return torch.compile(model, backend=backend, fullgraph=True, **settings)


def with_reference(model, device, dtype=torch.float32):
    """The model on the device, and a float64 copy. Norms first get values that matter."""
    with torch.no_grad():
        for norm in model.modules():
            if "Norm" in type(norm).__name__:
                for tensor in (*norm.parameters(recurse=False), *norm.buffers(recurse=False)):
                    if tensor.is_floating_point():
                        tensor.uniform_(0.5, 1.5)
    # A test may bring the same model again, from the device.
    reference = copy.deepcopy(model.to("cpu", dtype)).double()
    return model.to(device), reference


def taken(model=None):
    """How often each op has been compiled for oxidnn, with what was fused into it."""
    return Counter("+".join((it.op, *it.fused)) for it in oxidnn.torch.report(model).compiled if it.reason is None)


def left(model=None):
    return {(it.op, it.reason) for it in oxidnn.torch.report(model).compiled if it.reason}


def assert_same_outputs(ours, model, reference, *inputs, tolerance=DEEP):
    """`ours` is the compiled `model`, whose layouts it must keep."""
    with torch.no_grad():
        results = (ours(*inputs), model(*inputs), reference(*map(exact_copy, inputs)))
    for found, eager, exact in zip(*map(tree_leaves, results), strict=True):
        assert_close(found, exact, tolerance)
        assert_same_layout(found, eager)


def infer(model, device, *shapes, freezing=False, **settings):
    """Checks the model's outputs in inference, and returns what was taken."""
    model, reference = with_reference(model.eval(), device)
    inputs = [torch.randn(shape).to(device) for shape in shapes]
    with inductor.config.patch(freezing=freezing):
        assert_same_outputs(compiled(model, **settings), model, reference, *inputs)
    return taken(model)


def assert_same_step(ours, model, reference, *inputs, tolerance=DEEP):
    """The outputs, every gradient, and the buffers afterwards."""
    parameters = (list(model.parameters()), list(reference.parameters()))
    assert_agree(ours, reference, *inputs, tolerance=tolerance, parameters=parameters)
    for found, exact in zip(model.buffers(), reference.buffers(), strict=True):
        assert_close(found, exact, tolerance, "a buffer")


def train(model, device, *shapes, **settings):
    """Checks one step, and returns what was taken."""
    model, reference = with_reference(model, device)
    assert_same_step(compiled(model, **settings), model, reference, *(torch.randn(it).to(device) for it in shapes))
    return taken(model)
