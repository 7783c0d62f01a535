"""float16 training with loss scaling, stopped half-way and resumed from a checkpoint."""

import json
import tempfile
from pathlib import Path

import numpy as np

from numba_optim import AdamW, LossScaler, schedules

STEPS = 400
truth = np.random.default_rng(0).normal(size=(16, 4))


def start():
    weights = np.zeros(truth.shape, np.float16)  # the optimizer keeps a float32 master copy
    opt = AdamW(weights, schedules.cosine(0.1, steps=STEPS), weight_decay=0.0, max_grad_norm=10.0)
    return opt, LossScaler(init_scale=2.0**24, growth_interval=50)


def train(opt, scaler, batches):
    for number in batches:
        x = np.random.default_rng(number).normal(size=(32, 16)).astype(np.float16)
        residual = x @ opt.params - (x @ truth).astype(np.float16)
        with np.errstate(over="ignore", invalid="ignore"):  # the scaler deals with overflow
            scaled = (residual.astype(np.float32) * scaler.scale / len(x)).astype(np.float16)
            scaler.step(opt, x.T @ scaled)


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    opt, scaler = start()
    train(opt, scaler, range(STEPS // 2))
    opt.save(folder / "run.npz")
    (folder / "scaler.json").write_text(json.dumps(scaler.state_dict()))

    opt, scaler = start()  # as a new process would
    opt.load(folder / "run.npz")
    scaler.load_state_dict(json.loads((folder / "scaler.json").read_text()))
    train(opt, scaler, range(STEPS // 2, STEPS))

unbroken, its_scaler = start()
train(unbroken, its_scaler, range(STEPS))
error = np.abs(opt.params - truth).max()
print(f"{STEPS - opt.steps} steps overflowed; scale {scaler.scale:g}; largest error {error:.1e}")
assert opt.params.tobytes() == unbroken.params.tobytes(), "resuming must change no bit"
assert opt.steps < STEPS
assert error < 1e-2
