"""Attention, with its gradients."""

import torch
import torch.nn.functional as F
from recording import random, save


def record(flags, queries, keys, visible=None, bias=None, scale=None, **inputs):
    q, k, v = random(2, 4, queries, 3), random(2, 2, keys, 3), random(2, 2, keys, 2)
    terms = torch.zeros(2, 4, queries, keys, dtype=torch.double) + (0 if bias is None else bias)
    terms = terms if visible is None else terms.masked_fill(~visible, -torch.inf)
    y = F.scaled_dot_product_attention(q, k, v, terms, scale=scale, enable_gqa=True)
    scores = q @ k.repeat_interleave(2, 1).mT * (scale or 3**-0.5) + terms
    dy = random(*y.shape)
    leaves = {"q": q, "k": k, "v": v} | ({} if bias is None else {"bias": bias})
    gradients = zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True)
    tensors = leaves | inputs | {f"d{name}": it for name, it in gradients} | dict(y=y, lse=scores.logsumexp(-1), dy=dy)
    return f"attention -b 2 -H 4 -G 2 -n {queries} -m {keys} -d 3 -e 2 --log_sum_exp 1 {flags}", tensors


def recordings():
    yield record("-L BSHD --scale -0.75", 3, 4, scale=-0.75)
    yield record("--causal 1", 3, 4, torch.ones(3, 4, dtype=torch.bool).tril())
    # The first query sees no key.
    yield record("--causal 1 --diagonal bottom_right", 4, 3, torch.ones(4, 3, dtype=torch.bool).tril(-1))
    yield record("--left 1 --right 2", 4, 5, torch.ones(4, 5, dtype=torch.bool).tril(2).triu(-1))
    mask = torch.rand(2, 1, 3, 4) < 0.6
    yield record("--mask 2x1x3x4 --bias 4x1x4 --bias_gradient 1", 3, 4, mask, random(4, 1, 4), mask=mask.int())
    queries, keys = torch.tensor([3, 1]), torch.tensor([4, 3])
    visible = torch.zeros(2, 1, 3, 5, dtype=torch.bool)
    for sample, (n, m) in enumerate(zip(queries.tolist(), keys.tolist(), strict=True)):
        visible[sample, 0, :n, :m] = torch.ones(n, m, dtype=torch.bool).tril(m - n)
    lengths = {"query_lengths": queries, "key_lengths": keys, "status.before": torch.zeros(1)}
    yield record("--causal 1 --diagonal bottom_right --query_lengths 2 --key_lengths 2", 3, 5, visible, **lengths)


save(__file__, recordings())
