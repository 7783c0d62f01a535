"""A whole training loop inside `@njit`: fit a damped oscillation to noisy samples."""

import numba
import numpy as np

from numba_optim import Adam, schedules


@numba.njit
def fit(opt, theta, times, samples, steps):
    """Fit amplitude · exp(−damping · t) · cos(frequency · t), in place."""
    gradient = np.zeros(3)
    while opt.steps < steps:
        amplitude, damping, frequency = theta
        gradient[:] = 0
        for i, t in enumerate(times):
            envelope, wave = np.exp(-damping * t), np.cos(frequency * t)
            residual = amplitude * envelope * wave - samples[i]
            gradient[0] += residual * envelope * wave
            gradient[1] -= residual * amplitude * envelope * wave * t
            gradient[2] -= residual * amplitude * envelope * np.sin(frequency * t) * t
        opt.step(gradient)


truth, times = np.array([2.0, 0.4, 3.0]), np.linspace(0, 5, 200)
samples = truth[0] * np.exp(-truth[1] * times) * np.cos(truth[2] * times)
samples += np.random.default_rng(0).normal(0, 0.02, times.size)

theta = np.array([1.0, 1.0, 2.5])
opt = Adam(theta, schedules.linear(0.02, 0, steps=2000), bounds=(0, None), max_grad_norm=10.0)
fit(opt, theta, times, samples, 2000)
print("fitted", theta.round(3), "true", truth)
assert np.abs(theta - truth).max() < 0.02
