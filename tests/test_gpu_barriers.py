"""The guards against a barrier that does not hold a block together, and that they can fail."""

import ast
import inspect

import numpy as np
import pytest
import standin
from backends import Backend
from gpu_kernel_list import barrier_after_a_branch, copy_first_word
from helpers import assert_close, bits, noise, python
from numba import int64

from numba_optim import AdamW, _targets
from numba_optim._compiler.records import words_at
from numba_optim._gpu import kernels
from numba_optim._gpu.kernels import THREADS
from numba_optim._gpu.runtime import Launch, device_of

DEVICE = Backend(str(standin.target()), on_device=True)


def launch(source):
    """Run one block on a word for each thread and one more, which start as zeros."""
    vendor, words = _targets.GPUS[DEVICE.target].bind(), DEVICE.put(np.zeros(1 + THREADS, "i8"))
    device, address = device_of(vendor, 0), words.__cuda_array_interface__["data"][0]
    call = Launch(device, device.kernel(source), 1, address)
    vendor.call("launch", *call.on(0)[1:])
    vendor.call("wait_for_stream", 0)
    return np.asarray(words)


def barrier_in_each_arm(dialect):
    api = dialect.api

    def in_each_arm(address):
        words, thread = words_at(address), int64(api.threadIdx.x)
        if thread == 0:
            words[0] = 7
            api.syncthreads()
        else:
            api.syncthreads()
            copy_first_word(words, thread)

    return in_each_arm


def barrier_for_some(dialect):
    api = dialect.api

    def for_some(address):
        if int64(api.threadIdx.x) == 5:
            api.syncthreads()

    return for_some


def barrier_for_all(dialect):
    api = dialect.api

    def for_all(address):
        words, thread = words_at(address), int64(api.threadIdx.x)
        words[1 + thread] = thread
        api.syncthreads()
        if thread == 0:
            words[0] = words[THREADS]

    return for_all


def no_barrier(dialect):
    api = dialect.api

    def racing(address):
        words, thread = words_at(address), int64(api.threadIdx.x)
        words[1 + thread] = 1 + words[thread]

    return racing


@pytest.mark.standin
@pytest.mark.parametrize(
    "source",
    [
        pytest.param(barrier_after_a_branch, marks=pytest.mark.amdgpu),
        barrier_in_each_arm,
        barrier_for_some,
    ],
)
def test_threads_that_do_not_meet_fail_the_launch(source, capfd):
    with pytest.raises(RuntimeError, match="error 719"):
        launch(source)
    assert "do not meet at the same barrier instruction" in capfd.readouterr().err


@pytest.mark.standin
def test_a_barrier_holds_the_threads():
    assert {launch(barrier_for_all)[0] for _ in range(32)} == {THREADS - 1}


@pytest.mark.standin
def test_a_missing_barrier_shows():
    assert {launch(no_barrier)[-1] for _ in range(32)} == {1, THREADS}


def misplaced_barriers(source):
    """The functions with a barrier that is in, or comes after, a branch or a loop."""
    for function in ast.walk(ast.parse(source)):
        branched = False
        for statement in function.body if isinstance(function, ast.FunctionDef) else ():
            if not isinstance(statement, ast.FunctionDef):
                kinds = ast.If, ast.IfExp, ast.BoolOp, ast.For, ast.While
                branched |= any(isinstance(node, kinds) for node in ast.walk(statement))
                if branched and "syncthreads" in ast.unparse(statement):
                    yield function.name


def test_barriers_are_in_straight_line_code():
    assert list(misplaced_barriers(inspect.getsource(kernels))) == []
    assert list(misplaced_barriers(inspect.getsource(barrier_after_a_branch))) == ["after_a_branch"]


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}, {"max_group_norm": 1.0}], ids=str)
def test_more_arrays_and_groups_than_a_block_has_threads(gpu, options):
    sizes = range(1, 2 * THREADS + 9)
    groups = [
        {"params": [str(k), str(k + THREADS + 3)], "lr": 1 / k} for k in range(1, THREADS + 4)
    ]
    opt, twin = (
        AdamW([noise(n) for n in sizes], groups=groups, target=target, **options)
        for target in (gpu.target, "cpu")
    )
    for step in range(3):
        grads = [noise(n, seed=step + 1) if (n + step) % 5 else None for n in sizes]
        assert opt.step(grads, found_inf=gpu.put(np.float32([1]))).skipped
        norm, expected = (each.step(grads).grad_norm for each in (opt, twin))
        assert norm == (pytest.approx(expected, rel=1e-13) if options else None)
    assert [s["step"] for s in opt.state.values()] == [s["step"] for s in twin.state.values()]
    found, expected = np.concatenate(opt.params), np.concatenate(twin.params)
    assert_close(found, expected, 1e-6)
    if standin.target() and not options:  # a norm is added up in another order on the CPU
        assert bits(found) == bits(expected)


EXECUTOR = """
import ctypes

def run(code, grid, block, params):
    values = [ctypes.c_int64.from_address(address).value for address in params]
    print(code[1:4].decode(), grid, block, len(values), *values[2:])

def refuse(code, grid, block, params):
    raise NotImplementedError("no such instruction")
"""


@pytest.mark.standin
def test_launches_go_to_the_named_executor(tmp_path):
    (tmp_path / "executor.py").write_text(EXECUTOR)
    source = """
        import standin
        standin.connect()
        params = [np.zeros(5000), np.zeros(1)]
        Adam(params, target=standin.target()).step([np.ones(5000), np.ones(1)])
        print(np.concatenate(params).any())
    """
    done = python(source, cwd=tmp_path, STANDIN_EXECUTOR="executor")
    # The update has three chunks of two arrays. The stand-in has run nothing itself.
    assert done.stdout.splitlines() == ["ELF 1 256 1", "ELF 3 256 3 2", "False"]
    done = python(source, cwd=tmp_path, check=False, STANDIN_EXECUTOR="executor:refuse")
    assert done.returncode == 1
    assert "no such instruction" in done.stderr
    assert "error 719" in done.stderr
