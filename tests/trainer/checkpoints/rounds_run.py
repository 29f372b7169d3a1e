"""A run whose passes read one shuffled and augmented reader three times."""

import numpy as np

from oarlock import parameters, readers
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import EndIteration, SGDTrainer, StopTraining, optimizer

SAMPLES = [{"x": [n / 8], "y": [n / 4]} for n in range(8)]


def jitter(sample, rng):
    return {**sample, "x": sample["x"] + rng.normal(0, 0.1, 1)}


def three_rounds():
    once = readers.map_readers(jitter, readers.shuffle(SAMPLES, 8))
    return readers.chain(once, once, once)


def run(reader, checkpoint=None, stop=None, handler=lambda event, test: None):
    """The cost of each batch of 4. The rate is 0, so a cost tells which samples a batch had."""
    x, y = (layer.data(name, data_type.dense_vector(1)) for name in "xy")
    line = layer.fc(x, 1, name="line", param_attr=attr.Param(initializer=np.ones((1, 1))))
    topology = parse_network(layer.square_error_cost(line, y, name="cost"))
    trainer, costs = SGDTrainer(optimizer.Momentum(0.0)), []

    def watch(event):
        if isinstance(event, EndIteration):
            costs.append(event.cost)
            handler(event, lambda data: trainer.test(data, topology, pool).cost)
            if event.step == stop:
                raise StopTraining

    pool = parameters.create(topology)
    trainer.train(
        reader, topology, pool, 2, event_handler=watch, batch_size=4, checkpoint=checkpoint
    )
    return costs
