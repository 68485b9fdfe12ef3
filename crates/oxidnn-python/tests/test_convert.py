"""`convert`: what it fuses, and all that must keep working afterwards."""

import copy
import gc
import io
import random as python_random
import weakref

import pytest
import torch
from compare import assert_close, assert_modules_agree, converted_pair, exact_copy, random
from networks import Block, residual_network
from test_dispatch import Recorder
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize

import oxidnn.torch
from oxidnn.torch import convert, report

# Errors add up over the layers.
DEEP = 1e-4


def agree_in_both_modes(ours, theirs, *inputs):
    for training in (True, False):
        assert_modules_agree(ours.train(training), theirs.train(training), *inputs, tolerance=DEEP)


def placements(model):
    return {placement.name: placement for placement in report(model)}


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced", "empty"])
def test_residual_network(device, layout):
    ours, theirs = converted_pair(residual_network(), device)
    agree_in_both_modes(ours, theirs, random(device, 4, 3, 12, 12, layout=layout))


@pytest.mark.parametrize("training", [True, False])
def test_only_fused_kernels_touch_the_images(device, training):
    class Census(Recorder):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if args and torch.is_tensor(args[0]) and args[0].dim() == 4 and not function.is_view:
                names.append(function.name())
            return function(*args, **kwargs or {})

    model, names = convert(Block(4, 8).to(device, memory_format=torch.channels_last).train(training)), []
    with Census(), torch.set_grad_enabled(training):
        model(random(device, 2, 4, 6, 6))
    assert names == (["oxidnn::conv", "oxidnn::batch_norm_training"] if training else ["oxidnn::conv_fused"]) * 3
    assert placements(model)["conv2"].fused == "conv + batch norm + residual + relu"


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("filters", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_memory_format_is_pytorchs(device, layout, filters, training):
    ours, theirs = converted_pair(residual_network()[:3].train(training).to(memory_format=filters), device)
    x = random(device, 2, 3, 12, 12, layout=layout).requires_grad_(training)
    with torch.set_grad_enabled(training):
        y = ours(x)
        assert y.stride() == theirs(exact_copy(x)).stride()
    if training:
        weight = ours[1].conv1.weight
        assert torch.autograd.grad(y.sum(), weight)[0].stride() == weight.stride()


class Pyramid(nn.Module):
    """Shows its activations to code that would notice their format, and that changes one in place."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(Block(4, 4), nn.MaxPool2d(2, 1), Block(4, 8), Block(8, 4)) for _ in "12"
        )

    def forward(self, x):
        middle = self.first(x)
        flat = middle.view(x.size(0), -1) * 2
        middle += 1
        return flat, self.second(middle).view(-1), middle


def test_hidden_activations_are_channels_last(device):
    class Formats(Recorder):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.name() == "oxidnn::conv_fused":
                formats.append(args[0].is_contiguous(memory_format=torch.channels_last))
            return function(*args, **kwargs or {})

    model, formats = Pyramid(), []
    for block in (model.first[3], model.second[3]):
        block.relu = nn.SiLU()
    ours, theirs = converted_pair(model, device)
    agree_in_both_modes(ours, theirs, random(device, 2, 4, 7, 7))
    with Formats(), torch.no_grad():
        ours(random(device, 2, 4, 7, 7))
    assert formats == [True] * 16


@pytest.mark.parametrize("training", [True, False])
def test_autocast(device, training):
    ours, theirs = converted_pair(Block(64, 64).train(training).to(memory_format=torch.channels_last), device)
    x = random(device, 4, 64, 8, 8, layout="channels_last", dtype=torch.float16)
    with torch.autocast(device.type, torch.float16), torch.set_grad_enabled(training):
        y, exact = ours(x), theirs(exact_copy(x))
    assert y.dtype == torch.float16
    assert_close(y, exact, 5e-3)
    if training:
        for loss in (y.float().square().mean(), exact.square().mean()):
            (1000 * loss).backward()
        assert_close(ours.conv2.weight.grad, theirs.conv2.weight.grad, 5e-3)


ACTIVATIONS = [nn.ReLU6(), nn.LeakyReLU(0.2, True), nn.ELU(0.5), nn.GELU(), nn.GELU("tanh"), nn.SiLU(True), nn.Mish()]


@pytest.mark.parametrize("activation", [*ACTIVATIONS, nn.Hardswish(), nn.Sigmoid(), nn.Tanh()], ids=repr)
def test_activations(device, activation):
    layers = (nn.Conv1d(3, 4, 3), activation, nn.ConvTranspose1d(4, 4, 2, bias=False), nn.BatchNorm1d(4), activation)
    ours, theirs = converted_pair(nn.Sequential(*layers), device)
    assert all(placement.fused for placement in report(ours))
    agree_in_both_modes(ours, theirs, 8 * random(device, 3, 3, 9))


def test_bias_and_padding_mode_before_a_norm(device):
    layers = (nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4, eps=0.1))
    ours, theirs = converted_pair(nn.Sequential(*layers, nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, affine=False)), device)
    assert_modules_agree(ours.eval(), theirs.eval(), random(device, 2, 3, 6, 6))


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.gain, self.seen, self.offset = 2.0, [], nn.Parameter(torch.randn(4, 1, 1))


def reuses_the_middle(self, x):
    y = self.conv(x)
    return self.norm(y).relu() + y


def broadcasts(self, x):
    return torch.relu(self.offset + self.norm(self.conv(x)))


def is_broadcast(self, x):
    return functional.relu(self.norm(self.conv(x[:, :, :1, :2])) + x[..., :2])


def adds_into_the_residual(self, x):
    total = x * 1
    alias = total.view(x.shape)
    total += self.norm(self.conv(x)).relu()
    return alias


def activates_as_a_statement(self, x):
    y = self.norm(self.conv(x))
    y.relu_()
    return y


def reads_attributes(self, x):
    return self.norm(self.conv(x)).relu() * (self.gain if self.training else 1)


def stops_gradients(self, x):
    with torch.no_grad():
        frozen = self.conv(x).relu()
    return self.norm(self.conv(x)).relu() + frozen


def branches_on_data(self, x):
    return self.norm(self.conv(x)).relu() if x.sum() > 0 else -self.norm(self.conv(x))


def asks_for_none(self, x):
    first = (x * 1).grad_fn
    return self.norm(self.conv(x)).relu() + (1 if first is None else 2)


TRACEABLE = [reuses_the_middle, broadcasts, is_broadcast, adds_into_the_residual, activates_as_a_statement]
TRACEABLE += [reads_attributes]
UNTRACEABLE = [stops_gradients, branches_on_data, asks_for_none]


def with_forward(forward):
    model = type("Model", (Base,), {"forward": forward})()
    model.offset.requires_grad_(forward is broadcasts)
    return model


@pytest.mark.parametrize("forward", TRACEABLE + UNTRACEABLE)
def test_forwards_keep_their_meaning(device, forward):
    ours, theirs = converted_pair(with_forward(forward), device)
    assert bool(placements(ours)["norm"].fused) == (forward in TRACEABLE)
    assert placements(ours)["conv"].on_oxidnn
    for gain in range(12):
        ours.gain = theirs.gain = gain
        agree_in_both_modes(ours, theirs, random(device, 2, 4, 5, 5))


def test_chain_does_not_wait_past_a_change_of_its_input(device):
    def forward(self, x):
        x = x * 1
        y = self.norm(self.conv(x))
        x += 1
        return y + x

    ours, theirs = converted_pair(with_forward(forward).eval(), device)
    assert placements(ours)["conv"].fused == "conv + batch norm"
    x = random(device, 2, 4, 5, 5)
    with torch.no_grad():
        assert_close(ours(x), theirs(exact_copy(x)))


def appends(self, x):
    self.seen.append(self.norm(self.conv(x)))
    return x


def counts(self, x):
    self.gain += 1
    return self.norm(self.conv(x))


def draws(self, x):
    return self.norm(self.conv(x)) * python_random.random()


def test_side_effects_happen_once_for_each_call(device):
    appending, counting, drawing = (convert(with_forward(it).to(device).eval()) for it in (appends, counts, draws))
    x = random(device, 2, 4, 5, 5)
    for _ in range(3):
        appending(x), counting(x)
    assert (len(appending.seen), counting.gain) == (3, 5)
    assert not torch.equal(drawing(x), drawing(x))
    assert "uses python_random" in placements(drawing)[""].reason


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


def test_forward_reads_what_a_hook_has_just_set(device):
    def forward(self, x):
        return self.norm(self.conv(x)).relu(), self.tapped

    model = with_forward(forward).to(device)
    model.tapped = None
    model.conv.register_forward_hook(lambda module, inputs, y: setattr(model, "tapped", y))
    assert convert(model)(random(device, 2, 4, 5, 5))[1] is model.tapped is not None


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
