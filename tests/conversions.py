"""The kernels' 16-bit conversions against NumPy's and ml_dtypes', through the public interface."""

import numpy as np

from numba_optim.functional import adam_step


def convert(values, dtype, put):
    """A skipped step copies the parameter to `out`, converting it on the way."""
    moments = [put(np.zeros(values.size, np.float32)) for _ in range(4)]
    result = put(np.zeros(values.size, dtype))
    grad = put(np.zeros(values.size, np.float32))
    adam_step(put(values), grad, *moments[:2], 1, found_inf=True, out=(result, *moments[2:]))
    return np.asarray(result)


def assert_same(found, expected):
    nan = np.isnan(expected.astype(np.float32))
    assert (np.isnan(found.astype(np.float32)) == nan).all()
    assert found[~nan].tobytes() == expected[~nan].tobytes()


@np.errstate(all="ignore")
def check_conversions(half, put=lambda array: array):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    exact = every.astype(np.float32)
    assert_same(convert(every, np.float32, put), exact)

    finite = np.unique(exact[np.isfinite(exact)]).astype(np.float64)
    beyond = 2 * finite[-1] - finite[-2]
    ladder = np.concatenate([[-beyond], finite, [beyond]])
    ties = (ladder[:-1] + ladder[1:]) / 2
    single = ties.astype(np.float32)
    extremes = np.uint32([1, 0x7F7FFFFF, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32)
    near = [np.nextafter(single, np.float32(end)) for end in (-np.inf, np.inf)]
    values = np.concatenate([exact, single, *near, extremes])
    assert_same(convert(values, half, put), values.astype(half))

    # Rounding to float32 first would land these on the tie, and half of them on the wrong side.
    above = np.nextafter(ties[1:-1], np.inf)
    np.testing.assert_array_equal(convert(above, half, put).astype(np.float64), finite[1:])
