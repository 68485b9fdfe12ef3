"""Each function's outputs and gradients against PyTorch's."""

import inspect

import pytest
import torch
from compare import (
    DEEP,
    LAYOUTS,
    TOLERANCE,
    assert_agree,
    assert_close,
    assert_same_function,
    assert_same_layout,
    exact_copy,
    random,
)
from torch.nn import functional as theirs

from oxidnn.torch import functional as ours

IMAGES = {1: (11,), 2: (9, 8), 3: (5, 6, 7)}
every_layout = pytest.mark.parametrize("layout", LAYOUTS)
every_rank = pytest.mark.parametrize("axes", IMAGES)


@every_rank
@every_layout
@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_convolution(device, name, axes, layout):
    x, bias = random(device, 2, 4, *IMAGES[axes], layout=layout), random(device, 6)
    w = random(device, *((6, 2) if name == "conv" else (4, 3)), *[3] * axes)
    extra = {} if name == "conv" else {"output_padding": 1}
    assert_same_function(f"{name}{axes}d", x, w, bias, stride=2, padding=1, groups=2, **extra)


@every_layout
def test_depthwise_convolution_of_a_signal(device, layout):
    assert_same_function("conv1d", random(device, 2, 8, 11, layout=layout), random(device, 8, 1, 3), groups=8)


@pytest.mark.parametrize("length", [260, 262, 263])
def test_a_norm_of_long_transposed_rows(device, length):
    assert_same_function("layer_norm", random(device, 19, length, layout="transposed", dtype=torch.float16), [length])


@every_rank
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("padding", "taps", "dilation"), [("same", 3, 2), ("same", 4, 1), ("valid", 2, 3)])
def test_string_padding(device, axes, padding, taps, dilation):
    x, w = random(device, 2, 3, *IMAGES[axes]), random(device, 5, 3, *[taps] * axes)
    assert_same_function(f"conv{axes}d", x, w, padding=padding, dilation=dilation)


@pytest.mark.parametrize("layout", ["channels_last", "sliced", "transposed", "expanded"])
def test_strided_filter_and_bias(device, layout):
    x, w = random(device, 2, 8, 9, 9), random(device, 8, 8, 3, 2, layout=layout)
    assert_same_function("conv2d", x, w, random(device, 8, layout="sliced"), stride=(1, 2), padding=[2, 0])


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_double_backward(device, name):
    def penalty(library):
        def function(x, w, bias):
            y = getattr(library, name)(x, w, bias, stride=2, padding=1)
            return torch.autograd.grad(y.square().sum(), (x, w, bias), create_graph=True)

        return function

    inputs = random(device, 2, 4, 7, 6), random(device, 4, 4, 3, 3), random(device, 4)
    assert_agree(penalty(ours), penalty(theirs), *inputs)


@every_rank
@pytest.mark.parametrize("name", ["conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_max_pool"])
def test_unbatched(device, name, axes):
    second = random(device, 3, 3, *[2] * axes) if "conv" in name else 2
    assert_same_function(f"{name}{axes}d", random(device, 3, *IMAGES[axes]), second)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("values", [(0.0, -0.0, -1.0), (-torch.inf,), (1.0, 1.0, 1.0, 2.0, torch.inf, torch.nan)])
@pytest.mark.parametrize(("name", "settings"), [("max_pool2d", (5, 3, 2)), ("adaptive_max_pool2d", ((2, 7),))])
def test_the_first_of_equal_maxima_wins_and_the_last_nan(name, settings, values, layout):
    x = torch.tensor(values)[torch.randint(len(values), (2, 3, 23, 45))].contiguous(memory_format=layout)
    y, indices = getattr(ours, name)(x, *settings, return_indices=True)
    wanted, wanted_indices = getattr(theirs, name)(x, *settings, return_indices=True)
    assert torch.equal(indices, wanted_indices)
    assert torch.equal(y.view(torch.int32), wanted.view(torch.int32))


def sample_call(name, device, **like):
    """An input and the other arguments for each function that takes images."""
    x = random(device, 3, 8, 6, 10, **like)

    def vectors(count, length):
        return [random(device, length, dtype=x.dtype) for _ in range(count)]

    return x, *{
        "conv2d": lambda: (random(device, 16, 8, 3, 3, dtype=x.dtype), *vectors(1, 16), 1, 1),
        "batch_norm": lambda: (None, None, *vectors(2, 8), True),
        "instance_norm": lambda: (None, None, *vectors(2, 8)),
        "group_norm": lambda: (2, *vectors(2, 8)),
        "layer_norm": lambda: ((10,), *vectors(2, 10)),
        "rms_norm": lambda: ((10,), *vectors(1, 10), 1e-3),
        "softmax": lambda: (1,),
        "log_softmax": lambda: (-1,),
        "glu": lambda: (1,),
        "max_pool2d": lambda: (3, 2, 1),
        "avg_pool2d": lambda: (3, 2, 1),
        "adaptive_max_pool2d": lambda: ((4, 3),),
        "adaptive_avg_pool2d": lambda: ((None, 3),),
    }[name]()


