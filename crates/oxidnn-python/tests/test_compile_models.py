"""Small forms of the models that `bench/models.py` times under `torch.compile`.

On the CPU their graphs are interpreted, since compiling C++ for all of them takes minutes. On a GPU they are compiled.
"""

from contextlib import nullcontext

import pytest
import torch
from compiling import Function, infer, interpreted, train
from torch import nn
from torch.nn import functional


@pytest.fixture(autouse=True)
def fresh_compiler(device):
    with interpreted() if device.type == "cpu" else nullcontext():
        yield
    torch.compiler.reset()


def assert_has(found, wanted):
    assert {op: found[op] for op in wanted} == wanted, found


def test_resnet_trains(device):
    from torchvision.models.resnet import Bottleneck

    shortcut = nn.Sequential(nn.Conv2d(32, 32, 1, 2, bias=False), nn.BatchNorm2d(32))
    stem = (nn.Conv2d(3, 32, 7, 2, 3, bias=False), nn.BatchNorm2d(32), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    model = nn.Sequential(*stem, Bottleneck(32, 8), Bottleneck(32, 8, 2, shortcut))
    wanted = {
        "convolution+mean+variance": 8,
        "batch_norm+relu": 5,
        "batch_norm+residual+relu": 2,
        "batch_norm_backward+relu_gradient": 5,
        "convolution_backward_data+residual+relu_gradient": 1,
    }
    assert_has(train(model, device, (4, 3, 32, 32)), wanted)


def test_convnext_trains(device):
    from timm.models.convnext import ConvNeXtStage

    model = ConvNeXtStage(8, 16, depth=1, ls_init_value=0.5, norm_layer=nn.BatchNorm2d, norm_layer_cl=nn.LayerNorm)
    model.downsample[0] = nn.Identity()
    wanted = {
        "layer_norm": 1,
        "linear+bias+save+gelu": 1,
        "linear+gelu_gradient+sum": 1,
        "layer_norm_backward": 1,
        "convolution_backward_data+residual+sum": 1,
    }
    assert_has(train(model, device, (2, 8, 8, 8)), wanted)


def test_efficientnet_trains(device):
    from timm.models._efficientnet_blocks import InvertedResidual, SqueezeExcite

    settings = {"pad_type": "same", "exp_ratio": 2, "act_layer": nn.SiLU, "se_layer": SqueezeExcite}
    model = InvertedResidual(8, 8, stride=2, **settings)
    wanted = {
        "batch_norm+silu": 2,
        "batch_norm_backward+silu_gradient": 2,
        "convolution+pad+mean+variance": 1,
        "convolution_backward_data+crop": 1,
        "convolution+bias+save+silu": 1,
        "convolution+bias+sigmoid": 1,
    }
    assert_has(train(model, device, (4, 8, 8, 8)), wanted)


def test_efficientnet_infers(device):
    from timm.models._efficientnet_blocks import InvertedResidual, SqueezeExcite

    model = InvertedResidual(8, 8, exp_ratio=2, act_layer=nn.SiLU, se_layer=SqueezeExcite)
    assert_has(infer(model, device, (4, 8, 8, 8), freezing=True), {"convolution+scale+bias+silu+mean": 1})


def test_nfnet_trains(device):
    from timm.layers import ScaledStdConv2d, get_attn
    from timm.models.nfnet import NormFreeBlock

    layers = {"attn_layer": get_attn("eca"), "act_layer": nn.SiLU, "conv_layer": ScaledStdConv2d}
    model = NormFreeBlock(32, 32, alpha=0.2, beta=0.9, bottle_ratio=0.5, group_size=8, reg=False, **layers)
    wanted = {"convolution+bias+save+silu": 2, "convolution_backward_data+silu_gradient+sum": 2}
    assert_has(train(model, device, (2, 32, 6, 6)), wanted)


def test_densenet_infers(device):
    from torchvision.models import DenseNet

    model = DenseNet(growth_rate=8, block_config=(2, 1), num_init_features=16, bn_size=2, num_classes=16)
    wanted = {
        "convolution+scale+bias+relu+input_scale+input_bias+input_relu": 3,
        "convolution+input_scale+input_bias+input_relu": 1,
        "convolution+cat": 3,
    }
    assert_has(infer(model, device, (2, 3, 32, 32), freezing=True), wanted)


def test_whisper_infers(device):
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    sizes = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "max_source_positions": 12}
    encoder = WhisperEncoder._from_config(WhisperConfig(d_model=16, num_mel_bins=8, **sizes))
    model = Function(lambda self, x: self.encoder(x)[0], encoder=encoder)
    wanted = {
        "convolution+bias+gelu": 1,
        "convolution+bias+gelu+bias": 1,
        "layer_norm": 3,
        "attention": 1,
        "linear+bias+residual": 2,
        "linear+bias+gelu": 1,
    }
    assert_has(infer(model, device, (2, 8, 24), freezing=True), wanted)


