"""Deciding whether a step should use threads, by timing both ways in the user's own loop.

No size threshold can decide it. Threads lose when a core is taken, and when they spin against
the BLAS threads of the user's next matmul, where the cost lands outside the step.
"""

import math

SAMPLES = 5  # timed steps on each side of a comparison, after one that is discarded
PAYBACK = 50  # the next trial waits until steps have taken this many times what the last one lost
MOST_BACKOFF = 8  # the wait doubles whenever a trial confirms the choice, up to this factor
STEP, GAP = range(2)  # the two times in a sample
SHORTEST_WAIT, LONGEST_WAIT = 40, 5000  # steps between trials


class ThreadChooser:
    """Keeps to the faster way, and now and then gives the other a short trial."""

    def __init__(self, threaded: bool) -> None:
        self.threaded = threaded  # for the next step
        self._on_trial = False
        self._left = SHORTEST_WAIT if threaded else SAMPLES + 1
        self._taken = 0  # steps since the last switch
        self._samples: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
        self._serial_time = 0.0  # unknown at first
        self._credit = 0.0  # what threads have saved lately
        self._last_choice: bool | None = None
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
                self._credit = min(self._credit + saving, PAYBACK * self._serial_time)
                if self._credit < -SAMPLES * self._serial_time:
                    self._settle(threaded=False, loss=-self._credit)
                    return
                if gap > self._long_gap and self._sorted(True, GAP)[0] > self._long_gap:
                    self._left, self._last_choice = 0, None  # threads may be the cause, so look now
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
        self._backoff = min(2 * self._backoff, MOST_BACKOFF) if threaded == self._last_choice else 1
        self._last_choice = threaded
        self._long_gap = 1.5 * self._median(True, GAP) + stride if threaded else math.inf
        wait = PAYBACK * self._backoff * loss / max(stride, 1e-9)
        self._on_trial, self._left = False, int(min(max(wait, SHORTEST_WAIT), LONGEST_WAIT))

    def _switch(self, threaded: bool) -> None:
        if not self.threaded:
            self._serial_time = self._median(False, STEP)
        self.threaded, self._taken, self._credit = threaded, 0, max(self._credit, 0.0)
