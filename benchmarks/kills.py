"""Send SIGKILL to training processes at random moments, and check that no run is lost.

Each run is started again after every kill until it ends. Its weights and its optimizer's state
must then be identical, bit for bit, to those of a run that was never killed. The scripts are in
kill_runs.py. So that a restart is cheap, it is forked from a process that has done the imports and
nothing else, and it finds its step in JAX's cache. The unbroken run is a new Python process.
"""

import argparse
import multiprocessing
import os
import random
import re
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from itertools import cycle, islice
from multiprocessing.connection import wait
from pathlib import Path

from benchmarks import s3

SCENARIOS = ("layers", "flax", "objectives", "accumulation", "frozen", "processes", "s3")
AIMS = ("start-up", "training", "training", "save", "pruning")
COLUMNS = ("kills", "runs", "checkpoints", "in start-up", "unfinished saves", "unfinished prunings")
KEEP = 2

_PATIENCE_SECONDS = 600
# How long a process gets to react to the death of the other, before it is ended too.
_SURVIVOR_SECONDS = 1.0


class Folder:
    """A run's folder, as its files show it. Checkpoints go by their numbers."""

    def __init__(self, path, bucket=None):
        self.path, self._bucket = path, bucket

    def look(self):
        """The whole checkpoints with their steps, and those that are half written or removed."""
        if self._bucket:
            files = self._bucket.find(self.path)
            whole = [each for each in files if each.endswith("/manifest.json")]
        else:
            files = os.listdir(self.path) if os.path.isdir(self.path) else []
            whole = [each for each in files if not each.startswith(".")]
        whole, seen = _numbered(whole), _numbered(files)
        return whole, seen.keys() - whole.keys()

    def unfinished(self):
        """What is left of saves, and what pruning has yet to remove."""
        whole, halves = self.look()
        saves = {each for each in halves if each > max(whole, default=0)}
        return {"save": saves, "pruning": (halves - saves) | set(sorted(whole)[:-KEEP])}


def _numbered(names):
    found = (re.search(r"checkpoint-(\d+)-step-(\d+)", each) for each in names)
    return {int(each[1]): int(each[2]) for each in found if each}


def _train(*arguments, **options):
    from benchmarks.kill_runs import train

    train(*arguments, **options)


class Start:
    """One start of a scenario's script, in one or two processes, which end with the block."""

    def __init__(self, name, folder, log, *, method="forkserver", caches=False):
        self.steps, self.began, self.start_up = 0, time.monotonic(), None
        self._name, self._log, self._endings = name, log, {}
        self._processes, self._pipes = [], []
        context, size = multiprocessing.get_context(method), 2 if name == "processes" else 1
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        log.write_text("")
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = name, folder.path, KEEP, theirs, log
            options = {"place": (port, rank, size), "caches": caches}
            process = context.Process(target=_train, args=arguments, kwargs=options, daemon=True)
            with theirs:
                process.start()
            self._processes.append(process)
            self._pipes.append(ours)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            process.close()
            pipe.close()

    def wait(self, until):
        """Follow the run until this holds. Returns False if `train` has returned before that."""
        while self._listen(0.0005 if self.steps else 0.01):
            if until():
                return True
        return False

    def finish(self):
        """The digests of what each process ends with."""
        while len(self._endings) < len(self._pipes):
            self._listen(1)
        return [self._endings[each] for each in self._pipes]

    def kill(self, chance):
        """Kill one process, or both of two. Returns False if `train` had returned by then."""
        self._listen(0)
        victims = chance.sample(self._processes, chance.choice([1, 1, len(self._processes)]))
        for each in victims:
            each.kill()
        for each in self._processes:
            each.join(None if each in victims else _SURVIVOR_SECONDS)
        if victims[0].exitcode != -signal.SIGKILL:
            self._fail("failed")
        # It may have got further than was known when the signal was sent.
        return self._listen(0, is_killed=True)

    def _listen(self, seconds, *, is_killed=False):
        """Take what the processes have sent. Returns whether all are still inside `train`."""
        if time.monotonic() > self.began + _PATIENCE_SECONDS:
            self._fail("hangs")
        for pipe in wait(self._pipes, seconds):
            try:
                while pipe.poll():
                    if isinstance(message := pipe.recv(), dict):
                        self._endings[pipe] = message
                    else:
                        self.start_up = self.start_up or time.monotonic() - self.began
                        self.steps += 1
            except (EOFError, OSError):
                if not is_killed:
                    self._fail("failed")
        return not self._endings

    def _fail(self, how):
        sys.exit(f"{self._log.read_text(errors='replace')}\nA start of {self._name!r} {how}.")


