"""The command line: `python -m numba_optim info`, `bench` and `check`."""

import argparse
import importlib.util
import json
import platform
import sys
from collections.abc import Callable, Sequence
from importlib import metadata

import numba

from .. import __version__, _targets
from .._compiler import cache, jit, machine_code, process
from .._cpu.cpu_target import THREADING_SETTING, threading_mode
from .._errors import TargetUnavailableError
from .._gpu.runtime import versions
from .._kernels.formats import FLOATS
from . import bench, check


def _dims(text: str) -> tuple[int, ...]:
    parts = text.lower().split("x")
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape like 64x32x128")
    return tuple(map(int, parts))


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m numba_optim")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, threads, and which targets can run")

    def command(name: str, summary: str) -> Callable[..., object]:
        style = argparse.ArgumentDefaultsHelpFormatter
        own = commands.add_parser(name, help=summary, formatter_class=style, allow_abbrev=False)
        add = own.add_argument
        add("--target", choices=("auto", *_targets.NAMES), default="auto", help="where it runs")
        add("--json", action="store_true", help="print one JSON object")
        return add

    add = command("bench", "time a step, and verify it against a float64 reference")
    add("--optimizer", choices=list(bench.OPTIMIZERS), default="adamw", help="the algorithm")
    add("--dims", type=_dims, default="1024x1024", help="the parameter's shape")
    add("--dtype", choices=FLOATS, default="float32", help="of the parameter and its gradient")
    add("--lr", type=float, default=1e-3, help="learning rate")
    add("--beta1", type=float, default=0.9, help="decay of the first moment")
    add("--beta2", type=float, default=0.999, help="decay of the second moment")
    add("--eps", type=float, default=1e-8, help="added to the denominator")
    add("--weight-decay", type=float, help="None means the optimizer's own default")
    add("--no-correct-bias", action="store_true", help="for transformers_adamw")
    add("--amp", action="store_true", help="pass grad_scale and found_inf to each step")
    add("--scale", type=float, help="with --amp, the loss scale; None means 1024")
    add("--found-inf", action="store_true", help="with --amp, report an overflow at each step")
    add("--iterations", type=_positive, default=100, help="timed steps")
    add("--threads", type=_positive, help="the most CPU threads to use; None means all")
    add = command("check", "verify every algorithm, dtype and feature on a target, then time it")
    add("--only", default="", metavar="WORD", help="run the checks with it in their name, untimed")
    add("--elements", type=_positive, help="in the large array; None means 2^24, or 2^28 on a GPU")
    return parser


def _info() -> None:
    if _targets.GPUS["hip"].may_be_present() and importlib.util.find_spec("torch"):
        importlib.import_module("torch")  # which shows whether it brings a HIP runtime of its own
    print(f"numba_optim {__version__}, Python {platform.python_version()}, {platform.platform()}")
    for package in ("numpy", "numba", "llvmlite", "ml_dtypes", "numba-hip", "numba-cuda", "mpi4py"):
        print(f"{package}: {versions(package).get(package, 'not installed')}")
    layer, threads = process.start_threads(), numba.get_num_threads()
    print(f"threads: {threads}, layer {layer}, {THREADING_SETTING}={threading_mode()}")
    print(f"compiler pipeline: {jit.PIPELINE}")
    print(f"disk cache: {cache.report()}")
    cpu = f"target 'cpu' can run: Numba compiles for {machine_code.processor()[0]}"
    print(_targets.why_unavailable("cpu") or cpu)
    for name, module in _targets.GPUS.items():
        if problem := _targets.why_unavailable(name):
            print(problem)
        else:
            vendor = module.bind()
            kinds = ", ".join(map(vendor.architecture, range(len(vendor.api.gpus))))
            print(f"target {name!r} can run: {len(vendor.api.gpus)} device(s) found ({kinds})")
            if caution := vendor.runtime_warning():
                print(f"caution: {caution}")
    if any(int(version.partition(".")[0]) < 14 for version in _rocm_cupy_versions()):
        print("caution: on ROCm, CuPy's arrays can be used only from CuPy 14 on; upgrade it")


def _rocm_cupy_versions() -> list[str]:
    names = metadata.packages_distributions().get("cupy", [])
    return [metadata.version(name) for name in names if "rocm" in name or name.startswith("amd")]


def main(argv: Sequence[str] | None = None) -> int:
    """Exit with 0 for success, 1 for a wrong result and 2 for a request that cannot be met."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        if arguments.command == "info":
            _info()
            return 0
        if arguments.command == "check":
            report = check.run(arguments.target, arguments.only, arguments.elements)
        else:
            report = bench.run(arguments)
    except (TargetUnavailableError, ValueError, MemoryError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2
    if arguments.json:  # in which there is no infinity
        print(json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: None)))
    else:
        print((check if arguments.command == "check" else bench).as_text(report))
    return 0 if report["passed"] else 1
