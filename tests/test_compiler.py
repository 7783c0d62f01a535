"""The two pipelines, `Lanes`, and the errors that a contributor's slips get."""

import operator
from typing import TypedDict

import numba
import numpy as np
import pytest
from helpers import python

from numba_optim import Adam, Optimizer
from numba_optim._compiler.lanes import where
from numba_optim._compiler.machine_code import c_function
from numba_optim._compiler.memory import At, Format, VectorSpec, loader, storer
from numba_optim._cpu.sequence import update_source
from numba_optim._inputs import options
from numba_optim._kernels import operands as op
from numba_optim._kernels.variant import Variant

SPEC = VectorSpec(4, 1, masked=False, aligned=False, native_float16=False)
FLOAT32 = Format("float32")


@pytest.mark.slow
def test_both_pipelines_give_the_same_bits():
    source = """
        import numba
        from helpers import bfloat16, noise, snapshot
        groups = [
            {"params": ["1"], "state_dtype": "packed"},
            {"params": ["2"], "master_weights": False, "stochastic_rounding": True},
        ]
        def arrays(seed):
            return [noise(70, "f8", seed)[::2], noise(35, "f4", seed), noise(35, bfloat16, seed)]
        opt = RAdam(arrays(0), schedules.cosine(0.1, steps=9), groups=groups, max_grad_norm=1.0)
        for step in range(7):
            opt.step(arrays(step))
        p, g, m, v = (noise(35, "f4", seed) ** 2 for seed in range(4))
        numba.njit(lambda p, g, m, v: functional.adam_step(p, g, m, v, 1, 0.1))(p, g, m, v)
        print((p != noise(35) ** 2).sum(), snapshot(opt), p.tobytes(), m.tobytes(), v.tobytes())
        print("numba_optim._compiler.short_pipeline" in sys.modules)
    """
    short, stock = (python(source, NUMBA_OPTIM_PIPELINE=name).stdout for name in ("short", "stock"))
    assert short.startswith("35 ")
    assert short.removesuffix("True\n") == stock.removesuffix("False\n")


@pytest.mark.parametrize(
    ("version", "pipeline"), [("0.63.0", "short"), ("0.99.0rc1", "stock"), ("1.0.0", "stock")]
)
def test_an_untested_numba_gets_its_stock_pipeline(version, pipeline):
    source = """
        import numba, runpy
        numba.__version__ = sys.argv.pop(1)
        runpy.run_module("numba_optim", run_name="__main__")
    """
    done = python(source, version, "info", prelude="import sys\n", NUMBA_OPTIM_PIPELINE="")
    assert f"compiler pipeline: {pipeline}\n" in done.stdout


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_lanes_compare_as_numpy_does(name):
    compare = getattr(operator, name)
    first, second = (loader(k, FLOAT32, numba.float32, SPEC) for k in range(2))
    store = storer(0, FLOAT32, SPEC)

    @numba.njit
    def mark(addresses):
        at = At(addresses, 0, 4)
        store(at, where(compare(first(at), second(at)), first(at) * 0 + 1, 0), None)

    x, y = np.float32([1, 2, 3, 4]), np.float32([2, 2, 2, np.nan])
    expected = compare(x, y)
    mark((x.ctypes.data, y.ctypes.data))
    assert x.tolist() == expected.tolist()


def test_an_absent_operand_is_named():
    formats = dict.fromkeys((op.PARAM, op.GRAD, op.EXP_AVG), FLOAT32)
    with pytest.raises(LookupError, match="uses 'exp_avg_sq', which this step lacks") as caught:
        c_function(update_source(Variant.of(formats)), "without a second moment")
    assert len(str(caught.value)) < 200


def test_an_option_that_cannot_reach_the_kernel_is_named(monkeypatch):
    monkeypatch.setitem(options.OPTIONS, "new", options.Option(0.0, float))
    with pytest.raises(TypeError, match=r"'new' needs a field of its name in .*Group"):
        Adam(np.zeros(1))
    monkeypatch.undo()
    group = options.as_record({"eps": 0})
    assert (group.eps, options.as_record({"eps": 3}).eps) == (0.0, 3.0)
    for value in ("small", (1.0, 2.0), np.ones(2)):
        with pytest.raises(TypeError, match="which kernels cannot take"):
            options.encode(group, "eps", value)


def test_an_algorithm_with_an_undeclared_option():
    class Options(TypedDict):
        momentum: float

    with pytest.raises(TypeError, match="momentum"):
        type("New", (Optimizer,), {}, numbers=lambda *_: None, options=Options)
