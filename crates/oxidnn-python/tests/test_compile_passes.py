"""What the back end of `torch.compile` fuses and what it leaves. The graphs are interpreted, not compiled."""

import copy

import pytest
import torch
from compare import TOLERANCE, assert_agree, assert_close, exact_copy
from compiling import Function, assert_same_step, compiled, infer, interpreted, left, taken, train, with_reference
from networks import residual_network
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

IMAGE = (2, 8, 6, 6)
TOKENS = (2, 5, 8)


@pytest.fixture(autouse=True)
def fresh_compiler():
    with interpreted():
        yield
    torch.compiler.reset()


def conv(*settings, **named):
    return nn.Conv2d(8, 8, 3, *settings, **({} if settings else {"padding": 1}), **named)


ACTIVATIONS = {
    "relu": nn.ReLU(inplace=True),
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
    "silu": nn.SiLU(inplace=True),
    "mish": nn.Mish(),
    "hardswish": nn.Hardswish(),
    "hardsigmoid": nn.Hardsigmoid(),
    "clamp": nn.ReLU6(),
    "leaky_relu": nn.LeakyReLU(0.2),
}


def test_every_activation_fuses_in_both_directions(device):
    layers = [layer for it in ACTIVATIONS.values() for layer in (nn.Linear(8, 8), it)]
    found = train(nn.Sequential(*layers, nn.Linear(8, 8)), device, TOKENS)
    for mode in ACTIVATIONS:
        assert found[f"linear+bias+{'' if mode == 'relu' else 'save+'}{mode}"] == 1
        assert found[f"linear+{mode}_gradient+sum"] == 1


@pytest.mark.parametrize("activation", [nn.ReLU6(), nn.ReLU(), nn.Hardswish(), nn.Hardsigmoid()], ids=repr)
def test_gradients_at_the_kinks_are_those_of_pytorch(device, activation):
    x = torch.tensor([[-3.0, 0.0, 3.0, 6.0, 5.999999, 1.0, -7.0, 7.0]] * 2, device=device, requires_grad=True)
    model = Function(lambda _, x: activation(x) @ torch.eye(8, device=device))
    (found,), (wanted,) = (torch.autograd.grad(it(x).sum(), x) for it in (compiled(model), model))
    assert_close(found, wanted)
    assert any(op.endswith("_gradient") for op in taken())


def test_activations_without_a_fused_gradient_fuse_going_forward(device):
    model = nn.Sequential(conv(), nn.Sigmoid(), conv(), nn.Tanh(), conv(), nn.ELU(0.5), conv(), nn.Softplus())
    assert infer(model, device, IMAGE) == {f"convolution+bias{it}": 1 for it in ("+sigmoid", "+tanh", "+elu", "")}


@pytest.mark.parametrize("freezing", [False, True])
def test_inference_norms_and_residuals_go_into_convolutions(device, freezing):
    assert infer(residual_network(), device, (2, 3, 9, 9), freezing=freezing) == {
        "convolution+scale+bias+relu": 3,
        "convolution+scale+bias+residual+relu": 1,
        "convolution+scale+bias+residual+relu+mean": 1,
        "convolution+scale+bias": 1,
        "linear+bias": 1,
    }


@pytest.mark.parametrize("freezing", [False, True])
def test_a_norm_that_is_written_by_hand_fuses(device, freezing):
    def forward(self, x):
        mean, variance, weight = (
            it[:, None, None] for it in (self.bn.running_mean, self.bn.running_var, self.bn.weight)
        )
        return torch.relu((self.conv(x) - mean) / (variance + 1e-5).sqrt() * weight + 0.25) * 1.7

    model = Function(forward, conv=conv(), bn=nn.BatchNorm2d(8))
    assert infer(model, device, IMAGE, freezing=freezing) == {"convolution+scale+bias+relu+scale": 1}


def test_a_residual_network_trains(device):
    found = train(residual_network(), device, (4, 3, 9, 9))
    assert {op: count for op, count in found.items() if not op.startswith("linear")} == {
        "convolution+mean+variance": 6,
        "max_pool": 1,
        "max_pool_backward": 1,
        "batch_norm": 1,
        "batch_norm+relu": 3,
        "batch_norm+residual+relu": 2,
        "batch_norm_backward": 3,
        "batch_norm_backward+relu_gradient": 3,
        "convolution_backward_weights": 6,
        "convolution_backward_data": 4,
        "convolution_backward_data+residual": 1,
        "convolution_backward_data+residual+relu_gradient": 1,
    }


def test_one_batch_norm_may_be_called_twice(device):
    model = Function(lambda self, x, y: torch.relu(self.norm(x) + self.norm(y)), norm=nn.BatchNorm2d(8))
    found = train(model, device, IMAGE, IMAGE)
    assert found == {"batch_norm": 1, "batch_norm+residual+relu": 1, "batch_norm_backward": 2}


