"""The CPU's peak in float32, and the arithmetic that a workload needs."""

import ctypes
import math
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.workloads import gpt_layers, inception_stages, resnet_blocks, vgg_stages

# Enough independent sums, each in the widest register, to keep every multiplier busy.
_MULTIPLY_ADDS = """
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define SUMS (LANES == 8 ? 12 : 24)
typedef float vector __attribute__((vector_size(4 * LANES)));
volatile float one = 1, sink;
double operations(long turns) {
  vector sums[SUMS], factor = (vector){0} + one / 2, term = (vector){0} + one;
  for (int i = 0; i < SUMS; i++) sums[i] = term * (float)i;
  for (long turn = 0; turn < turns; turn++)
#pragma GCC unroll 24
    for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + term;
  for (int i = 1; i < SUMS; i++) sums[0] += sums[i];
  for (int lane = 0; lane < LANES; lane++) sink = sums[0][lane];
  return 2.0 * LANES * SUMS * turns;
}
"""


def cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def measured(folder):
    """Operations a second, in the best of some short runs on all cores. None with no compiler."""
    if not shutil.which("cc"):
        return None
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
    command = ["cc", *flags, "-x", "c", "-", "-o", folder / "peak.so"]
    subprocess.run(command, input=_MULTIPLY_ADDS, text=True, check=True)
    operations = ctypes.CDLL(folder / "peak.so").operations
    operations.argtypes, operations.restype = [ctypes.c_long], ctypes.c_double

    def rate(threads):
        start = time.perf_counter()
        return sum(threads.map(operations, [10**7] * cores())) / (time.perf_counter() - start)

    with ThreadPoolExecutor(cores()) as threads:
        return max(rate(threads) for _ in range(10))


def operations_per_sample(workload, data):
    """Of the products and convolutions, forward and backward, by the direct method.

    Padding and the masked half of causal attention do not count, nor does the data's gradient.
    """
    sizes = {name: math.prod(shape) for name, shape in workload.shapes.items()}
    if workload.image:
        uses = _uses_in_an_image(workload)
        products = [size * uses.get(name, 1) for name, size in sizes.items()]
        return 6 * sum(products) - 2 * products[0]
    lengths = (data.inputs >= 0).sum(axis=1)
    tokens, pairs = float(lengths.mean()), float(np.square(lengths).mean())
    width = workload.shapes["table"][1]
    if workload.model == "gpt":
        weights = sum(sizes.values()) - sizes["table"] - sizes["positions"]
        return 6 * (tokens * weights + len(gpt_layers(sizes)) * pairs * width)
    if workload.model == "encoder":
        layers, _, inner = workload.shapes["blocks"]
        return 6 * layers * width * (tokens * (4 * width + 2 * inner) + 2 * pairs)
    if workload.model == "lstm":
        return 6 * (tokens * (sizes["lstm"] + sizes["state"]) + sizes["out"])
    return 3 * tokens * width + 6 * sizes["out"]


def _uses_in_an_image(workload):
    """At how many pixels each filter is applied."""
    side, uses = workload.image[1], {}
    if workload.model == "lenet":
        for name in ("conv1", "conv2"):
            side -= workload.shapes[name][2] - 1
            uses[name], side = side**2, side // 2
    elif workload.model == "resnet":
        uses["stem"] = side**2
        for name, stride in resnet_blocks(workload.shapes):
            side //= stride
            uses |= {f"{name}_{part}": side**2 for part in ("a", "b", "skip")}
    elif workload.model == "inception":
        sides = np.array(workload.image[1:])
        uses["stem"] = sides.prod()
        for at in inception_stages(workload.shapes):
            names = [f"mix{at}", *(f"branch{at}_{size}" for size in (1, 3, 5))]
            uses, sides = uses | dict.fromkeys(names, sides.prod()), (sides - 1) // 2
    elif workload.model == "vgg":
        sides = np.array(workload.image[1:])
        for names in vgg_stages(workload.shapes):
            uses, sides = uses | dict.fromkeys(names, sides.prod()), sides // 2
    return uses
