"""Fork, threads, signals and unfriendly installs, each in a process of its own."""

import functools
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import ROOT, python

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")
THREADED = {"NUMBA_OPTIM_THREADING": "parallel", "NUMBA_NUM_THREADS": "3"}
ONE_STEP = "p = np.zeros(3); Adam(p, lr=1.0).step(np.ones(3)); print(p.round(3)[0])"


@functools.cache
def layer_settings(layer):
    """The environment that selects a threading layer, or None if it is not installed."""
    libraries = [str(Path(sys.prefix, "lib")), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    settings = {
        "NUMBA_THREADING_LAYER": layer,
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        **THREADED,
    }
    works = python("import numba; numba.get_num_threads()", check=False, **settings).returncode == 0
    return settings if works else None


@pytest.fixture(params=["omp", "tbb", "workqueue"])
def layer(request):
    return layer_settings(request.param) or pytest.skip(f"{request.param} is not installed")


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


@posix
def test_a_forked_child_steps_after_its_parent_used_threads(layer):
    source = """
        import numba, threading
        opt, grad = Adam(np.zeros(10**6, "f4"), lr=1.0), np.ones(10**6, "f4")
        opt.step(grad)
        stop = False
        def keep_stepping():
            while not stop:
                opt.step(grad)
                os.sched_yield()
        for busy in (False, True):
            thread = threading.Thread(target=keep_stepping if busy else None)
            thread.start()
            child = os.fork()
            if not child:
                opt.step(grad)
                Adam(np.zeros(10**6, "f4")).step(grad)
                whole = np.ptp(opt.params) == 0 and round(-opt.params[0]) == opt.steps
                os._exit(0 if whole else 3)
            stop = busy
            thread.join()
            assert os.waitpid(child, 0)[1] == 0
        print(numba.threading_layer())
    """
    assert python(source, timeout=120, **layer).stdout.split()[-1] == layer["NUMBA_THREADING_LAYER"]


def test_threads_with_separate_optimizers_and_with_one(layer):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        grad = np.ones(200_000, "f4")
        def train(opt, steps=100):
            for _ in range(steps):
                opt.step(grad)
            return opt.params.tobytes(), opt.steps
        new = lambda: AdamW(np.ones(200_000, "f4"))
        shared = new()
        with ThreadPoolExecutor(4) as pool:
            separate = set(pool.map(train, [new() for _ in range(4)]))
            list(pool.map(train, [shared] * 4))
        print(separate == {train(new())}, train(shared, 0) == train(new(), 400))
    """
    assert python(source, **layer).stdout.split() == ["True", "True"]


def test_results_do_not_depend_on_the_thread_count():
    source = """
        import hashlib, numba, pickle
        from helpers import bfloat16, noise, snapshot
        def arrays(seed):
            return [noise(n, "f4", seed) for n in (70_001, 3, 0, 4097)] + [
                noise((301, 207), "f4", seed)[:, ::2], noise(50_003, bfloat16, seed)]
        for mode, threads in [("serial", 1), ("auto", 5), *(("parallel", n) for n in (1, 2, 3, 5))]:
            os.environ["NUMBA_OPTIM_THREADING"] = mode
            numba.set_num_threads(threads)
            options = dict(master_weights=False, stochastic_rounding=True)
            opt = AdamW(arrays(0), max_grad_norm=1.0, **options)
            norms = [opt.step(arrays(step % 3)).grad_norm for step in range(15)]
            print(hashlib.sha256(repr((norms, snapshot(opt))).encode()).hexdigest())
    """
    digests = python(source, NUMBA_NUM_THREADS="5").stdout.split()
    assert digests == digests[:1] * 6


@pytest.mark.skipif(sys.platform != "linux", reason="reads GNU OpenMP's settings")
def test_threads_leave_the_users_openmp_settings_alone():
    source = """
        import ctypes, numba
        openmp = ctypes.CDLL("libgomp.so.1")
        Adam(np.zeros(10**6)).step(np.ones(10**6))
        print(openmp.omp_get_max_threads(), openmp.omp_get_max_active_levels())
        print(numba.threading_layer())
    """
    settings = layer_settings("omp") or pytest.skip("omp is not installed")
    assert python(source, OMP_NUM_THREADS="1", **settings).stdout.split() == ["1", "1", "omp"]


def test_a_disabled_jit_is_named():
    done = python(ONE_STEP, check=False, NUMBA_DISABLE_JIT="1")
    assert "TargetUnavailableError: target 'cpu' cannot run: NUMBA_DISABLE_JIT" in done.stderr


def test_an_unknown_layout_of_objects_is_named():
    source = "from numba_optim._native import objects; objects.HEAD += 4; " + ONE_STEP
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


def test_a_large_step_releases_the_gil():
    source = """
        import threading
        opt, grad = Adam(np.zeros(2**22, "f4")), np.ones(2**22, "f4")
        opt.step(grad)
        sys.setswitchinterval(1000)  # from here on, a thread runs only if the GIL is given away
        gate, ran = threading.Lock(), []
        gate.acquire()
        threading.Thread(target=lambda: ran.append(gate.acquire())).start()
        gate.release()
        for _ in range(200):
            if not ran:
                opt.step(grad)
        print(ran)
    """
    assert python(source, NUMBA_OPTIM_THREADING="serial").stdout.strip() == "[True]"


@posix
@pytest.mark.parametrize("sparse", [False, True])
def test_ctrl_c_leaves_whole_steps(backend, sparse):
    source = """
        import random, signal, standin
        from backends import Backend
        standin.connect()
        backend, sparse = Backend(sys.argv[1], sys.argv[2] == "True"), sys.argv[3] == "True"
        params = [np.zeros(9000), np.zeros((40, 6), "f4")[:, ::2], np.zeros(3, "f4")]
        grads = backend.put([np.ones_like(p) for p in params])
        if sparse:
            grads[2] = SparseRows([0, 1, 2], np.ones(3, "f4"))
        options = dict(betas=(0, 0.5), eps=0, skip_nonfinite=True)  # each step moves by 1
        opt = backend.make(Adam, params, lr=lambda n: 1.0, **options)
        opt.step(grads)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        random.seed(0)
        for _ in range(150):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-3))
                for _ in range(2000):  # bounded, as Python drops an interrupt in a finalizer
                    opt.step(grads)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
            for p, state in zip(opt.params, opt.state.values()):
                assert state["step"] == opt.steps and (np.round(p) == -opt.steps).all()
        print(opt.steps)
    """
    assert int(python(source, backend.target, backend.on_device, sparse).stdout) > 10


@pytest.fixture
def install(tmp_path):
    """A copy of the package with nothing compiled, in the folder that a process starts in."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "numba_optim", tmp_path / "numba_optim", ignore=ignore)
    return tmp_path


