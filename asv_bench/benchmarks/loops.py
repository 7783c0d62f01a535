"""What real loops do, each beside a plain step of the same size. All of it is serial AdamW."""

import functools
import importlib
import importlib.util
import itertools
import os
from unittest import mock

import numpy as np

from numba_optim import AdamW, SparseRows, functional, schedules

from .common import random_array

MANY = [1000] * 200


def serial():
    return mock.patch.dict(os.environ, NUMBA_OPTIM_THREADING="serial")


def stepper(params, gradients, **options):
    """A function that takes one step, with each of the gradients in turn."""
    with serial():
        opt = AdamW(params, **options)
    step, supply = opt.step, itertools.cycle(gradients)
    return lambda: step(next(supply))


def arrays(shapes, seed=0):
    made = [random_array(shape, seed=seed) for shape in shapes]
    return made if len(made) > 1 else made[0]


def plain(*shapes, **options):
    return stepper(arrays(shapes), [arrays(shapes, 1), arrays(shapes, 2)], **options)


def many(change, patterns=2):
    sets = [arrays(MANY, 1), arrays(MANY, 2)]
    return stepper(arrays(MANY), [change(sets[k % 2], k) for k in range(patterns)])


def half_none(grads, seed):
    chosen = np.random.default_rng(seed).permutation(len(grads)) % 2
    return [grad if keep else None for grad, keep in zip(grads, chosen, strict=True)]


def foreign(package, function):
    if not importlib.util.find_spec(package.partition(".")[0]):
        raise NotImplementedError  # how a benchmark asks asv to skip it
    convert = getattr(importlib.import_module(package), function)
    return many(lambda grads, _: list(map(convert, grads)))


def setting(name):
    with serial():
        opt = AdamW(arrays([100]))
    grads = itertools.cycle([arrays([100], 1), arrays([100], 2)])
    values = itertools.cycle([1e-3, 2e-3] if name == "lr" else [(0.9, 0.999), (0.85, 0.999)])

    def set_lr():
        opt.lr = next(values)
        opt.step(next(grads))

    def set_betas():
        opt.param_groups[0]["betas"] = next(values)
        opt.step(next(grads))

    return set_lr if name == "lr" else set_betas


def scalars(as_arrays):
    grads = [0.1, np.float32(0.2), np.float64(0.3), -0.4, np.float32(0.5)]
    grads = [np.array(grad, np.float32) for grad in grads] if as_arrays else grads
    return stepper([np.ones((), np.float32) for _ in grads], [grads, grads[::-1]])


def own_buffers(size):
    p, m, v = arrays([size]), np.zeros(size, np.float32), np.zeros(size, np.float32)
    grads, count = itertools.cycle([arrays([size], 1), arrays([size], 2)]), itertools.count(1)
    with serial():
        functional.adamw_step(p, next(grads), m, v, next(count))
    return lambda: functional.adamw_step(p, next(grads), m, v, next(count))


def sparse(table, rows, columns, repeats=False):
    random, values = np.random.default_rng(0), random_array((rows, columns), seed=1)
    batches = [random.choice(table, rows, replace=repeats) for _ in range(8)]
    return stepper(random_array((table, columns)), [SparseRows(b, values) for b in batches])


def one_sparse(grads, _):
    return [SparseRows(np.arange(0, 1000, 50), grads[0][:20]), *grads[1:]]


# Each row: what makes the step, and what makes the plain step that it is compared with.
LOOPS = {
    "200 arrays, another half None at each step": (
        lambda: many(half_none, 16),
        lambda: plain(*MANY),
    ),
    "200 arrays, JAX gradients": (lambda: foreign("jax.numpy", "asarray"), lambda: plain(*MANY)),
    "200 arrays, torch gradients": (lambda: foreign("torch", "from_numpy"), lambda: plain(*MANY)),
    "200 arrays, one gradient sparse": (lambda: many(one_sparse), lambda: plain(*MANY)),
    "200 arrays, one gradient a list": (
        lambda: many(lambda grads, _: [grads[0].tolist(), *grads[1:]]),
        lambda: plain(*MANY),
    ),
    "100 elements, warm-up and cosine": (
        lambda: plain(
            100, lr=schedules.warmup(schedules.cosine(1e-3, 1e-4, steps=10**9), steps=99)
        ),
        lambda: plain(100),
    ),
    "100 elements, a function as lr": (lambda: plain(100, lr=lambda n: 1e-3), lambda: plain(100)),
    "100 elements, setting lr": (lambda: setting("lr"), lambda: plain(100)),
    "100 elements, setting betas": (lambda: setting("betas"), lambda: plain(100)),
    "five 0-d parameters, floats as gradients": (lambda: scalars(False), lambda: scalars(True)),
    "functional, 100 elements": (lambda: own_buffers(100), lambda: plain(100)),
    "functional, 40,000 elements": (lambda: own_buffers(40_000), lambda: plain(40_000)),
    "32 sparse rows of 64": (lambda: sparse(10**4, 32, 64), lambda: plain(2048)),
    "50,000 sparse rows of 5": (lambda: sparse(200_000, 50_000, 5), lambda: plain(10**6)),
    "50,000 sparse rows of 5, with repeats": (
        lambda: sparse(200_000, 50_000, 5, repeats=True),
        lambda: plain(10**6),
    ),
    "a transposed 1000 x 1000 gradient": (
        lambda: stepper(arrays([(1000, 1000)]), [arrays([(1000, 1000)], k).T for k in (1, 2)]),
        lambda: plain(10**6),
    ),
    "a (333,333, 3) view of four columns": (
        lambda: stepper(arrays([(333_333, 4)])[:, :3], [arrays([(333_333, 3)], k) for k in (1, 2)]),
        lambda: plain(10**6),
    ),
    "(200,000, 5), bounds for each column": (
        lambda: plain((200_000, 5), bounds=(-np.arange(1.0, 6), np.arange(1.0, 6))),
        lambda: plain(10**6),
    ),
}


@functools.lru_cache(maxsize=1)
def ready(name):
    step = LOOPS[name][0]()
    for _ in range(20):
        step()
    return step


class Loops:
    params, param_names, timeout = (tuple(LOOPS),), ("loop",), 180

    def setup(self, name):
        self.step = ready(name)

    def time_20_steps(self, name):
        for _ in range(20):
            self.step()
