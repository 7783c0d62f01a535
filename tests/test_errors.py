"""Bad input gets a clear error, and changes nothing."""

import gc
import mmap
import sys
import weakref

import numpy as np
import pytest
from helpers import bfloat16, bits, noise, snapshot
from numpy.lib.stride_tricks import as_strided

from numba_optim import (
    Adam,
    AdamW,
    Optimizer,
    RAdam,
    SparseRows,
    TransformersAdamW,
    functional,
    minimize,
)

SHARED = np.zeros(6)
NAN, INF = float("nan"), float("inf")


def cycle():
    tree = [np.zeros(1)]
    tree += [tree, tree]
    return tree


def nest(depth):
    tree = np.zeros(1)
    for _ in range(depth):
        tree = [tree]
    return tree


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"w": 1.0}, TypeError, "'w' is a float"),
        ({"w": np.float64(1)}, TypeError, "'w' is a float64"),
        ({"w": None}, ValueError, "no parameters"),
        ({"w": np.zeros(2, int)}, TypeError, "'w' has dtype int64"),
        ({"w": np.ma.zeros(2)}, TypeError, "'w' is a masked"),
        ({"w": np.zeros(2, object)}, TypeError, "'w' has dtype object"),
        ([{"params": [np.zeros(2)], "lr": 0.1}], TypeError, "groups="),
        ([{"params": np.zeros(2), "lr": 0.1}], TypeError, "groups="),
        ({}, ValueError, "no parameters"),
        ({"w": np.broadcast_to(0.0, 2)}, ValueError, "'w' is read-only"),
        ({"a": SHARED, "b": SHARED}, ValueError, "'a' and parameter 'b' share memory"),
        ({"a": SHARED[:4], "b": SHARED[:2:-1]}, ValueError, "share memory"),
        ({"a": as_strided(SHARED, (3,), (0,))}, ValueError, "'a' share memory with each other"),
        ({"a": as_strided(np.zeros(20), (3, 2), (32, 64))}, ValueError, "with each other"),
        ({"a/b": np.zeros(1), "a": {"b": np.zeros(1)}}, ValueError, "both named 'a/b'"),
        ({1: np.zeros(1), "1": np.zeros(1)}, ValueError, "both named '1'"),
    ],
)
def test_bad_parameters(params, error, message):
    with pytest.raises(error, match=message):
        Adam(params)


def test_long_double():
    if np.dtype(np.longdouble).itemsize == 8:
        assert Adam(np.zeros(1, np.longdouble)).steps == 0  # it is float64 here
    else:
        with pytest.raises(TypeError, match="has dtype float"):
            Adam(np.zeros(1, np.longdouble))


@pytest.mark.parametrize("make", [cycle, lambda: nest(100_000)])
def test_endless_trees(make):
    with pytest.raises(ValueError, match="contains itself or is nested"):
        Adam(make())


@pytest.mark.parametrize(
    "options",
    [
        *(
            {name: value}
            for name in ("lr", "lr_scale", "eps", "weight_decay")
            for value in (-1, NAN, INF)
        ),
        *({"betas": betas} for betas in ((0.9, 1), (-0.1, 0.9), (NAN, 0.9), (0.9,), 0.9)),
        *(
            {name: v}
            for name in ("max_grad_norm", "max_group_norm", "max_grad_value")
            for v in (0, -1, NAN)
        ),
        *(
            {"bounds": bounds}
            for bounds in ((1, 0), (NAN, None), (0,), (np.zeros(3), None), (INF, None))
        ),
        *({"state_dtype": dtype} for dtype in ("float16", ("float32", "float16"), int, "nonsense")),
        {"max_grad_norm": 1, "max_group_norm": 1},
        {"eps_placement": "inside"},
        {"seed": -1},
        {"target": "gpu"},
        {"target": ()},
    ],
    ids=repr,
)
def test_options_out_of_range(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Adam(np.zeros(2), **options)


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        (Adam, {"weightdecay": 0.1}, "did you mean 'weight_decay'"),
        (Adam, {"correct_bias": False}, "Adam has no option 'correct_bias'"),
        (AdamW, {"decoupled_weight_decay": False}, "no option"),
        (RAdam, {"amsgrad": True}, "no option"),
        (TransformersAdamW, {"eps_placement": "raw"}, "no option"),
        (Adam, {"lr": "0.1"}, "real number"),
        (Adam, {"maximize": "no"}, "True or False"),
        (Adam, {"seed": 0.5}, "integer"),
        (Adam, {"groups": {"params": ["param"]}}, "list of dicts"),
        (Adam, {"groups": [{"params": ["param"], "seed": 1}]}, "optimizer's constructor"),
        (Optimizer, {}, "base class"),
    ],
)
def test_options_of_the_wrong_kind(optimizer, options, message):
    with pytest.raises(TypeError, match=message):
        optimizer(np.zeros(2), **options)


