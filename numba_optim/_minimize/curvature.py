"""Each element's own scale, from how fast its gradient changes when it moves.

An element has a size, which is how large it is or will be, and a width, 1/√curvature. Moving
any element by its width changes the loss by the same amount, whatever the units.
"""

import math
import time
from typing import Any, NamedTuple

import numpy as np

from .._inputs.arrays import Array
from .objective import widened
from .problem import Point, Problem

PROBES = 4  # random directions for each estimate of a large problem's widths


class Scales(NamedTuple):
    """For each parameter an array, or one number for all its elements."""

    sizes: list[Any]
    widths: list[Any]


def difference_step(problem: Problem) -> float:
    """The share of an element's size by which to move it, to see its gradient change."""
    return math.pow(problem.gradient_error, 0.4)


def _width(curvature: Any, slope: Any, size: Any, loss: float) -> Any:
    """Where the loss is straight or flat, the element's size stands in for the curvature."""
    least = np.maximum(abs(slope) * size, 1e-12 * loss)
    return size / np.sqrt(np.maximum(curvature * size * size, least))


def measure_each(problem: Problem, point: Point, earlier: Scales | None) -> Scales:
    """With a call for each element."""
    loss = abs(point.cost) or 1.0
    smooth, (slopes, _) = problem.smooth_slopes(point), problem.steepest_slopes(point)
    scales = Scales([], [])
    for slot, variable in enumerate(problem.variables):
        sizes = np.array(abs(widened(point.x[slot])))
        if earlier:  # an element that passes through zero keeps most of its size
            np.maximum(sizes, 0.9 * earlier.sizes[slot], out=sizes)
        widths = np.zeros(variable.shape)
        frozen = np.broadcast_to(variable.options["frozen"], variable.shape)
        for index in np.ndindex(variable.shape) if point.jac[slot] is not None else ():
            if not frozen[index] and time.monotonic() < problem.deadline:
                element = _Element(problem, point, slot, index, smooth[slot][index])
                sizes[index], curvature = element.measure(sizes[index], slopes[slot][index], loss)
                widths[index] = _width(curvature, slopes[slot][index], sizes[index], loss)
        scales.sizes.append(sizes)
        scales.widths.append(widths)
    return scales


class _Element(NamedTuple):
    problem: Problem
    point: Point
    slot: int
    place: tuple[int, ...]
    smooth: Any  # its gradient

    def moved(self, move: complex) -> list[Array]:
        moves: list[Any] = [0.0] * len(self.point.x)
        moves[self.slot] = np.zeros_like(widened(self.point.x[self.slot]))
        moves[self.slot][self.place] = move
        return self.problem.moved(self.point.x, moves)

    def curvature(self, step: complex) -> float:
        """It is NaN if the loss is not finite on either side."""
        for move in (step, -step):
            x = self.moved(move)
            run = abs((widened(x[self.slot]) - widened(self.point.x[self.slot]))[self.place])
            if run > 0 and (there := self.problem.evaluate(x)).finite:
                slope = self.problem.smooth_slopes(there)[self.slot][self.place]
                return float(abs(slope - self.smooth) / run)
        return math.nan

    def measure(self, size: Any, slope: Any, loss: float) -> tuple[float, float]:
        """The element's size and curvature. A size of zero means that nothing could be learnt."""
        share, downhill = difference_step(self.problem), -slope / abs(slope) if slope else 1.0
        if size == 0:
            return self._measure_at_zero(share * downhill, loss)
        curvature = self.curvature(share * size * downhill)
        # If the loss is straight for far more than the element's size, that is not its real size.
        for _ in range(6 if slope and curvature * size < 1e-3 * abs(slope) else 0):
            fall = 100 * size * abs(slope)
            rounding = 4 * self.problem.epsilon * loss
            cost = self.problem.cost_at(self.moved(100 * size * downhill))
            if not abs(self.point.cost - cost - fall) <= fall / 2 + rounding:
                break
            size *= 100
        return size, curvature if math.isfinite(curvature) else 0.0

    def _measure_at_zero(self, step: complex, loss: float) -> tuple[float, float]:
        """Its size is taken to be the distance over which it would change the loss entirely."""
        size, curvature = loss / abs(self.smooth) if self.smooth else 1.0, 0.0
        for _ in range(5):
            guess, curvature = size, self.curvature(step * size)
            if math.isnan(curvature):
                size, curvature = 1e-4 * guess, 0.0
            elif curvature > 0:
                size = math.sqrt(loss / curvature)
                size = min(size, guess) if self.smooth else size
            elif not self.smooth:
                return 0.0, 0.0
            if 1e-3 < size / guess < 1e3:
                break
        return size, curvature


