"""The models that `models.py` times, with random weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    inputs: list[tuple[int, ...]]
    training: bool = False
    channels_last: bool = True


def from_torchvision(name: str) -> Any:
    import torchvision

    return torchvision.models.get_model(name)


def from_timm(name: str) -> Any:
    import timm

    return timm.create_model(name)


def whisper_encoder(width: int, layers: int) -> Any:
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    sizes = {"encoder_layers": layers, "encoder_attention_heads": width // 64, "encoder_ffn_dim": 4 * width}
    return WhisperEncoder._from_config(WhisperConfig(d_model=width, **sizes))


class Denoiser(nn.Module):  # type: ignore[misc]
    """One step of Stable Diffusion 1.5's UNet."""

    def __init__(self) -> None:
        from diffusers import UNet2DConditionModel

        super().__init__()
        self.unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
        self.register_buffer("step", torch.tensor([500]))

    def forward(self, latents: Tensor, text: Tensor) -> Any:
        return self.unet(latents, self.step, text)


def vae_decoder() -> Any:
    from diffusers.models.autoencoders.vae import Decoder

    blocks = {"up_block_types": ("UpDecoderBlock2D",) * 4, "block_out_channels": (128, 256, 512, 512)}
    return Decoder(in_channels=4, out_channels=3, layers_per_block=2, **blocks)


def images(batch: int) -> list[tuple[int, ...]]:
    return [(batch, 3, 224, 224)]


GPU_CASES = {
    "resnet50-train": Case(partial(from_torchvision, "resnet50"), images(64), training=True),
    "convnext-tiny-train": Case(partial(from_timm, "convnext_tiny"), images(64), training=True),
    "efficientnet-b0-train": Case(partial(from_timm, "tf_efficientnet_b0"), images(64), training=True),
    "nfnet-l0-train": Case(partial(from_timm, "eca_nfnet_l0"), images(32), training=True),
    "densenet121": Case(partial(from_torchvision, "densenet121"), images(64)),
    "whisper-small-encoder": Case(partial(whisper_encoder, 768, 12), [(8, 80, 3000)]),
    "sd-unet": Case(Denoiser, [(2, 4, 64, 64), (2, 77, 768)]),
    "sd-vae-decoder": Case(vae_decoder, [(1, 4, 128, 128)]),
}

CPU_CASES = {
    f"{name}-{layout}": Case(partial(from_torchvision, name), images(1), channels_last=layout == "nhwc")
    for name in ("resnet50", "efficientnet_b0", "mobilenet_v3_large", "convnext_tiny")
    for layout in ("nchw", "nhwc")
} | {"whisper-tiny-encoder": Case(partial(whisper_encoder, 384, 4), [(1, 80, 3000)])}

COMPILED_GPU_CASES = GPU_CASES | {"resnet50-train-128": GPU_CASES["resnet50-train"]._replace(inputs=images(128))}

# The same eight in inference, on one sample.
COMPILED_CPU_CASES = {
    name.removesuffix("-train"): case._replace(inputs=[(1, *shape[1:]) for shape in case.inputs], training=False)
    for name, case in GPU_CASES.items()
} | {"sd-vae-decoder": Case(vae_decoder, [(1, 4, 32, 32)])}