def test_what_complex_parameters_cannot_have():
    with pytest.raises(ValueError, match="'param' is complex, so it cannot have bounds"):
        Adam(np.zeros(2, complex), bounds=(0, 1))
    with pytest.raises(ValueError, match="no complex bfloat16"):
        Adam(np.zeros(2, complex), state_dtype=bfloat16, stochastic_rounding=True)


def good():
    return {"a": noise(4), "b": [noise((2, 3))]}


@pytest.fixture(params=["first step", "later step"])
def warm(request):
    """On the CPU, later steps are checked by compiled code."""
    return request.param == "later step"


@pytest.mark.parametrize(
    ("grads", "error", "message"),
    [
        ({"a": noise(4)}, ValueError, "'b' is missing"),
        ({"a": noise(4), "c": [noise((2, 3))]}, ValueError, "'b' is missing"),
        ({**good(), "c": None}, ValueError, "extra entry 'c'"),
        ({**good(), "b": []}, ValueError, "'b/0' is missing"),
        ({**good(), "b": [noise((2, 3))] * 2}, ValueError, "at 'b': found the extra entry 1"),
        ({**good(), "b": noise((1, 2, 3))}, ValueError, "expected a list or tuple"),
        (list(good().values()), ValueError, "expected a dict"),
        ({**good(), "b": [noise((3, 2))]}, ValueError, r"'b/0' has shape \(3, 2\).*\(2, 3\)"),
        ({**good(), "b": [noise((1, 3))]}, ValueError, "has shape"),
        ({**good(), "b": [1.0]}, ValueError, "has shape"),
        ({**good(), "b": [[[1.0], [1.0, 2.0]]]}, ValueError, "not a rectangular"),
        ({**good(), "b": [noise((2, 3), "c8")]}, TypeError, "'b/0' is complex"),
        ({**good(), "b": [[["x"] * 3] * 2]}, TypeError, "must hold numbers"),
        ({**good(), "b": [SparseRows([2], noise((1, 3)))]}, IndexError, "row 2, but"),
        ({**good(), "b": [SparseRows([-3], noise((1, 3)))]}, IndexError, "row -3, but"),
        ({**good(), "b": [SparseRows([0.0], noise((1, 3)))]}, TypeError, "integers"),
        ({**good(), "b": [SparseRows([0], noise((2, 3)))]}, ValueError, r"must be \(1, 3\)"),
    ],
)
def test_bad_gradients(backend, warm, grads, error, message):
    opt = backend.make(Adam, good())
    if warm:
        backend.step(opt, good())
    before = snapshot(opt)
    with pytest.raises(error, match=message):
        backend.step(opt, grads)
    assert snapshot(opt) == before
    assert not backend.step(opt, good()).skipped


@pytest.mark.parametrize(
    ("options", "error"),
    [
        *(({"grad_scale": scale}, ValueError) for scale in (0.0, -1, NAN, INF, np.ones(2))),
        ({"grad_scale": "2"}, TypeError),
        ({"found_inf": np.ones(2)}, ValueError),
    ],
)
def test_bad_step_arguments(backend, options, error):
    opt = backend.make(Adam, good())
    before = snapshot(opt)
    with pytest.raises(error, match=next(iter(options))):
        backend.step(opt, good(), **options)
    assert snapshot(opt) == before


def test_a_gradient_that_the_step_would_write(backend, warm):
    opt = backend.make(Adam, [noise(4), noise(4)])
    if warm:
        backend.step(opt, [noise(4), noise(4)])
    before, fine = snapshot(opt), backend.put(noise(4))
    with pytest.raises(ValueError, match="gradient of parameter '1' overlaps parameter '0'"):
        opt.step([fine, opt.params[0]])
    with pytest.raises(ValueError, match="overlaps the optimizer's state"):
        opt.step([fine, opt.state["0"]["exp_avg"]])
    assert snapshot(opt) == before


def test_own_parameter_in_another_layout(warm):
    p = noise((3, 3))
    opt = Adam(p)
    if warm:
        opt.step(p.copy().T)
    with pytest.raises(ValueError, match="overlaps"):
        opt.step(p.T)


