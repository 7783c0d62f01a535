"""Variational inference with autograd, for a linear regression whose posterior is known."""

import autograd
import autograd.numpy as anp
import numpy as np

from numba_optim import Adam, schedules

STEPS, NOISE = 1500, 0.5
random = np.random.default_rng(0)
x = random.normal(size=(40, 3)) @ np.triu(np.ones((3, 3)))  # correlated inputs
y = x @ [1.0, -2.0, 0.5] + NOISE * random.normal(size=40)


def cholesky_factor(q):
    return anp.tril(q["lower"], -1) + anp.diag(anp.exp(q["log_diagonal"]))


def elbo(q, draws):
    """Up to a constant, for a Gaussian q and a standard normal prior."""
    weights = q["mean"] + anp.dot(draws, cholesky_factor(q).T)
    misfit = anp.sum((anp.dot(weights, x.T) - y) ** 2, axis=1) / NOISE**2
    return -anp.mean(misfit + anp.sum(weights**2, axis=1)) / 2 + anp.sum(q["log_diagonal"])


q = {"mean": np.zeros(3), "lower": np.zeros((3, 3)), "log_diagonal": np.full(3, -2.0)}
opt = Adam(q, lr=schedules.cosine(0.05, steps=STEPS), betas=(0.9, 0.99), maximize=True)
gradient = autograd.grad(elbo)
for _ in range(STEPS):
    opt.step(gradient(q, random.normal(size=(64, 3))))

covariance = np.linalg.inv(x.T @ x / NOISE**2 + np.eye(3))
mean = covariance @ x.T @ y / NOISE**2
fitted = cholesky_factor(q) @ cholesky_factor(q).T
print("mean      ", q["mean"].round(3), "exact", mean.round(3))
print(
    "deviations", (np.diag(fitted) ** 0.5).round(3), "exact", (np.diag(covariance) ** 0.5).round(3)
)
assert np.abs(q["mean"] - mean).max() < 0.01
assert np.abs(fitted - covariance).max() < 0.05 * covariance.max()
