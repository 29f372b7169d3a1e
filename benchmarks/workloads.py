"""What every contender trains: the same data, in the same order, from the same weights."""

from dataclasses import dataclass

import numpy as np

from oarlock import readers

RATE, MOMENTUM = 0.01, 0.9


@dataclass(frozen=True)
class Workload:
    """`weights` has each layer's shape: [in, out], or [out, in, height, width]."""

    batch_size: int
    samples: int
    weights: dict[str, tuple[int, ...]]

    def data(self, folder):
        samples = list(
            readers.firstn(readers.datasets.fashion_mnist("train", folder), self.samples)()
        )
        return tuple(np.array([each[field] for each in samples]) for field in ("pixel", "label"))

    def initial_weights(self):
        random, weights = np.random.default_rng(0), {}
        for name, shape in self.weights.items():
            outputs = shape[1] if len(shape) == 2 else shape[0]
            scale = np.float32((np.prod(shape) / outputs) ** -0.5)
            weights[name] = scale * random.standard_normal(shape, "f"), np.zeros(outputs, "f")
        return weights


WORKLOADS = {
    "mlp": Workload(32, 60_000, {"fc1": (784, 128), "fc2": (128, 64), "out": (64, 10)}),
    "lenet": Workload(
        64,
        6_400,
        {"conv1": (20, 1, 5, 5), "conv2": (50, 20, 5, 5), "fc1": (800, 500), "out": (500, 10)},
    ),
}
