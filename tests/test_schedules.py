import pickle

import pytest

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
