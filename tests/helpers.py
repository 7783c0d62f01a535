import os
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np

from numba_optim import Adam, AdamW, RAdam, TransformersAdamW

ROOT = Path(__file__).resolve().parent.parent
OPTIMIZERS = [Adam, AdamW, RAdam, TransformersAdamW]
PRELUDE = "import os, sys\nimport numpy as np\nfrom numba_optim import *\n"
bfloat16 = ml_dtypes.bfloat16
TOLERANCE = {"float64": 1e-10, "float32": 5e-6, "float16": 2e-3, "bfloat16": 2e-2}


def noise(shape, dtype=np.float32, seed=0):
    random = np.random.default_rng(seed)
    values = random.normal(size=shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * random.normal(size=shape)
    return np.array(values, dtype)


def wide(array):
    array = np.asarray(array)
    return array.astype(complex if array.dtype.kind == "c" else float)


def assert_close(found, expected, tolerance):
    """Within `tolerance` of the largest expected magnitude, so small values count too."""
    found, expected = wide(found), wide(expected)
    assert found.shape == expected.shape
    limit = tolerance * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=limit, equal_nan=False)


def assert_follows(param, state, reference, tolerance):
    assert state["step"] == reference.t
    assert_close(param, reference.p, tolerance)
    assert_close(state["exp_avg"], reference.m, tolerance)
    assert_close(state["exp_avg_sq"], reference.v, tolerance)


def bits(tree):
    """A value that is equal only for bit-identical trees."""
    if isinstance(tree, dict):
        return {key: bits(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [bits(value) for value in tree]
    if hasattr(tree, "__array__"):
        array = np.asarray(tree)
        array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        return array.dtype.name, array.shape, array.tobytes()
    return tree


def snapshot(opt):
    """The parameters, the moments and the counts."""
    return bits([opt.params, opt.steps, {name: dict(state) for name, state in opt.state.items()}])


def environment(**settings):
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    return {**os.environ, "PYTHONPATH": paths, **settings}


def run(*command, cwd=None, timeout=900, check=True, **settings):
    done = subprocess.run(
        list(map(str, command)),
        env=environment(**settings),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert not check or done.returncode == 0, f"{done.returncode}: {done.stdout}{done.stderr}"
    return done


def python(source, *arguments, prelude=PRELUDE, **options):
    """Run source in a new process, with NumPy and the package imported."""
    return run(sys.executable, "-c", prelude + textwrap.dedent(source), *arguments, **options)


def calls(action):
    """How many Python and built-in calls an action makes."""
    seen = [0]

    def count(frame, event, argument):
        seen[0] += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        action()
    finally:
        sys.setprofile(None)
    return seen[0]


def after(backend, optimizer, start, grads, **options):
    opt = backend.make(optimizer, start, **options)
    for grad in grads:
        backend.step(opt, grad)
    return np.asarray(opt.params)
