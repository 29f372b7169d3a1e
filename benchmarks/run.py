"""Compare oarlock with its peers: speed, time to the first step, and memory.

Each contender has a process of its own, and they take turns. docs/performance.md has the method.
"""

import argparse
import compileall
import math
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from statistics import median_high

import numpy as np

from benchmarks import peak, report
from benchmarks.contenders import CONTENDERS, Process
from benchmarks.data import POLARITY_FILES, data_for
from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[1]
PARTS = ("speed", "start", "growth")
STARTERS, DEFAULT_STARTERS = ("oarlock", "jax", "torch"), ("oarlock", "torch")
# In this time the last contender's threads stop spinning.
PAUSE = 0.05
# The heap has settled by the end of the first.
GROWTH_SAMPLES = (640_000, 6_400_000)
MOST_GROWTH = 1.05


def disagreement(costs):
    """Who, if anyone, did other work than the last contender. `costs` are of two equal passes.

    Where a few steps hardly move the cost, its fall is what shows that the weights were trained.
    """
    reference, (first, second) = list(costs.items())[-1]
    for name, (own_first, own_second) in costs.items():
        close = math.isclose(own_first, first, rel_tol=0.01)
        if not (close and math.isclose(own_first - own_second, first - second, rel_tol=0.05)):
            return f"{name} has the costs {costs[name]}, but {reference} has {costs[reference]}."
    return None


