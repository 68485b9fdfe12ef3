"""PyTorch's own samples for each op that oxidnn takes, under `enable()`."""

import copy
import re

import pytest
import torch
from compare import DEEP, assert_close, assert_same_layout, ops_taken
from torch.autograd import forward_ad
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import oxidnn.torch

# The name of each of PyTorch's entries, and that of our op in reports.
OPS = {
    **{f"nn.functional.{name}{axes}d": "convolution" for name in ("conv", "conv_transpose") for axes in (1, 2, 3)},
    **{
        f"nn.functional.{name}{axes}d": name
        for name in ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")
        for axes in (1, 2, 3)
    },
    **{f"nn.functional.{name}": name for name in ("batch_norm", "layer_norm", "group_norm", "rms_norm", "glu")},
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm", "matmul", "nn.functional.linear"), "matmul"),
    "nn.functional.instance_norm": "batch_norm",
    "nn.functional.ctc_loss": "ctc_loss",
    "nn.functional.scaled_dot_product_attention": "attention",
    "nn.functional.softmin": "softmax",
    "native_batch_norm": "batch_norm",
    "native_layer_norm": "layer_norm",
    "softmax": "softmax",
    "log_softmax": "log_softmax",
}
# Pooling has thousands of samples, of which evenly spaced ones are taken.
MOST_SAMPLES = 60
# The variant `with_dtype` computes in float64.
ENTRIES = [entry for entry in op_db if entry.name in OPS and entry.variant_test_name != "with_dtype"]
every_entry = pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.full_name)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def test_every_op_has_an_entry():
    assert {entry.name for entry in ENTRIES} == set(OPS)


def samples(entry, device, dtype):
    found = list(entry.sample_inputs(device, dtype, requires_grad=True))
    # An odd step, so that it meets both values of each switch.
    found = found[:: (len(found) // MOST_SAMPLES) | 1]
    return [((sample.input, *sample.args), sample.kwargs) for sample in found]


def copied(tree, dtype=None):
    """New leaves with the same strides."""

    def leaf(tensor):
        wanted = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(wanted, copy=True).requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, leaf, tree)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def seed_for(tensor):
    """The same numbers in any type."""
    return torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape).mul(1.7).cos().to(tensor.dtype)


def gradients(outputs, inputs, create_graph=False):
    outputs = [output for output in outputs if output.requires_grad]
    if not outputs:
        return []
    seeds = [seed_for(output) for output in outputs]
    return torch.autograd.grad(outputs, inputs, seeds, create_graph=create_graph, materialize_grads=True)


def first_order(function, arguments, keywords):
    """The outputs, the gradients, and the inputs, which may have been updated."""
    outputs = tensors(function(*arguments, **keywords))
    inputs = tensors((arguments, keywords))
    return [*outputs, *gradients(outputs, [it for it in inputs if it.requires_grad]), *inputs]


def second_order(function, arguments, keywords):
    leaves = [it for it in tensors((arguments, keywords)) if it.requires_grad]
    outputs = [output.sin() for output in tensors(function(*arguments, **keywords)) if output.requires_grad]
    return gradients(gradients(outputs, leaves, create_graph=True), leaves)


def forward_mode(function, arguments, keywords):
    def dual(tensor):
        return forward_ad.make_dual(tensor.detach(), seed_for(tensor)) if tensor.requires_grad else tensor

    with forward_ad.dual_level():
        arguments, keywords = tree_map_only(torch.Tensor, dual, (arguments, keywords))
        return tensors([forward_ad.unpack_dual(output).tangent for output in tensors(function(*arguments, **keywords))])


def assert_as_exact(derive, function, sample):
    """Under `enable()`, float32 is close to PyTorch's float64, or as close as PyTorch's own float32 is."""
    exact = derive(function, *copied(sample, torch.float64))
    theirs = derive(function, *copied(sample))
    with oxidnn.torch.enable():
        ours = derive(function, *copied(sample))
    for found, plain, wanted in zip(ours, theirs, exact, strict=True):
        assert found.dtype == plain.dtype
        # Some samples normalise two nearly equal values, or subtract large terms from each other.
        error = (plain - wanted).abs().nan_to_num(0, 0, 0).max().item() if plain.numel() else 0
        scale = wanted.abs().nan_to_num(0, 0, 0).max().item() if plain.numel() else 0
        torch.testing.assert_close(
            found.to(wanted), wanted, rtol=0, atol=4 * error + DEEP * max(scale, 1), equal_nan=True
        )
    return ops_taken()


