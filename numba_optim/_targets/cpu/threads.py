"""Deciding whether a step should use threads, by timing both ways in the user's own loop.

No size threshold can decide it. Threads lose when a core is taken, and when they spin against
the BLAS threads of the user's next matmul, where the cost lands outside the step.
"""

import contextlib
import ctypes
import functools
import math
import os
import sys
import threading
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import numba

from ..._guards import uninterrupted
from ..._native.objects import is_only_thread
from . import sequence

SETTING = "NUMBA_OPTIM_THREADING"
MODES = ("auto", "serial", "parallel")
ELEMENTS_PER_THREAD = 2**14  # a few microseconds of work: less cannot repay waking a thread
STARTS_THREADED = 2**22  # milliseconds of work: here threads rarely lose
SAMPLES = 5  # timed steps on each side of a comparison, after one that is discarded
PATIENCE = 50  # steps run the better way for this many times what the worse way cost
MOST_BACKOFF = 8  # each verdict that repeats the last doubles that, up to this factor
STEP, GAP = range(2)  # the two times in a sample
SHORTEST_WAIT, LONGEST_WAIT = 40, 5000  # steps between trials

_launching = threading.Lock()  # a second threaded step at once would find no free cores


def _inherited_a_pool() -> bool:
    """Whether this module is first imported in a worker whose parent had started threads."""
    pool = sys.modules.get("numba.np.ufunc.parallel")
    multiprocessing = sys.modules.get("multiprocessing")
    started = getattr(pool, "_is_initialized", False)
    return bool(started and multiprocessing and multiprocessing.parent_process())


# GNU OpenMP kills or hangs a forked child that uses it after its parent did.
_forked = _inherited_a_pool()


def _note_fork() -> None:
    global _forked  # noqa: PLW0603
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def _openmp_settings() -> list[tuple[Callable[[int], object], int]]:
    """The two that Numba overwrites when it starts its threads: each one's setter and its value."""
    with contextlib.suppress(ImportError, OSError, AttributeError):  # there may be no OpenMP
        from numba.np.ufunc import omppool  # type: ignore[attr-defined]

        # Windows does not look for a function in the libraries that a module is linked to.
        openmp = ctypes.CDLL("vcomp140" if os.name == "nt" else omppool.__file__)
        nesting = "nested" if os.name == "nt" else "max_active_levels"
        return [
            (openmp.omp_set_num_threads, openmp.omp_get_max_threads()),
            (openmp[f"omp_set_{nesting}"], openmp[f"omp_get_{nesting}"]()),
        ]
    return []


@functools.cache
@uninterrupted()
def start_threads() -> str:
    """Start Numba's threads, and undo what that does to the process. Returns the layer's name."""
    import multiprocessing

    settings, start_method = _openmp_settings(), multiprocessing.get_start_method(allow_none=True)
    # Numba would settle the start method for good, and for any but this one start a helper process.
    multiprocessing.set_start_method("spawn", force=True)
    try:
        numba.get_num_threads()
    finally:
        multiprocessing.set_start_method(start_method, force=True)
    for restore, value in settings:
        restore(value)
    return str(numba.threading_layer())


def _may_use_threads() -> bool:
    """The workqueue layer aborts the process if another thread starts a parallel loop meanwhile."""
    return not _launching.locked() and (start_threads() != "workqueue" or is_only_thread())


def threading_mode() -> str:
    mode = os.environ.get(SETTING) or "auto"
    if mode not in MODES:
        raise ValueError(f"{SETTING} is {mode!r}; it must be one of {', '.join(MODES)}")
    return mode


