import pickle

import numpy as np
import pytest
from helpers import noise, snapshot

from numba_optim import AdamW, schedules
from numba_optim.schedules import cosine, exponential, linear, piecewise, warmup


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (linear(1, 0, steps=4), [1, 0.75, 0.5, 0.25, 0, 0]),
        (cosine(1, 0.5, steps=3), [1, 0.875, 0.625, 0.5, 0.5, 0.5]),
        (exponential(1, 0.25, steps=2), [1, 0.5, 0.25, 0.125, 0.0625, 0.03125]),
        (piecewise([1, 4], [3, 2, 1]), [3, 2, 2, 2, 1, 1]),
        (warmup(2, steps=4), [0.5, 1, 1.5, 2, 2, 2]),
        (warmup(linear(1, 0, steps=2), steps=2), [0.5, 1, 1, 0.5, 0, 0]),
        (warmup(2, steps=0), [2] * 6),
        (cosine(1, 0.5, steps=0), [0.5] * 6),
        (linear(1, 0, steps=2.0), [1, 0.5, 0, 0, 0, 0]),
    ],
    ids=repr,
)
def test_values_survive_pickle_and_repr(schedule, values):
    for each in (schedule, pickle.loads(pickle.dumps(schedule)), eval(repr(schedule))):
        assert [each(n) for n in range(6)] == pytest.approx(values)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: linear(1, 0, steps=-1), "steps"),
        (lambda: cosine(float("nan"), steps=1), "start"),
        (lambda: exponential(1, -0.5), "rate"),
        (lambda: piecewise([1], [1]), "need 2 values"),
        (lambda: piecewise([2, 2], [1, 2, 3]), "increasing"),
        (lambda: warmup(-1, steps=1), "lr"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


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
