"""Factorise a matrix of ratings. Each step touches only the rows in its batch."""

import numpy as np

from numba_optim import Adam, SparseRows, schedules

USERS, ITEMS, RANK, STEPS = 2000, 500, 4, 1500
random = np.random.default_rng(0)
tastes, traits = random.normal(size=(USERS, RANK)), random.normal(size=(ITEMS, RANK))


def ratings(count):
    users, items = random.integers(USERS, size=count), random.integers(ITEMS, size=count)
    return users, items, np.sum(tastes[users] * traits[items], axis=1)


# Most rows of the first table belong to users who never appear, and cost no time.
tables = {"users": np.zeros((100 * USERS, RANK)), "items": random.normal(0, 0.1, (ITEMS, RANK))}
opt = Adam(tables, lr=schedules.cosine(0.05, steps=STEPS))
for _ in range(STEPS):
    users, items, observed = ratings(512)
    u, v = tables["users"][users], tables["items"][items]
    residual = (np.sum(u * v, axis=1) - observed)[:, None]
    opt.step({"users": SparseRows(users, residual * v), "items": SparseRows(items, residual * u)})

users, items, observed = ratings(5000)
error = np.std(np.sum(tables["users"][users] * tables["items"][items], axis=1) - observed)
print(f"the error on fresh ratings is {error:.1e}, against a spread of {observed.std():.2f}")
assert error < 0.02
assert not tables["users"][USERS:].any()
