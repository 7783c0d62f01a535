"""A plan that has been used for anything gives the same bits as one that is made afresh."""

import numpy as np
import pytest
from helpers import OPTIMIZERS, noise, snapshot

from numba_optim import Patch, SparseRows, schedules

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
