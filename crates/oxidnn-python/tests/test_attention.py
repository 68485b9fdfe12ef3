"""Attention through `oxidnn.torch.functional` and `enable()`, against PyTorch in float64."""

import pytest
import torch
from compare import ops_taken
from torch.nn.functional import scaled_dot_product_attention as theirs

import oxidnn
import oxidnn.torch
from oxidnn.torch.functional import scaled_dot_product_attention as ours

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
Q, K = (2, 4, 33, 16), (2, 4, 40, 16)


def draw(shape, device="cpu", dtype=torch.float32):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def exact(tensor):
    return tensor.detach().double().requires_grad_() if tensor.is_floating_point() else tensor


def with_gradients(function, inputs, **keywords):
    y = function(*inputs, **keywords)
    dy = torch.arange(y.numel(), device=y.device).view(y.shape).cos().bfloat16().to(y.dtype)
    return [y, *torch.autograd.grad(y, [it for it in inputs if it.requires_grad], dy)]


def assert_all_close(found, wanted):
    for result, right in zip(found, wanted, strict=True):
        tolerance = TOLERANCES[result.dtype] * max(right.abs().max().item(), 1)
        torch.testing.assert_close(result.double(), right.double(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", list(TOLERANCES), ids=str)
@pytest.mark.parametrize(
    ("shapes", "keywords"),
    [
        ([Q, K, K], {"is_causal": True, "scale": 0.3}),
        ([Q, (2, 2, 40, 16), (2, 2, 40, 24), (4, 1, 40)], {"enable_gqa": True}),
        ([(3, 2, 2, 9, 8), (2, 1, 5, 8), (5, 8), (3, 1, 1, 9, 5)], {}),
        ([(9, 8), (5, 8), (5, 3)], {}),
    ],
    ids=["causal", "grouped with a bias", "broadcast", "matrices"],
)
def test_the_function_and_its_gradients(device, dtype, shapes, keywords):
    inputs = [draw(shape, device, dtype) for shape in shapes]
    wanted = with_gradients(theirs, [exact(it) for it in inputs], **keywords)
    assert_all_close(with_gradients(ours, inputs, **keywords), wanted)


def test_hidden_keys_may_hold_nan(device):
    q, k, v = (draw(shape, device) for shape in (Q, K, K))
    mask = (torch.arange(40, device=device) < 30).expand(33, 40).clone()
    mask[0] = False
    wanted = with_gradients(theirs, [exact(q), exact(k), exact(v), mask])
    k.data[:, :, 30:] = v.data[:, :, 30:] = torch.nan
    assert_all_close(with_gradients(ours, [q, k, v, mask]), wanted)


def test_dropout_follows_the_seed_in_every_derivative(device):
    q, k, v = (draw(shape, device) for shape in (Q, (2, 4, 37, 16), (2, 4, 37, 16)))
    torch.manual_seed(1)
    y = ours(q, k, v, dropout_p=0.25)
    assert not torch.equal(y, ours(q, k, v, dropout_p=0.25))
    torch.manual_seed(1)
    assert torch.equal(y, ours(q, k, v, dropout_p=0.25))
    # A graph of the gradients is built from PyTorch's ops, with the same mask.
    own = torch.autograd.grad(y.square().sum(), [q, k, v], retain_graph=True)
    assert_all_close(own, torch.autograd.grad(y.square().sum(), [q, k, v], create_graph=True))
    assert ours(q, k, torch.ones_like(v), dropout_p=0.25).mean().item() == pytest.approx(1, abs=0.05)


def test_autocast_and_bad_arguments(device):
    q, k = draw(Q, device), draw(K, device)
    with torch.autocast(device.type, torch.bfloat16):
        assert ours(q, k, k).dtype is torch.bfloat16
    for inputs, words in [
        ((q, k[:, :2], k[:, :2]), "enable_gqa"),
        ((q, k, k[:, :, :7]), "the shape of v"),
        ((q, k, k, draw((3, 3), device)), "the shape of bias"),
        ((q.double(), k.double(), k.double()), "float64"),
    ]:
        with pytest.raises(oxidnn.ArgumentError, match=words):
            ours(*inputs)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_enable_keeps_pytorchs_strides_and_its_masks(order):
    def laid_out(shape):
        return draw([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(4)])

    inputs = [laid_out(Q), laid_out((2, 2, 40, 16)), laid_out((2, 2, 40, 16)), torch.rand(33, 40) < 0.5]
    inputs[3][0] = False
    wanted = with_gradients(theirs, inputs, enable_gqa=True)
    torch.manual_seed(1)
    dropped = theirs(*inputs, dropout_p=0.5, enable_gqa=True)
    with oxidnn.torch.enable():
        found = with_gradients(theirs, inputs, enable_gqa=True)
        assert ops_taken() == {"attention": 1, "attention_backward": 1}
        torch.manual_seed(1)
        assert_all_close([theirs(*inputs, dropout_p=0.5, enable_gqa=True)], [dropped])
    assert_all_close(found, wanted)
    assert [it.stride() for it in found] == [it.stride() for it in wanted]


def test_pytorchs_backward_pass_may_follow_our_forward_pass():
    inputs = [draw(Q), draw(K), draw(K), torch.rand(33, 40) < 0.5]
    inputs[3][0] = False

    def forward_on_oxidnn(*arguments):
        with oxidnn.torch.enable():
            return theirs(*arguments)

    assert_all_close(with_gradients(forward_on_oxidnn, inputs), with_gradients(theirs, inputs))


def test_decoding_is_left_to_pytorch():
    q, k = draw((1, 4, 1, 64)), draw((1, 4, 256, 64))
    with oxidnn.torch.enable():
        theirs(q, k, k)
    assert [it.reason for it in oxidnn.torch.report().calls] == ["each key has too few queries"]


@pytest.mark.parametrize("form", ["causal", "padding", "bias"])
def test_enable_takes_large_calls_on_hopper(gpu, form):
    if torch.version.hip or torch.cuda.get_device_capability(gpu) != (9, 0):
        pytest.skip("needs a Hopper GPU")
    shape = (1024, 49, 8, 32) if form == "bias" else (8, 512, 8, 64)
    q, k, v = (draw(shape, gpu, torch.bfloat16).transpose(1, 2) for _ in range(3))
    keywords = {"scale": 0.1, "is_causal": form == "causal"}
    masks = {
        "padding": [torch.arange(512, device=gpu) < torch.arange(100, 500, 50, device=gpu).view(8, 1, 1, 1)],
        "bias": [torch.randn(49, 49, device=gpu, dtype=q.dtype)],
    }
    inputs = [q, k, v, *masks.get(form, [])]
    wanted = with_gradients(theirs, [exact(it) for it in inputs], **keywords)
    with oxidnn.torch.enable():
        found = with_gradients(theirs, inputs, **keywords)
        with torch.inference_mode():
            inferred = theirs(*inputs, **keywords)
            theirs(*inputs, dropout_p=0.5)
    taken = ops_taken()
    assert (taken["attention"], taken["attention_backward"]) == (2, 1)
    assert_all_close([*found, inferred], [*wanted[:4], wanted[0]])
    assert found[0].stride() == theirs(*inputs, **keywords).stride()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8_with_scales(device, dtype):
    q, k, v = (torch.randn(shape, device=device).to(dtype) for shape in (Q, (2, 2, 40, 16), (2, 2, 40, 16)))
    q_scale, k_scale, v_scale = (0.5 + torch.rand(shape, device=device) for shape in ((1,), (2, 1), (2, 2)))
    y = oxidnn.attention(q, k, v, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
    scaled = [it.double() * scale[..., None, None] for it, scale in ((q, q_scale), (k, k_scale), (v, v_scale))]
    assert y.dtype is torch.bfloat16
    assert_all_close([y], [theirs(*scaled, enable_gqa=True)])
