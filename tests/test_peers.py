"""Parity with the real libraries that the manual names, where the variants differ most."""

import copy

import numpy as np
import pytest
from helpers import assert_close, noise, snapshot

from numba_optim import (
    Adam,
    AdamW,
    LossScaler,
    RAdam,
    SparseRows,
    TransformersAdamW,
    schedules,
)

pytestmark = pytest.mark.peers
STEPS = 12


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def optax():
    import jax
    import optax

    with jax.enable_x64(True):
        yield optax


def gradients(dtype="f8"):
    """From ordinary sizes down to far below eps."""
    return [noise(60, dtype, step) * np.logspace(-11, 0, 60).astype(dtype) for step in range(STEPS)]


def ours(optimizer, dtype="f8", **options):
    opt = optimizer(noise(60, dtype), lr=0.5, **options)
    for grad in gradients(dtype):
        opt.step(grad)
    return opt


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-11), ("f4", 1e-5), ("c16", 1e-11)])
@pytest.mark.parametrize(
    ("optimizer", "options", "extra"),
    [
        (Adam, {}, {}),
        (Adam, {"weight_decay": 0.1, "maximize": True}, {}),
        (Adam, {"weight_decay": 0.1, "decoupled_weight_decay": True}, {}),
        (Adam, {"amsgrad": True, "betas": (0.5, 0.6)}, {}),
        (AdamW, {}, {}),
        (AdamW, {"amsgrad": True, "betas": (0.5, 0.6), "weight_decay": 0.3}, {}),
        (RAdam, {}, {"eps_placement": "raw"}),
        (RAdam, {"weight_decay": 0.1}, {"eps_placement": "raw", "decoupled_weight_decay": False}),
        (RAdam, {"weight_decay": 0.1, "decoupled_weight_decay": True}, {"eps_placement": "raw"}),
    ],
)
def test_torch(torch, optimizer, options, extra, dtype, tolerance):
    p = torch.from_numpy(noise(60, dtype))
    theirs = getattr(torch.optim, optimizer.__name__)([p], lr=0.5, foreach=False, **options)
    for grad in gradients(dtype):
        p.grad = torch.from_numpy(grad)
        theirs.step()
    opt = ours(optimizer, dtype, **options, **extra)
    assert_close(opt.params, p.numpy(), tolerance)
    for entry, value in opt.state["param"].items():
        assert_close(value, theirs.state[p][entry].numpy(), tolerance)


@pytest.mark.parametrize(
    ("optimizer", "name", "options"),
    [(Adam, "adam", {}), (AdamW, "adamw", {"weight_decay": 1e-4}), (RAdam, "radam", {})],
)
def test_optax(optax, optimizer, name, options):
    transform, p = getattr(optax, name)(0.5), noise(60, "f8")
    state = transform.init(p)
    for grad in gradients():
        updates, state = transform.update(grad, state, p)
        p = optax.apply_updates(p, updates)
    opt = ours(optimizer, **options)
    assert_close(opt.params, p, 1e-10)
    assert_close(opt.state["param"]["exp_avg"], state[0].mu, 1e-12)
    assert_close(opt.state["param"]["exp_avg_sq"], state[0].nu, 1e-12)
    assert np.abs(ours(optimizer, eps_placement="raw", **options).params - p).max() > 1e-3


def test_scikit_learn():
    from sklearn.neural_network._stochastic_optimizers import AdamOptimizer

    params = [noise(60, "f8")]
    theirs = AdamOptimizer(params, 0.5)
    for grad in gradients():
        theirs.update_params(params, [grad])
    opt = ours(Adam, eps_placement="raw")
    assert_close(opt.params, params[0], 1e-11)
    assert_close(opt.state["param"]["exp_avg_sq"], theirs.vs[0], 1e-12)
    assert np.abs(ours(Adam).params - params[0]).max() > 0.1


@pytest.mark.parametrize(("optimizer", "options"), [(Adam, {}), (AdamW, {"weight_decay": 0.004})])
def test_keras(optimizer, options, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    import keras

    p, theirs = keras.Variable(noise(60)), getattr(keras.optimizers, optimizer.__name__)(0.5)
    for grad in gradients("f4"):
        theirs.apply([keras.ops.array(grad)], [p])
    # Keras takes 1 − β2^t in float32, which leaves it four or five digits.
    opt = ours(optimizer, "f4", eps=1e-7, eps_placement="raw", **options)
    assert_close(opt.params, p.numpy(), 5e-5)
    assert np.abs(ours(optimizer, "f4", eps=1e-7, **options).params - p.numpy()).max() > 0.1


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.3}, {"correct_bias": False}])
def test_hugging_face(torch, options):
    from transformers import optimization

    p = torch.from_numpy(noise(60, "f8"))
    theirs = optimization.AdamW([p], lr=0.5, no_deprecation_warning=True, **options)
    for grad in gradients():
        p.grad = torch.from_numpy(grad)
        theirs.step()
    opt = ours(TransformersAdamW, eps=1e-6, **options)
    assert_close(opt.params, p.numpy(), 1e-11)
    for entry, value in opt.state["param"].items():
        assert_close(value, theirs.state[p][entry], 1e-11)