def residual_block():
    """This and the next are as in Stable Diffusion."""

    def forward(self, x, time=None):
        y = self.first(x)
        return (x + self.second(y if time is None else y + self.time(functional.silu(time))[:, :, None, None])) / 1.0

    first, second = (nn.Sequential(nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 16, 3, padding=1)) for _ in range(2))
    return Function(forward, first=first, second=second, time=nn.Linear(8, 16))


def attention(heads, width):
    def forward(self, x, context):
        projected = (self.q(x), self.k(context), self.v(context))
        y = functional.scaled_dot_product_attention(
            *(it.unflatten(-1, (heads, -1)).transpose(1, 2) for it in projected)
        )
        return self.out(y.transpose(1, 2).flatten(2))

    inputs = {"q": 16, "k": width, "v": width}
    return Function(forward, out=nn.Linear(16, 16), **{name: nn.Linear(it, 16, False) for name, it in inputs.items()})


def test_a_unet_infers(device):
    def forward(self, x, time, text):
        x = self.block(x, time)
        tokens = self.into(self.norm(x)).permute(0, 2, 3, 1).flatten(1, 2)
        tokens = tokens + self.attention(self.norms[0](tokens), text)
        a, b = self.up(self.norms[1](tokens)).chunk(2, -1)
        tokens = tokens + self.down(a * functional.gelu(b))
        return x + self.out(tokens.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2).contiguous())

    norms = {"norm": nn.GroupNorm(4, 16), "norms": nn.ModuleList(nn.LayerNorm(16) for _ in range(2))}
    products = {"into": nn.Conv2d(16, 16, 1), "out": nn.Conv2d(16, 16, 1), "up": nn.Linear(16, 64)}
    model = Function(
        forward, block=residual_block(), attention=attention(2, 8), down=nn.Linear(32, 16), **norms, **products
    )
    wanted = {
        "group_norm+silu": 2,
        "convolution+bias+bias": 1,
        "convolution+bias+residual": 2,
        "layer_norm": 2,
        "attention": 1,
        "linear+bias+gelu_gate": 1,
        "linear+bias+residual": 2,
    }
    assert_has(infer(model, device, (2, 16, 4, 4), (2, 8), (2, 7, 8), freezing=True), wanted)


def test_a_vae_decoder_infers(device):
    def forward(self, x):
        x = self.block(x)
        tokens = self.norm(x.flatten(2)).transpose(1, 2)
        x = x + self.attention(tokens, tokens).transpose(1, 2).reshape(x.shape)
        return self.conv(functional.interpolate(x, scale_factor=2.0))

    layers = {"norm": nn.GroupNorm(4, 16), "conv": nn.Conv2d(16, 16, 3, padding=1)}
    model = Function(forward, block=residual_block(), attention=attention(1, 16), **layers)
    wanted = {"group_norm+silu": 2, "convolution+upsample+bias": 1, "attention": 1, "linear+bias+residual": 1}
    assert_has(infer(model, device, (1, 16, 4, 4), freezing=True), wanted)
