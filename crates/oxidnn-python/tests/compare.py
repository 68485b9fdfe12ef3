"""Comparisons with PyTorch, which always runs in float64 on the CPU."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import oxidnn.torch

# Of the largest magnitude in the tensor: a few roundings of the type, and for float32 those of a long sum.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# For whole networks, whose errors add up over the layers.
DEEP = 1e-4
LAYOUTS = ["contiguous", "channels_last", "sliced", "transposed", "expanded", "empty"]


def assert_close(ours, exact, tolerance=None, what="the result"):
    tolerance = tolerance or TOLERANCE.get(ours.dtype, 0)
    exact = exact.detach().cpu()
    finite = exact[exact.isfinite()]
    scale = max(finite.abs().max().item(), 1e-2) if finite.numel() else 1
    torch.testing.assert_close(
        ours.detach().to("cpu", exact.dtype), exact, rtol=0, atol=tolerance * scale, msg=lambda text: f"{what}: {text}"
    )


def assert_same_layout(ours, theirs):
    """The stride of an axis of length 1 says nothing."""

    def layout(tensor):
        strides = [stride for stride, length in zip(tensor.stride(), tensor.shape, strict=True) if length > 1]
        return tensor.dtype, tensor.shape, strides if tensor.numel() else None

    assert layout(ours) == layout(theirs)


def random(device, *shape, layout="contiguous", dtype=torch.float32):
    def draw(*lengths):
        return torch.randn(lengths).to(device, dtype)

    match layout:
        case "channels_last":
            return draw(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        case "sliced":
            return draw(*shape[:-1], 2 * shape[-1] + 1)[..., 1::2]
        case "transposed":
            return draw(*shape[::-1]).permute(*reversed(range(len(shape))))
        case "expanded":
            return draw(1, *shape[1:]).expand(shape)
        case "empty":
            return draw(0, *shape[1:])
    return draw(*shape)


def exact_copy(tensor):
    return tensor.detach().to("cpu", torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _leaf(tensor):
    return tensor.detach().requires_grad_(tensor.is_floating_point())


def assert_agree(ours, theirs, *inputs, tolerance=None, parameters=([], [])):
    """Compares every output, and the gradient of every float input and parameter. Returns our outputs."""
    inputs = tree_map_only(torch.Tensor, _leaf, inputs)
    exact_inputs = tree_map_only(torch.Tensor, lambda tensor: _leaf(exact_copy(tensor)), inputs)
    results = ours(*inputs)
    outputs, exact_outputs = _tensors(results), _tensors(theirs(*exact_inputs))
    for index, (output, exact) in enumerate(zip(outputs, exact_outputs, strict=True)):
        assert output.requires_grad == exact.requires_grad
        assert_close(output, exact, tolerance, f"output {index}")

    seeds = [torch.randn(output.shape).to(output) for output in _tracked(outputs)]
    found = torch.autograd.grad(_tracked(outputs), _tracked([*_tensors(inputs), *parameters[0]]), seeds)
    exact_leaves = _tracked([*_tensors(exact_inputs), *parameters[1]])
    wanted = torch.autograd.grad(_tracked(exact_outputs), exact_leaves, [exact_copy(seed) for seed in seeds])
    for index, (gradient, exact) in enumerate(zip(found, wanted, strict=True)):
        assert_close(gradient, exact, tolerance or TOLERANCE[outputs[0].dtype], f"gradient {index}")
    return results


def assert_same_function(name, *inputs, **settings):
    ours, theirs = getattr(oxidnn.torch.functional, name), getattr(nn.functional, name)
    return assert_agree(lambda *args: ours(*args, **settings), lambda *args: theirs(*args, **settings), *inputs)


def assert_modules_agree(ours, theirs, *inputs, tolerance=None):
    """In one step with gradients, in one without, and in the state that they leave."""
    parameters = (list(ours.parameters()), list(theirs.parameters()))
    assert_agree(ours, theirs, *inputs, tolerance=tolerance, parameters=parameters)
    with torch.no_grad():
        exact_outputs = _tensors(theirs(*tree_map_only(torch.Tensor, exact_copy, inputs)))
        for output, exact in zip(_tensors(ours(*inputs)), exact_outputs, strict=True):
            assert_close(output, exact, tolerance, "without gradients")
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for name, exact in theirs.state_dict().items():
        assert_close(ours.state_dict()[name], exact, tolerance, name)


def agree_in_both_modes(ours, theirs, *inputs):
    for training in (True, False):
        assert_modules_agree(ours.train(training), theirs.train(training), *inputs, tolerance=DEEP)


def ops_taken(model=None):
    """The calls of each op that have run on oxidnn."""
    return {it.op: it.count for it in oxidnn.torch.report(model).calls if it.reason is None}


def converted_pair(model, device, dtype=torch.float32):
    """The model converted, and a float64 copy on PyTorch. Norms first get values that matter."""
    with torch.no_grad():
        for norm in model.modules():
            if "Norm" in type(norm).__name__:
                for tensor in (*norm.parameters(recurse=False), *norm.buffers(recurse=False)):
                    if tensor.is_floating_point():
                        tensor.uniform_(0.5, 1.5)
    reference = copy.deepcopy(model.to(dtype)).double()
    return oxidnn.torch.convert(model.to(device)), reference


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _tracked(tensors):
    return [tensor for tensor in tensors if tensor.requires_grad]