def test_norms_that_are_left_are_still_right(device):
    model = nn.Sequential(conv(bias=False), nn.BatchNorm2d(8, affine=False), conv(bias=False), nn.InstanceNorm2d(8))
    model.extend([conv(), nn.BatchNorm2d(8).eval()])
    assert not any("norm" in op for op in train(model, device, IMAGE))
    assert left(model) == {("batch_norm", "it is not in training, or lacks a weight or a bias")}


def test_group_norm_takes_its_activation(device):
    model = nn.Sequential(conv(), nn.GroupNorm(2, 8), nn.SiLU(), conv(), nn.GroupNorm(4, 8, affine=False))
    found = train(model, device, IMAGE)
    assert found["group_norm+silu"] == found["group_norm_backward+silu_gradient"] == 1
    assert found["group_norm"] == found["group_norm_backward"] == 1


def test_post_ops_are_followed_through_views(device):
    def forward(self, x):
        y = self.down(functional.gelu(self.up(self.norm(self.conv(x).permute(0, 2, 3, 1)))))
        return y.permute(0, 3, 1, 2) * self.gamma.reshape(1, -1, 1, 1) + x

    layers = {"conv": conv(groups=8), "norm": nn.LayerNorm(8), "up": nn.Linear(8, 16), "down": nn.Linear(16, 8)}
    model = Function(forward, gamma=nn.Parameter(torch.randn(8)), **layers)
    found = infer(model, device, IMAGE)
    assert found == {"convolution+bias": 1, "layer_norm": 1, "linear+bias+gelu": 1, "linear+bias+scale+residual": 1}
    found = train(model, device, IMAGE)
    assert found["layer_norm_backward"] == found["convolution_backward_data+residual"] == 1


def test_a_square_result_is_not_mistaken_for_its_transpose(device):
    def forward(self, x, y):
        return (self.a(x).T * self.row + y).relu(), self.b(x).T * self.row[:, None]

    model = Function(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8), row=nn.Parameter(torch.randn(8)))
    assert infer(model, device, (8, 8), (8, 8)) == {"linear+bias+scale+residual+relu": 1, "linear+bias+scale": 1}


def test_gates_fuse(device):
    def forward(self, x):
        a, b = self.both(x).chunk(2, -1)
        return functional.silu(self.gate(x)) * self.up(a * functional.gelu(b))

    model = Function(forward, both=nn.Linear(8, 16), gate=nn.Linear(8, 8), up=nn.Linear(8, 8))
    assert infer(model, device, TOKENS) == {"linear+bias+gelu_gate": 1, "linear+bias+silu+scale": 1, "linear+bias": 1}
    train(model, device, TOKENS)


def test_the_library_ends_a_chain(device):
    model = nn.Sequential(conv(), nn.ReLU(), nn.Sigmoid())
    assert infer(model, device, IMAGE) == {"convolution+bias+relu": 1}


@pytest.mark.parametrize(
    "tail",
    [
        lambda y, x: (y, y.relu()),
        lambda y, x: y * y,
        lambda y, x: x - y,
        lambda y, x: torch.add(y, x, alpha=2),
        lambda y, x: y + x[None, None],
        lambda y, x: (y.double() + 1).float(),
        lambda y, x: y.flatten(1) + x.flatten(1)[0],
    ],
)
def test_what_is_no_post_op_stays(device, tail):
    model = Function(lambda self, x: tail(self.conv(x), x), conv=conv())
    assert infer(model, device, IMAGE) == {"convolution+bias": 1}


def test_padding_goes_into_the_convolution(device):
    model = nn.Sequential(conv(), nn.SiLU(), nn.ZeroPad2d((0, 1, 2, 1)), conv(2, 1), nn.ConstantPad2d(1, 1.0), conv())
    found = train(model, device, (2, 8, 8, 7))
    assert found["convolution+pad+bias"] == found["convolution_backward_weights+pad"] == 1
    assert found["convolution_backward_data+crop+silu_gradient+sum"] == 1


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(8, 8, 3, 2, dilation=2), (2, 8, 20)),
        (lambda: nn.Conv3d(8, 8, 2, (1, 2, 3), groups=2), (2, 8, 4, 7, 12)),
        (lambda: nn.ConvTranspose2d(8, 8, 3, 2, 1, output_padding=1), IMAGE),
    ],
    ids=["1d", "3d", "transposed"],
)
def test_other_convolutions_train(device, make, shape):
    found = train(nn.Sequential(make(), nn.ReLU(), make()), device, shape)
    assert found["convolution+bias+relu"] == found["convolution_backward_data+relu_gradient+sum"] == 1


