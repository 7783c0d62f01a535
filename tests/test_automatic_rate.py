"""`lr="auto"`."""

import sys

import numpy as np
import pytest
import scipy.optimize
from helpers import OPTIMIZERS, ROOT, assert_close, bits, noise
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import rosen, rosen_der

from numba_optim import Adam, minimize

sys.path.append(str(ROOT / "asv_bench"))
from compare_deconvolution import make_loss
from fit_problems import TUNING


def bowl(x, goal=3.0, unit=1.0):
    return np.sum(abs(x / unit - goal) ** 2), 2 * (x / unit - goal) / unit


@pytest.mark.parametrize("name", ["saturation", "two lifetimes", "a narrow line", "damped ratio"])
def test_fits_end_where_levenberg_marquardt_does(name):
    fit = next(fit for fit in TUNING if fit.name == name)
    result = minimize(fit.loss, np.array(fit.far, float), jac=True, lr="auto")
    assert (result.success, result.nit < 3000) == (True, True)
    np.testing.assert_allclose(result.x, fit.levenberg_marquardt(fit.truth).x, rtol=1e-3)
    assert bits([result.x, result.fun]) == bits([result.best_x, result.best_fun])
    assert result.fun <= result.history["fun"].min()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_steps_are_the_optimizers_own(optimizer, monkeypatch):
    steps, seen, step = [], [], optimizer.step

    def spy(self, grads):
        result = step(self, grads)
        steps.append((self.params.tobytes(), self.lr))
        return result

    monkeypatch.setattr(optimizer, "step", spy)
    options = {"optimizer": optimizer, "lr": "auto", "callback": seen.append}
    result = minimize(rosen, [-1.2, 1.0], jac=rosen_der, **options)
    assert result.success
    assert_close(result.x, [1, 1], 1e-6)
    assert result.optimizer.steps == result.nit == len(steps)
    assert result.history["lr"].tolist() == [lr for _, lr in steps]
    assert {x.tobytes() for x in seen} <= {x for x, _ in steps}


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.sampled_from([3, 100]), st.sampled_from([0.0, 1.0]))
def test_units_do_not_matter(seed, size, start):
    random = np.random.default_rng(seed)
    units, scale = 10 ** random.uniform(-7, 5, size), 10 ** random.uniform(-20, 20)

    def both(x):
        loss, gradient = bowl(x, unit=units)
        return scale * (1 + loss), scale * gradient

    result = minimize(both, start * units, jac=True, lr="auto")
    assert result.success
    assert_close(result.x / units, np.full(size, 3), 1e-3)


@pytest.mark.parametrize("size", [2, 100])
def test_a_tree_with_bounds_frozen_and_complex_elements(size):
    def both(x):
        parts = {
            "tiny": bowl(x["tiny"], unit=1e-7),
            "huge": bowl(x["huge"], unit=1e5),
            "z": bowl(x["z"], 3 + 4j),
        }
        return sum(loss for loss, _ in parts.values()), {k: g for k, (_, g) in parts.items()}

    x0 = {"tiny": [1e-7, 1e-7], "huge": 1e5, "z": np.zeros(size, complex)}
    limits = {"frozen": {"tiny": [True, False]}, "bounds": {"huge": (None, 2e5)}}
    result = minimize(both, x0, jac=True, lr="auto", **limits)
    assert (result.success, result.x["tiny"][0], result.x["huge"]) == (True, 1e-7, 2e5)
    assert_close([result.x["tiny"][1] / 1e-7, *result.x["z"]], [3, *[3 + 4j] * size], 1e-3)


@pytest.mark.parametrize("size", [2, 100])
@pytest.mark.parametrize(
    "given", [{"lr_scale": 1e-9}, {"lr_scale": 1e9}, {"betas": (0.8, 0.99)}, {"eps": 1e-12}]
)
def test_given_options_are_respected(size, given):
    goal = 3 + noise(size, float)
    result = minimize(bowl, np.zeros(size), (goal,), jac=True, lr="auto", **given)
    assert result.success
    assert_close(result.x, goal, 1e-5)
    assert given.items() <= result.optimizer.param_groups[0].items()


def test_it_backs_away_from_a_loss_that_is_not_finite():
    losses = []

    def both(x):
        losses.append(np.sum(x - 1e-3 * np.log(x)) if (x > 0).all() else np.nan)
        return losses[-1], 1 - 1e-3 / x

    result = minimize(both, [5.0, 2.0], jac=True, lr="auto")
    assert (result.success, np.isnan(losses).any()) == (True, True)
    assert_close(result.x, [1e-3, 1e-3], 1e-4)
    assert np.isfinite(result.history["fun"]).all()


def test_an_automatic_run_goes_on_automatically():
    part = minimize(rosen, [-1.2, 1.0], jac=rosen_der, lr="auto", maxiter=50)
    rest = minimize(rosen, part.x, jac=rosen_der, optimizer=part.optimizer)
    assert (part.success, rest.success, len(rest.history["lr"])) == (False, True, 50 + rest.nit)
    assert_close(rest.x, [1, 1], 1e-6)
    with pytest.raises(TypeError, match="lr cannot be passed"):
        minimize(rosen, part.x, jac=rosen_der, optimizer=Adam(part.x), lr="auto")


def test_a_deconvolution_beats_fixed_rates_and_equals_lbfgsb():
    loss, start = make_loss(48), np.zeros((48, 48))

    def flat(x):
        value, gradient = loss(x.reshape(start.shape))
        return value, gradient.ravel()

    bounds = scipy.optimize.Bounds(0, np.inf)
    peer = scipy.optimize.minimize(flat, start.ravel(), jac=True, bounds=bounds, tol=1e-12)
    result = minimize(loss, start, jac=True, lr="auto", bounds=(0, None))
    assert result.success
    assert result.fun == pytest.approx(peer.fun, rel=1e-5)
    steps = int(np.argmax(result.history["fun"] <= 1.01 * peer.fun))
    for lr in (0.03, 0.1, 0.3, 1.0, 3.0):
        fixed = minimize(loss, start, jac=True, lr=lr, bounds=(0, None), maxiter=steps // 2)
        assert fixed.best_fun > 1.01 * peer.fun
