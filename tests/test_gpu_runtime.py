"""What a step asks of the GPU's runtime, counted at the stand-in."""

import gc

import numpy as np
import pytest
import standin
from backends import Backend, Foreign
from helpers import assert_close, noise

from numba_optim import Adam, AdamW, LossScaler, SparseRows, functional

pytestmark = pytest.mark.standin
DEVICE = Backend(str(standin.target()), on_device=True)
FIELDS = ("launches", "copies", "waits", "allocations", "bytes")


def cost(action, api):
    """The runtime calls of the third of three runs, so that all buffers exist."""
    for _ in range(2):
        action()
        api.synchronize()
    gc.collect()
    with api.defer_cleanup():  # of other tests' arrays, which would wait
        before = [getattr(standin.counts(), field) for field in FIELDS]
        action()
        return {
            field: getattr(standin.counts(), field) - n
            for field, n in zip(FIELDS, before, strict=True)
        }


@pytest.fixture
def api():
    return DEVICE.api


def arrays(dtypes=("f4",)):
    return [noise(size, dtype) for dtype in dtypes for size in (5000, 7, 0, 64, 1001)]


@pytest.mark.parametrize(
    ("dtypes", "options", "launches", "copies"),
    [
        (["f4"], {}, 2, 1),  # count and scalars, then the update; the table
        (["f4"], {"lr": lambda n: 0.1, "groups": [{"params": ["1"], "lr": 0.5}]}, 2, 1),
        (["f4", "f8", "f2"], {}, 4, 1),
        (["f4"], {"skip_nonfinite": True}, 3, 2),  # and the read-only pass; and the verdict
        (["f4"], {"max_grad_norm": 1.0}, 3, 2),
    ],
)
def test_a_step_on_device_arrays_never_waits(api, dtypes, options, launches, copies):
    opt, grads = DEVICE.make(AdamW, arrays(dtypes), **options), DEVICE.put(arrays(dtypes))
    found = cost(lambda: opt.step(grads), api)
    assert [found[field] for field in FIELDS[:4]] == [launches, copies, 0, 0]
    assert found["bytes"] < 500 * len(grads)


def test_unaligned_arrays_share_the_launch(api):
    opt = DEVICE.make(AdamW, [noise(100), noise(101)[1:]])
    grads = DEVICE.put([noise(103)[3:], noise(100)])
    assert cost(lambda: opt.step(grads), api)["launches"] == 2


def test_the_skip_is_decided_on_the_device(api):
    opt, grad = DEVICE.make(Adam, noise(9)), DEVICE.put(noise(9))
    amp = DEVICE.put({"grad_scale": np.float32([2]), "found_inf": np.float32([1])})
    assert cost(lambda: opt.step(grad, **amp), api)["waits"] == 0
    assert cost(lambda: opt.step(grad, **amp).skipped, api)["waits"] == 1
    assert opt.steps == 0
    scalers = iter([LossScaler() for _ in range(3)])
    assert cost(lambda: next(scalers).step(opt, grad), api)["waits"] == 0


def test_steps_can_run_far_ahead_of_the_device(api, caplog):
    opt = DEVICE.make(Adam, np.zeros(3), lr=lambda n: n, betas=(0, 0), eps=0.0)
    opt.step(np.ones(3))
    with api.defer_cleanup():
        waits = standin.counts().waits
        for _ in range(40):
            opt.step(np.ones(3))
        assert standin.counts().waits == waits
    assert np.asarray(opt.params).tolist() == [-820] * 3
    assert not caplog.records


def test_the_functional_step_never_waits(api):
    p, g, m, v, found = DEVICE.put([noise(9), noise(9), noise(9), noise(9) ** 2, np.int32([0])])
    found = cost(lambda: functional.adam_step(p, g, m, v, 3, found_inf=found), api)
    assert (found["launches"], found["waits"], found["allocations"]) == (2, 0, 0)


def test_numpy_arrays_cross_the_bus_once_and_the_state_never(api):
    opt, grads = AdamW(arrays(), target=DEVICE.target), arrays()
    found, size = cost(lambda: opt.step(grads), api), sum(grad.nbytes for grad in grads)
    assert (found["launches"], found["copies"], found["waits"], found["allocations"]) == (
        2,
        3,
        1,
        0,
    )
    assert 3 * size < found["bytes"] < 3 * size + 4096


def test_only_the_touched_rows_cross_the_bus(api):
    opt, grad = (
        Adam(np.zeros((10**4, 16), "f4"), target=DEVICE.target),
        SparseRows([7, 9000], noise((2, 16))),
    )
    assert cost(lambda: opt.step(grad), api)["bytes"] < 2048


def test_streams_are_respected(api):
    # The stand-in runs a stream's work only when something waits for it.
    ours, theirs = api.stream(), api.stream()
    p, g = (Foreign(api, np.zeros(4), stream=int(stream)) for stream in (ours, theirs))
    opt = Adam(p, lr=1.0, betas=(0, 0))
    ones, nans = (
        np.append(np.full(4, value).view(np.uint8), np.uint8(0)) for value in (1.0, np.nan)
    )
    g.buffer.copy_to_device(ones, stream=theirs)  # the step must wait for this
    opt.step(g)
    assert standin.counts().stream == int(ours)
    g.buffer.copy_to_device(nans, stream=theirs)  # and this must wait for the step
    theirs.synchronize()
    assert_close(p, [-1] * 4, 1e-7)


def test_a_step_on_another_stream_waits_for_the_last(api):
    first, second = api.stream(), api.stream()
    p = Foreign(api, np.zeros(1), stream=int(first))
    opt = Adam(p, lr=1.0, betas=(0.5, 0.5))
    opt.step(np.ones(1))
    p.__cuda_array_interface__["stream"] = int(second)
    opt.step(np.zeros(1))
    second.synchronize()
    assert_close(opt.state["param"]["exp_avg"], [0.25], 1e-12)


def test_devices_are_respected(api):
    with api.gpus[1]:
        far, far_grad = DEVICE.put([np.zeros(2), np.ones(2)])
    near = DEVICE.put(np.ones(2))
    opt = Adam(far, lr=1.0)
    opt.step(far_grad)
    assert (standin.counts().device, api.get_current_device().id) == (1, 0)
    with pytest.raises(
        ValueError, match=r"'param' is on device 0 and the step runs on '\w+' device 1"
    ):
        opt.step(near)
    with pytest.raises(ValueError, match="'0' is on device 1 and parameter '1' is on device 0"):
        Adam([far, near])
    assert_close(far, [-1, -1], 1e-7)


def test_an_unread_overflow_still_warns(api):
    opt = DEVICE.make(Adam, noise(1), max_grad_norm=1.0)
    opt.step(np.float32([np.nan]))
    api.synchronize()
    with pytest.warns(RuntimeWarning, match="norm is not finite"):
        opt.step(noise(1))
