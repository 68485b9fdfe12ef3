"""All that must keep working after `convert`."""

import copy
import gc
import io
import weakref

import pytest
import torch
from compare import (
    DEEP,
    agree_in_both_modes,
    assert_close,
    assert_modules_agree,
    converted_pair,
    exact_copy,
    placements,
    random,
)
from networks import Block, residual_network
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize

import oxidnn.torch
from oxidnn.torch import convert, report


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_models_that_other_tools_made(device):
    model, x = residual_network().to(device).eval(), random(device, 2, 3, 8, 8)
    traced, scripted = torch.fx.symbolic_trace(copy.deepcopy(model)), torch.jit.trace(model, x)
    both = convert(nn.ModuleList([traced, scripted]))
    with torch.inference_mode():
        assert_close(traced(x), scripted(x))
    assert_close(traced(x), scripted(x))
    assert placements(both)["0.1.conv2"].fused and not placements(both)["1.1.conv2"].on_oxidnn


def test_state_is_shared():
    model = residual_network()
    before = [*model.modules(), *model.parameters(), *model.buffers()]
    keys, text = list(model.state_dict()), repr(model)
    assert convert(convert(model)) is model and isinstance(model[1], Block)
    assert all(a is b for a, b in zip(before, [*model.modules(), *model.parameters(), *model.buffers()], strict=True))
    assert (list(model.state_dict()), repr(model)) == (keys, text)


def through_data(model, state):
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data.copy_(state[name])


def one_element(model, state):
    with torch.no_grad():
        model[2].conv1.weight[3, 1, 1, 2] += 5


def replace_a_child(model, state):
    model[1].norm1 = nn.Identity()
    model[1].relu = nn.Tanh()


def train_a_step(model, state):
    like = next(model.parameters())
    model.train()(torch.arange(384.0).sin().view(2, 3, 8, 8).to(like)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.01, fused=True).step()
    model.eval()


CHANGES = {
    "load": lambda model, state: model.load_state_dict(state),
    "assign": lambda model, state: model.load_state_dict(state, assign=True),
    **{it.__name__: it for it in (through_data, one_element, replace_a_child, train_a_step)},
}


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_goes_stale(device, change):
    ours, theirs = converted_pair(residual_network().eval(), device)
    other, other_exact = converted_pair(residual_network(), device)
    x = random(device, 2, 3, 12, 12)
    with torch.no_grad():
        before = ours(x)
    CHANGES[change](ours, other.state_dict())
    CHANGES[change](theirs, other_exact.state_dict())
    with torch.no_grad():
        assert_close(ours(x), theirs(exact_copy(x)), DEEP)
        assert not torch.allclose(ours(x), before)


def _step_one_filter(weight):
    weight.grad = torch.zeros_like(weight)
    weight.grad[1] = 1
    torch.optim.Adam([weight], lr=0.1, fused=True).step()


@pytest.mark.parametrize("edit", [lambda weight: weight.data[1, 2, 0, 1].add_(1), _step_one_filter])
@pytest.mark.parametrize("fused", [False, True])
def test_edits_that_pytorch_does_not_count_are_seen(device, edit, fused):
    layers = [nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32)]
    ours, theirs = converted_pair(nn.Sequential(*layers[: 1 + fused]).eval(), device)
    x = random(device, 1, 32, 8, 8)
    with torch.no_grad():
        ours(x)
        edit(ours[0].weight)
        edit(theirs[0].weight)
        assert_close(ours(x), theirs(exact_copy(x)))