def test_grad_scaler_and_clip_grad_norm(torch):
    tensors = [torch.from_numpy(noise(n)) for n in (5000, 7)]
    theirs = torch.optim.AdamW(tensors, lr=0.1, foreach=False)
    their_scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=3)
    opt = AdamW([noise(n) for n in (5000, 7)], lr=0.1, max_grad_norm=20.0)
    scaler = LossScaler(256.0, growth_interval=3)
    for step in range(STEPS):
        assert scaler.scale == their_scaler.scale(torch.ones(())).item()
        grads = [noise(n, seed=step) * np.float32(scaler.scale / (1 + step)) for n in (5000, 7)]
        grads[1][0] *= np.inf if step in (4, 5) else 1
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = torch.tensor(grad)
        their_scaler.unscale_(theirs)
        norm = torch.nn.utils.clip_grad_norm_(tensors, 20.0)
        their_scaler.step(theirs)
        their_scaler.update()
        assert scaler.step(opt, grads).grad_norm == pytest.approx(norm.item(), rel=1e-5)
    assert opt.steps == theirs.state[tensors[0]]["step"] == STEPS - 2
    for param, state, tensor in zip(opt.params, opt.state.values(), tensors, strict=True):
        assert_close(param, tensor.numpy(), 1e-5)
        assert_close(state["exp_avg"], theirs.state[tensor]["exp_avg"].numpy(), 1e-5)


def test_sparse_adam(torch):
    p = torch.from_numpy(noise((30, 6), "f8"))
    theirs, opt = (
        torch.optim.SparseAdam([p], lr=0.5),
        Adam(noise((30, 6), "f8"), lr=0.5, eps_placement="raw"),
    )
    for step, grad in enumerate(gradients()):
        rows, values = np.random.default_rng(step).integers(0, 30, 10), grad.reshape(10, 6)
        p.grad = torch.sparse_coo_tensor(rows[None], values, p.shape, check_invariants=True)
        theirs.step()
        opt.step(SparseRows(rows, values))
    assert_close(opt.params, p.numpy(), 1e-11)
    assert_close(opt.state["param"]["exp_avg_sq"], theirs.state[p]["exp_avg_sq"].numpy(), 1e-11)


def test_jax_arrays_torch_tensors_and_an_optax_schedule(optax, torch):
    import jax.numpy as jnp

    opt = Adam({"w": np.zeros(2)}, lr=optax.linear_schedule(1.0, 0.0, 4))
    for grad in (jnp.ones(2), jnp.ones(2, jnp.bfloat16), torch.ones(2, requires_grad=True)):
        opt.step({"w": grad})
    assert_close(opt.params["w"], [-2.25] * 2, 1e-6)


def test_schedules(optax):
    cosine = optax.cosine_decay_schedule(0.4, 10, alpha=0.25)
    for mine, theirs in [
        (schedules.linear(0.4, 0.1, steps=10), optax.linear_schedule(0.4, 0.1, 10)),
        (schedules.cosine(0.4, 0.1, steps=10), cosine),
        (schedules.exponential(0.4, 0.5, steps=3), optax.exponential_decay(0.4, 3, 0.5)),
        (
            schedules.piecewise([3, 9], [0.4, 0.2, 0.02]),
            optax.piecewise_constant_schedule(0.4, {3: 0.5, 9: 0.1}),
        ),
        (
            schedules.warmup(schedules.cosine(0.4, 0.1, steps=10), steps=4),
            optax.join_schedules([optax.linear_schedule(0.1, 0.4, 3), cosine], [4]),
        ),
    ]:
        np.testing.assert_allclose(
            [mine(n) for n in range(20)], [theirs(n) for n in range(20)], rtol=1e-6
        )


@pytest.mark.peers
@pytest.mark.parametrize("optimizer", [Adam, AdamW])
def test_nesterov_is_optaxs(optimizer):
    import optax

    peer = optax.adamw(0.1, eps=0.05, weight_decay=1e-2 * (optimizer is AdamW), nesterov=True)
    opt, theirs = optimizer(noise(50), 0.1, eps=0.05, nesterov=True), noise(50)
    state = peer.init(theirs)
    for step in range(8):
        opt.step(noise(50, seed=step))
        updates, state = peer.update(noise(50, seed=step), state, theirs)
        theirs = optax.apply_updates(theirs, updates)
    assert_close(opt.params, theirs, 1e-5)


@pytest.mark.peers
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "complex64"])
def test_jax_and_torch_gradients(dtype):
    import jax.numpy as jnp
    import torch

    values = noise((4, 3), dtype, 1)
    tensor = torch.tensor(values.astype("c8" if dtype == "complex64" else "f4")).to(
        getattr(torch, dtype)
    )
    kinds = [
        jnp.asarray(values),
        tensor,
        tensor.T.contiguous().T,
        torch.nn.Parameter(tensor),
        tensor.conj().resolve_conj().conj(),
        torch._neg_view(-tensor),
    ]
    opt = AdamW(noise((4, 3), dtype), lr=0.1)
    twin = copy.deepcopy(opt)
    for grad in kinds * 2:  # the second time round, compiled code knows the types
        opt.step(grad)
        twin.step(values)
        assert snapshot(opt) == snapshot(twin)
    for wrong in (jnp.zeros((3, 4)), torch.zeros(3, 4), tensor.to_sparse(), tensor.to("meta")):
        with pytest.raises((ValueError, TypeError), match="gradient of parameter 'param'"):
            opt.step(wrong)
    assert snapshot(opt) == snapshot(twin)
