"""Checks the examples with pretrained networks against PyTorch's results, on a generated image.

    check.py PROGRAM [OPTIONS...]    runs a program that has the name of an example, and needs huggingface_hub
    check.py --record                rewrites the recordings, and needs PyTorch, timm and transformers too

PyTorch's results are committed, so that CI can do without it.
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

# For each example, what it prints when asked to, and its networks.
EXAMPLES = {
    "classify": ("logits", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"]),
    "similarity": ("embeddings", ["facebook/dinov2-small"]),
}
WIDTH, HEIGHT = 400, 300


def recording(example: str) -> Path:
    return Path(__file__).parent / example / f"{EXAMPLES[example][0]}.json"


def pixels() -> bytes:
    """Rings, checks and a slope, one to a colour, in integers so that every machine draws the same."""
    return bytes(
        value % 256
        for y in range(HEIGHT)
        for x in range(WIDTH)
        for value in (((x - 170) ** 2 + (y - 140) ** 2) // 40, (x // 25 + y // 25) % 2 * 160 + y // 4, x + 2 * y)
    )


def exact_result(model: str) -> list[float]:
    import torch
    from torch.nn import functional

    image = torch.tensor(list(pixels())).double().view(1, HEIGHT, WIDTH, 3).permute(0, 3, 1, 2) / 255
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    square = (image.narrow(3, (WIDTH - HEIGHT) // 2, HEIGHT) - mean) / deviation
    with torch.no_grad():
        if model.startswith("timm/"):
            import timm

            network = timm.create_model(f"hf-hub:{model}", pretrained=True).double().eval()
            result = network(functional.adaptive_avg_pool2d(square, 224))
        else:
            import transformers

            network = transformers.AutoModel.from_pretrained(model).double().eval()
            result = network(functional.interpolate(square, network.config.image_size, mode="bilinear")).pooler_output
    return [round(value, 5) for value in result[0].tolist()]


def record(example: str) -> None:
    results = {model: exact_result(model) for model in EXAMPLES[example][1]}
    recording(example).write_text(json.dumps(results, separators=(",", ":")) + "\n")


def check(program: str, *options: str) -> bool:
    example = Path(program).name
    what, _ = EXAMPLES[example]
    limit, passed = 0.05 if "--half" in options else 2e-4, True
    with tempfile.TemporaryDirectory() as temporary:
        image = Path(temporary, "image.ppm")
        image.write_bytes(f"P6 {WIDTH} {HEIGHT} 255\n".encode() + pixels())
        for model, expected in json.loads(recording(example).read_text()).items():
            weights = hf_hub_download(model, "model.safetensors")
            printed = subprocess.check_output([program, *options, weights, image, f"--{what}"])
            errors = [abs(float(ours) - theirs) for ours, theirs in zip(printed.split(), expected, strict=True)]
            worst = math.inf if any(map(math.isnan, errors)) else max(errors)
            print(f"{model}: the {what} differ from PyTorch's by at most {worst:.1e} (limit {limit:.0e})")
            passed &= worst <= limit
    return passed


if __name__ == "__main__":
    if sys.argv[1:] == ["--record"]:
        for name in EXAMPLES:
            record(name)
    else:
        sys.exit(not check(*sys.argv[1:]) if sys.argv[1:] else __doc__)
