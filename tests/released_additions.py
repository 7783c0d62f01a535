"""The runs behind tests/data/released_0.2, which hold all that version 0.2 added to saved state.

Never write those files again: they stand for the ones that users have.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
from released import RESUMED_TO, SAVED_AT, arrays, schedule, train, values

from numba_optim import Adam, AdamW, LossScaler, Patch, minimize

EXTRA = {"epoch": 7, "order": [np.arange(3), None]}


def make(seed=0, **options):
    """With the options that shape the state. The others must come from what is loaded."""
    groups = [
        {"params": ["w"], **options.pop("by_element", {})},
        {"params": ["z", "halves/*"], "state_dtype": "packed", **options.pop("packed", {})},
    ]
    return AdamW(arrays(seed), schedule(), groups=groups, average=0.5, **options)


def torch_run(steps, state=None, start=None):
    import torch

    import numba_optim.torch

    param = torch.tensor(values(20, "f4", 0), dtype=torch.bfloat16) if start is None else start
    opt = numba_optim.torch.AdamW([param], **({} if state else {"lr": 0.1, "nesterov": True}))
    if state:
        opt.load_state_dict(state)
    for step in steps:
        param.grad = torch.tensor(values(20, "f4", step + 1), dtype=torch.bfloat16)
        opt.step()
    return opt, param


def torch_resume(steps, opt=None):
    """With packed state and averages. A new optimizer, unless one is given."""
    import torch

    import numba_optim.torch

    if opt is None:
        first, second = (torch.tensor(values(20, "f4", 0), requires_grad=True) for _ in range(2))
        groups = [{"params": [first]}, {"params": [second], "state_dtype": "packed"}]
        opt = numba_optim.torch.RAdam(groups, 0.1, average=0.5, max_grad_norm=1.0)
    for step in steps:
        for group in opt.param_groups:
            group["params"][0].grad = torch.tensor(values(20, "f4", step + 1))
        opt.step()
    return opt


def bowl(x):
    return (x * x).sum(), 2 * x


def write(folder):
    import torch

    by_element = {"lr_scale": np.array([1, 0.5, 2, 0]), "frozen": np.eye(3, 4, dtype=bool)}
    packed = {"max_abs": 0.9, "complex_moment": "modulus"}
    opt = make(by_element=by_element, packed=packed, nesterov=True, seed=5)
    train(opt, range(SAVED_AT))
    opt.save(folder / "AdamW.npz", extra=EXTRA)
    kept = {"pickle": pickle.dumps(opt, 4), "state_dict": opt.state_dict()}
    kept["load result"] = make().load(folder / "AdamW.npz")
    train(opt, range(SAVED_AT, RESUMED_TO))
    kept["resumed"] = {"params": opt.params, "state": opt.state_dict()["state"]}

    kept["scaler"] = scaler = LossScaler(64.0)
    scaler.step(Adam(np.zeros(1)), [np.inf])  # which leaves a round open
    kept["minimize"] = minimize(bowl, [1.0, 2.0], jac=True, maxiter=3, lr=0.5)
    kept["patch"] = Patch(np.s_[1:], [2.0])
    (folder / "AdamW.pickle").write_bytes(pickle.dumps(kept, 4))

    opt, param = torch_run(range(SAVED_AT))
    torch.save({"state": opt.state_dict(), "start": param}, folder / "torch.pt")
    kept = {"pickle": torch_resume(range(SAVED_AT)), "resumed": torch_resume(range(RESUMED_TO))}
    torch.save(kept, folder / "torch_pickle.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
