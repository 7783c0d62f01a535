"""Rates, freezing and limits for each element, options by name, and patches."""

import pickle

import numpy as np
import pytest
import scipy.optimize
from helpers import OPTIMIZERS, assert_close, assert_follows, bfloat16, bits, noise, snapshot, wide
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from reference import Reference
from test_cpu import calls

from numba_optim import Adam, AdamW, Patch, SparseRows

SHAPE = (6, 21)
RATES, FROZEN = np.linspace(0, 2, 21), noise(SHAPE) > 0.5


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_rates_and_freezing_follow_the_reference(backend, optimizer):
    options = {"lr": 0.3, "weight_decay": 0.3, "lr_scale": RATES, "frozen": FROZEN}
    reference = Reference(optimizer.__name__, noise(SHAPE), **options)
    opt = backend.make(optimizer, noise(SHAPE), max_grad_norm=1e9, **options)
    for step in range(7):
        grad = np.where(FROZEN, np.float32(np.nan), noise(SHAPE, seed=step))
        assert backend.step(opt, grad).grad_norm == pytest.approx(np.linalg.norm(grad[~FROZEN]))
        reference.step(grad)
    assert_follows(opt.params, opt.state["param"], reference, 5e-6)
    assert bits(np.asarray(opt.params)[FROZEN]) == bits(noise(SHAPE)[FROZEN])


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("c8", {"amsgrad": True, "max_abs": 0.1, "lr_scale": RATES}),
        ("f2", {"bounds": (5, None)}),
        (bfloat16, {"master_weights": False, "state_dtype": bfloat16, "stochastic_rounding": True}),
    ],
)
def test_frozen_elements_keep_every_bit(dtype, options):
    opt = AdamW(noise(SHAPE, dtype), 0.1, skip_nonfinite=True, **options)
    opt.step(noise(SHAPE, dtype, 1))
    opt.param_groups[0]["frozen"] = FROZEN

    def held(where):
        return bits(
            [opt.params[where], *(v[where] for k, v in opt.state["param"].items() if k != "step")]
        )

    frozen, free = held(FROZEN), held(~FROZEN)
    assert not opt.step(np.where(FROZEN, np.inf, noise(SHAPE, seed=2))).skipped
    assert (held(FROZEN) == frozen, held(~FROZEN) == free) == (True, False)


