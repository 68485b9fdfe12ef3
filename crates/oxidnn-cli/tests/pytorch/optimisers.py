"""Adam in its three forms."""

import torch
from recording import random, save

SETTINGS = dict(lr=0.25, betas=(0.75, 0.875), eps=0.125, weight_decay=0.5)
FLAGS = "-d 2x5 -l 0.25 -1 0.75 -2 0.875 -e 0.125 -W 0.5"
STEPS_DONE = 2


def start():
    signed, positive = (lambda: random(2, 5).detach()), (lambda: random(2, 5).detach().abs())
    return dict(param=signed(), exp_avg=signed(), exp_avg_sq=positive(), max_exp_avg_sq=positive()), signed()


def before(state):
    return {f"{name}.before": tensor for name, tensor in state.items()}


def stepped(kind, state, grad, **options):
    moments = {name: tensor.clone() for name, tensor in state.items()}
    param = moments.pop("param")
    param.grad = grad
    optimiser = kind([param], **SETTINGS, **options)
    optimiser.state[param] = moments | {"step": torch.tensor(float(STEPS_DONE))}
    optimiser.step()
    return optimiser.state[param] | {"param": param}


def recordings():
    for base, kind in [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)]:
        for on in (0, 1):
            state, grad = start()
            after = stepped(kind, state, grad, amsgrad=bool(on), maximize=bool(on))
            yield f"{base} {FLAGS} --step {STEPS_DONE + 1} -a {on} -m {on}", before(state) | after | {"grad": grad}

        for found_inf in (0, 1):
            state, grad = start()
            state["step"] = torch.tensor(STEPS_DONE)
            after = state if found_inf else stepped(kind, state, grad / 4)
            amp = dict(grad=grad, grad_scale=torch.tensor(4), found_inf=torch.tensor(found_inf))
            yield f"amp{base} {FLAGS}", before(state) | after | amp | {"param_copy": after["param"]}

    # PyTorch has no such optimiser, so this is the published rule, on the moments that its AdamW gives.
    for correct in (0, 1):
        state, grad = start()
        after = stepped(torch.optim.AdamW, state, grad)
        first, second = (1 - correct * beta ** (STEPS_DONE + 1) for beta in SETTINGS["betas"])
        change = after["exp_avg"] / (after["exp_avg_sq"].sqrt() + SETTINGS["eps"])
        moved = state["param"] - SETTINGS["lr"] * second**0.5 / first * change
        after["param"] = moved * (1 - SETTINGS["lr"] * SETTINGS["weight_decay"])
        yield f"transformersadamw {FLAGS} --step {STEPS_DONE + 1} -c {correct}", before(state) | after | {"grad": grad}


save(__file__, recordings())