@pytest.mark.parametrize("freezing", [False, True])
def test_a_norm_before_a_convolution_is_its_prologue(device, freezing):
    before = nn.Sequential(nn.BatchNorm2d(8), nn.LeakyReLU(0.2), conv())
    model = Function(lambda self, x: self.before(x) + x, before=before)
    found = infer(model, device, IMAGE, freezing=freezing)
    assert found == {"convolution+bias+residual+input_scale+input_bias+input_leaky_relu": 1}


def test_an_activation_that_the_backward_pass_reads_is_no_prologue(device):
    found = train(Function(lambda self, x: self.conv(functional.silu(x)) + x, conv=conv()), device, IMAGE)
    assert not any("input_" in op for op in found)


def test_a_norm_that_only_a_gate_reads_going_backward_is_not_saved(device):
    def forward(self, x):
        y = self.block(x)
        return (y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid()).sum(1)

    # Before a norm, a bias has a gradient of zero, which leaves only rounding to compare.
    block = nn.Sequential(conv(bias=False), nn.BatchNorm2d(8), nn.SiLU())
    model = Function(forward, block=block, gate=nn.Conv2d(8, 8, 1))
    train(model, device, IMAGE)
    x = torch.randn(IMAGE, device=device)
    images = []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: images.append(it.shape == IMAGE) or it, lambda it: it):
        compiled(model)(x)
    # They are the convolution's input and the norm's.
    assert sum(images) == 2


def test_a_residual_and_a_layer_norm_take_no_kernel_between_them(device):
    def forward(self, x):
        x = x + self.first(x)
        return x + self.second(self.norm(x))

    model = Function(forward, first=nn.Linear(8, 8), second=nn.Linear(8, 8), norm=nn.LayerNorm(8))
    assert infer(model, device, TOKENS) == {"linear+bias+residual": 2, "layer_norm": 1}


def test_ops_that_read_strides_get_pytorchs_layout(device):
    def forward(self, x):
        y = self.conv(x).relu()
        z = self.conv(y) + y.cumsum(1)
        return y.as_strided((4, 4), (7, 1), 3) * 2, z, z[:, 1:3], self.conv(z).view(2, -1)

    assert infer(Function(forward, conv=conv()), device, IMAGE).total() == 3


def test_a_checkpoint_is_computed_again(device):
    block = nn.Sequential(conv(), nn.GroupNorm(2, 8), nn.SiLU(), conv(), nn.GELU())
    model = Function(lambda self, x: checkpoint(self.block, x, use_reentrant=False) + x, block=block)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        compiled(model.to(device))(torch.randn(IMAGE, device=device))
    assert sum(it.shape == IMAGE for it in saved) == 1
    torch.compiler.reset()
    assert train(model.cpu(), device, IMAGE)["group_norm+silu"] == 1


def test_branches_are_rewritten_too(device):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: functional.gelu(self.conv(x)), functional.silu, (x,))

    infer(Function(forward, conv=conv()), device, IMAGE)
    assert taken() == {"convolution+bias+gelu": 1}


def heads(x):
    return x.unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind()


@pytest.mark.parametrize("is_causal", [False, True])
def test_fused_attention_trains(device, is_causal):
    def forward(self, x):
        return functional.scaled_dot_product_attention(*heads(self.qkv(x)), is_causal=is_causal, scale=0.3)

    found = train(Function(forward, qkv=nn.Linear(8, 48)), device, TOKENS)
    assert found["attention"] == found["attention_backward"] == 1


