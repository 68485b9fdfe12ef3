"""What `convert` takes, and that the model stays what it was."""

import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from compare import (
    DEEP,
    agree_in_both_modes,
    assert_close,
    assert_modules_agree,
    converted_pair,
    exact_copy,
    ops_taken,
    random,
)
from networks import Block, residual_network
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

from oxidnn.torch import Calls, convert, report, revert

STORED = Path(__file__).with_name("stored")
FORWARD = {"convolution": 6, "batch_norm": 6, "max_pool": 1}
BOTH_WAYS = FORWARD | {f"{op}_backward": count for op, count in FORWARD.items()} | {"matmul": 3}


def test_both_passes_of_one_model_and_of_no_other(device):
    ours, other = convert(residual_network().to(device)), residual_network().to(device)
    x = random(device, 2, 3, 8, 8)
    before = report().taken
    (other(x) + ours(x) + other(x)).sum().backward()
    assert ops_taken(ours) == BOTH_WAYS
    assert report().taken - before == sum(BOTH_WAYS.values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_within_the_model_runs_again_on_oxidnn(device, reentrant):
    class Recomputing(nn.Sequential):
        def forward(self, x):
            return checkpoint(
                lambda it: functional.conv2d(self[0](it), self[1].weight).square(), x, use_reentrant=reentrant
            )

    model = convert(Recomputing(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)).to(device))
    model(random(device, 2, 3, 4, 4).requires_grad_()).sum().backward()
    assert ops_taken(model) == {"convolution": 4, "convolution_backward": 2}


def test_a_method_other_than_forward(device):
    model = convert(residual_network().to(device))
    model.forward(random(device, 2, 3, 8, 8))
    assert ops_taken(model) == FORWARD | {"matmul": 1}


def test_the_way_back(device):
    model, x = residual_network().to(device).eval(), random(device, 2, 3, 8, 8)
    before, attributes = model(x), [pickle.dumps(sorted(vars(module))) for module in model.modules()]
    convert(model)(x)
    taken = report().taken
    assert torch.equal(revert(copy.deepcopy(model))(x), before) and torch.equal(revert(model)(x), before)
    assert report().taken == taken and b"oxidnn" not in pickle.dumps(model)
    assert [pickle.dumps(sorted(vars(module))) for module in model.modules()] == attributes


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failure_closes_the_scope(device, error):
    class Failing(nn.Conv1d):
        def forward(self, x, fails):
            if fails:
                raise error
            return super().forward(x)

    model, x = convert(Failing(2, 2, 1, device=device)), random(device, 1, 2, 3)
    with pytest.raises(error):
        model(x, True)
    if error is KeyboardInterrupt:
        # PyTorch calls no hook then, so the next call mends it.
        model(x, False)
    taken = report().taken
    x.softmax(1)
    assert report().taken == taken


def test_another_thread_is_outside_the_scope(device):
    class Waiting(nn.Module):
        def forward(self, x):
            with ThreadPoolExecutor() as pool:
                return pool.submit(x.softmax, 0).result().log_softmax(0)

    model = convert(Waiting())
    model(random(device, 3))
    assert ops_taken(model) == {"log_softmax": 1}


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, x):
        return self.head(self.conv((x - 0.45) / 0.22 if x.size(1) in {1, 3} else x))

    def head(self, x):
        return x.relu()


def test_the_models_own_code_runs_as_written(device):
    ours, theirs = converted_pair(Branching(), device)
    x = random(device, 1, 3, 8, 8)
    assert_modules_agree(ours, theirs, x)
    ours.head = lambda y: y.mean((2, 3))
    assert ours(x).shape == (1, 4)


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
def test_edits_that_pytorch_does_not_count_are_seen(device, edit):
    ours, theirs = converted_pair(nn.Sequential(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32)).eval(), device)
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
    assert [(it.kind, it.on_oxidnn, it.observed) for it in report(ours)] == [
        ("Doubling", True, True),
        ("Renamed", True, True),
        ("ReLU", False, False),
        ("Standardised", True, True),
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
    assert_modules_agree(ours, theirs, x)
    if parametrize.is_parametrized(ours[0]):
        parametrize.remove_parametrizations(ours[0], "weight")
        assert type(ours[0]) is nn.Conv2d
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
            assert report(other).calls == report(model).calls


@pytest.mark.parametrize("version", [1, 2])
def test_stored_models(version):
    """Each file holds a converted model, an input and the output that it gave."""
    model, x, y = torch.load(STORED / f"converted-model-{version}.pt", weights_only=False)
    for loaded in (model, pickle.loads(pickle.dumps(model))):
        taken = report().taken
        assert_close(loaded(x), y)
        assert report().taken - taken >= 2
        assert all(it.on_oxidnn for it in report(loaded) if it.kind == "Conv2d")


@pytest.mark.parametrize("when", ["before", "after"])
def test_weights_mapped_at_odd_addresses(when):
    def misaligned(tensor):
        memory = bytearray(2) + tensor.numpy().tobytes()
        return torch.frombuffer(memory, dtype=tensor.dtype, offset=2).view(tensor.shape)

    ours = residual_network() if when == "before" else convert(residual_network())
    theirs = residual_network()
    ours.load_state_dict({name: misaligned(tensor) for name, tensor in theirs.state_dict().items()}, assign=True)
    agree_in_both_modes(convert(ours), theirs.double(), random("cpu", 4, 3, 8, 8))
    assert ours[1].conv1.weight.data_ptr() % 4 == 2 and ops_taken(ours)["convolution"] == 24


def test_dropping_a_model_frees_it_at_once(device):
    model = convert(residual_network().to(device).eval())
    with torch.no_grad():
        model(random(device, 2, 3, 8, 8))
    gc.collect()
    weight = weakref.ref(model[1].conv1.weight)
    del model
    assert weight() is None


def test_the_report_follows_the_calls(device):
    model = convert(nn.Sequential(nn.LazyConv2d(4, 3), nn.MaxPool2d(2), nn.PReLU()).to(device))
    assert [(it.on_oxidnn, it.observed) for it in report(model)] == [(True, False), (True, False), (False, False)]
    x = random(device, 1, 3, 8, 8)
    model(x)
    assert [(it.on_oxidnn, it.observed) for it in report(model)] == [(True, True), (True, True), (False, False)]
    assert model.double()(x.double()).dtype == torch.float64
    reason = "oxidnn computes in float32, float16 and bfloat16, got torch.float64"
    assert [it.reason for it in report(model)][:2] == [reason] * 2
    assert str(report(model)).startswith("oxidnn took 2 of 4 calls")
    assert Calls(op="convolution", count=1, reason=reason) in report(model).calls