class Chooser:
    """Keeps to the faster way, and now and then gives the other a short trial."""

    def __init__(self, threaded: bool) -> None:
        self.threaded = threaded  # for the next step
        self._on_trial = False
        self._left = SHORTEST_WAIT if threaded else SAMPLES + 1
        self._taken = 0  # steps since the last switch
        self._samples: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
        self._serial_time = 0.0  # unknown at first
        self._credit = 0.0  # what threads have saved lately
        self._verdict: bool | None = None
        self._backoff = 1
        self._long_gap = math.inf  # the user's code has changed if it keeps taking this long

    def record(self, step: float, gap: float) -> None:
        """Note how long a step took, and how long the user's code then ran until the next."""
        self._taken += 1
        self._left -= 1
        if self._taken > 1:  # the first step after a switch pays for waking threads or caches
            samples = self._samples[self.threaded]
            samples.append((step, gap))
            del samples[:-SAMPLES]
            if self.threaded and self._serial_time:
                # Medians miss the rare long stall behind a busy core, so keep an account too.
                saving = self._serial_time - step
                self._credit = min(self._credit + saving, PATIENCE * self._serial_time)
                if self._credit < -SAMPLES * self._serial_time:
                    self._settle(threaded=False, loss=-self._credit)
                    return
                if gap > self._long_gap and self._sorted(True, GAP)[0] > self._long_gap:
                    self._left, self._verdict = 0, None  # threads may be the cause, so look now
        if self._left > 0:
            return
        if self._on_trial:
            advantage = self._advantage_of_threads()
            self._settle(advantage > 0, abs(advantage) * (SAMPLES + 1))
        else:
            self._switch(not self.threaded)
            self._on_trial, self._left = True, SAMPLES + 1

    def _sorted(self, threaded: bool, column: int) -> list[float]:
        return sorted(sample[column] for sample in self._samples[threaded])

    def _median(self, threaded: bool, column: int) -> float:
        return self._sorted(threaded, column)[SAMPLES // 2]

    def _advantage_of_threads(self) -> float:
        self._serial_time = self._median(False, STEP)
        saving = self._serial_time - self._median(True, STEP)
        # The user's code has noise of its own, so blame threads only if nearly all its runs
        # after them were slower than nearly all the others.
        blamed = self._sorted(True, GAP)[1] > self._sorted(False, GAP)[-2]
        return saving - (self._median(True, GAP) - self._median(False, GAP)) * blamed

    def _settle(self, threaded: bool, loss: float) -> None:
        if threaded != self.threaded:
            self._switch(threaded)
        # Threads can slow the whole loop, while a serial trial only slows its own steps.
        stride = self._serial_time + (0.0 if threaded else self._median(False, GAP))
        # A trial costs more than its timed steps show: caches refill, and threads go on spinning.
        self._backoff = min(2 * self._backoff, MOST_BACKOFF) if threaded == self._verdict else 1
        self._verdict = threaded
        self._long_gap = 1.5 * self._median(True, GAP) + stride if threaded else math.inf
        wait = PATIENCE * self._backoff * loss / max(stride, 1e-9)
        self._on_trial, self._left = False, int(min(max(wait, SHORTEST_WAIT), LONGEST_WAIT))

    def _switch(self, threaded: bool) -> None:
        if not self.threaded:
            self._serial_time = self._median(False, STEP)
        self.threaded, self._taken, self._credit = threaded, 0, max(self._credit, 0.0)


class Timing(NamedTuple):
    took: float
    ended: float


class Threads:
    """Launches steps of about one size, with threads or without."""

    def __init__(self, elements: int, mode: str) -> None:
        self._most = elements // ELEMENTS_PER_THREAD
        possible = self._most > 1 and numba.config.NUMBA_NUM_THREADS > 1
        self.mode = mode if possible else "serial"
        self._chooser = Chooser(threaded=elements >= STARTS_THREADED)
        self._last: Timing | None = None

    def launch(self, table: int, ticket: int, omit: int, timed: bool = True) -> int:
        """Call `sequence.run`, and return its status."""
        if self.mode == "serial" or _forked:
            return sequence.serial.call(table, ticket, 1, omit)
        began = perf_counter()
        if timed and self._last and self.mode == "auto":
            self._chooser.record(self._last.took, began - self._last.ended)
            self._last = None
        if (self.mode == "parallel" or self._chooser.threaded) and _may_use_threads():
            with _launching:
                parts = min(self._most, numba.get_num_threads())
                status = sequence.threaded.call(table, ticket, parts, omit)
        else:
            status = sequence.serial.call(table, ticket, 1, omit)
        if timed and status == sequence.DONE:
            ended = perf_counter()
            self._last = Timing(ended - began, ended)
        return status
