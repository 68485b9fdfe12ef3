"""Real models predict the same after `convert`. The first run downloads them."""

import pytest
import torch
from compare import assert_close

from oxidnn.torch import convert, report

transformers = pytest.importorskip("transformers")


def test_resnet_50(device):
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").to(device)
    images = torch.nn.functional.interpolate(torch.randn(2, 3, 14, 14), 224, mode="bicubic").to(device)
    with torch.no_grad():
        wanted = model(images).logits
        logits = convert(model)(images).logits
    assert_close(logits, wanted, 1e-4)
    assert torch.equal(logits.topk(5).indices, wanted.topk(5).indices)
    assert [it.on_oxidnn and it.observed for it in report(model) if it.kind == "Conv2d"] == [True] * 53


def test_whisper_tiny(device):
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").to(device)
    seconds = torch.arange(48000) / 16000
    sound = torch.sin(2000 * seconds**2) * torch.sin(9 * seconds) + 0.05 * torch.randn(48000)
    features = transformers.WhisperFeatureExtractor()(sound.numpy(), sampling_rate=16000, return_tensors="pt")
    features = features.input_features.to(device)

    def predict():
        tokens = model.generate(features, language="en", max_new_tokens=6, return_dict_in_generate=True).sequences
        with torch.no_grad():
            return tokens, model(features, decoder_input_ids=tokens).logits

    wanted_tokens, wanted = predict()
    # Generating calls the encoder by itself.
    convert(model), convert(model.get_encoder())
    tokens, logits = predict()
    assert torch.equal(tokens, wanted_tokens)
    assert_close(logits, wanted, 1e-4)
    assert [it.on_oxidnn for it in report(model) if it.kind in ("Conv1d", "LayerNorm")] == [True] * 24
