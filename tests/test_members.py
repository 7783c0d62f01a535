"""Assignments and arrays that used to be taken in silence, and did something else."""

import copy
import warnings

import numpy as np
import pytest
from helpers import assert_close, bits, noise, snapshot

from numba_optim import Adam, AdamW, SparseRows, functional, minimize, schedules

pytestmark = pytest.mark.filterwarnings("error")


def two_groups(lr=0.5):
    return Adam([np.zeros(1), np.zeros(1)], lr, groups=[{"params": ["1"], "lr": 0.0}])


@pytest.mark.parametrize(
    ("make", "name", "value", "advice"),
    [
        (two_groups, "lr", 0.1, "scale_lr"),
        (lambda: Adam(np.zeros(1), schedules.cosine(1, steps=9)), "lr", 0.1, "scale_lr"),
        (two_groups, "weight_decay", 0.0, r"group\['weight_decay'\] ="),
        (two_groups, "betas", (0.5, 0.5), "param_groups"),
        (two_groups, "max_grad_norm", 1.0, "new optimizer"),
        (two_groups, "amsgrad", True, "new optimizer"),
    ],
)
def test_an_assignment_warns_once_at_the_users_line(make, name, value, advice):
    opt = make()
    with pytest.warns(UserWarning, match=advice) as caught:
        setattr(opt, name, value)
    setattr(opt, name, value)
    assert [warning.filename for warning in caught] == [__file__]
    assert getattr(opt, name) == value


def test_correct_use_gives_no_warning():
    opt = Adam([np.zeros(1), np.zeros(1)], groups=[{"params": ["1"], "lr_scale": 0.1}])
    opt.lr *= 0.5
    opt.lr = schedules.cosine(1, steps=9)
    opt.lr = schedules.cosine(2, steps=9)
    opt.note = "the user's own"
    opt.state = copy.deepcopy(opt.state)
    assert opt.lr == 2


def test_scale_lr_keeps_schedules_ratios_and_zeros(backend):
    opt = backend.make(
        Adam,
        [np.zeros(1), np.zeros(1)],
        lambda n: 1 / (n + 1),
        groups=[{"params": ["1"], "lr": 0.0}],
    )
    for factor in (0.5, 0.5, 4):
        opt.scale_lr(factor)
        backend.step(opt, [np.ones(1)] * 2)
    assert_close(np.concatenate(opt.params), [-(0.5 + 0.25 / 2 + 1 / 3), 0], 1e-7)
    for factor in (-1, np.nan, np.inf):
        with pytest.raises(ValueError, match="factor"):
            opt.scale_lr(factor)
    assert opt.param_groups[0]["lr_scale"] == 1


@pytest.mark.parametrize(
    "assign",
    [
        lambda opt, state: opt.state.__setitem__("w", state),
        lambda opt, state: opt.state.update(w=state),
        lambda opt, state: setattr(opt, "state", {"w": state}),
    ],
)
def test_assigned_state_and_steps_are_used(backend, assign):
    source, opt = (backend.make(AdamW, {"w": noise(3)}, lambda n: 1 / (n + 1)) for _ in range(2))
    backend.step(source, {"w": noise(3, seed=1)})
    state = source.state["w"]
    opt.params["w"][...], opt.steps = np.asarray(source.params["w"]), 1.0
    assign(
        opt,
        {
            "step": np.float32(1),
            "exp_avg": state["exp_avg"],
            "exp_avg_sq": np.asarray(state["exp_avg_sq"]).tolist(),
        },
    )
    for each in (source, opt):
        backend.step(each, {"w": noise(3, seed=2)})
    assert snapshot(opt) == snapshot(source)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"exp_avg_sq": np.ones(2)}, ValueError, "has shape"),
        ({"exp_avg_sq": -np.ones(3)}, ValueError, "negative"),
        ({"exp_avg_sq": np.ones(3, complex)}, TypeError, "complex"),
        ({"exp_avg_sq": np.ma.masked_all(3)}, ValueError, "masked"),
        ({"exp_avg_sq": None}, TypeError, "NoneType"),
        ({"step": -1}, ValueError, "at least 0"),
        ({"momentum": 0}, ValueError, "must be a dict of"),
    ],
)
def test_bad_state_changes_nothing(change, error, message):
    opt = Adam({"w": noise(3)})
    before = snapshot(opt)
    with pytest.raises(error, match=message):
        opt.state["w"] = {"exp_avg": np.ones(3), "step": 4, "exp_avg_sq": np.ones(3), **change}
    with pytest.raises(KeyError, match="'v'"):
        opt.state["v"] = opt.state["w"]
    with pytest.raises(ValueError, match="steps"):
        opt.steps = -1
    with pytest.warns(UserWarning, match="reset"):
        opt.state.clear()
    assert snapshot(opt) == before


