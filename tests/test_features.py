"""Sparse rows, bounds and complex parameters."""

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from helpers import OPTIMIZERS, assert_close, assert_follows, bfloat16, bits, noise, snapshot, wide
from reference import Reference

from numba_optim import Adam, AdamW, SparseRows


@pytest.mark.portable
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_sparse_rows_with_master_weights_clipping_and_bounds(backend, optimizer):
    low = np.linspace(-2, 0, 30, dtype=np.float16)[:, None]
    options = {"lr": 0.1, "weight_decay": 0.1, "bounds": (low, 1.0)}
    start = noise((30, 20), "f2")
    reference = Reference(optimizer.__name__, start, **options)
    opt = backend.make(optimizer, start.copy(), max_grad_norm=2.0, **options)
    for step in range(7):
        indices = np.random.default_rng(step).integers(-30, -5, (2, 6))
        values, dense = noise((2, 6, 20), seed=step), np.zeros((30, 20))
        np.add.at(dense, indices, values)
        rows, norm = np.unique(indices), np.linalg.norm(dense)
        assert opt.step(SparseRows(*backend.put((indices, values)))).grad_norm == pytest.approx(
            norm, rel=1e-6
        )
        reference.step(dense[rows] * 2 / (norm + 1e-6), rows)
    assert_follows(opt.state["param"]["master"], opt.state["param"], reference, 5e-6)
    assert bits(np.asarray(opt.params)[25:]) == bits(start[25:])


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("c8", {"conjugate_grad": True}),
        (bfloat16, {"master_weights": False, "stochastic_rounding": True}),
    ],
)
def test_all_rows_are_the_same_as_dense(backend, dtype, options):
    sparse, dense = (backend.make(AdamW, noise((300, 33), dtype), **options) for _ in range(2))
    grad, order = noise((300, 33), dtype, 1), np.random.default_rng(0).permutation(300)
    sparse.step(SparseRows(*backend.put((order, grad[order]))))
    backend.step(dense, grad)
    assert snapshot(sparse) == snapshot(dense)


def test_no_rows_count_as_a_step_and_scalars_have_none(backend):
    opt = backend.make(AdamW, noise((3, 2)))
    opt.step(SparseRows([], np.zeros((0, 2))))
    assert (bits(opt.params), opt.state["param"]["step"]) == (bits(noise((3, 2))), 1)
    with pytest.raises(ValueError, match="0-d array has no rows"):
        backend.make(Adam, np.zeros(())).step(SparseRows([0], [1.0]))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    "bounds",
    [
        (-0.5, None),
        (None, 0.3),
        (np.linspace(-1, 0, 7), np.linspace(0, 1, 5)[:, None]),
        (-np.ones((5, 7)), np.inf),
    ],
    ids=["low", "high", "broadcast", "whole"],
)
def test_bounds(backend, optimizer, bounds):
    reference = Reference(optimizer.__name__, noise((5, 7)), lr=0.3, bounds=bounds)
    opt = backend.make(optimizer, noise((5, 7)), lr=0.3, bounds=bounds)
    for step in range(7):
        backend.step(opt, noise((5, 7), seed=step))
        reference.step(noise((5, 7), seed=step))
    assert_follows(opt.params, opt.state["param"], reference, 5e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_stored_values_satisfy_the_bounds_exactly(backend, dtype):
    low = noise(500, "f8") * 10.0 ** np.linspace(-9, 3, 500)
    high = low + np.abs(low) / 50 + 1e-7
    options = {"lr": 1e4, "betas": (0, 0), "master_weights": False, "stochastic_rounding": True}
    opt = backend.make(Adam, np.zeros(500, dtype), bounds=(low, high), **options)
    for sign in (1, -1):
        backend.step(opt, np.full(500, sign, dtype))
        stored = np.asarray(opt.params)
        assert ((low <= wide(stored)) & (wide(stored) <= high)).all()
        beyond = wide(np.nextafter(stored, np.array(-sign * np.inf, dtype)))
        assert ((beyond < low) | (high < beyond)).all()


def test_bounds_that_hold_no_stored_value():
    for bounds in ((1.0001, 1.0002), (1e6, None)):
        with pytest.raises(ValueError, match="hold no finite float16 value"):
            Adam(np.zeros(1, np.float16), bounds=bounds)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("dtype", "real"), [("c8", "f4"), ("c16", "f8")])
def test_a_complex_number_is_two_reals(backend, optimizer, dtype, real):
    opt = backend.make(optimizer, noise((9, 5), dtype), lr=0.1, max_grad_norm=3.0)
    twin = backend.make(optimizer, noise((9, 5), dtype).view(real), lr=0.1, max_grad_norm=3.0)
    for step in range(7):
        grad = noise((9, 5), real if step == 3 else dtype, step)
        backend.step(opt, grad)
        backend.step(twin, grad.astype(dtype).view(real))
    assert_close(np.asarray(opt.params).view(real), twin.params, 1e-6)
    for entry in ("exp_avg", "exp_avg_sq"):
        assert_close(
            np.asarray(opt.state["param"][entry]).view(real), twin.state["param"][entry], 1e-6
        )


def test_conjugate_grad_descends_autograds_gradients(backend):
    goal = noise(6, "c16")
    gradient = autograd.grad(lambda z: anp.sum(anp.abs(z - goal) ** 2))
    distances = {}
    for conjugate in (True, False):
        opt = backend.make(
            Adam, np.zeros(6, complex), lr=0.1, betas=(0.5, 0.999), conjugate_grad=conjugate
        )
        for _ in range(150):
            backend.step(opt, gradient(np.asarray(opt.params)))
        distances[conjugate] = np.abs(np.asarray(opt.params) - goal).max()
    assert distances[True] < 1e-3
    assert distances[False] > 1