def test_large_attention_is_taken_on_hopper(gpu):
    if torch.cuda.get_device_capability(gpu) != (9, 0):
        pytest.skip("needs a Hopper GPU")

    def forward(_, q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    model = Function(forward)
    inputs = [torch.randn(2, 4, 200, 64, device=gpu, dtype=torch.float16) for _ in range(3)]
    assert_agree(compiled(model), model, *inputs)
    assert taken() == {"attention": 1, "attention_backward": 1}


def test_attention_that_is_written_out_fuses(device):
    def forward(self, x, bias):
        q, k, v = heads(self.qkv(x))
        plain = (q * 0.3 @ k.transpose(-1, -2)).softmax(-1) @ v
        return plain, (q @ k.transpose(-1, -2) / 3 + bias).softmax(-1) @ v, (q @ k.mT).softmax(-2) @ v

    found = infer(Function(forward, qkv=nn.Linear(8, 48)), device, TOKENS, (2, 5, 5))
    assert found == {"linear+bias": 1, "attention+bmm+softmax+bmm": 1, "attention+bmm+bias+softmax+bmm": 1}


@pytest.fixture
def tf32_products():
    earlier = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = earlier


# Inductor's pattern asks for TF32 on a GPU. No product of the graph is left to use it.
@pytest.mark.usefixtures("tf32_products")
def test_attention_that_is_written_out_trains(device):
    def forward(_, q, k, v):
        return torch.matmul(q, k.transpose(-2, -1)).div(4.0).softmax(dim=-1).matmul(v)

    train(Function(forward), device, *[(2, 2, 8, 16)] * 3)
    assert taken() == {"attention": 1, "attention_backward": 1}


def test_autocast_is_as_accurate_as_pytorchs(device):
    layers = [conv(), nn.BatchNorm2d(8), nn.SiLU(), conv(), nn.GroupNorm(2, 8), nn.SiLU(), nn.Linear(6, 8)]
    model, reference = with_reference(nn.Sequential(*layers, nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU()), device)
    x, seed = torch.randn(IMAGE, device=device), torch.randn(2, 8, 6, 8, device=device)

    def step(run, owner, x, seed):
        with torch.autocast(device.type, torch.bfloat16):
            y = run(x)
        return y, torch.cat([it.flatten() for it in torch.autograd.grad(y, list(owner.parameters()), seed.to(y))])

    exact = step(reference, reference, exact_copy(x), exact_copy(seed))
    ours, theirs = step(compiled(model), model, x, seed), step(model, model, x, seed)
    for found, eager, wanted in zip(ours, theirs, exact, strict=True):
        assert found.dtype == eager.dtype
        assert (found.cpu() - wanted).norm() <= 2 * (eager.cpu() - wanted).norm()
    assert taken()["batch_norm+silu"] == taken()["group_norm+silu"] == taken()["layer_norm"] == 1


def test_other_types_and_sizes_from_data_are_left(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU()).to(device, torch.float64)
    x = torch.randn(4, 8, device=device, dtype=torch.float64)
    assert_close(compiled(model)(x), model(x), TOLERANCE[torch.float32])
    assert left(model) == {("linear", "oxidnn computes in float32, float16 and bfloat16, got torch.float64")}

    masked = Function(lambda self, x: self.layers(x[x[:, 0] > 0]), layers=model.float())
    with torch.no_grad(), torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(compiled(masked)(x.float()), masked(x.float()))
    assert ("linear", "its sizes depend on data") in left(masked)


@pytest.mark.parametrize(
    "pool", [nn.MaxPool2d(3, 2, 1), nn.MaxPool2d((2, 3), ceil_mode=True), nn.MaxPool2d(2, 1, dilation=2)], ids=repr
)
def test_max_pooling_trains_with_ties(device, pool):
    model = nn.Sequential(pool, conv())
    x = torch.randn(2, 8, 9, 10).round().to(device)
    assert_same_step(compiled(model.to(device)), model, copy.deepcopy(model).to("cpu", torch.float64), x)
    assert taken(model)["max_pool"] == taken(model)["max_pool_backward"] == 1


def test_max_pooling_whose_indices_are_read_is_left(device):
    model = Function(lambda self, x: functional.max_pool2d(self.conv(x), 2, return_indices=True), conv=conv())
    assert "max_pool" not in train(model, device, IMAGE)


def test_frozen_filters_take_in_nearest_upsampling(device):
    def forward(self, x):
        sizes = [{"scale_factor": 2.0}, {"size": (10, 14), "mode": "nearest-exact"}, {"size": (10, 13)}]
        doubled, *others = (functional.interpolate(x, **it) for it in sizes)
        return self.conv(doubled).relu(), self.strided(doubled), *map(self.conv, others)

    model = Function(forward, conv=nn.Conv2d(8, 16, 3, padding=1), strided=conv(2, 1))
    assert infer(model, device, (2, 8, 5, 7), freezing=True) == {
        "convolution+upsample+bias+relu": 1,
        "convolution+upsample+bias": 1,
        "convolution+bias": 2,
    }


def test_a_large_layer_norm_is_left_where_inductor_can_fuse_it(device):
    def forward(self, x):
        y = self.norm(self.conv(x).permute(0, 2, 3, 1))
        modulated = self.norm(self.conv(x + 1).permute(0, 2, 3, 1)) * x[:, :1, :1, :8] + 1
        return y, modulated, self.norm(modulated)

    model = Function(forward, conv=conv(groups=8), norm=nn.LayerNorm(8))
    assert infer(model, device, (2, 8, 48, 48))["layer_norm"] == 1
    assert {reason for _, reason in left(model)} == {
        "Inductor can fuse it with what computes its input",
        "Inductor can fuse it with what reads its result",
    }


def test_a_mask_may_select_from_our_result(device):
    model = Function(lambda self, x: self.conv(x)[x[:, 0, 0, 0] > 0].flatten(1) * 2, conv=conv())
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert infer(model, device, (8, 8, 6, 6)) == {"convolution+bias": 1}