def test_array_options_are_edited_scaled_and_saved(tmp_path):
    opt = Adam(np.zeros(2), lr=1.0, betas=(0, 0))
    for scale in (0.5, 0.25, [1.0, 2.0], 1.0, np.array([0.0, 1.0])):
        opt.param_groups[0]["lr_scale"] = scale
        opt.step([1.0, 1.0])
    opt.scale_lr(2)
    opt.param_groups[0].update(frozen=[True, False], max_abs=[9.0, 6.0])
    opt.save(tmp_path / "file")
    loaded = Adam(np.zeros(2))
    loaded.load(tmp_path / "file")
    for each in (pickle.loads(pickle.dumps(opt)), loaded, opt):
        each.step([1.0, 1.0])
        assert_close(each.params, [-2.75, -6], 1e-7)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lr_scale": np.ones(4)}, ValueError, r"lr_scale of shape \(4,\) cannot broadcast"),
        ({"lr_scale": [1, -1, 1]}, ValueError, "at least 0"),
        ({"frozen": [0, 1, 2]}, TypeError, "True and False"),
        ({"max_abs": 0}, ValueError, "positive"),
        ({"max_abs": 1, "bounds": (2, 3)}, ValueError, "both its bounds and its max_abs"),
        ({"complex_moment": "abs"}, ValueError, "'parts' or 'modulus'"),
        ({"lr": {"v*": 1}}, ValueError, r"lr names 'v\*', which matches no parameter"),
        ({"lr": {"w": 1}, "groups": []}, ValueError, "combined with groups"),
        ({"lr": {"w": 1}, "max_group_norm": 1}, ValueError, "combined with max_group_norm"),
        ({"max_grad_norm": {"w": 1}}, TypeError, "real number"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        Adam({"w": np.zeros(3)}, **options)


def test_options_by_name_make_one_group_for_each_combination():
    params = {part: {"w": np.zeros(1), "b": np.zeros(1)} for part in ("body", "neck", "head")}
    opt = AdamW(
        params,
        lr_scale={"body/*": 0.5, "neck/*": 0.5, "*/w": 0.5, "head/w": 2},
        weight_decay={"[bn]*/b": 0},
    )
    assert [(g["params"], g["lr_scale"], g["weight_decay"]) for g in opt.param_groups] == [
        (["head/b"], 1, 1e-2),
        (["body/w", "neck/w"], 0.5, 1e-2),
        (["body/b", "neck/b"], 0.5, 0),
        (["head/w"], 2, 1e-2),
    ]


@pytest.mark.parametrize("pattern", ["layers/{}/*", "*/{}/w"])
def test_a_pattern_for_each_layer_takes_linear_time(pattern):
    def work(count):
        params = {"layers": [{"w": np.zeros(1)} for _ in range(count)]}
        return calls(
            lambda: Adam(params, groups=[{"params": [pattern.format(k)]} for k in range(count)])
        )

    few = work(100)  # first, or its patterns would already be compiled
    assert work(1000) < 12 * few


def test_an_optimizer_takes_scipys_bounds():
    opt = Adam(np.zeros((2, 2)), 9, bounds=scipy.optimize.Bounds(-1, [2, 3]))
    opt.step([[-1, -1], [1, 1]])
    assert opt.params.tolist() == [[2, 3], [-1, -1]]


@pytest.mark.parametrize("dtype", ["c8", "c16", "f2"])
def test_stored_values_satisfy_max_abs(backend, dtype):
    start = noise(3000, dtype) * np.dtype(dtype).type(
        1 if dtype == "f2" else 1e25 ** (np.arange(3000) % 2)
    )
    opt, free = (backend.make(Adam, start.copy(), 0.1, max_abs=most) for most in (0.7, None))
    for each in (opt, free):
        backend.step(each, noise(3000, dtype, 1))
    stored, unlimited = np.asarray(opt.params), wide(free.params)
    assert np.abs(wide(stored)).max() <= 0.7
    assert wide(np.abs(stored)).max() <= 0.7
    assert_close(
        stored, unlimited / np.maximum(np.abs(unlimited) / 0.7, 1), 1e-3 if dtype == "f2" else 1e-6
    )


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


@given(
    data=st.data(),
    shape=st.sampled_from([(), (9,), (5, 70), (4, 3, 5)]),
    order=st.sampled_from("CF"),
)
def test_any_patch_follows_the_reference(backend, data, shape, order):
    reference = Reference("AdamW", noise(shape), 0.1)
    opt = backend.make(AdamW, noise(shape).copy(order), 0.1)
    for step in range(3):
        index = data.draw(basic_indices(shape, allow_newaxis=True))
        values = noise(np.shape(reference.p[index]), seed=step)
        opt.step(Patch(index, backend.put(values)))
        reference.step(values, index)
    assert_follows(opt.params, opt.state["param"], reference, 5e-6)


def test_patches_that_cover_an_array_are_the_dense_step():
    options = {"lr_scale": RATES, "frozen": FROZEN, "max_abs": 1.0, "complex_moment": "modulus"}
    patched, dense = (AdamW(noise(SHAPE, "c8"), 0.1, **options) for _ in range(2))
    grad = noise(SHAPE, "c8", 1)
    dense.step(grad)
    for index in (np.s_[:, : np.int64(7)], np.s_[np.int32(0), 7:], np.s_[:0:-1, 7:]):
        patched.steps = patched.state["param"]["step"] = 0
        patched.step(Patch(index, grad[index]))
    assert snapshot(patched) == snapshot(dense)


@pytest.mark.parametrize(
    ("index", "values", "error", "message"),
    [
        (6, 21, IndexError, "out of bounds"),
        (np.s_[0, -22], (), IndexError, "out of bounds"),
        (np.s_[0, 0, 0], (), IndexError, "too many"),
        (np.s_[4:8], (4, 21), ValueError, "stops at the array's edge"),
        (np.s_[::0], SHAPE, ValueError, "cannot be zero"),
        (np.s_[0.5:2], (2, 21), TypeError, "integers"),
        ([0, 1], (2, 21), TypeError, "SparseRows"),
        (True, SHAPE, TypeError, "holds a bool"),
    ],
)
def test_bad_patches(index, values, error, message):
    opt = Adam([noise(3), noise(SHAPE)])
    before = snapshot(opt)
    with pytest.raises(error, match=message):
        opt.step([Patch(1, 1.0), Patch(index, noise(values))])
    assert snapshot(opt) == before


def test_a_patch_may_be_its_own_window_and_rows_a_mask():
    opt, twin = Adam(noise(SHAPE)), Adam(noise(SHAPE))
    with pytest.raises(ValueError, match="overlaps"):
        opt.step(Patch(np.s_[1:3], opt.params[:2]))
    with pytest.raises(IndexError, match="mask"):
        opt.step(SparseRows([True], noise((1, 21))))
    twin.step(SparseRows(np.arange(6) < 2, opt.params[:2]))
    opt.step(Patch(np.s_[:2], opt.params[:2]))
    assert snapshot(opt) == snapshot(twin)


@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_many_short_rows(dtype):
    rows, values = np.random.default_rng(0).integers(-9000, 9000, 6000), noise((6000, 3), dtype)
    opt, dense = Adam(np.zeros((9000, 3), dtype)), np.zeros((9000, 3), dtype)
    opt.step(SparseRows(rows, values))
    np.add.at(dense, rows, values)
    assert_close(opt.state["param"]["exp_avg"], 0.1 * dense, 1e-6)
    with pytest.raises(IndexError, match="row 9000"):
        opt.step(SparseRows(np.append(rows[1:], 9000), values))
