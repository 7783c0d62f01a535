"""Both moments in two bytes."""

import io
import tracemalloc

import numpy as np
import pytest
from helpers import OPTIMIZERS, assert_close, bfloat16, bits, noise, snapshot

from numba_optim import Adam, AdamW, Patch, SparseRows, schedules

PACKED = {"state_dtype": "packed"}


@pytest.mark.portable
def test_the_bit_layout(backend):
    """These codes are a stored format. The values are worked out from docs/memory.md."""
    one = 70 << 2 << 7  # a root of 2^0, less an offset that float32 cannot see
    codes = np.uint16([0, one, one | 8, one | 64 | 24, (one + (1 << 7)) | 63, 0xFF80 | 1])
    m, v = (
        [0, 0, 0.125, -0.875, 1.25 * 29.875, 1.75 * 2.0**51],
        [0, 1, 1, 1, 1.25**2, 1.75**2 * 2.0**114],
    )
    opt = backend.make(Adam, np.zeros(6, "f4"), betas=(1 - 2**-40, 1 - 2**-40), lr=0, **PACKED)
    saved = opt.state_dict()
    saved["state"]["param"]["packed"] = codes
    opt.load_state_dict(saved)
    for _ in range(2):  # with these betas a step decodes and encodes, and changes nothing
        state = opt.state["param"]
        assert (state["exp_avg"].tolist(), state["exp_avg_sq"].tolist()) == (m, v)
        backend.step(opt, np.zeros(6, "f4"))
    opt.reset()
    opt.state["param"] = {"step": 0, "exp_avg": m, "exp_avg_sq": v}
    assert bits(opt.state_dict()["state"]["param"]["packed"]) == bits(codes)
    with pytest.raises(ValueError, match="read-only"):
        state["exp_avg"][0] = 1


def final_rms(decades, betas, noisy=True, **options):
    random = np.random.default_rng(0)
    p, scale = noise(8192), 10.0 ** (-decades * random.random(8192, np.float32))
    opt = Adam(
        p,
        schedules.cosine(0.02, steps=1500),
        betas=betas,
        eps=1e-20 if decades == 20 else 1e-8,
        **options,
    )
    for _ in range(1500):
        opt.step(scale * (p + noisy * random.standard_normal(8192, np.float32)))
    return np.sqrt(np.mean(p**2))


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.95, 0.95), (0, 0.99)])
@pytest.mark.parametrize("decades", [0, 6, 20])
def test_it_converges_as_float32_moments_do(decades, betas):
    assert final_rms(decades, betas, **PACKED) < 1.15 * final_rms(decades, betas)


@pytest.mark.parametrize("decades", [0, 6])
def test_it_converges_without_noise(decades):
    assert final_rms(decades, (0.9, 0.999), noisy=False, **PACKED) < 1e-3


@pytest.mark.parametrize(
    "history",
    [
        lambda step: float(step % 150 == 20),
        lambda step: 0.98**step,
        lambda step: 1e9 if step == 300 else 1e-6,
        lambda step: float(step == 0),
    ],
    ids=["rare", "vanishing", "suddenly huge", "one, then zeros"],
)
def test_real_gradients_move_a_parameter_as_far(history):
    packed, exact = (Adam(np.zeros(2000, "f4"), **options) for options in (PACKED, {}))
    for step in range(2000):
        for opt in (packed, exact):
            opt.step(np.full(2000, history(step), "f4"))
    assert packed.params.mean() == pytest.approx(exact.params[0], rel=0.05)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("dtype", ["f4", "c8", "f8", bfloat16])
def test_views_patches_and_rows_give_the_dense_bits(optimizer, dtype):
    start, grad = noise((40, 33), dtype), noise((40, 33), dtype, 1)
    outcomes = []
    for param, given in [
        (start.copy(), grad),
        (np.asfortranarray(start), grad),
        (start.copy(), Patch(np.s_[::-1], grad[::-1])),
        (start.copy(), SparseRows(np.arange(40)[::-1], grad[::-1])),
    ]:
        opt = optimizer(param, 0.1, **PACKED)
        for _ in range(2):
            opt.step(given)
        outcomes.append(snapshot(opt))
    assert all(outcome == outcomes[0] for outcome in outcomes)
    assert_close(
        opt.state["param"]["exp_avg"].mean(),
        0.19 * grad.astype("c8" if dtype == "c8" else "f4").mean(),
        0.2,
    )


def test_it_resumes_bit_for_bit_on_any_threads_and_takes_float32_state(backend, monkeypatch):
    def make(threading, **options):
        monkeypatch.setenv("NUMBA_OPTIM_THREADING", threading)
        return backend.make(AdamW, [noise(70_000), noise(9, "c8")], **options)

    def train(opt, steps):
        for step in steps:
            backend.step(opt, [noise(70_000, seed=step), noise(9, "c8", step)])
        opt.save(file := io.BytesIO())
        return file

    unbroken, resumed, wide = make("serial", **PACKED), make("parallel", **PACKED), make("serial")
    resumed.load(train(unbroken, range(2)))
    for opt in (unbroken, resumed):
        train(opt, range(2, 4))
    assert snapshot(resumed) == snapshot(unbroken)

    assert resumed.load(train(wide, range(3)), strict=False) == ([], [], {})
    for name in ("0", "1"):
        assert_close(resumed.state[name]["exp_avg"], wide.state[name]["exp_avg"], 0.07)
        np.testing.assert_allclose(
            resumed.state[name]["exp_avg_sq"], wide.state[name]["exp_avg_sq"], rtol=0.27
        )
    assert wide.load(train(unbroken, []), strict=False) == ([], [], {})
    assert snapshot(wide) == snapshot(unbroken)


def test_two_bytes_an_element_at_the_peak(tmp_path):
    param, grad = np.ones(2**26, "f4"), np.ones(2**26, "f4")
    Adam(noise(9), **PACKED).step(noise(9))  # to compile
    tracemalloc.start()
    opt = Adam(param, **PACKED)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("numba_optim._compiler.process._forked", True)  # threads would compile
        opt.step(grad)
    opt.save(tmp_path / "file")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2 < peak / param.size < 2.05


def test_frozen_codes_stay_and_amsgrad_is_refused():
    opt = Adam(noise(4), **PACKED)
    opt.step(noise(4))
    opt.param_groups[0]["frozen"], before = True, opt.state_dict()["state"]["param"]["packed"]
    opt.step(noise(4, seed=1))
    assert bits(opt.state_dict()["state"]["param"]["packed"]) == bits(before)
    with pytest.raises(ValueError, match="both amsgrad and state_dtype='packed'"):
        Adam(noise(1), amsgrad=True, **PACKED)
