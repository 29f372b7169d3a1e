"""Ignite's bare engine around the PyTorch step, with no handlers."""

import statistics

from ignite.engine import Engine

from benchmarks.with_torch import parts, take_step
from benchmarks.workloads import repeated


def prepare(workload, data):
    model, optimizer, ready = parts(workload, data)

    def train(batches, clock):
        costs = []
        engine = Engine(lambda _, batch: costs.append(take_step(model, optimizer, batch)))
        clock.start()
        engine.run(repeated(ready, batches), epoch_length=batches)
        return statistics.fmean(costs)

    return train
