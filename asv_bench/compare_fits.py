"""How often `minimize` reaches a minimum, and how often it is right about that.

python asv_bench/compare_fits.py [tuning | held-out] [method ...] [--each]
"""

import statistics
import sys

import numpy as np
import scipy.optimize
from fit_problems import HELD_OUT, TUNING

from numba_optim import minimize

STEPS = 10_000


def ours(**options):
    return lambda fit, start: minimize(fit.loss, start, jac=True, **options)


def lbfgsb(fit, start):
    options = {"maxiter": STEPS}
    return scipy.optimize.minimize(fit.loss, start, jac=True, method="L-BFGS-B", options=options)


METHODS = {
    "defaults": ours(),
    "ftol": ours(ftol=1e-6, maxiter=STEPS),
    "auto": ours(lr="auto"),
    "L-BFGS-B": lbfgsb,
    "Levenberg-Marquardt": lambda fit, start: fit.levenberg_marquardt(start, max_nfev=STEPS),
}


def score(fits, method, show_each):
    """A row of the table."""
    cases = [(fit, which) for fit in fits for which in ("near", "far")]
    calls, false, admitted = [], 0, 0
    for fit, which in cases:
        result = METHODS[method](fit, np.array(getattr(fit, which), float))
        loss = fit.loss(result.x)[0]
        is_reached, is_false = fit.is_reached(loss), result.success and fit.can_be_lowered(result.x)
        calls += [result.nfev] * is_reached
        false += is_false
        admitted += is_reached and result.success
        if show_each:
            marks = "reached" * is_reached + " FALSE" * is_false
            print(
                f"{fit.name:25} {which:4} {loss:9.3g} {result.nfev:6} {marks} {result.message:.60}"
            )
    shares = [f"{count} ({count / len(cases):.0%})" for count in (len(calls), false)]
    median = f"{statistics.median(calls):,.0f}" if calls else ""
    return f"| {method} | {' | '.join(shares)} | {admitted} of {len(calls)} | {median} |"


def main(arguments):
    fits = TUNING if "tuning" in arguments else HELD_OUT
    print(f"| Of {2 * len(fits)} fits | Reached | False successes | Reached and said so | Calls |")
    print("|---|---|---|---|---|")
    for method in [name for name in METHODS if name in arguments] or METHODS:
        print(score(fits, method, "--each" in arguments), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