def await_moment(start, folder, chance, start_up):
    """Wait for a random moment to kill at, or return False if the run ends first.

    `start_up` is how long a start has lately taken to its first batch.
    """
    aim, steps = chance.choice(AIMS), chance.randint(1, 30)
    if aim == "start-up":
        moment = start.began + chance.uniform(0, start_up)
        return start.wait(lambda: time.monotonic() > moment)
    # Waiting for batches, and not for a time, gets past start-up on any machine.
    start.wait(lambda: start.steps >= steps)
    if aim != "training":
        return start.wait(lambda: folder.unfinished()[aim])
    time.sleep(chance.uniform(0, 0.01))
    return start.wait(lambda: True)


def survive(name, kills, chance, folder_of, log):
    """Send so many kills to runs of one scenario. Returns the report's numbers."""
    unbroken = folder_of(f"{name}-unbroken")
    with Start(name, unbroken, log, method="spawn", caches=True) as start:
        expected, start_up = start.finish(), start.start_up
    counts, places = Counter(), set()
    while counts["kills"] < kills:
        counts["runs"] += 1
        folder, found = folder_of(f"{name}-{counts['runs']}"), None
        while found is None:
            before, is_spared = folder.unfinished(), counts["kills"] == kills
            with Start(name, folder, log) as start:
                if is_spared or not await_moment(start, folder, chance, start_up):
                    found = start.finish()
                    continue
                start_up = start.start_up or start_up
                if not start.kill(chance):
                    continue
            counts["kills"] += 1
            counts["in start-up"] += not start.steps
            for what, numbers in folder.unfinished().items():
                # What an earlier kill left does not count again.
                counts[f"unfinished {what}s"] += bool(numbers - before[what])
            if whole := folder.look()[0]:
                places.add((counts["runs"], max(whole)))
        for ours, theirs in zip(found, expected, strict=True):
            if wrong := [what for what in theirs if ours[what] != theirs[what]]:
                sys.exit(f"Run {counts['runs']} of {name!r} ended with other {', '.join(wrong)}.")
    return counts + Counter(checkpoints=len(places))


def row(title, cells):
    return f"{title:12}" + "".join(f"  {cells[each]:>{len(each)}}" for each in COLUMNS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000, help="in all (default: 1000)")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    names = list(dict.fromkeys(options.scenarios))
    chance, total = random.Random(options.seed), Counter()
    if options.kills < len(names):
        parser.error(f"--kills must be at least {len(names)}, one for each scenario.")
    if "s3" in names and (reason := s3.missing()):
        parser.error(f"{reason}. Or leave s3 out with --scenarios.")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(JAX_COMPILATION_CACHE_DIR=str(scratch / "cache"), JAX_PLATFORMS="cpu")
        imports, makers = ["benchmarks.kill_runs"], {}
        if "s3" in names:
            import fsspec

            server = stack.enter_context(s3.server())
            os.environ.update(server.environment)
            bucket = fsspec.filesystem("s3", **server.options, use_listings_cache=False)
            makers["s3"] = lambda run: Folder(f"{server.url}/{run}", bucket)
            imports.append("s3fs")
        multiprocessing.set_forkserver_preload(imports)
        print(row("scenario", {each: each for each in COLUMNS}), flush=True)
        # JAX caches only the first process's programs, so restarts of two cost the most.
        turns = [*names, *(each for each in names if each != "processes")]
        for name, share in Counter(islice(cycle(turns), options.kills)).items():
            folder_of = makers.get(name, lambda run: Folder(str(scratch / run)))
            total += (counts := survive(name, share, chance, folder_of, scratch / "output.txt"))
            print(row(name, counts), flush=True)
    print(row("all", total))
    print(f"All {total['runs']} runs ended bit-identical to an unbroken one.")


if __name__ == "__main__":
    main()
