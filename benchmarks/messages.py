"""Time and peak memory for 25 million float32 values, to and from messages and files.

Each job runs in a process of its own. Time is the median of the CPU time of its runs. Memory is
the most that the process held during the first run, beyond what it held before: the job's input is
not counted, and its result is. Linux only, since it reads /proc.
"""

import multiprocessing
import pickle
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from oarlock.compat.caffe2 import caffe2_pb2, utils

COUNT, RUNS = 25_000_000, 3


def by_list(array, _):
    return lambda: caffe2_pb2.Argument().floats.extend(array.tolist())


def make_argument(array, _):
    return lambda: utils.MakeArgument("values", array)


def to_tensor(array, _):
    return lambda: utils.NumpyArrayToCaffe2Tensor(array)


def from_tensor(array, _):
    tensor = utils.NumpyArrayToCaffe2Tensor(array)
    return lambda: utils.Caffe2TensorToNumpyArray(tensor)


def write_snapshot(array, folder):
    from oarlock.compat.singa import Snapshot

    def write():
        with Snapshot(folder / "w", True, 100) as snapshot:
            snapshot.write("w", array)

    return write


def read_snapshot(array, folder):
    from oarlock import parameters

    write_snapshot(array, folder)()
    return lambda: parameters.load(folder / "w")


def write_pickle(array, folder, protocol=5):
    def write():
        with (folder / "w").open("wb") as file:
            pickle.dump({"w": array}, file, protocol)

    return write


def write_text_pickle(array, folder):
    return write_pickle(array, folder, protocol=0)


def read_pickle(array, folder):
    write_pickle(array, folder)()

    def read():
        with (folder / "w").open("rb") as file:
            return pickle.load(file)

    return read


JOBS = {
    "floats.extend(array.tolist())": by_list,
    "MakeArgument": make_argument,
    "NumpyArrayToCaffe2Tensor": to_tensor,
    "Caffe2TensorToNumpyArray": from_tensor,
    "write a snapshot": write_snapshot,
    "write a pickle, protocol 5": write_pickle,
    "write a pickle, protocol 0": write_text_pickle,
    "read a snapshot": read_snapshot,
    "read a pickle, protocol 5": read_pickle,
}


def status(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(prepare):
    """Seconds, the peak as a multiple of the array, and the bytes of the files."""
    array = np.random.default_rng(0).standard_normal(COUNT, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        job, seconds, peaks = prepare(array, Path(folder)), [], []
        Path("/proc/self/clear_refs").write_text("5")
        before = status("VmRSS")
        for _ in range(RUNS):
            start = time.process_time()
            job()
            seconds.append(time.process_time() - start)
            peaks.append(status("VmHWM") - before)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
    return statistics.median(seconds), peaks[0] / array.nbytes, size


def main():
    print("| Job | Seconds | Peak memory, in arrays | Bytes on disk |\n|---|---|---|---|")
    for name, prepare in JOBS.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, peak, size = process.submit(measure, prepare).result()
        print(
            f"| {name} | {seconds:.3f} | {peak:.1f} | {f'{size:,}' if size else ''} |", flush=True
        )


if __name__ == "__main__":
    main()
