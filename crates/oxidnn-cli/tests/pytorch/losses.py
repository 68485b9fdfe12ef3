"""The margin losses and CTC, with their gradients."""

import torch
import torch.nn.functional as F
from recording import random, save

NO_FAULT = {"status.before": torch.zeros(1), "status": torch.zeros(1)}


def with_gradient(x, y):
    dy = random(*y.shape)
    return dict(x=x, y=y, dy=dy, dx=torch.autograd.grad(y, x, dy)[0])


def margin_losses():
    for reduction in ["none", "sum", "mean"]:
        x, target = random(3, 2, 4), random(3, 2, 4).detach().sign()
        y = F.soft_margin_loss(x, target, reduction=reduction)
        yield f"softmarginloss -D 3x2x4 -C 0 -R {reduction} -F 0", dict(target=target, **with_gradient(x, y))
        for power, weight in [(1, None), (2, random(5).detach())]:
            x, target = random(6, 5), torch.randint(5, (6,))
            y = F.multi_margin_loss(x, target, power, 0.5, weight, reduction=reduction)
            flags, extra = ("", {}) if weight is None else (" --weight 5", {"weight": weight})
            tensors = dict(target=target, **with_gradient(x, y), **extra, **NO_FAULT)
            yield f"multimarginloss -D 6x5 -R {reduction} -F 0 --power {power} --margin 0.5{flags}", tensors


def ctc():
    # The samples have a repeated label, no label, and more labels than their steps can give.
    steps, counts = torch.tensor([7, 5, 4, 3]), torch.tensor([3, 2, 0, 3])
    lengths = dict(input_lengths=steps, label_lengths=counts, **NO_FAULT)
    for blank, labels in [(0, torch.tensor([1, 1, 3, 2, 1, 2, 2, 3])), (3, torch.tensor([0, 2, 0, 1, 1, 0, 0, 0]))]:
        x = random(7, 4, 4)
        log_probabilities = x.log_softmax(2)
        y = F.ctc_loss(log_probabilities, labels, steps, counts, blank, "none", zero_infinity=True)
        (dx,) = torch.autograd.grad(y.sum(), x)
        flags = f"ctc -n 4 -k 7,5,4,3 -l 3,2,0,3 -c 3 -b {blank} --infeasible zero"
        yield flags, dict(x=x, labels=labels, y=y, dx=dx, **lengths)
        # PyTorch's gradient is always that of logits: the softmax's part is taken out here.
        posteriors = dx - log_probabilities.exp() * (dx != 0).any(2, keepdim=True)
        yield f"{flags} -m 0", dict(x=log_probabilities, labels=labels, y=y, dx=posteriors, **lengths)


save(__file__, [*margin_losses(), *ctc()])