FUNCTIONS = ["conv2d", "batch_norm", "instance_norm", "group_norm", "layer_norm", "rms_norm", "softmax", "log_softmax"]
FUNCTIONS += ["glu", "max_pool2d", "avg_pool2d", "adaptive_max_pool2d", "adaptive_avg_pool2d"]
every_function = pytest.mark.parametrize("name", FUNCTIONS)


@every_function
@every_layout
def test_layouts(device, name, layout):
    arguments = sample_call(name, device, layout=layout)
    if layout == "empty" and name == "instance_norm":
        pytest.skip("PyTorch's own instance norm fails on an empty batch")
    y = assert_same_function(name, *arguments)
    assert_same_layout(y, getattr(theirs, name)(*arguments))


@every_function
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_16_bit_types(device, name, dtype):
    assert assert_same_function(name, *sample_call(name, device, layout="channels_last", dtype=dtype)).dtype == dtype


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm", "group_norm", "layer_norm"])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_16_bit_norms_far_from_zero(device, name, layout):
    x, *rest = sample_call(name, device, layout=layout, dtype=torch.bfloat16)
    assert_same_function(name, x + 30, *rest)


@every_function
def test_forward_mode_and_double_backward(device, name):
    def derivatives(library):
        def run(x):
            function = getattr(library, name)
            rest_like_x = [it.to(x) if torch.is_tensor(it) else it for it in rest]
            (slope,) = torch.autograd.grad(function(x, *rest_like_x).sin().sum(), x, create_graph=True)
            return slope, torch.func.jvp(lambda it: function(it, *rest_like_x), (x,), (x.cos(),))[1].detach()

        return run

    x, *rest = sample_call(name, device)
    assert_agree(derivatives(ours), derivatives(theirs), x, tolerance=DEEP)


@every_function
def test_expanded_and_misaligned_gradients(device, name):
    x, *rest = sample_call(name, device)
    exact = exact_copy(x).requires_grad_()
    y = getattr(ours, name)(x.requires_grad_(), *rest)
    exact_y = getattr(theirs, name)(exact, *[exact_copy(it) if torch.is_tensor(it) else it for it in rest])
    for dy in (random(device, *y.shape, layout="expanded"), random(device, y.numel() + 1)[1:].view(y.shape)):
        (wanted,) = torch.autograd.grad(exact_y, exact, exact_copy(dy), retain_graph=True)
        assert_close(torch.autograd.grad(y, x, dy, retain_graph=True)[0], wanted)


@every_function
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_autocast_gives_pytorchs_type(device, name, dtype):
    x, *rest = sample_call(name, device)
    with torch.autocast(device.type, torch.bfloat16):
        y, wanted = (getattr(library, name)(x.to(dtype), *rest) for library in (ours, theirs))
    assert y.dtype == wanted.dtype
    assert_close(y, wanted)


@pytest.mark.parametrize("shape", [(5, 3), (4, 3, 7), (2, 3, 2, 3, 4), (2, 3, 2, 2, 3, 2)], ids=len)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("affine", [0, 1, 2])
def test_batch_norm_statistics(device, shape, training, affine):
    def run(library):
        def function(x, *parameters):
            mean, variance = torch.full((2, 3), 0.5).to(x).unbind()
            y = library.batch_norm(x, mean, variance, *parameters, training=training, momentum=0.3, eps=1e-3)
            return y, mean, variance

        return function

    assert_agree(run(ours), run(theirs), random(device, *shape) + 2, *[random(device, 3) for _ in range(affine)])


@every_rank
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("max_pool", {"dilation": 2, "return_indices": True}),
        ("max_pool", {}),
        ("avg_pool", {"count_include_pad": False}),
        ("avg_pool", {}),
    ],
)
def test_pool_settings(device, name, settings, axes, ceil_mode):
    x = random(device, 2, 3, *IMAGES[axes])
    assert_same_function(f"{name}{axes}d", x, 3, 2, 1, ceil_mode=ceil_mode, **settings)


@every_rank
def test_adaptive_pools(device, axes):
    x = random(device, 2, 3, *IMAGES[axes])
    assert_same_function(f"adaptive_max_pool{axes}d", x, 4, return_indices=True)
    assert_same_function(f"adaptive_avg_pool{axes}d", x, 1)
    assert_same_function(f"adaptive_avg_pool{axes}d", x, 13)


@pytest.mark.parametrize("counts_padding", [False, True])
def test_a_wide_mean_of_odd_channels(device, counts_padding):
    x = random(device, 2, 3, 15, 17, layout="channels_last")
    assert_same_function("avg_pool2d", x, 13, 1, 6, count_include_pad=counts_padding)


