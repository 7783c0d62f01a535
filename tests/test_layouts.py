"""Views, transposes and other ways for an array to lie in memory."""

import os

import numpy as np
import pytest
from helpers import after, assert_close, bfloat16, bits, noise, snapshot, wide

from numba_optim import Adam, AdamW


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


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c16"])
@pytest.mark.parametrize(
    ("shape", "lay_out"),
    [
        ((67, 2500), lambda a: a.T.copy().T),
        ((3000, 70), lambda a: a.T.copy().T),
        ((5, 21, 60), lambda a: a.transpose(1, 2, 0).copy().transpose(2, 0, 1)),
        ((3000, 3), lambda a: np.pad(a, [(0, 0), (0, 1)])[:, :3]),
        ((700, 3, 3), lambda a: np.pad(a, [(0, 0), (0, 1), (0, 1)])[:, :3, :3]),
        ((20_000,), lambda a: a.repeat(2)[::2]),
        ((50, 300), lambda a: np.pad(a, 1)[1:-1, 1:-1]),
    ],
)
def test_layouts_that_span_many_tiles(shape, lay_out, dtype, monkeypatch):
    monkeypatch.setenv("NUMBA_OPTIM_THREADING", "parallel")
    start, grad = noise(shape, dtype), noise(shape, dtype, 1)
    options = {} if dtype == "c16" else {"bounds": (-np.linspace(0.5, 1, shape[-1]), None)}
    options.update(master_weights=False, stochastic_rounding=True, max_grad_norm=1e9)
    outcomes = []
    for param, given in (
        (start.copy(), grad),
        (lay_out(start), grad),
        (start.copy(), lay_out(grad)),
    ):
        opt = AdamW(param, lr=0.1, **options)
        assert opt.step(given).grad_norm == pytest.approx(np.linalg.norm(grad.astype(complex)))
        outcomes.append(snapshot(opt))
    assert outcomes[0] == outcomes[1] == outcomes[2] != bits(start)


@pytest.mark.portable
@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [("f4", None), (">f8", None), ("f2", None), ("c8", None), ("f4", "packed")],
)
def test_every_length_of_a_ragged_end(dtype, state_dtype):
    start, grad, options = noise(70, dtype), noise(70, dtype, 1), {"state_dtype": state_dtype}
    whole = AdamW(start.copy(), lr=0.1, **options)
    for _ in range(2):
        whole.step(grad)
    assert (whole.params != start).all()
    for length in range(70):
        memory = start.copy()
        opt = AdamW(memory[:length], lr=0.1, **options)
        for _ in range(2):
            opt.step(grad[:length])
        assert memory.tolist() == [*whole.params[:length].tolist(), *start[length:].tolist()]


if os.environ.get("NUMBA_OPTIM_TEST_HUGE"):  # it needs 13 GB

    def test_32_bit_sizes():
        p = np.zeros(2**31 + 5, bfloat16)
        opt = Adam(p, lr=1, master_weights=False, state_dtype=bfloat16, stochastic_rounding=True)
        opt.step(np.broadcast_to(np.ones((), bfloat16), p.shape))
        assert_close(p[[0, 2**31 - 1, -1]], [-1] * 3, 1e-2)
        opt.step(p)
        assert (wide(p[[0, 2**31 - 1, -1]]) > -0.99).all()