@pytest.mark.parametrize("rate", [-1.0, NAN, INF])
def test_a_bad_rate_from_a_schedule(backend, rate):
    opt = backend.make(Adam, noise(3), lr=lambda n: rate if n else 0.1)
    backend.step(opt, noise(3))
    before = snapshot(opt)
    with pytest.raises(ValueError, match=r"lr\(1\) is"):
        backend.step(opt, noise(3))
    assert snapshot(opt) == before


# What users do to arrays between steps.
MISCHIEF = {
    "resized": lambda params: params["w"].resize((400, 300), refcheck=False),
    "resized, reshaped": lambda params: params["w"].resize((3, 4), refcheck=False),
    "reshaped or moved": lambda params: params["w"].__setstate__(np.zeros((4, 3)).__reduce__()[2]),
    "read-only": lambda params: params["w"].setflags(write=False),
    r"replaced.*p\[\.\.\.\] = new": lambda params: params.update(w=params["w"] + 1),
    "'w' is missing": lambda params: params.pop("w"),
    "extra entry 'new'": lambda params: params.update(new=np.zeros(1)),
}


@pytest.mark.parametrize("message", MISCHIEF)
def test_a_parameter_changed_between_steps(warm, message, tmp_path):
    params = {"first": noise(2), "w": noise((4, 3))}
    opt, grads = Adam(params), {"first": noise(2), "w": noise((4, 3))}
    if warm:
        opt.step(grads)
    MISCHIEF[message](params)
    gc.collect()
    before = snapshot(opt)
    for call in (lambda: opt.step(grads), lambda: opt.save(tmp_path / "never")):
        with pytest.raises(ValueError, match=message):
            call()
    assert snapshot(opt) == before


def test_the_base_of_a_view_is_resized(warm):
    base = np.zeros(100_000)
    opt = Adam(base[-10:])
    if warm:
        opt.step(np.ones(10))
    base.resize(2, refcheck=False)
    with pytest.raises(ValueError, match="views was resized"):
        opt.step(np.ones(10))


def test_a_mapping_cannot_be_closed_under_a_parameter():
    mapping = mmap.mmap(-1, 4096)
    opt = Adam(np.ndarray(8, float, mapping))
    with pytest.raises(BufferError):
        mapping.close()
    opt.step(np.ones(8))
    assert opt.params[0] < 0


@pytest.mark.parametrize("sparse", [False, True])
def test_a_gradient_is_released_without_the_garbage_collector(backend, sparse, request):
    request.addfinalizer(gc.enable)
    # The GPU compilers leave garbage that holds their callers' frames.
    for exempt in (backend.target != "cpu", False):
        opt, grad = backend.make(Adam, [noise(3)], max_grad_norm=1.0), backend.put(noise(3))
        watcher = weakref.ref(grad)
        gc.disable()
        opt.step([SparseRows([0, 1, 2], grad) if sparse else grad])
        del grad
        assert watcher() is None or exempt


def test_no_gradient_is_kept_or_read_again():
    opt, twin = Adam(noise(2**16)), Adam(noise(2**16))
    for step in range(4):
        grad = noise(2**16, seed=step)
        watcher = weakref.ref(grad)
        opt.step(grad)
        twin.step(grad.tolist())
        grad[:] = NAN
        del grad
        assert watcher() is None
    assert bits(opt.params) != bits(noise(2**16))
    np.testing.assert_allclose(opt.params, twin.params, atol=1e-6)


@pytest.mark.portable
@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs __buffer__")
def test_a_buffer_is_held_until_the_step_is_over():
    class Temporary:
        def __buffer__(self, flags):
            return memoryview(np.ones(500))

        def __release_buffer__(self, view):
            view.obj[:] = -1  # as freeing it might

    opt = Adam([np.zeros(500), np.zeros(500)], lr=0.1)
    for _ in range(5):
        opt.step([Temporary(), SparseRows(np.arange(500), Temporary())])
    assert np.allclose(opt.params, -0.5)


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


def test_the_advice_for_a_wrapped_array_keeps_its_memory():
    class DataArray:
        data = np.zeros(2)

    with pytest.raises(TypeError, match=r"pass its \.data, which shares its memory"):
        Adam(DataArray())
    assert bits(DataArray.data) == bits(np.zeros(2))


def test_beta_of_one():
    with pytest.raises(ValueError, match="betas"):
        Adam(np.zeros(1), betas=(1, 0.99))