@every_entry
def test_results_and_gradients(device, entry):
    op, count = OPS[entry.name], 0
    if op == "attention" and device.type != "cpu":
        pytest.skip("on a GPU, PyTorch keeps its attention")
    for sample in samples(entry, device, torch.float32):
        taken = assert_as_exact(first_order, entry, sample)
        # Where PyTorch builds attention from other ops, those may be handed back.
        calls = [it for it in oxidnn.torch.report().calls if op != "attention" or it.op.startswith(op)]
        reasons = {it.reason for it in calls if it.reason}
        assert not [
            reason
            for reason in reasons
            if not re.search("is empty|not contiguous|eps must be|keyword|at least 1 term", reason)
        ]
        count += op in taken and (f"{op}_backward" in taken or op in ("ctc_loss", "matmul"))
    assert count > 0


@every_entry
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_types_and_strides(device, entry, dtype):
    def reversed_axes(tensor):
        order = list(reversed(range(tensor.dim())))
        return tensor.permute(order).contiguous().permute(order)

    def channels_last(tensor):
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 2 else tensor

    if dtype not in entry.supported_dtypes(device.type):
        pytest.skip(f"PyTorch does not take {dtype} on this device")
    for (x, *rest), keywords in samples(entry, device, dtype)[::3]:
        for layout in (torch.clone, channels_last, reversed_axes):
            if (entry.name, layout, x.dim()) == ("nn.functional.max_pool3d", channels_last, 4):
                # PyTorch refuses this.
                continue
            sample = ((layout(x.detach()), *rest), keywords)
            with torch.no_grad():
                theirs = tensors(entry(*(plain := copied(sample))[0], **plain[1]))
                with oxidnn.torch.enable():
                    ours = tensors(entry(*(own := copied(sample))[0], **own[1]))
            for found, wanted in zip(ours, theirs, strict=True):
                assert_same_layout(found, wanted)


@every_entry
@pytest.mark.parametrize("derive", [second_order, forward_mode])
def test_other_derivatives(device, entry, derive):
    lacking = ("nn.functional.ctc_loss", "native_layer_norm", "nn.functional.scaled_dot_product_attention")
    has_second_order = entry.supports_gradgrad and entry.name not in lacking
    if not (has_second_order if derive is second_order else entry.supports_forward_ad):
        pytest.skip("PyTorch has no such derivative")
    taken = [assert_as_exact(derive, entry, sample) for sample in samples(entry, device, torch.float32)[::3]]
    # Forward mode must see the ops that a composite is made of.
    is_composite = entry.name == "nn.functional.rms_norm" and device.type == "cpu"
    assert any(OPS[entry.name] in it for it in taken) or (is_composite and derive is forward_mode)


@pytest.mark.parametrize("entry", [it for it in ENTRIES if it.error_inputs_func], ids=lambda entry: entry.full_name)
def test_errors(device, entry):
    for case in entry.error_inputs(device):
        sample = case.sample_input
        with oxidnn.torch.enable(), pytest.raises(case.error_type, match=case.error_regex or None):
            entry(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("name", ["nn.RNN", "nn.GRU", "nn.LSTM"])
@pytest.mark.parametrize("derive", [first_order, second_order])
def test_recurrent_layers(device, name, derive):
    (entry,) = [it for it in module_db if it.name == name]
    for case in entry.module_inputs_func(entry, device, torch.float32, requires_grad=True, training=True)[::3]:
        if not torch.is_tensor(case.forward_input.args[0]):
            continue
        layer = entry.module_cls(*case.constructor_input.args, **case.constructor_input.kwargs).to(device)

        def run(weights, *inputs, layer=layer):
            return torch.func.functional_call(copy.deepcopy(layer).to(inputs[0].dtype), weights, inputs)

        if derive is second_order and device.type == "cuda":
            pytest.skip("cuDNN has no double backward")
        taken = assert_as_exact(derive, run, ((dict(layer.named_parameters()), *case.forward_input.args), {}))
        assert taken["rnn"] == 1
        with oxidnn.torch.enable():
            ours = layer(*case.forward_input.args)
        for found, wanted in zip(tensors(ours), tensors(layer(*case.forward_input.args)), strict=True):
            assert_same_layout(found, wanted)
            assert_close(found, wanted, DEEP)
