"""The runs behind tests/data/released_0.1, which commit 27b66b9 wrote by running this file.

Never write those files again: they stand for the ones that users have.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
from helpers import bfloat16

from numba_optim import (
    Adam,
    AdamW,
    CheckpointError,
    LossScaler,
    RAdam,
    SparseRows,
    StepResult,
    TransformersAdamW,
    minimize,
    schedules,
)

CLASSES = [Adam, AdamW, RAdam, TransformersAdamW]  # of that release
SAVED_AT, RESUMED_TO = 3, 8


def values(shape, dtype, seed):
    """Exact arithmetic only, so that every machine and NumPy release makes the same."""
    whole = (np.arange(np.prod(shape, dtype=int)) * 37 + seed * 11) % 64 - 31.5
    unit = 1 - 0.5j if np.dtype(dtype).kind == "c" else 1
    return (whole * unit / 32).astype(dtype).reshape(shape)


def arrays(seed=0):
    return {
        "w": values((3, 4), "f4", seed),
        "wide": values((2, 3), "f8", seed).T,
        "halves": [values(5, "f2", seed), values(20, bfloat16, seed)],
        "z": values(3, "c8", seed),
    }


def schedule():
    return schedules.warmup(schedules.cosine(0.1, 0.01, steps=9), steps=2)


def make(optimizer, seed=0, **options):
    """With the options that shape the state. The others must come from what is loaded."""
    groups = [
        {"params": ["w"], **options.pop("bounded", {})},
        {"params": ["halves/1"], "master_weights": False, "state_dtype": bfloat16},
    ]
    if optimizer.__name__ in ("Adam", "AdamW"):
        options["amsgrad"] = True
    return optimizer(arrays(seed), schedule(), groups=groups, stochastic_rounding=True, **options)


def train(opt, steps):
    for step in steps:
        opt.step({**arrays(step + 1), **({"z": None} if step == 1 else {})})


def write(folder):
    for optimizer in CLASSES:
        bounded = {"bounds": (np.array([-0.9, -0.5, -0.8, -1]), 0.75), "lr": 0.2, "lr_scale": 0.5}
        options = {"betas": (0.8, 0.9), "weight_decay": 0.1, "conjugate_grad": True, "seed": 5}
        opt = make(optimizer, bounded=bounded, max_grad_norm=3.0, **options)
        train(opt, range(SAVED_AT))
        opt.save(folder / f"{optimizer.__name__}.npz")
        kept = {"pickle": pickle.dumps(opt, 4), "state_dict": opt.state_dict()}
        train(opt, range(SAVED_AT, RESUMED_TO))
        kept["resumed"] = {"params": opt.params, "state": opt.state_dict()["state"]}
        (folder / f"{optimizer.__name__}.pickle").write_bytes(pickle.dumps(kept, 4))

    scaler = LossScaler(64.0, growth_interval=3)
    for gradient in (np.inf, 1.0, 1.0):  # the last result is still unread in the pickle
        scaler.step(Adam(np.zeros(1)), [gradient])
    others = {
        "scaler": pickle.loads(pickle.dumps(scaler, 4)),
        "scaler state": scaler.state_dict(),
        "schedules": [
            schedule(),
            schedules.linear(1, 0, steps=4),
            schedules.exponential(1, 0.25, steps=2),
            schedules.piecewise([1, 4], [3, 2, 1]),
            schedules.warmup(2, steps=4),
        ],
        "minimize": minimize(lambda x: (x @ x, 2 * x), [1.0, 2.0], jac=True, maxiter=3, lr=0.5),
        "step result": StepResult(True, 2.0),
        "rows": SparseRows([1], [2.0]),
        "error": CheckpointError("damaged"),
    }
    (folder / "others.pickle").write_bytes(pickle.dumps(others, 4))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
