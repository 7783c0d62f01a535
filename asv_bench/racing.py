"""Timing functions side by side.

Every round times each of them in turn, so a noisy machine slows all of them alike. A figure is the
median over the rounds of the ratio within a round.
"""

import time
import timeit

import numpy as np

clock = time.perf_counter


def seconds_per_step(step, count):
    """A function with an argument gets 0 and 1 in turn."""
    if step.__code__.co_argcount == 0:
        return timeit.timeit(step, timer=clock, number=count) / count
    began = clock()
    for turn in range(count):
        step(turn & 1)
    getattr(step, "finish", lambda: None)()
    return (clock() - began) / count


def race(steps, rounds, seconds=0.2):
    """Each contestant's mean step time in each round."""
    counts = {}
    for name, step in steps.items():
        seconds_per_step(step, 1)
        once = seconds_per_step(step, 1)
        if once < 0.05:  # the least of several, since early steps may compile or start threads
            once = min(seconds_per_step(step, 10) for _ in range(5))
        counts[name] = max(1, round(seconds / once))
    times = {name: [] for name in steps}
    for number in range(rounds):
        for name in list(steps)[:: 1 if number % 2 else -1]:
            time.sleep(0.03)  # until the last contestant's threads have stopped spinning
            if counts[name] > 1:
                seconds_per_step(steps[name], 2)
            times[name].append(seconds_per_step(steps[name], counts[name]))
    return {name: np.array(each) for name, each in times.items()}


def duration(seconds):
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * factor:.3g} {unit}"


def ratio(times, others):
    """The median of `times` over `others`, and the quartiles, as text."""
    return "{:.2f}× ({:.2f}–{:.2f})".format(*np.percentile(times / others, [50, 25, 75]))
