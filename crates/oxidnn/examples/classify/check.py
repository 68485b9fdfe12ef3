"""Checks the example's logits against PyTorch's, on a generated image.

    check.py PROGRAM [OPTIONS...]    runs the example, and needs huggingface_hub
    check.py --record                rewrites logits.json, and needs PyTorch and timm too

PyTorch's logits are committed, so that CI can do without it.
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

MODELS = ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"]
RECORDED = Path(__file__).with_name("logits.json")
WIDTH, HEIGHT = 400, 300


def pixels() -> bytes:
    """Rings, checks and a slope, one to a colour, in integers so that every machine draws the same."""
    return bytes(
        value % 256
        for y in range(HEIGHT)
        for x in range(WIDTH)
        for value in (((x - 170) ** 2 + (y - 140) ** 2) // 40, (x // 25 + y // 25) % 2 * 160 + y // 4, x + 2 * y)
    )


def record() -> None:
    import timm
    import torch

    image = torch.tensor(list(pixels())).double().view(1, HEIGHT, WIDTH, 3).permute(0, 3, 1, 2) / 255
    square = image.narrow(3, (WIDTH - HEIGHT) // 2, HEIGHT)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    x = (torch.nn.functional.adaptive_avg_pool2d(square, 224) - mean) / deviation
    networks = {model: timm.create_model(f"hf-hub:{model}", pretrained=True).double().eval() for model in MODELS}
    logits = {model: [round(logit, 5) for logit in network(x)[0].tolist()] for model, network in networks.items()}
    RECORDED.write_text(json.dumps(logits, separators=(",", ":")) + "\n")


def check(command: list[str]) -> bool:
    limit, passed = 0.05 if "--half" in command else 2e-4, True
    with tempfile.TemporaryDirectory() as folder:
        image = Path(folder, "image.ppm")
        image.write_bytes(f"P6 {WIDTH} {HEIGHT} 255\n".encode() + pixels())
        for model, expected in json.loads(RECORDED.read_text()).items():
            weights = hf_hub_download(model, "model.safetensors")
            logits = map(float, subprocess.check_output([*command, weights, image, "--logits"]).split())
            errors = [abs(ours - theirs) for ours, theirs in zip(logits, expected, strict=True)]
            worst = math.inf if any(map(math.isnan, errors)) else max(errors)
            print(f"{model}: {len(errors)} logits differ from PyTorch's by at most {worst:.1e} (limit {limit:.0e})")
            passed &= worst <= limit
    return passed


if __name__ == "__main__":
    if sys.argv[1:] == ["--record"]:
        record()
    else:
        sys.exit(not check(sys.argv[1:]) if sys.argv[1:] else __doc__)
