"""Choosing a target, and what holds on any GPU."""

import sys
import types

import numpy as np
import pytest
from backends import Foreign
from helpers import assert_close, bits, noise, snapshot

from numba_optim import Adam, TargetUnavailableError, available_targets

ABSENT = [name for name in ("hip", "cuda") if name not in available_targets()]


def test_numpy_arrays_run_on_the_cpu_unless_asked(monkeypatch):
    best = [*available_targets(), "cpu"][1]
    assert Adam(noise(1)).target == "cpu"
    assert Adam(noise(1), target=("hip", "cuda", "cpu")).target == best
    monkeypatch.setenv("NUMBA_OPTIM_TARGET", "hip,cuda,cpu")
    assert Adam(noise(1)).target == best
    assert Adam(noise(1), target="cpu").target == "cpu"
    monkeypatch.setenv("NUMBA_OPTIM_TARGET", "rocm")
    with pytest.raises(ValueError, match="NUMBA_OPTIM_TARGET"):
        Adam(noise(1))


@pytest.mark.parametrize("name", ABSENT)
def test_a_missing_target_says_what_to_install(name):
    with pytest.raises(TargetUnavailableError, match=rf"cannot run.*pip install '\.\[{name}\]'"):
        Adam(noise(1), target=name)


def test_auto_follows_numbas_own_device_arrays(gpu):
    p = gpu.api.to_device(np.zeros((40, 3), np.float32))
    opt = Adam(p, lr=1.0)
    opt.step(gpu.api.to_device(np.ones((40, 3), np.float32, order="F")))
    opt.step(np.ones((40, 3)))
    assert opt.target == gpu.target
    assert_close(p.copy_to_host(), np.full((40, 3), -2), 1e-6)
    shared = gpu.api.as_cuda_array(opt.state["param"]["exp_avg"])
    assert_close(shared.copy_to_host(), np.full((40, 3), 0.19), 1e-6)


def test_numpy_parameters_take_device_gradients(gpu):
    opt = Adam(np.zeros(3), lr=1.0, target=gpu.target)
    opt.step(gpu.put(np.ones(3)))
    assert_close(opt.params, [-1] * 3, 1e-7)


def test_arrays_in_the_wrong_place(gpu):
    with pytest.raises(ValueError, match="'0' is on a GPU and '1' is a NumPy array"):
        Adam([gpu.put(noise(1)), noise(1)])
    with pytest.raises(ValueError, match="'param' is on a GPU"):
        Adam(gpu.put(noise(1)), target="cpu")
    host = noise(1)
    liar = types.SimpleNamespace(__cuda_array_interface__=host.__array_interface__)
    with pytest.raises(ValueError, match="not in the memory of"):
        Adam(liar)
    with pytest.raises(ValueError, match="another kind of device"):
        gpu.make(Adam, noise(1)).step(liar)


def test_a_device_array_that_has_moved(gpu):
    opt = gpu.make(Adam, noise(4))
    opt.step(noise(4))
    opt.params.__cuda_array_interface__["shape"] = (2,)
    with pytest.raises(ValueError, match="resized"):
        opt.step(noise(4))


@pytest.mark.parametrize("scale", [0.0, -1.0, np.nan, np.inf])
def test_a_bad_scale_on_the_device_skips(gpu, scale):
    opt = gpu.make(Adam, noise(4))
    before = snapshot(opt)
    assert opt.step(noise(4), grad_scale=gpu.put(np.float32([scale]))).skipped
    assert snapshot(opt) == before


def test_results_can_be_read_late_and_in_any_order(gpu):
    opt = gpu.make(Adam, noise(1), max_grad_norm=1.0, skip_nonfinite=True)
    grads = gpu.put([np.float32([value]) for value in (1, np.inf, 3, 4, 5)])
    results = [opt.step(grad) for grad in grads[:3]]
    assert results[1].skipped
    results += [opt.step(grad) for grad in grads[3:]]
    del opt
    assert [result.grad_norm for result in results[::-1]] == [5, 4, 3, np.inf, 1]


def test_loading_into_a_strided_device_array_spares_the_gaps(gpu, tmp_path):
    Adam(np.float32([1, 2, 3])).save(tmp_path / "file")
    opt = gpu.make(Adam, np.full(6, 9, np.float32)[::-2])
    opt.load(tmp_path / "file")
    assert opt.params.surroundings()[:24].view(np.float32).tolist() == [9, 3, 9, 2, 9, 1]


def test_many_arrays_and_many_chunks(gpu):
    sizes = [*range(600), 4096 * 140 + 3]
    opt, twin = (
        make(Adam, [noise(n) for n in sizes], max_grad_norm=1.0)
        for make in (gpu.make, lambda c, p, **o: c(p, **o))
    )
    grads = [noise(n, seed=1) for n in sizes]
    assert gpu.step(opt, grads).grad_norm == pytest.approx(twin.step(grads).grad_norm, rel=1e-13)
    assert_close(np.concatenate(opt.params), np.concatenate(twin.params), 1e-6)


def test_a_torch_tensor_is_on_torchs_current_stream(gpu, monkeypatch):
    class Tensor(Foreign):
        device = 0

    stream = gpu.api.stream()
    handle = gpu.api.device_array(1, stream=stream).__cuda_array_interface__["stream"]
    cuda = types.SimpleNamespace(
        current_stream=lambda device: types.SimpleNamespace(cuda_stream=handle)
    )
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(Tensor=Tensor, cuda=cuda))
    opt = Adam(Tensor(gpu.api, np.zeros(2)), lr=1.0, eps=0.0)
    opt.step(np.ones(2))
    assert opt.state["param"]["exp_avg"].__cuda_array_interface__["stream"] == handle
    assert bits(np.round(opt.params)) == bits(np.full(2, -1.0))