def test_an_install_with_nowhere_to_cache(install):
    # Permissions do not stop root, but a file in the place of each folder does.
    for package in list(install.rglob("__init__.py")):
        (package.parent / "__pycache__").touch()
    (install / "file").touch()
    nowhere = dict.fromkeys(
        ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(install / "file" / "x")
    )
    done = python(ONE_STEP, cwd=install, **nowhere)
    assert (done.stdout.strip(), done.stderr) == ("-1.0", "")
    assert not list(install.rglob("*.code"))
    assert (
        "not working"
        in python(
            "from numba_optim._native import cache; print(cache.report())", cwd=install, **nowhere
        ).stdout
    )


def test_the_cache_is_shared_reused_and_never_stale(install):
    cache = {"cwd": install, "NUMBA_CACHE_DIR": str(install / "cache")}
    cache["PYTHONDONTWRITEBYTECODE"] = "1"  # Python's own cache would miss the edit below
    source = f"""
        from numba.core import event
        with event.install_recorder("numba:run_pass") as recorder:
            {ONE_STEP.replace("np.zeros(3)", "np.zeros(3, sys.argv[1])")}
        print("compiled" if recorder.buffer else "cached")
    """

    def outcome(dtype="f4"):
        return python(source, dtype, **cache).stdout.split()

    with ThreadPoolExecutor(3) as pool:
        assert [value for value, _ in pool.map(outcome, ["f4", "f8", "f4"])] == ["-1.0"] * 3
    assert outcome("f4") == outcome("f8") == ["-1.0", "cached"]

    files = {file: file.read_bytes() for file in (install / "cache").rglob("*.code")}
    damages = [
        lambda good: good[:100],
        lambda good: good[:900] + bytes(4096) + good[4996:],
        lambda good: good[:900] + bytes([good[900] ^ 4]) + good[901:],
    ]
    damaged = {file: damages[k % 3](good) for k, (file, good) in enumerate(files.items())}
    for file, content in damaged.items():
        file.write_bytes(content)
    assert outcome() == ["-1.0", "compiled"]
    assert sum(file.read_bytes() == content for file, content in damaged.items()) == 1  # float64's
    assert outcome() == ["-1.0", "cached"]

    rule = install / "numba_optim" / "_kernels" / "rule.py"
    times = rule.stat()
    rule.write_text(rule.read_text("utf-8").replace("k * p - ", "k * p + "), "utf-8")
    os.utime(rule, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert outcome() == ["1.0", "compiled"]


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
