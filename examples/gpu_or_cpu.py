"""Fit a linear model on a GPU if there is one, and on the CPU otherwise."""

import numpy as np

from numba_optim import AdamW, available_targets, schedules

STEPS = 200
random = np.random.default_rng(0)
x = random.normal(size=(512, 32)).astype(np.float32)
truth = random.normal(size=(32, 8)).astype(np.float32)
y = x @ truth

# The weights stay a NumPy array. On a GPU the moments live on the device.
weights = np.zeros_like(truth)
lr = schedules.cosine(0.2, steps=STEPS)
opt = AdamW(weights, lr, weight_decay=0.0, target=("hip", "cuda", "cpu"))
for _ in range(STEPS):
    opt.step(x.T @ (x @ weights - y) / len(x))

error = np.abs(weights - truth).max()
print(f"ran on {opt.target}, of {available_targets()}; the largest error is {error:.1e}")
assert error < 1e-2
