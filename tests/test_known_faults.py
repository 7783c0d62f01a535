"""Faults that other implementations of Adam have had."""

import os

import numpy as np
import pytest
from helpers import assert_close, bfloat16, bits, noise, snapshot, wide

from numba_optim import Adam, AdamW, RAdam, SparseRows, TransformersAdamW


def after(backend, optimizer, start, grads, **options):
    opt = backend.make(optimizer, start, **options)
    for grad in grads:
        backend.step(opt, grad)
    return np.asarray(opt.params)


def test_layouts_differ(backend):
    grad = np.asfortranarray([[1.0, 1, 1], [-1, -1, -1]])
    assert_close(after(backend, Adam, np.zeros((2, 3)), [grad], lr=1), [[-1] * 3, [1] * 3], 1e-7)


def test_strided_parameter(backend):
    base = np.zeros(6)
    opt = backend.make(Adam, base[::2], lr=1)
    backend.step(opt, np.ones(3))
    if backend.on_device:
        base = opt.params.surroundings()[:48].view(float)
    assert_close(base, [-1, 0, -1, 0, -1, 0], 1e-7)


def test_empty_neighbour(backend):
    sizes = [1, 1, 0, 1, 0]
    opt = backend.make(Adam, [np.zeros(size) for size in sizes])
    backend.step(opt, [np.ones(size) for size in sizes])
    assert_close(np.concatenate(opt.params), [-1e-3] * 3, 1e-7)


def test_zero_dimensions(backend):
    assert_close(after(backend, Adam, np.array(1.0), [1.0], lr=0.1), 0.9, 1e-7)


def test_shared_counter(backend):
    opt = backend.make(Adam, {"a": np.zeros(1), "b": np.zeros(1)})
    for step in range(5):
        backend.step(opt, {"a": np.ones(1), "b": np.ones(1) if step == 4 else None})
    assert (opt.state["a"]["step"], opt.state["b"]["step"]) == (5, 1)
    assert_close(opt.params["b"], [-1e-3], 1e-7)


@pytest.mark.parametrize("count", [2**24, 2**31 - 1, 2**53])
def test_counter_saturates(backend, count):
    opt = backend.make(RAdam, np.zeros(1, np.float32), lr=1.0)
    saved = opt.state_dict()
    saved["steps"] = saved["state"]["param"]["step"] = count
    opt.load_state_dict(saved)
    backend.step(opt, np.ones(1, np.float32))
    assert opt.steps == opt.state["param"]["step"] == count + 1
    assert_close(opt.params, [-0.1 / 0.001**0.5], 1e-5)


@pytest.mark.parametrize(
    ("optimizer", "start", "grads", "options", "expected"),
    [
        (Adam, 0, [1e-8], {"lr": 1}, -0.5),
        (Adam, 0, [1e-8], {"lr": 1, "eps_placement": "raw"}, -0.0306534),
        (AdamW, 1, [1], {"lr": 0.1, "weight_decay": 0.5}, 0.85),
        (TransformersAdamW, 1, [1], {"lr": 0.1, "weight_decay": 0.5}, 0.855),
        (RAdam, 0, [1] * 6, {"lr": 1}, -5.025821),
        (RAdam, 0, [1e-3], {"betas": (0.9, 0.99999)}, -1e-6),
        (Adam, 0, [1, 0], {"lr": 1, "amsgrad": True}, -1.669723),
        (Adam, 0, [1], {"betas": (0, 0.99)}, -1e-3),
        (Adam, 1, [1], {"lr": 0}, 1),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_known_values(backend, optimizer, start, grads, options, expected, dtype):
    grads = [np.array([grad], dtype) for grad in grads]
    assert_close(
        after(backend, optimizer, np.array([start], dtype), grads, **options), [expected], 2e-6
    )


def test_radam_threshold_with_beta2_next_to_one(backend):
    # ρ is just below t, so the fifth step is still momentum alone.
    found = after(backend, RAdam, np.zeros(1), [np.ones(1)] * 5, lr=1, betas=(0.9, 1 - 1e-7))
    assert_close(found, [-5], 1e-12)


def test_beta_of_one():
    with pytest.raises(ValueError, match="betas"):
        Adam(np.zeros(1), betas=(1, 0.99))


def test_float16_underflow(backend):
    found = after(backend, Adam, np.ones(2, np.float16), [np.float16([0, 1e-4])])
    assert bits(found) == bits(np.float16([1, 0.999]))


def test_updates_round_away(backend):
    found = after(backend, Adam, np.ones(1, bfloat16), [np.ones(1, bfloat16)] * 100)
    assert_close(found, [0.9], 4e-3)


@pytest.mark.parametrize("master", [True, False])
def test_a_bound_rounds_outward(backend, master):
    options = {"lr": 1, "master_weights": master}
    low = after(backend, Adam, np.float16([0.5]), [np.float16([1])], bounds=(1e-8, None), **options)
    half = np.array([0.5], bfloat16)
    high = after(backend, Adam, half, [-half], bounds=(None, 0.999), **options)
    assert 1e-8 <= wide(low) < 1e-7
    assert 0.99 < wide(high) <= 0.999


def test_complex_square(backend):
    assert_close(after(backend, Adam, np.array(0j), [3 + 4j], lr=1), -1 - 1j, 1e-7)


def test_repeated_sparse_rows(backend):
    opt = backend.make(Adam, np.zeros(3))
    opt.step(SparseRows([0, 0], [1, 2]))
    assert_close(opt.state["param"]["exp_avg"], [0.3, 0, 0], 1e-12)
    assert_close(opt.state["param"]["exp_avg_sq"], [0.009, 0, 0], 1e-12)
    assert not np.asarray(opt.params)[1:].any()


def test_skip_advances_a_schedule(backend):
    opt = backend.make(Adam, [noise(3), noise(3)], lr=lambda n: 1 / (n + 1), skip_nonfinite=True)
    backend.step(opt, [noise(3), noise(3)])
    before = snapshot(opt)
    assert backend.step(opt, [noise(3), np.float32([0, 0, np.inf])]).skipped
    assert snapshot(opt) == before
    assert opt.lr == 0.5


def test_load_narrows_or_aliases(backend):
    a, b = (backend.make(Adam, np.ones(2, np.float16)) for _ in range(2))
    a.state["param"]["exp_avg_sq"] = 1e-10
    saved = a.state_dict()
    expected = bits(saved)
    b.load_state_dict(saved)
    backend.step(a, np.ones(2, np.float16))
    assert bits(saved) == expected
    saved["state"]["param"]["exp_avg_sq"][:] = 7
    assert bits(b.state_dict()) == expected
    assert np.asarray(b.state["param"]["exp_avg_sq"])[0] == np.float32(1e-10)


if os.environ.get("NUMBA_OPTIM_TEST_HUGE"):  # it needs 13 GB

    def test_32_bit_sizes():
        p = np.zeros(2**31 + 5, bfloat16)
        opt = Adam(p, lr=1, master_weights=False, state_dtype=bfloat16, stochastic_rounding=True)
        opt.step(np.broadcast_to(np.ones((), bfloat16), p.shape))
        assert_close(p[[0, 2**31 - 1, -1]], [-1] * 3, 1e-2)
        opt.step(p)
        assert (wide(p[[0, 2**31 - 1, -1]]) > -0.99).all()
