"""The command, and the logs that it replays."""

import json
import os
import subprocess
import sys
from pathlib import Path

import oxidnn

LOGGED = """
import sys, torch, oxidnn.torch
from networks import residual_network
from torch import nn

torch.set_default_device(sys.argv[1])
network = oxidnn.torch.convert(residual_network())
network(torch.randn(2, 3, 9, 9)).sum().backward()
with torch.no_grad():
    network.eval()(torch.randn(1, 3, 9, 9).to(memory_format=torch.channels_last))

layers = [nn.ConvTranspose1d(3, 4, 2), nn.Conv1d(4, 4, 2, padding="same"), nn.GroupNorm(2, 4), nn.GLU(1)]
layers += [oxidnn.torch.nn.Dropout()]
layers += [nn.AvgPool1d(2, 1), nn.LayerNorm(6), nn.RMSNorm(6), nn.LSTM(6, 5, bidirectional=True), nn.LogSoftmax(2)]
*front, lstm, softmax, loss = oxidnn.torch.convert(nn.ModuleList([*layers, nn.CTCLoss()]))
y = softmax(lstm(nn.Sequential(*front)(torch.randn(4, 3, 6, requires_grad=True)))[0])
loss(y, torch.ones(2, 1, dtype=torch.long), [4, 3], [1, 1]).backward()
"""


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | environment, cwd=Path(__file__).parent, capture_output=True, text=True
    )


def test_command():
    assert python("-m", "oxidnn", "--version").stdout == f"oxidnn {oxidnn.__version__}\n"
    assert python("-m", "oxidnn", "conv", "--no-such-flag").returncode == 2


def test_import_needs_neither_torch_nor_numpy():
    check = "import sys, oxidnn; print({'torch', 'numpy'} & set(sys.modules))"
    assert python("-c", check).stdout == "set()\n"


def test_a_models_log_replays(device, tmp_path):
    logged = python("-c", LOGGED, device, OXIDNN_LOG_CMD="1")
    assert logged.returncode == 0, logged.stderr
    (tmp_path / "model.log").write_text(logged.stderr)
    replayed = python("-m", "oxidnn", "replay", "--json", "--device", device, tmp_path / "model.log")
    assert replayed.returncode == 0, replayed.stderr
    rows = [json.loads(line) for line in replayed.stdout.splitlines()]
    assert all(row["verified"] for row in rows)
    assert sum({row["line"]: row["count"] for row in rows}.values()) == logged.stderr.count("MIOpenDriver")
    bases = {"conv", "bnorm", "pool", "groupnorm", "dropout", "glu", "layernorm", "t5layernorm", "softmax", "ctc"}
    assert bases < {word for row in rows for word in row["command"].split()}
