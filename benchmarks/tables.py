"""Compare the time of a step on a table of 100,000 rows with that on one of 1,000,000.

The model averages 64-wide rows over sentences of 5 to 40 words, in batches of 256. The contenders
take turns, one pass each, after a pass that compiles.
"""

import statistics
import time

import numpy as np

from oarlock import parameters
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, optimizer

HEIGHTS = (100_000, 1_000_000)
BATCH_SIZE, BATCHES, ROUNDS = 256, 40, 7
RULES = {
    "SGD": (optimizer.Momentum(0.01), False),
    "AdaGrad": (optimizer.AdaGrad(0.01), False),
    "Adam, sparse_update": (optimizer.Adam(), True),
}


def prepare(height, rule, sparse_update):
    """Returns a function that trains one pass and gives the seconds per step."""
    words = layer.data("words", data_type.integer_value_sequence(height))
    rows = layer.embedding(words, 64, param_attr=attr.Param(sparse_update=sparse_update))
    output = layer.fc(layer.pooling(rows, "avg"), 2, act="softmax")
    label = layer.data("label", data_type.integer_value(2))
    topology = parse_network(layer.classification_cost(output, label))
    pool, trainer, random = parameters.create(topology), SGDTrainer(rule), np.random.default_rng(0)
    lengths = random.integers(5, 41, BATCH_SIZE * BATCHES)
    samples = [(random.integers(height, size=n).tolist(), n % 2) for n in lengths]

    def one_pass():
        start = time.perf_counter()
        trainer.train(samples, topology, pool, batch_size=BATCH_SIZE, progress=False)
        return (time.perf_counter() - start) / BATCHES

    one_pass()
    return one_pass


def main():
    for name, settings in RULES.items():
        contenders = [prepare(height, *settings) for height in HEIGHTS]
        rounds = [[one_pass() for one_pass in contenders] for _ in range(ROUNDS)]
        small, large = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{name:20} {small * 1e3:6.2f} ms and {large * 1e3:6.2f} ms  ratio {large / small:.2f}"
        )


if __name__ == "__main__":
    main()