def test_a_list_of_two_tuples_as_bounds():
    with pytest.warns(UserWarning, match="list of two tuples") as caught:
        opt = Adam(np.array([0.5, 2.5]), lr=9, bounds=[(0, 1), (2, 3)])
    opt.step([-1, 1])
    assert (opt.params.tolist(), [w.filename for w in caught]) == ([2, 1], [__file__])
    Adam(np.zeros(2), bounds=((0, 1), (2, 3)))


MASKED = np.ma.masked_invalid([1, np.nan])


@pytest.mark.parametrize(
    "action",
    [
        lambda opt: opt.step(MASKED),
        lambda opt: opt.step([1.0, np.ma.masked]),
        lambda opt: opt.step(SparseRows([0, 1], MASKED)),
        lambda opt: opt.step(SparseRows(np.ma.masked_equal([0, 1], 1), [1.0, 1.0])),
        lambda opt: opt.step([1, 1], grad_scale=MASKED[1:]),
        lambda opt: functional.adam_step(opt.params, MASKED, np.zeros(2), np.zeros(2), 1),
        lambda opt: minimize(np.sum, [0.0, 0.0], jac=lambda x: MASKED),
        lambda opt: Adam(np.zeros(2), bounds=(np.ma.masked_equal([0, 1], 1), None)),
    ],
)
def test_masked_elements_are_refused(action):
    opt, twin = Adam(np.zeros(2)), Adam(np.zeros(2))
    opt.step(np.ma.array([1.0, 2.0]))  # with nothing masked
    twin.step([1.0, 2.0])
    with pytest.raises(ValueError, match="masked elements"):
        action(opt)
    assert snapshot(opt) == snapshot(twin)


@pytest.mark.examples
def test_bounds_with_units():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from astropy import units as u

    params = {"a": [500.0] * u.nm, "b": [0.5] * u.um}
    opt = Adam(params, 1e3, bounds=(400 * u.nm, 0.7 * u.um), groups=[{"params": ["b"]}])
    opt.step({"a": [-1.0], "b": [1.0]})
    assert_close([params["a"].value, params["b"].value], [[700], [0.4]], 1e-12)
    opt.param_groups[0]["bounds"] = (None, 0.6 * u.um)
    copy.deepcopy(opt).step({"a": [-1.0], "b": None})
    opt.step({"a": [-1.0], "b": None})
    assert_close(params["a"].value, [600], 1e-12)

    with pytest.raises(ValueError, match="units differ"):
        Adam(params, bounds=(0.4 * u.um, None))
    with pytest.raises(ValueError, match="cannot be converted"):
        Adam(params["a"], bounds=(1 * u.s, None))
    with pytest.warns(UserWarning, match="parameters have none"):
        Adam(np.zeros(1), bounds=(1 * u.s, None))
    result = minimize(
        lambda x: -x.value,
        [500.0] * u.nm,
        jac=lambda x: [-1.0],
        lr=99,
        maxiter=4,
        bounds=(None, 0.7 * u.um),
    )
    assert_close(result.x.to_value(u.nm), [700], 1e-12)


def test_the_advice_for_a_wrapped_array_keeps_its_memory():
    class DataArray:
        data = np.zeros(2)

    with pytest.raises(TypeError, match=r"pass its \.data, which shares its memory"):
        Adam(DataArray())
    assert bits(DataArray.data) == bits(np.zeros(2))
