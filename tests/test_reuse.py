"""A plan that has been used for anything gives the same bits as one that is made afresh."""

import copy

import numpy as np
import pytest
from helpers import OPTIMIZERS, bits, noise, snapshot

from numba_optim import AdamW, Patch, SparseRows, schedules

SHAPES = {"matrix": (9, 70), "columns": (40, 3), "scalar": (), "double": (5, 4), "empty": (0, 2)}


def parameters(seed=0):
    params = {name: noise(shape, "f4", seed) for name, shape in SHAPES.items()}
    params["columns"] = noise((40, 4), "f4", seed)[:, :3]
    params["double"] = noise((4, 5), "f8", seed).T
    return params


def gradient(random, shape):
    values = noise(shape, "f4", random.integers(1000))
    kinds = [
        lambda: None,
        lambda: values,
        lambda: values.astype("f8"),
        lambda: values.T.copy().T,
        lambda: np.flip(np.flip(values).copy()),
        lambda: np.broadcast_to(np.float32(0.5), shape),
        lambda: values.tolist() if values.size else values,
        lambda: values[()],
        lambda: memoryview(values) if values.size else values,
    ]
    if shape and shape[0]:
        rows = random.integers(-shape[0], shape[0], random.integers(12))
        kinds += [
            lambda: Patch(np.s_[rows.size :: -2], values[rows.size :: -2]),
            lambda: SparseRows(rows, noise((rows.size, *shape[1:]))),
            lambda: SparseRows(rows.astype("i4"), noise((*shape[1:], rows.size), "f8").T),
        ]
    return kinds[random.integers(len(kinds))]()


EDITS = {
    "lr": [
        0.0,
        0.1,
        0.2,
        schedules.warmup(schedules.cosine(0.3, steps=20), steps=5),
        lambda n: 1 / (n + 3),
    ],
    "betas": [(0.5, 0.9), (0.9, 0.999)],
    "eps": [0.0, 0.1],
    "weight_decay": [0.0, 0.3],
    "lr_scale": [1.0, 0.5],
    "frozen": [False, False, True],
    "maximize": [False, True],
    "bounds": [None, (-0.5, None), (-1.0, 1.0)],
    "max_grad_value": [None, 0.5],
    "max_group_norm": [None, None, 2.0],
}


@pytest.mark.parametrize("seed", range(4))
def test_random_edits_loads_resets_and_gradients(backend, seed, tmp_path):
    random, optimizer = np.random.default_rng(seed), OPTIMIZERS[seed]
    # Compiling every mixture for a GPU would take minutes.
    edits = list(EDITS) if backend.target == "cpu" else ["lr", "betas", "lr_scale", "maximize"]

    def make(options):
        first, second = ({k: v for k, v in group.items() if k != "params"} for group in options)
        groups = [{"params": ["double", "scalar"], **second}]
        return backend.make(optimizer, parameters(), groups=groups, **first)

    reused = make([{}, {}])
    saved, options = reused.state_dict(), [dict(group) for group in reused.param_groups]
    for _ in range(60 if backend.target == "cpu" else 12):
        action = random.integers(10)
        if action < 6:
            name = edits[random.integers(len(edits))]
            value = EDITS[name][random.integers(len(EDITS[name]))]
            number = random.integers(2)
            options[number][name] = reused.param_groups[number][name] = value
        elif action == 6:
            reused.reset()
        elif action == 7:
            reused.load_state_dict(saved, options=False)
        elif action == 8:
            saved = reused.state_dict()

        fresh = make(options)
        reused.save(tmp_path / "file")
        fresh.load(tmp_path / "file", options=False)
        grads = {name: gradient(random, shape) for name, shape in SHAPES.items()}
        flags = [{}, {}, {"grad_scale": 4.0}, {"found_inf": True}][random.integers(4)]
        if random.integers(5) == 0:
            with pytest.raises(ValueError, match="has shape"):
                backend.step(reused, {**grads, "double": noise(3)})
        assert backend.step(reused, grads, **flags) == backend.step(fresh, grads, **flags)
        assert snapshot(reused) == snapshot(fresh)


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


@pytest.mark.parametrize(
    "lr",
    [
        schedules.linear(0.3, 0.1, steps=5),
        schedules.exponential(0.3, 0.7, steps=3),
        schedules.piecewise([2, 5], [0.3, 0.1, 0.2]),
        schedules.warmup(schedules.warmup(schedules.cosine(0.3, steps=4), steps=3), steps=2),
        schedules.warmup(lambda n: 1 / (n + 1), steps=2),
    ],
    ids=lambda lr: lr.kind,
)
def test_a_compiled_schedule_gives_pythons_rates(lr):
    compiled, called = AdamW(noise(3, "f8"), lr), AdamW(noise(3, "f8"), lambda n: lr(n))  # noqa: PLW0108
    for step in range(11):
        for opt in (compiled, called):
            opt.step(noise(3, "f8", step))
        assert snapshot(compiled) == snapshot(called)


def test_a_compiled_schedule_that_overflows():
    opt = AdamW(np.zeros(1), schedules.exponential(1.0, 1e200), weight_decay=0)
    for _ in range(2):
        opt.step(np.zeros(1))
    with pytest.raises(ValueError, match=r"lr\(2\) is inf"):
        opt.step(np.zeros(1))
    assert opt.steps == 2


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
