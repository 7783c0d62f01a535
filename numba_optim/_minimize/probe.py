"""How much lower the loss could go from a point, from a few dozen calls around it.

A small gradient or a level loss proves nothing in a narrow valley. So this takes Newton steps, on
differences of the gradient, and adds what they gain to what the last of them still promises.
The run never moves to the points that are found here.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._inputs.arrays import Array
from .curvature import difference_step, measure_all
from .objective import widened
from .problem import Point, Problem

FULL_HESSIAN = 16  # the most unknowns for which every second derivative is measured
CALLS = 36  # no round of those measurements starts after so many, though there are always three
ITERATIONS = 24  # of conjugate gradients, which take its place for more unknowns


class Headroom(NamedTuple):
    found: float  # the fall of the cost that was really seen
    promised: float  # a further fall, which the curvature predicts
    shift: float  # the largest move that was found or promised, as a share of the element's size
    slot: int  # the element that gains most by moving: its parameter,
    position: int  # its place there,
    distance: float  # and how far it moves
    miss: float  # that move as a share of where it ends, or 0 if it ends at zero
    is_flat: bool  # the curvature fades toward the minimum, as that of x⁴ does
    at_corner: bool  # the loss has a corner here, so that its gradient never vanishes
    contradicted: bool  # the loss rose where its gradient said that it would fall


def measure_headroom(
    problem: Problem, point: Point, start: list[Array], tolerance: float, hopeless: float
) -> Headroom:
    """A fall of `tolerance` matters. It gives up once it has found a fall of `hopeless`."""
    return _Search(problem, point, start, tolerance).run(hopeless)


class _Search:
    """It works on flat vectors of float64, in which a complex element takes two places."""

    def __init__(self, problem: Problem, point: Point, start: list[Array], tolerance: float):
        self.problem, self.origin, self.point, self.tolerance = problem, point, point, tolerance
        self.start = start
        self.is_flat = self.at_corner = self.contradicted = False
        # The most that a difference of the loss has disagreed with the gradient, and the move
        # that would lower the loss if that difference were right.
        self.mismatch: tuple[float, Array] | None = None
        self.parts = [1 + variable.is_complex for variable in problem.variables]
        self.ends = np.cumsum([x.size * n for x, n in zip(point.x, self.parts, strict=True)])

    def flat(self, arrays: list[Array]) -> Array:
        pieces = [np.ascontiguousarray(widened(each)).ravel().view(float) for each in arrays]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def spread(self, values: list[Any]) -> Any:
        """From a value for each element or each parameter to one for each place."""
        if len(values) == 1 and np.ndim(values[0]) == 0:
            return values[0]
        triples = zip(values, self.point.x, self.parts, strict=True)
        return np.concatenate([np.repeat(np.broadcast_to(v, x.shape), n) for v, x, n in triples])

    def moved(self, step: Array, stop_at_zero: bool = False) -> list[Array]:
        pieces = zip(np.split(step, self.ends[:-1]), self.point.x, self.parts, strict=True)
        moves = [(p.view(complex) if n == 2 else p).reshape(x.shape) for p, x, n in pieces]
        return self.problem.moved(self.point.x, moves, stop_at_zero)

    def slope(self) -> tuple[Array, Array]:
        slopes, frees = self.problem.steepest_slopes(self.point)
        return self.flat(slopes), np.broadcast_to(self.spread(frees), (int(self.ends[-1]),))

    def change_of_slope(self, slopes: list[Array]) -> Array:
        """It overwrites `slopes`."""
        change = self.flat(slopes)
        change -= self.flat(self.problem.smooth_slopes(self.point))
        return change

    def run(self, hopeless: float) -> Headroom:
        unknowns = self.problem.count_unknowns() * max(self.parts)
        solve = self.newton if unknowns <= FULL_HESSIAN else self.conjugate_gradients
        promised, step, sizes = solve(hopeless)
        step += self.flat(self.point.x)
        step -= self.flat(self.origin.x)
        self.point, found = self.origin, self.origin.cost - self.point.cost
        shift = float((abs(step) / sizes).max(initial=0))
        gains = abs(self.slope()[0] * step)
        place = int(np.argmax(gains if gains.any() else abs(step) / sizes)) if step.size else 0
        slot = min(int(np.searchsorted(self.ends, place, "right")), len(self.parts) - 1)
        position = (place - (int(self.ends[slot - 1]) if slot else 0)) // self.parts[slot]
        distance = float(abs(step[place])) if step.size else 0.0
        end = abs(self.flat(self.origin.x)[place] + step[place]) if step.size else 0.0
        miss = 0.0 if end <= 1e-2 * distance else float(distance / end)
        miss = miss if unknowns <= FULL_HESSIAN else shift  # whose ends are not exact enough
        flags = self.is_flat, self.at_corner, self.contradicted
        return Headroom(found, promised, shift, slot, position, distance, miss, *flags)

    def attempt(self, step: Array, times: float = 1.0) -> bool:
        """Move by so many times `step`, if the cost is lower there."""
        x = self.moved(step * times, stop_at_zero=True)
        if self.problem.objective.scheme and self.problem.cost_at(x) >= self.point.cost:
            return False
        there = self.problem.evaluate(x)
        if improved := there.finite and there.cost < self.point.cost:
            self.point = there
        return improved

    def follow(self, step: Array, fall: float, worth: float) -> None:
        """Search along `step`, over which the cost would fall by `fall` if it were straight.

        It looks beyond `step` too, if that fall is at least `worth` tolerances.
        """
        rises: list[float] = []  # the slope along `step` at each point that was no lower
        share = 1.0
        while len(rises) < 7:
            there = self.problem.evaluate(self.moved(share * step, stop_at_zero=True))
            if there.finite and there.cost < self.point.cost:
                self.point = there
                break
            slopes = self.problem.steepest_slopes(there)[0]
            rises.append(float(self.flat(slopes) @ step) if there.finite else math.nan)
            del there, slopes
            if share * fall <= 0.01 * self.tolerance:
                self.contradicted = len(rises) > 2 and rises[-1] < -fall / 2
                break
            share /= 8
        # Past a corner the slope is the same at any distance. A smooth loss's would shrink.
        is_level = len(rises) > 1 and 0 < rises[-2] < 2 * rises[-1]
        self.at_corner = is_level and share * fall <= self.tolerance
        # Newton's step falls short where the curvature fades, as toward the minimum of x⁴.
        for _ in range(0 if rises or fall < worth * self.tolerance else 3):
            if not self.attempt(step, 2 * share):
                break
            share, self.is_flat = 3 * share, True

    def newton(self, hopeless: float) -> tuple[float, Array, Array]:
        """The fall that is still promised, the step to it, and the elements' sizes."""
        sizes = []
        for x, start in zip(self.point.x, self.start, strict=True):
            size = np.maximum(abs(widened(x)), 1e-2 * abs(widened(start)))
            sizes.append(np.where(size > 0, size, 1.0))
        size = np.broadcast_to(self.spread(sizes), (int(self.ends[-1]),))
        basis, was_free, promised, step = np.zeros((0, 0)), None, 0.0, np.zeros(size.size)
        for number in range(max(3, CALLS // (int(self.slope()[1].sum()) + 2))):
            slope, free = self.slope()
            if not free.any():
                return 0.0, np.zeros(size.size), size
            if is_new := was_free is None or not np.array_equal(free, was_free):
                basis, was_free = np.eye(int(free.sum())), free
            hessian = self.hessian(basis, free, size)
            if is_new and number == 0:
                flat = abs(np.diag(hessian)) + abs(slope * size)[free] < self.tolerance
                idle = np.flatnonzero(free)[flat]
            # Measured along these directions, the next round resolves far smaller curvatures.
            curvatures, turn = np.linalg.eigh(hessian)
            basis = basis @ turn
            slopes = basis.T @ (slope * size)[free]
            # No direction is trusted for more than the elements' own sizes.
            lengths = -slopes / np.maximum(np.maximum(abs(curvatures), abs(slopes)), 1e-300)
            promised, step = float(-slopes @ lengths / 2), np.zeros(size.size)
            step[free] = basis @ lengths * size[free]
            if promised < (1e-4 if number else 1e-8) * self.tolerance:
                break
            before = self.point
            self.follow(step, 2 * promised, worth=1e-3)
            if self.point is not before:
                step = np.zeros(size.size)
            if self.origin.cost - self.point.cost > hopeless:
                return 0.0, step, size
            if number and self.point is before:
                break
        # Near a minimum the promises collapse from round to round. Along a curved valley each is
        # small, and there are many more to come.
        promised *= 100
        escapes = list(self.escapes(idle, size))
        if curvatures[0] < -self.tolerance:  # a saddle, where the slope may be zero
            down = np.zeros(size.size)
            down[free] = basis[:, 0] * size[free]
            down *= min(1.0, math.sqrt(8 * self.tolerance / -curvatures[0]))
            escapes += [down, -down]
        escapes += self.mismatch[1:] if self.mismatch else ()
        here = self.point
        for escape in escapes:
            if self.attempt(escape) and here.cost - self.point.cost > self.tolerance:
                self.contradicted |= self.mismatch is not None and escape is self.mismatch[1]
                break
            self.point = here
        return promised, step, size

    def hessian(self, basis: Array, free: Array, size: Array) -> Array:
        """Between the columns of `basis`, which are moves of the free elements in their sizes."""
        here, share, columns = self.flat(self.point.x), difference_step(self.problem), []
        slope = self.slope()[0]
        for direction in basis.T:
            step, column = np.zeros(size.size), np.zeros(len(basis))
            step[free] = share * direction * size[free]
            sides = [(sign, self.moved(sign * step)) for sign in (1.0, -1.0)]
            # The side that the limits cut less comes first.
            cuts = [abs((self.flat(x) - here - sign * step) / size).sum() for sign, x in sides]
            for sign, x in sides[::-1] if cuts[0] > cuts[1] + 0.01 * share else sides:
                there = self.problem.evaluate(x)
                if there.finite:
                    change = self.change_of_slope(self.problem.smooth_slopes(there))
                    column = basis.T @ (change * size)[free] * (sign / share)
                    self.note_mismatch(there, self.flat(x) - here, slope + change / 2)
                    break
            columns.append(column)
        matrix = np.nan_to_num(np.array(columns), posinf=0.0, neginf=0.0)
        return matrix / 2 + matrix.T / 2

    def note_mismatch(self, there: Point, move: Array, mean_slope: Array) -> None:
        excess = there.cost - self.point.cost - float(mean_slope @ move)
        least = (
            self.mismatch[0]
            if self.mismatch
            else 10 * self.tolerance * difference_step(self.problem)
        )
        if abs(excess) > least:
            self.mismatch = abs(excess), move * (-3 * self.tolerance / excess)

    def escapes(self, idle: Array, size: Array) -> Iterator[Array]:
        """Long moves of elements that hardly matter here, in case they are on a plateau."""
        here, slope = self.flat(self.point.x), self.slope()[0]
        for place in idle[:4]:
            moves = [-0.7 * here[place], -0.97 * here[place]] if here[place] else []
            if slope[place]:
                moves.append(-3 * self.tolerance / slope[place])
            else:
                moves += [size[place], 100 * size[place]]
            for move in filter(math.isfinite, moves):
                yield move * (np.arange(size.size) == place)

    def conjugate_gradients(self, hopeless: float) -> tuple[float, Array, Any]:
        """As `newton`. Its arrays are updated in place, since they may be large."""
        scales = measure_all(self.problem, self.point, None, rounds=2)
        size = self.spread([size or 1.0 for size in scales.sizes])
        weight = self.spread(scales.widths) ** 2
        del scales
        residual, free = self.slope()
        residual, step, gains = -residual, np.zeros(residual.size), [0.0]
        direction = residual * weight
        product, share = float(residual @ direction), difference_step(self.problem)
        while len(gains) <= ITERATIONS and product > 0 and sum(gains) <= hopeless:
            reach = 1 / float((abs(direction) / size).max())  # which moves an element by its size
            slopes = self.problem.slopes_at(self.moved(direction * (share * reach)))
            if slopes is None:
                break
            change = self.change_of_slope(slopes)
            change *= free
            change /= share * reach
            curvature = float(direction @ change)
            length = product / max(curvature, product / reach)
            step += length * direction
            gains.append(length * product / 2)
            if curvature * reach <= product:  # the loss is straight, or bends down
                self.attempt(direction, 3 * self.tolerance / product)
                break
            change *= length
            residual -= change
            del change, slopes
            product, before = float(residual @ (residual * weight)), product
            direction *= product / before
            direction += residual * weight
            if length * product < 1e-9 * min(self.tolerance, sum(gains)):
                gains += [0.0] * len(gains)  # it has converged, so there is no tail to allow for
                break
        del residual, direction
        largest = [float(abs(widened(x)).max(initial=0)) for x in self.point.x]
        size = self.spread([each or 1.0 for each in largest])
        if not sum(gains):  # no slope at all, as also on a summit
            signs = np.random.default_rng(0).uniform(-1, 1, step.size) * free
            any(self.attempt(signs * size, share) for share in (0.5, 0.05))
            return 0.0, step, size
        before_search = self.point
        self.follow(step, 2 * sum(gains), worth=1.0)
        # Later iterations would have gained more, the more the last half of these did.
        tail = 4 * sum(gains[len(gains) // 2 + 1 :])
        promised = max(sum(gains) - (before_search.cost - self.point.cost), 0.0) + tail
        if self.point is not before_search:
            step[:] = 0
        return promised, step, size
