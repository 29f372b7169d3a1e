"""The contenders, and the process that each runs in.

A contender's module has `prepare(workload, data)`, which returns `train(batches, clock)`. That
trains on so many batches from the start of the data, and returns their mean cost. The clock runs
for the whole call, unless the contender starts it later or stops it earlier.
"""

import gc
import json
import os
import resource
import subprocess
import sys
import time
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.workloads import WORKLOADS, Data

# The peers' malloc keeps what is freed, in huge pages, so that their steps have no page faults.
NO_PAGE_FAULTS = ":".join(
    f"glibc.malloc.{each}" for each in ("hugetlb=1", "mmap_max=0", f"trim_threshold={2**36}")
)
_SMALL = ("mlp", "lenet", "lstm", "bag")
_BUILT = (*_SMALL, "resnet")
_ALL = (*_BUILT, "inception", "vgg", "gpt", "encoder")


class Contender(NamedTuple):
    title: str
    module: str
    library: str
    models: tuple[str, ...]
    options: dict = {}  # noqa: RUF012

    @property
    def is_ours(self):
        return self.module == "oarlock"

    @property
    def uses_jax(self):
        return self.library in ("jax", "keras")

    def runs(self, workload):
        return workload.model in self.models

    def prepare(self, workload, data):
        return import_module(f"benchmarks.with_{self.module}").prepare(
            workload, data, **self.options
        )


_ONEDNN = {"onednn": True}
CONTENDERS = {
    "oarlock": Contender("oarlock", "oarlock", "jax", _ALL),
    "equation": Contender(
        "oarlock, NumPy-style rule", "oarlock", "jax", _BUILT, {"own_equation": True}
    ),
    "jax": Contender("JAX loop", "jax", "jax", _BUILT),
    "torch": Contender("PyTorch", "torch", "torch", _ALL),
    # Where a step is short, waking a second thread can cost more than it saves.
    "single": Contender("PyTorch, one thread", "torch", "torch", _SMALL, {"threads": 1}),
    "onednn": Contender("PyTorch, oneDNN products", "torch", "torch", _ALL, _ONEDNN),
    # It does not trace nn.LSTM, and takes no sparse gradient.
    "compiled": Contender(
        "torch.compile, oneDNN products",
        "torch",
        "torch",
        ("mlp", "lenet", "resnet", "inception", "vgg", "gpt", "encoder"),
        {**_ONEDNN, "compiled": True},
    ),
    "ignite": Contender("Ignite", "ignite", "pytorch-ignite", _BUILT),
    "lightning": Contender("Lightning", "lightning", "lightning", _BUILT),
    "keras": Contender("Keras", "keras", "keras", _BUILT),
    # XLA's convolutions are so slow in a loop that a ResNet would take minutes.
    "fused": Contender("Keras, fused steps", "keras", "keras", _SMALL, {"fused": True}),
    "transformers": Contender(
        "Transformers' Trainer", "transformers", "transformers", ("encoder",)
    ),
}


class Clock:
    def __init__(self):
        self.start()

    def start(self):
        self._started, self.seconds = time.perf_counter(), None

    def stop(self):
        if self.seconds is None:
            self.seconds = time.perf_counter() - self._started


class Process:
    """A contender in a process of its own, which sleeps until it is asked for something."""

    def __init__(self, name, python=sys.executable, cache=None):
        """With a `cache` folder, it is to time a start: no setting is made but where caches go."""
        self.name = name
        environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
        environment["JAX_PLATFORMS"] = "cpu"
        if cache:
            environment["XDG_CACHE_HOME"] = str(cache)
        if cache and not CONTENDERS[name].is_ours:
            environment["JAX_COMPILATION_CACHE_DIR"] = str(cache)
            environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        elif not CONTENDERS[name].is_ours:
            environment["GLIBC_TUNABLES"] = NO_PAGE_FAULTS
        self._child = subprocess.Popen(
            [python if CONTENDERS[name].uses_jax else sys.executable, "-m", __spec__.name, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[1],
            env=environment,
            text=True,
        )

    def ask(self, method, *arguments):
        """Call a method of its Server."""
        print(json.dumps([method, *arguments]), file=self._child.stdin, flush=True)
        if not (answer := self._child.stdout.readline()):
            sys.exit(f"The contender {self.name!r} failed. Its error is above.")
        return json.loads(answer)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._child.kill()
        self._child.communicate()


class Server:
    def __init__(self, contender):
        self._contender, self._train = contender, None

    def version(self):
        return version(self._contender.library)

    def prepare(self, name, file):
        """The seconds that importing and building took."""
        self._train = None
        gc.collect()
        with np.load(file) as arrays:
            data = Data(**arrays)
        start = time.perf_counter()
        self._train = self._contender.prepare(WORKLOADS[name], data)
        return time.perf_counter() - start

    def train(self, batches):
        """The seconds on the clock, and the mean cost."""
        clock = Clock()
        cost = self._train(batches, clock)
        clock.stop()
        return clock.seconds, cost

    def peak_bytes(self):
        # On Linux, ru_maxrss starts from the size of the parent process.
        if (status := Path("/proc/self/status")).exists():
            return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def serve(name):
    answers = os.fdopen(os.dup(1), "w")
    # Whatever a library prints must not be taken for an answer.
    os.dup2(2, 1)
    server = Server(CONTENDERS[name])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(server, method)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
