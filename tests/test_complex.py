"""Complex parameters."""

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from helpers import OPTIMIZERS, after, assert_close, noise

from numba_optim import Adam, AdamW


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


def test_the_modulus_moment_ignores_the_phase(backend):
    turn = np.exp(0.7j)
    plain, turned = (
        backend.make(Adam, noise(9, "c16") * t, 0.1, complex_moment="modulus") for t in (1, turn)
    )
    for step in range(3):
        backend.step(plain, noise(9, "c16", step))
        backend.step(turned, noise(9, "c16", step) * turn)
    assert_close(turned.params, np.asarray(plain.params) * turn, 1e-12)


@pytest.mark.peers
@pytest.mark.parametrize("optimizer", [Adam, AdamW])
def test_the_modulus_moment_is_optaxs(optimizer):
    import optax

    peer = optax.adamw(0.1, weight_decay=1e-2 * (optimizer is AdamW))
    opt, theirs = optimizer(noise(50, "c8"), 0.1, complex_moment="modulus"), noise(50, "c8")
    state = peer.init(theirs)
    for step in range(8):
        opt.step(noise(50, "c8", step))
        updates, state = peer.update(noise(50, "c8", step), state, theirs)
        theirs = optax.apply_updates(theirs, updates)
    assert_close(opt.params, theirs, 1e-5)


def test_complex_square(backend):
    assert_close(after(backend, Adam, np.array(0j), [3 + 4j], lr=1), -1 - 1j, 1e-7)