def test_unusual_settings(device):
    assert_same_function("avg_pool2d", random(device, 2, 3, 8, 8), 3, padding=1, divisor_override=4)
    assert_same_function("avg_pool2d", random(device, 2, 3, 8, 9), 3, 2, ceil_mode=True, divisor_override=4)
    assert_same_function("avg_pool3d", random(device, 2, 4, 6, 7), 3, 2, 1, ceil_mode=True, divisor_override=-2)
    assert_same_function("max_pool2d", random(device, 1, 2, 20, 20), 17, 1)
    assert_same_function("layer_norm", random(device, 4, 5), (4, 5))
    assert_same_function("softmax", random(device), 0)
    assert ours.softmax(random(device, 4, dtype=torch.float16), 0, dtype=torch.float32).dtype == torch.float32


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_default_epsilon_of_rms_norm(device, dtype):
    x = random(device, 4, 16, dtype=dtype) * 1e-3
    assert_close(ours.rms_norm(x, (16,)), theirs.rms_norm(x, (16,)))


def test_lazily_negated_input(device):
    x = torch.randn(2, 6, dtype=torch.complex64, device=device).conj().imag
    assert x.is_neg()
    assert_close(ours.softmax(x, 1), theirs.softmax(x, 1))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("form", ["padded", "joined", "unbatched"])
def test_ctc_loss(device, form, reduction):
    x, labels = random(device, 3, 12, 6).transpose(0, 1).log_softmax(2), torch.randint(5, (3, 4), device=device)
    lengths = {
        "padded": (x, labels, torch.tensor([12, 9, 2]), torch.tensor([4, 0, 3])),
        "joined": (x, labels.flatten()[:7].int(), [12, 9, 10], [2, 4, 1]),
        "unbatched": (x[:, 0], labels[0], torch.tensor(11), torch.tensor(4)),
    }
    assert_same_function("ctc_loss", *lengths[form], blank=5, reduction=reduction, zero_infinity=True)


@pytest.mark.parametrize("filler", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_ctc_loss_ignores_its_padding(device, filler):
    def run(x, labels):
        loss = ours.ctc_loss(x.requires_grad_(), labels, [4, 6], [2, 3])
        return loss, *torch.autograd.grad(loss, x)

    x, labels = random(device, 6, 2, 4).log_softmax(2), torch.tensor([[1, 2, 3], [3, 1, 1]], device=device)
    padded_x, padded_labels = x.clone(), labels.clone()
    padded_x[4:, 0], padded_labels[0, 2] = filler, -100
    (loss, dx), (plain_loss, plain_dx) = run(padded_x, padded_labels), run(x, labels)
    assert loss == plain_loss and torch.equal(dx, plain_dx) and not dx[4:, 0].any()


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced", "expanded"])
def test_dropout(device, layout):
    x = random(device, 4, 16, 16, 16, layout=layout).requires_grad_()
    torch.manual_seed(1)
    y, other = ours.dropout(x, 0.25), ours.dropout(x, 0.25)
    kept = y != 0
    assert abs(kept.float().mean() - 0.75) < 0.02
    assert abs((kept == (other != 0)).float().mean() - 0.625) < 0.02
    assert_close(y, x * kept / 0.75)
    assert_close(torch.autograd.grad(y.sum(), x)[0], kept / 0.75)
    assert y.stride() == torch.empty_like(x).stride()
    torch.manual_seed(1)
    assert torch.equal(ours.dropout(x, 0.25), y)


def test_derivatives_of_dropout(device):
    x = random(device, 1000).requires_grad_()
    y = torch.utils.checkpoint.checkpoint(lambda it: ours.dropout(it).square(), x, use_reentrant=False)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert_close(slope, 8 * x * (y != 0))
    assert_close(torch.autograd.grad(slope.sum(), x)[0], 8.0 * (y != 0))
    assert torch.equal(*torch.func.jvp(ours.dropout, (x,), (x,)))


def test_dropout_extremes(device):
    x = random(device, 100)
    assert ours.dropout(x, 0.5, training=False) is x
    assert not ours.dropout(x, 1.0).any()
    assert ours.dropout(x, 0.5, inplace=True) is x and 20 < (x == 0).sum() < 80
    assert ours.dropout(x[:0]).shape == (0,)


@pytest.mark.parametrize("name", [name for name in ours.__all__ if inspect.isfunction(vars(theirs).get(name))])
def test_signatures(name):
    def parameters(function):
        return [(it.name, it.default) for it in inspect.signature(function).parameters.values()]

    # PyTorch picks its max pools by `return_indices`.
    assert parameters(getattr(ours, name)) == parameters(getattr(theirs, name + "_with_indices" * ("max_pool" in name)))