@pytest.mark.parametrize("target", ["", "1", "1.conv1", "1.norm2", "1.relu", "2.shortcut"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_hooks(device, target, when):
    def add_hooks(model):
        module = model.get_submodule(target)
        return [
            module.register_forward_hook(lambda module, inputs, y: y * 2 + 1),
            module.register_forward_pre_hook(lambda module, inputs: inputs[0] - 0.5),
        ]

    ours = residual_network().eval().to(device)
    theirs, x = copy.deepcopy(ours).to("cpu", torch.float64), random(device, 2, 3, 12, 12)
    if when == "after":
        convert(ours)(x)
    handles = add_hooks(ours) + add_hooks(theirs)
    assert_modules_agree(convert(ours) if when == "before" else ours, theirs, x, tolerance=DEEP)
    for handle in handles:
        handle.remove()
    assert_modules_agree(ours, theirs, x, tolerance=DEEP)


def test_backward_and_global_hooks(device):
    model, seen = convert(Block(4, 4).to(device)), []
    x = random(device, 2, 4, 5, 5).requires_grad_()
    model(x)
    with model.conv2.register_full_backward_hook(lambda module, dx, dy: seen.append(module)):
        model(x).sum().backward()
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, y: seen.append(module)):
        model(x)
    names = ["conv2", "conv1", "norm1", "relu", "conv2", "norm2", "relu", ""]
    assert seen == [model.get_submodule(name) for name in names]


class Doubling(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Standardised(nn.Conv2d):
    def forward(self, x):
        return functional.conv2d(x, self.weight - self.weight.mean(), self.bias)


class Renamed(nn.BatchNorm2d):
    pass


def with_subclasses():
    return nn.Sequential(Doubling(3, 4, 3, bias=False), Renamed(4), nn.ReLU(), Standardised(4, 4, 3))


def test_subclasses(device):
    ours, theirs = converted_pair(with_subclasses(), device)
    agree_in_both_modes(ours, theirs, random(device, 2, 3, 8, 8))
    assert isinstance(ours[0], Doubling) and isinstance(ours[0], oxidnn.torch.nn.Conv2d)
    assert [(it.on_oxidnn, it.fused, it.reason) for it in report(ours)] == [
        (True, None, None),
        (True, "batch norm + relu", None),
        (True, "batch norm + relu", None),
        (False, None, "its class has a forward of its own"),
    ]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("norm", [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.weight_norm])
@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
def test_parametrisations(device, norm, when):
    ours, theirs = (nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval() for _ in range(2))
    norm((convert(ours) if when == "after" else ours)[0]), norm(theirs[0])
    theirs.load_state_dict(ours.state_dict())
    convert(ours.to(device).eval()), theirs.double().eval()
    x = random(device, 2, 3, 8, 8)
    assert isinstance(ours[0], oxidnn.torch.nn.Conv2d)
    assert_modules_agree(ours, theirs, x)
    if parametrize.is_parametrized(ours[0]):
        parametrize.remove_parametrizations(ours[0], "weight")
        assert type(ours[0]) is oxidnn.torch.nn.Conv2d
        assert_close(ours(x), theirs(exact_copy(x)))


def test_parametrised_recurrent_layer(device):
    ours, theirs = (parametrizations.weight_norm(nn.GRU(3, 4), "weight_hh_l0") for _ in range(2))
    theirs.double().load_state_dict(ours.state_dict())
    assert_modules_agree(convert(ours.to(device)), theirs, random(device, 5, 2, 3))


@pytest.mark.parametrize("build", [residual_network, with_subclasses])
def test_copies_and_saved_models(device, build):
    model, x, file = convert(build().to(device).eval()), random(device, 2, 3, 8, 8), io.BytesIO()
    with torch.no_grad():
        y = model(x)
        torch.save(model, file)
        copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
        next(model.parameters()).zero_()
        for other in copies:
            assert torch.equal(other(x), y) and report(other) == report(model)


@pytest.mark.parametrize("when", ["before", "after"])
def test_weights_mapped_at_odd_addresses(when):
    def misaligned(tensor):
        memory = bytearray(2) + tensor.numpy().tobytes()
        return torch.frombuffer(memory, dtype=tensor.dtype, offset=2).view(tensor.shape)

    ours = residual_network() if when == "before" else convert(residual_network())
    theirs = residual_network()
    ours.load_state_dict({name: misaligned(tensor) for name, tensor in theirs.state_dict().items()}, assign=True)
    agree_in_both_modes(convert(ours), theirs.double(), random("cpu", 4, 3, 8, 8))
    assert ours[1].conv1.weight.data_ptr() % 4 == (0 if when == "before" else 2)


def test_dropping_a_model_frees_it_at_once(device):
    model = convert(residual_network().to(device).eval())
    with torch.no_grad():
        model(random(device, 2, 3, 8, 8))
    gc.collect()
    weight = weakref.ref(model[1].conv1.weight)
    del model
    assert weight() is None


def test_what_is_unsupported_stays_on_pytorch():
    wide = convert(nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2)).double())
    assert wide(torch.randn(1, 3, 8, 8, dtype=torch.float64)).shape == (1, 4, 3, 3)
    assert [it.reason for it in report(wide)] == ["oxidnn does not compute in torch.float64"] * 2

    layers = (nn.LazyConv2d(4, 3), nn.AvgPool2d(2, ceil_mode=True, divisor_override=3), nn.Linear(3, 2))
    mixed = convert(nn.Sequential(*layers))
    assert not any(it.on_oxidnn for it in report(mixed))
    mixed(torch.randn(1, 3, 8, 8))
    assert [line.split(None, 3) for line in str(report(convert(mixed))).splitlines()[1:]] == [
        ["0", "Conv2d", "oxidnn"],
        ["1", "AvgPool2d", "PyTorch", "oxidnn cannot pool with both divisor_override and ceil_mode"],
        ["2", "Linear", "PyTorch", "oxidnn has no such layer"],
    ]


@pytest.mark.parametrize("capability", [(9, 0), (8, 6)])
def test_warning_on_an_untuned_gpu(monkeypatch, recwarn, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A40")
    with torch._subclasses.FakeTensorMode():
        model = nn.Conv2d(3, 4, 3, device="meta")
        model.weight = nn.Parameter(torch.empty(4, 3, 3, 3, device="cuda"))
    convert(model)
    assert any("may be slower than PyTorch on the A40" in str(it.message) for it in recwarn) == (capability != (9, 0))