def measure_speed(name, file, processes, options):
    """For each contender, its samples per second in each round, and its checked cost."""
    workload, costs, batches = WORKLOADS[name], {}, {}

    def timed(process, count):
        time.sleep(PAUSE)
        seconds, cost = process.ask("train", count)
        steps = round(count * options.seconds / seconds / workload.fused)
        batches[process.name] = max(steps, 1) * workload.fused
        return count * workload.batch_size / seconds, cost

    for process in processes:
        process.ask("prepare", name, file)
        costs[process.name] = [timed(process, workload.checked)[1] for _ in range(2)]
    if complaint := disagreement(costs):
        sys.exit(f"The contenders did different work on {name}: {complaint}")
    if workload.model in ("lstm", "bag"):
        # Each shape of batch is then compiled before the rounds.
        with np.load(file) as arrays:
            whole = len(arrays["labels"]) // workload.batch_size
        for process in processes:
            timed(process, -(-whole // workload.fused) * workload.fused)
    rates = {process.name: [] for process in processes}
    for turn in range(options.rounds):
        for process in processes[::-1] if turn % 2 else processes:
            rates[process.name].append(timed(process, batches[process.name])[0])
    return {each: report.Speed(rates[each], costs[each][1]) for each in rates}


def measure_start(name, file, contender, options):
    """In fresh processes: with an empty cache, and again with what the first left there."""
    seconds, peaks = [], []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            with Process(contender, options.jax_python, cache) as process:
                seconds.append(process.ask("prepare", name, file) + process.ask("train", 1)[0])
                if not peaks:
                    process.ask("train", WORKLOADS[name].checked)
                    peaks.append(process.ask("peak_bytes"))
    return report.Start(seconds, peaks[0])


def measure_starts(name, file, contenders, options):
    """For each contender, the medians of its starts. They take turns."""
    turns = [
        [measure_start(name, file, each, options) for each in contenders]
        for _ in range(options.starts)
    ]
    return {
        each: report.Start(
            np.median([it.seconds for it in starts], axis=0).tolist(),
            median_high(it.peak_bytes for it in starts),
        )
        for each, *starts in zip(contenders, *turns, strict=True)
    }


def measure_growth(file, options):
    """oarlock's peak memory on `mlp`, after a short pass and after a long one."""
    peaks = {}
    with Process("oarlock", options.jax_python) as process:
        process.ask("prepare", "mlp", file)
        for samples in GROWTH_SAMPLES:
            process.ask("train", samples // WORKLOADS["mlp"].batch_size)
            peaks[samples] = process.ask("peak_bytes")
    return peaks


def write_data(name, folder, options):
    """Two files: all the data, and a few batches, which hardly count towards peak memory.

    After them come the operations that a sample takes.
    """
    workload, files = WORKLOADS[name], [str(folder / f"{name}{each}.npz") for each in ("", "-few")]
    data = data_for(workload, options.data, options.polarity)
    operations = peak.operations_per_sample(workload, data)
    few = data.first(min(workload.checked, 32) * workload.batch_size)
    for file, each in zip(files, (data, few), strict=True):
        np.savez(file, **vars(each))
    return *files, operations


def contenders_for(name, options):
    workload = WORKLOADS[name]
    chosen = options.contenders or ["oarlock", *workload.peers]
    return [each for each in chosen if CONTENDERS[each].runs(workload)]


def measure(options, folder):
    # As installing does, so that oarlock is not the one library that is imported from source.
    compileall.compile_dir(ROOT / "oarlock", quiet=2)
    results = report.Results(options.rounds, options.seconds, peak=peak.measured(folder))
    files = {name: write_data(name, folder, options) for name in options.workloads}
    contenders = {name: contenders_for(name, options) for name in options.workloads}
    for each in dict.fromkeys(chain(*contenders.values())):
        with Process(each, options.jax_python) as process:
            results.versions[CONTENDERS[each].library] = process.ask("version")
    print(results.setting(), flush=True)
    for name in options.workloads if "speed" in options.parts else ():
        # In a heap that earlier workloads have used, a workload's samples would lie scattered.
        with ExitStack() as stack:
            running = [
                stack.enter_context(Process(it, options.jax_python)) for it in contenders[name]
            ]
            results.speeds[name] = measure_speed(name, files[name][0], running, options)
        results.operations[name] = files[name][2]
        # A shared host slows the cores at times, and never speeds them up.
        results.peak = results.peak and max(results.peak, peak.measured(folder))
        print(report.speed_lines(name, results.speeds[name]), flush=True)
    for name in options.workloads if "start" in options.parts else ():
        starters = [each for each in STARTERS if each in (options.contenders or DEFAULT_STARTERS)]
        if starters := [each for each in starters if CONTENDERS[each].runs(WORKLOADS[name])]:
            results.starts[name] = measure_starts(name, files[name][1], starters, options)
    if "growth" in options.parts and "oarlock" in contenders.get("mlp", ()):
        results.growth = measure_growth(files["mlp"][1], options)
    return results


def some_of(known, default):
    def parse(text):
        if text == "all":
            return list(known)
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(known)}")
        return [each for each in known if each in text.split(",")]

    return {"type": parse, "default": default, "help": f"all, or some of {','.join(known)}"}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    add("--contenders", **some_of(CONTENDERS, None))
    add("--parts", **some_of(PARTS, list(PARTS)))
    add("--rounds", type=int, default=5)
    add("--seconds", type=float, default=0.6, help="the length of one contender's round")
    add("--starts", type=int, default=3, help="how often the first step is timed")
    add("--jax-python", default=sys.executable, help="the interpreter of those that use JAX")
    add("--data", help="a folder with Fashion-MNIST (default: find or fetch it)")
    add(
        "--polarity",
        default=ROOT.parent / "shared/data/polarity",
        help="a folder with rt-polarity.*",
    )
    add("--out", type=Path, default=ROOT / "build/bench", help="the folder for tables and chart")
    add("--update-docs", action="store_true", help="also put them into docs/performance.md")
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {unknown.pop()!r}")
    if min(options.rounds, options.starts, options.seconds) <= 0:
        parser.error("--rounds, --starts and --seconds must be above 0")
    if os.sep in options.jax_python:
        options.jax_python = os.path.abspath(options.jax_python)
    chosen = options.workloads or list(WORKLOADS)
    if not all(Path(options.polarity, each).is_file() for each in POLARITY_FILES):
        need = f"--polarity, a folder with {' and '.join(POLARITY_FILES)}"
        if any(WORKLOADS[name].image is None for name in options.workloads):
            parser.error(f"the workloads on sentences need {need}")
        if not options.workloads:
            print(f"Leaving out the workloads on sentences, which need {need}.")
        chosen = [name for name in chosen if WORKLOADS[name].image]
    chosen = [name for name in chosen if contenders_for(name, options)]
    if not chosen:
        parser.error("none of those contenders runs any of those workloads")
    options.workloads = chosen
    return options


def publish(results, options):
    print(f"\n{report.write(results, options.out)}\nThis is also in {options.out}.")
    if options.update_docs:
        report.update_page(results, ROOT / "docs/performance.md")
    if results.growth and max(results.growth.values()) > MOST_GROWTH * min(results.growth.values()):
        sys.exit("oarlock's memory grew with the length of the data.")


def main():
    options = parse_options()
    with tempfile.TemporaryDirectory() as folder:
        publish(measure(options, Path(folder)), options)


if __name__ == "__main__":
    main()
