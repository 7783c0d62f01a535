"""What makes the CPU target fast, checked without a clock."""

import platform
import re
import tracemalloc

import numba
import numpy as np
import pytest
from helpers import calls, noise

from numba_optim import Adam, AdamW, SparseRows
from numba_optim._compiler.machine_code import has_float16
from numba_optim._compiler.memory import Format
from numba_optim._cpu.sequence import update_source
from numba_optim._kernels.operands import EXP_AVG, EXP_AVG_SQ, GRAD, PARAM
from numba_optim._kernels.variant import Variant


def compile_update(param, moments="float32"):
    names = {PARAM: param, GRAD: param, EXP_AVG: moments, EXP_AVG_SQ: moments}
    variant = Variant.of({operand: Format(name) for operand, name in names.items()})
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    kernel = numba.njit(numba.int64(*[numba.int64] * 6), **options)(update_source(variant))
    return kernel.inspect_llvm(kernel.signatures[0]), kernel.inspect_asm(kernel.signatures[0])


def float_arithmetic(llvm):
    return set(re.findall(r"= f(?:add|sub|mul|div) (?:\w+ )*?(<\d+ x \w+>|float|double)", llvm))


def test_the_float32_loop_is_vectorised_and_has_no_float64():
    llvm, assembly = compile_update("float32")
    assert float_arithmetic(llvm) == {"<16 x float>"}
    assert "double" not in llvm
    assert float_arithmetic(compile_update("float64", "float64")[0]) == {"<8 x double>"}
    if platform.machine() in ("x86_64", "AMD64"):
        assert set(re.findall(r"(?:sqrt|div)([ps][sd])", assembly)) == {"ps"}


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_16_bit_conversions_use_vector_instructions(half):
    llvm, assembly = compile_update(half)
    assert float_arithmetic(llvm) == {"<16 x float>"}
    assert not re.search(r"__(extend|trunc|gnu_)", assembly)
    assert "<16 x half>" in llvm if half == "float16" and has_float16() else "<16 x i32>" in llvm


def peak_bytes(action):
    tracemalloc.start()
    kept = action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    del kept
    return peak


def test_memory_of_the_state_and_of_a_step(monkeypatch):
    monkeypatch.setenv("NUMBA_OPTIM_THREADING", "serial")
    params, grads = ([np.ones(n, "f4") for n in (2**22, 2**17, 1000)] for _ in range(2))
    moments = 2 * sum(param.nbytes for param in params)
    AdamW(params, max_grad_norm=1.0).step(grads)  # to compile
    assert moments < peak_bytes(lambda: AdamW(params)) < moments * 1.01 + 2**15
    opt = AdamW(params, max_grad_norm=1.0)
    assert peak_bytes(lambda: opt.step(grads)) < 2**16
    assert peak_bytes(lambda: opt.step(grads)) < 2**11


def test_a_sparse_step_allocates_for_its_rows_only():
    opt, grad = Adam(np.zeros((10**6, 8), "f4")[:, ::2]), SparseRows([5, 5, 999_999], noise((3, 4)))
    opt.step(grad)
    assert peak_bytes(lambda: opt.step(grad)) < 2**15


@pytest.mark.parametrize("columns", [False, True], ids=["separate", "interleaved"])
def test_work_grows_linearly_with_the_number_of_arrays(columns, monkeypatch):
    monkeypatch.setenv("NUMBA_OPTIM_THREADING", "serial")

    def work(count):
        params = list(np.zeros((3, count)).T) if columns else [np.zeros(3) for _ in range(count)]
        grads, made = [np.ones(3)] * count, []
        first = calls(
            lambda: (
                made.append(Adam(params, groups=[{"params": params[::2]}])) or made[0].step(grads)
            )
        )
        return first, calls(lambda: made[0].step(grads))

    work(10)
    (few, few_again), (many, many_again) = work(1000), work(10_000)
    assert many < 10.5 * few
    assert many_again == few_again < 20  # later steps do nothing in Python for each array


@pytest.mark.parametrize(
    "odd",
    [
        None,
        0.5,
        np.float32(1),
        SparseRows(np.array([1, 1]), np.ones(2)),
        memoryview(np.ones(4)),
        [1] * 4,
    ],
    ids=lambda odd: type(odd).__name__,
)
def test_one_odd_gradient_costs_the_others_nothing(odd):
    def work(count):
        first = np.zeros(() if isinstance(odd, float | np.float32) else 4)
        opt = Adam([first, *(np.zeros(4) for _ in range(count))])
        grads = [odd, *[np.ones(4), None] * (count // 2)]
        opt.step(grads)
        return calls(lambda: opt.step(grads))

    assert work(2) == work(200) < (200 if isinstance(odd, list) else 20)
