"""oarlock with default settings, a generator of single samples, and every cost read."""

from benchmarks.workloads import MOMENTUM, RATE
from oarlock import parameters
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import EndIteration, SGDTrainer, optimizer


def momentum(value, gradient, velocity):
    velocity[:] = MOMENTUM * velocity + gradient
    value -= RATE * velocity


def prepare(workload, images, labels, *, equation=None):
    """Returns a function that trains one pass and gives its batches' costs."""
    x = layer.data("pixel", data_type.dense_vector(784), height=28, width=28)
    label = layer.data("label", data_type.integer_value(10))
    for name, shape in workload.weights.items():
        if len(shape) == 4:
            x = layer.img_pool(layer.img_conv(x, shape[2], shape[0], name=name), 2)
        else:
            x = layer.fc(x, shape[1], act="softmax" if name == "out" else "relu", name=name)
    topology = parse_network(layer.classification_cost(x, label))
    pool = parameters.create(topology)
    for name, (w, b) in workload.initial_weights().items():
        pool[f"_{name}.w0"], pool[f"_{name}.wbias"] = w, b
    trainer = SGDTrainer(equation or optimizer.Momentum(RATE, MOMENTUM))

    def reader():
        for image, digit in zip(images, labels, strict=True):
            yield {"pixel": image, "label": digit}

    def one_pass():
        costs = []

        def handler(event):
            if isinstance(event, EndIteration):
                costs.append(event.cost)

        trainer.train(reader, topology, pool, event_handler=handler, batch_size=workload.batch_size)
        return costs

    return one_pass
