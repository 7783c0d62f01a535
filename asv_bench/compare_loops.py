"""Time each row of benchmarks/loops.py and science.py beside its yardstick, and print a table.

Usage: python asv_bench/compare_loops.py [--only WORD ...] [--rounds N]
"""

import argparse

import numpy as np
from benchmarks.loops import LOOPS
from benchmarks.science import SCIENCE
from racing import duration, race, ratio

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--only", nargs="*", default=[""], help="rows whose name has one of these")
parser.add_argument("--rounds", type=int, default=15)
arguments = parser.parse_args()
print("| Step | Time | Over its yardstick (quartiles) |\n|---|---|---|")
for name, (make, make_plain) in (LOOPS | SCIENCE).items():
    if any(word in name for word in arguments.only):
        times = race({"loop": make(), "plain": make_plain()}, arguments.rounds, seconds=0.03)
        took = duration(np.median(times["loop"]))
        print(f"| {name} | {took} | {ratio(times['loop'], times['plain'])} |", flush=True)
