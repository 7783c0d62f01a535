"""Starting, ending and surviving in the user's process. Each test has a process of its own."""

import os
import sys

import pytest
from helpers import python, run

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")
ONE_STEP = "p = np.zeros(3); Adam(p, lr=1.0).step(np.ones(3)); print(p.round(3)[0])"


def test_importing_compiles_nothing_and_loads_no_gpu_package():
    source = """
        from numba.core import event
        os.environ.pop("ROCM_PATH", None)
        for name in [name for name in sys.modules if name.startswith("numba_optim")]:
            del sys.modules[name]
        with event.install_recorder("numba:run_pass") as recorder:
            import numba_optim
            numba_optim.Adam(np.zeros(1), target=("hip", "cpu"))
        print(len(recorder.buffer), sorted({"numba.hip", "ml_dtypes", "mpi4py"} & set(sys.modules)))
    """
    has_driver = os.path.exists("/dev/kfd") or os.path.exists("/dev/dxg")
    done = python(source)
    assert (done.stdout.strip(), done.stderr) == ("0 ['numba.hip']" if has_driver else "0 []", "")


def test_a_disabled_jit_is_named():
    done = python(ONE_STEP, check=False, NUMBA_DISABLE_JIT="1")
    assert "TargetUnavailableError: target 'cpu' cannot run: NUMBA_DISABLE_JIT" in done.stderr


def test_an_unknown_layout_of_objects_is_named():
    source = "from numba_optim._compiler import cpython as objects; objects.HEAD += 4; " + ONE_STEP
    assert "lays out its objects in a way" in python(source, check=False).stderr


def test_an_optimizer_outlives_the_packages_globals():
    source = """
        class Late:
            def __init__(self):
                self.opt, self.grad = Adam(np.zeros(40)), np.ones(40)
                self.opt.step(self.grad)
            def __del__(self, write=os.write):
                self.opt.step(self.grad)
                write(1, b"stepped")
        np.late = Late()  # NumPy is torn down after the modules that import it
    """
    assert python(source, PYTHONMALLOC="debug").stdout == "stepped"


def test_an_array_class_is_not_kept_alive():
    source = """
        import gc, weakref
        opt, classes = Adam(np.zeros(1), lr=1.0), []
        for _ in range(100):
            kind = type("Tagged", (np.ndarray,), {})
            opt.step(np.ones(1).view(kind))
            classes.append(weakref.ref(kind))
        del kind
        gc.collect()
        print(sum(each() is not None for each in classes), opt.params.round())
    """
    assert python(source).stdout == "0 [-100.]\n"


@pytest.mark.slow
def test_a_processor_with_no_extensions():
    source = """
        from conversions import check_conversions
        from helpers import bits, noise
        check_conversions(np.float16)
        opt = AdamW([noise(37, "f2"), noise(74)[::2]], max_grad_norm=1.0)
        opt.step([noise(37, "f2", 1), noise(37, seed=2)])
        print(bits(opt.state_dict()["state"]))
    """
    assert python(source, NUMBA_CPU_NAME="generic").stdout == python(source).stdout


@pytest.mark.slow
@posix
def test_a_million_steps_do_not_grow():
    source = """
        import resource
        opt = Adam({"w": np.zeros(8)}, lr=lambda n: 1e-3, max_grad_norm=1.0)
        large = Adam(np.zeros(2**16))
        def train(steps):
            for step in range(steps):
                opt.step({"w": np.ones(8)})
                if step % 100 == 0:
                    rows = np.arange(step // 100 % 8)
                    opt.step({"w": SparseRows(rows, np.ones(rows.size))})
                    large.step(np.ones(2**16))
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, sys.getallocatedblocks()
        before, after = train(20_000), train(10**6)
        print(after[0] / before[0], after[1] - before[1])
    """
    growth, objects = map(float, python(source, NUMBA_OPTIM_THREADING="serial").stdout.split())
    assert growth < 1.01
    assert objects < 500


def test_a_broken_rocm_is_silent_until_it_is_asked_for(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libamdhip64.so").write_text("not a library")
    source = f"""
        {ONE_STEP}
        print("hip" in available_targets(), Adam(p, target=("hip", "cpu")).target)
        try:
            Adam(p, target="hip")
        except TargetUnavailableError as error:
            print("pip install" in str(error) and "ROCm" in str(error))
    """
    done = python(source, ROCM_PATH=str(tmp_path))
    assert (done.stdout.split(), done.stderr) == (["-1.0", "False", "cpu", "True"], "")


@pytest.mark.portable
def test_a_spawned_worker_goes_on_from_a_pickle(tmp_path):
    (tmp_path / "job.py").write_text(
        "import multiprocessing, numpy as np, numba_optim\n"
        "def train(opt):\n"
        "    opt.step(np.ones(3, 'f4'))\n"
        "    return opt\n"
        "if __name__ == '__main__':\n"
        "    opt = train(numba_optim.Adam(np.zeros(3, 'f4'), lr=1.0))\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        theirs = pool.apply(train, [opt])\n"
        "    print(theirs.steps, (theirs.params == train(opt).params).all())\n"
    )
    assert run(sys.executable, tmp_path / "job.py").stdout.split() == ["2", "True"]


@pytest.mark.parametrize("order", [1, -1])
def test_reloading_the_modules_gives_steps_or_an_error(order):
    source = """
        import gc, importlib
        opt = Adam(np.zeros(3), lr=1.0)
        opt.step(np.ones(3))
        importlib.reload(sys.modules["numba_optim"])
        opt.step(np.ones(3, "f4"))
        for name in [name for name in sys.modules if "numba_optim" in name][:: int(sys.argv[1])]:
            importlib.reload(sys.modules[name])
        gc.collect()
        for grad in (np.ones(3), np.ones(6)[::2], np.ones(3, "f2"), SparseRows([0, 1, 2], [1] * 3)):
            try:
                opt.step(grad)
                print("stepped")
            except RuntimeError as error:
                print("refused" if "reloaded" in str(error) else error)
            assert (opt.params.round() == -opt.steps).all()
    """
    outcomes = python(source, order).stdout.splitlines()
    assert len(outcomes) == 4
    assert set(outcomes) <= {"stepped", "refused"}


@pytest.mark.slow
def test_two_imports_of_the_package_work_side_by_side():
    source = """
        old = Adam(np.zeros(3), lr=1.0)
        old.step(np.ones(3))
        for name in [name for name in sys.modules if name.startswith("numba_optim")]:
            del sys.modules[name]
        import numba_optim
        new = numba_optim.Adam(np.zeros(3), lr=1.0)
        for grad in (np.ones(3), np.ones(6)[::2], memoryview(np.ones(3))):
            new.step(grad), old.step(grad)
        print(old.params.round()[0], new.params.round()[0])
    """
    assert python(source).stdout.split() == ["-4.0", "-3.0"]
