"""Whole training runs follow PyTorch's, in one process and in two."""

import copy
import os

import pytest
import torch
from compare import assert_close, converted_pair, exact_copy, ops_taken, random
from networks import residual_network
from torch import distributed, nn

import oxidnn.torch


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 16, 2, batch_first=True, bidirectional=True), nn.Linear(32, 5)

    def forward(self, x):
        return self.head(self.lstm(x)[0].mean(1))


def train(model, x, labels, steps, rate):
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9), []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels.to(x.device))
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.parametrize(("build", "shape", "rate"), [(residual_network, (3, 10, 10), 0.05), (Tagger, (8, 6), 0.5)])
def test_loss_curve(device, build, shape, rate):
    ours, theirs = converted_pair(build(), device)
    x, labels = random(device, 10, *shape), torch.arange(10) % 5
    curve = train(ours, x, labels, 40, rate)
    assert_close(curve, train(theirs, exact_copy(x), labels, 40, rate), 1e-3)
    assert curve[-1] < curve[0] / 4


def train_half(rank, folder, model, x, labels, device):
    # A new process has PyTorch's default, which allows TF32.
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    distributed.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    model = copy.deepcopy(model).to(device)
    parallel = nn.parallel.DistributedDataParallel(model)
    # One process goes each way in.
    oxidnn.torch.convert(model) if rank else oxidnn.torch.enable()
    train(parallel, x.chunk(2)[rank].to(device), labels.chunk(2)[rank], 3, 0.05)
    assert ops_taken(model)["convolution_backward"] == 9
    torch.save(parallel.module.state_dict(), folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_processes_share_a_cache_and_match_one(device, tmp_path, monkeypatch):
    # Frozen statistics, since a batch's own differ between the halves and the whole.
    model, x, labels = residual_network()[:2].eval(), torch.randn(8, 3, 10, 10), torch.arange(8) % 5
    model.extend([nn.Flatten(), nn.Linear(8 * 7 * 7, 5)])
    monkeypatch.setenv("OXIDNN_CACHE_DIR", os.fspath(tmp_path / "cache"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_half, (tmp_path, model, x, labels, device), nprocs=2)

    train(model.to(device), x.to(device), labels, 3, 0.05)
    for rank in range(2):
        for name, tensor in torch.load(tmp_path / f"{rank}.pt").items():
            assert_close(tensor, model.state_dict()[name], what=name)
    assert any(path.is_file() for path in (tmp_path / "cache").rglob("*")), "benchmark mode stores its tuning"