def measure_all(problem: Problem, point: Point, earlier: Scales | None, rounds: int) -> Scales:
    """With `PROBES` calls a round, however many elements there are.

    All the elements move by their widths, with random signs. One whose gradient then changes by
    more than its share was too wide, and is narrowed for the next round.
    """
    loss, smooth = abs(point.cost) or 1.0, problem.smooth_slopes(point)
    sizes = []
    for slot, x in enumerate(point.x):
        size = float(abs(widened(x)).max(initial=0))
        if earlier and earlier.sizes[slot]:
            size = max(size, 0.9 * earlier.sizes[slot])
        elif total := float(abs(smooth[slot]).sum()):
            # The array may start at or near zero. Moved by this much, it could cancel the loss.
            size = max(size, loss / total * (1e-2 if size else 1.0))
        sizes.append(size)
    known = earlier and all(np.any(width) for width in earlier.widths)
    widths = earlier.widths if earlier and known else sizes
    random = np.random.default_rng(problem.objective.njev)
    for _ in range(rounds):
        widths = _narrowed(problem, point, Scales(sizes, widths), smooth, random)
    return Scales(sizes, widths)


def _narrowed(
    problem: Problem, point: Point, scales: Scales, smooth: list[Array], random: np.random.Generator
) -> list[Any]:
    loss, pairs = abs(point.cost) or 1.0, list(zip(*scales, strict=True))
    shares = [float(np.mean(width)) / size for size, width in pairs if size and np.any(width)]
    if not shares:
        return scales.widths
    length = difference_step(problem) / max(shares)
    sums = [np.zeros(x.shape) for x in point.x]
    for _ in range(PROBES):
        _add_probe(
            sums, problem, point, [length * width for width in scales.widths], smooth, random
        )
    widths = []
    for total, slope, (size, width) in zip(sums, smooth, pairs, strict=True):
        # In place, since these arrays may be large.
        curvature = np.sqrt(total, out=total)
        curvature /= np.where(width > 0, width, 1.0) * (length * math.sqrt(PROBES))
        largest = float(abs(slope).max(initial=0))
        widths.append(_smoothed(curvature, size, _width(0.0, largest, size, loss)))
    return widths


def _add_probe(
    sums: list[Array],
    problem: Problem,
    point: Point,
    steps: list[Any],
    smooth: list[Array],
    random: np.random.Generator,
) -> None:
    """Add the squared changes of the gradient, for one choice of signs."""

    def signed(slot: int) -> Any:
        signs = 2 * random.integers(0, 2, sums[slot].shape, np.int8) - 1
        step = 0.0 if point.jac[slot] is None else steps[slot]
        return signs * (step * (1 + 1j) if problem.variables[slot].is_complex else step)

    x = problem.moved(point.x, [signed(slot) for slot in range(len(sums))])
    slopes = problem.slopes_at(x) or smooth
    del x
    for total, after, before in zip(sums, slopes, smooth, strict=True):
        np.add(total, abs(after - before) ** 2, out=total)


def _smoothed(curvature: Array, size: float, straight: float) -> Any:
    """Widths without the noise of the random signs: one number, if they differ by no more."""
    curved = curvature > 0
    if size == 0 or not curved.any():
        return float(straight)
    logs = np.log(curvature, out=curvature, where=curved)
    logs *= -0.5
    middle = float(np.mean(logs, where=curved))
    # By chance, a few of many elements seem far wider than they are. None seems far narrower.
    narrowest = float(np.min(logs, where=curved, initial=middle))
    very_wide = np.count_nonzero(curved & (logs > middle + 1))
    if narrowest > middle - 1 and very_wide <= 0.01 * logs.size:
        return math.exp(middle)
    np.copyto(logs, middle, where=~curved | (abs(logs - middle) < 0.5))
    return np.exp(logs, out=logs)
