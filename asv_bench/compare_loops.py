"""Time each loop of benchmarks/loops.py beside its plain step, and print a table.

Usage: python asv_bench/compare_loops.py [--only WORD ...] [--rounds N]
"""

import argparse

import numpy as np
from benchmarks.loops import LOOPS
from racing import duration, race, ratio

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--only", nargs="*", default=[""], help="rows whose name has one of these")
parser.add_argument("--rounds", type=int, default=15)
arguments = parser.parse_args()
print("| Step | Time | Over a plain step (quartiles) |\n|---|---|---|")
for name, (make, make_plain) in LOOPS.items():
    if any(word in name for word in arguments.only):
        times = race({"loop": make(), "plain": make_plain()}, arguments.rounds, seconds=0.03)
        took = duration(np.median(times["loop"]))
        print(f"| {name} | {took} | {ratio(times['loop'], times['plain'])} |", flush=True)
