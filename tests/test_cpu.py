"""What makes the CPU target fast, checked without a clock."""

import json
import re
import sys
import tracemalloc

import cpu_loops
import numpy as np
import pytest
from helpers import bfloat16, bits, calls, noise, run

from numba_optim import Adam, AdamW, SparseRows
from numba_optim._compiler.jit import PIPELINE

# Instructions that compute one number at a time, or that move one into a vector or out of it.
ONE_LANE = {
    "haswell": [
        r"v?(add|sub|mul|div|sqrt|min|max|cmp\w*)s[sd] ",
        r"v?cvt\w*s[sdi][lq]? ",
        r"v?(pinsr|pextr|insertps|extractps)",
        r"movzw",
    ],
    "apple-m1": [
        r"f(?!cmp|mov)\w+ [hsd]\d",
        r"[us]mov |mov v\d+\.[bhsd]\[|mov [wxbhsd]\d+, v",
        r"(ld|st)r[bh] |(ld|st)1 \{.*\}\[",
    ],
}
CALL = r"(call\w*|blr?)\s"
# A square root of a whole register, and the bytes in one.
ROOT = {"haswell": (r"vsqrtp([sd]) .*ymm", 32), "apple-m1": (r"fsqrt v\d+\.(?:4|2(?=d))([sd])", 16)}
# Vector instructions for 16 elements, without loads, stores and copies, which vary more with LLVM's
# version. Each limit is about a twentieth over what the loop takes with any supported Numba.
MOST_OPERATIONS = {
    "float32": {"haswell": 39, "apple-m1": 76},
    "float64": {"haswell": 78, "apple-m1": 152},
    "float16": {"haswell": 100, "apple-m1": 168},
    "bfloat16": {"haswell": 112, "apple-m1": 216},
    "stochastic": {"haswell": 101, "apple-m1": 181},
    "master": {"haswell": 86, "apple-m1": 156},
    "packed": {"haswell": 130, "apple-m1": 238},
}


def faults(processor, case, loop, elements):
    """What is wrong with a main loop."""
    found = [line for line in loop if re.match("|".join([*ONE_LANE[processor], CALL]), line)]
    root, register_bytes = ROOT[processor]
    kind, size = ("d", 8) if case == "float64" else ("s", 4)
    roots = [match[1] for line in loop if (match := re.match(root, line))]
    if roots != [kind] * (elements * size // register_bytes):
        found.append(f"square roots: {roots}")
    vector = [line for line in loop if re.search(r"[xy]mm|\bv\d", line)]
    operations = sum(not re.match(r"v?mov|dup", line) for line in vector) * 16 / elements
    if operations > MOST_OPERATIONS[case][processor]:
        found.append(f"{operations} operations")
    return found


@pytest.mark.slow
@pytest.mark.skipif(PIPELINE != "short", reason="only the short pipeline can be cross-compiled")
@pytest.mark.parametrize("processor", ["haswell", "apple-m1"])
def test_the_main_loops_are_short_vector_code(processor):
    done = run(sys.executable, cpu_loops.__file__, "--json", processor, check=False)
    if done.returncode == cpu_loops.NO_BACK_END:
        pytest.skip(f"this build of LLVM cannot compile for {processor}")
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    assert list(kernels) == list(cpu_loops.CASES)
    for case, (text, _) in kernels.items():
        # Not even the ragged end may call a library, such as for float16 conversions.
        assert not re.search(rf"^\s*{CALL}", text, re.MULTILINE), case
    found = {
        case: faults(processor, case, cpu_loops.main_loop(text), elements)
        for case, (text, elements) in kernels.items()
    }
    assert found == {case: [] for case in kernels}


@pytest.mark.parametrize(
    ("processor", "line"),
    [
        ("haswell", "vmulss %xmm0, %xmm1, %xmm1"),
        ("haswell", "vpinsrw $1, (%rax), %xmm0, %xmm0"),
        ("haswell", "vcvtss2sd %xmm0, %xmm0, %xmm0"),
        ("haswell", "callq *%rax"),
        ("apple-m1", "fdiv s0, s1, s2"),
        ("apple-m1", "mov v0.s[1], w8"),
        ("apple-m1", "ld1 { v0.h }[3], [x8]"),
        ("apple-m1", "blr x8"),
    ],
)
def test_a_scalar_instruction_or_a_call_is_noticed(processor, line):
    assert line in faults(processor, "float32", [line], 16)


NARROW = {"state_dtype": bfloat16, "master_weights": False}
IGNORE_ROUNDING = pytest.mark.filterwarnings("ignore:a bfloat16 second moment stops decaying")


def after_two_steps(dtype, size, **options):
    """The parameter and its state, for the first `size` of 100 elements."""
    start = noise(100, dtype)
    whole = start.copy()
    opt = AdamW(whole[:size], lr=0.1, **options)
    for seed in (1, 2):
        grad = noise(100, dtype, seed)
        grad[seed::7], grad[seed::31] = 0, np.nan
        opt.step(grad[:size])
    assert bits(whole[size:]) == bits(start[size:])
    state = opt.state_dict()["state"]["param"]
    return [whole[:size], *(state[name] for name in sorted(state.keys() - {"step"}))]


@IGNORE_ROUNDING
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (bfloat16, NARROW),
        (bfloat16, {**NARROW, "stochastic_rounding": True}),
        (np.float32, {"state_dtype": "packed"}),
    ],
    ids=["bfloat16", "stochastic", "packed"],
)
def test_an_element_gets_the_same_bits_in_any_loop(dtype, options):
    expected = after_two_steps(dtype, 100, **options)
    for size in range(1, 66):  # every length of the ragged end
        found = after_two_steps(dtype, size, **options)
        assert bits(found) == bits([array[:size] for array in expected]), size
    # Beside an array of another dtype, bfloat16 elements take the lanes in another order.
    found = after_two_steps(dtype, 100, frozen=np.arange(100) == 99, **options)
    assert bits([array[:99] for array in found]) == bits([array[:99] for array in expected])


@IGNORE_ROUNDING
@pytest.mark.parametrize("beta", [0.9, 0.999])
@np.errstate(all="ignore")
def test_every_bfloat16_first_moment_decays_to_the_nearest_other_value(beta):
    codes = np.arange(2**16, dtype=np.uint16)
    old = codes.view(bfloat16).astype(np.float32)
    opt = AdamW(np.zeros(codes.size, bfloat16), betas=(beta, 0.999), **NARROW)
    opt.state["param"]["exp_avg"][:] = codes.view(bfloat16)
    grad = np.full(codes.size, 2.0**-126, bfloat16)  # since a zero would flush subnormals
    opt.step(grad)

    exact = old * np.float32(beta) + grad.astype(np.float32) * np.float32(1 - beta)
    exact = np.clip(exact, -(2.0**127), 2.0**127)
    nearest = exact.astype(bfloat16)
    stalled = (nearest == old) & (abs(exact) < abs(old))
    assert stalled.any()
    expected = np.where(np.isnan(exact), 0x7FC0, nearest.view(np.uint16) - stalled)
    np.testing.assert_array_equal(opt.state["param"]["exp_avg"].view(np.uint16), expected)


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
