"""Compare oarlock's samples per second with a hand-written JAX loop's.

Each contender runs in a process of its own, in turns. It trains one pass to warm up and compile,
and the passes after that are timed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from functools import partial
from importlib.metadata import version

import numpy as np

from benchmarks import with_jax, with_oarlock
from benchmarks.workloads import WORKLOADS

BASELINE = "JAX loop"
CONTENDERS = {
    BASELINE: with_jax.prepare,
    "oarlock, built-in rule": with_oarlock.prepare,
    "oarlock, NumPy-style rule": partial(with_oarlock.prepare, equation=with_oarlock.momentum),
}
TIMED_PASSES = 2


def measure(name, contender, folder):
    workload = WORKLOADS[name]
    one_pass = CONTENDERS[contender](workload, *workload.data(folder))
    one_pass()
    start = time.perf_counter()
    for _ in range(TIMED_PASSES):
        costs = one_pass()
    rate = TIMED_PASSES * workload.samples / (time.perf_counter() - start)
    return {"rate": rate, "cost": float(np.mean(costs))}


def compare(name, options):
    results = {contender: [] for contender in CONTENDERS}
    data = ["--data", options.data] if options.data else []
    for _ in range(options.rounds):
        for contender, runs in results.items():
            command = [sys.executable, "-m", "benchmarks.run", name, "--only", contender, *data]
            runs.append(json.loads(subprocess.check_output(command)))
    baseline = statistics.median(run["rate"] for run in results[BASELINE])
    for contender, runs in results.items():
        rates, cost = [run["rate"] for run in runs], runs[0]["cost"]
        rate = statistics.median(rates)
        print(
            f"{name:6} {contender:26} {rate:9,.0f} samples/s ({min(rates):,.0f} to "
            f"{max(rates):,.0f})  ratio {rate / baseline:.2f}  cost {cost:.4f}",
            flush=True,
        )
        if not np.isclose(cost, results[BASELINE][0]["cost"], rtol=0.02):
            sys.exit(f"{contender} ends at another cost than the {BASELINE}: it did other work.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--data", help="a folder with Fashion-MNIST (default: find or fetch it)")
    parser.add_argument("--only", choices=CONTENDERS, help="run one contender once, and print JSON")
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {unknown.pop()!r}")
    if not options.only:
        print(f"jax {version('jax')}, median of {options.rounds} rounds")
    for name in options.workloads or WORKLOADS:
        if options.only:
            print(json.dumps(measure(name, options.only, options.data)))
        else:
            compare(name, options)


if __name__ == "__main__":
    main()
