"""oarlock with default settings, a generator of single samples, and every cost read."""

import statistics

import numpy as np

from benchmarks.workloads import (
    EPSILON,
    GPT_RATE,
    MOMENTUM,
    RATE,
    channels_last,
    repeated,
    resnet_blocks,
)
from oarlock import parameters
from oarlock.topology import attr, data_type, from_torch, layer, parse_network
from oarlock.trainer import EndIteration, SGDTrainer, optimizer


def momentum(value, gradient, velocity):
    velocity[:] = MOMENTUM * velocity + gradient
    value -= RATE * velocity


def descent(value, gradient):
    value -= RATE * gradient


def mlp(x, shapes):
    for name in ("fc1", "fc2"):
        x = layer.fc(x, shapes[name][1], "relu", name)
    return x


def lenet(x, shapes):
    for name in ("conv1", "conv2"):
        x = layer.img_pool(layer.img_conv(x, shapes[name][2], shapes[name][0], name), 2)
    return layer.fc(x, shapes["fc1"][1], "relu", "fc1")


def embedded(x, shapes):
    """Like the peers, it draws no random table, since the shared one replaces it."""
    return layer.embedding(
        x, shapes["table"][1], name="table", param_attr=attr.Param(initial_std=0)
    )


def lstm(x, shapes):
    return layer.last_seq(layer.lstm(embedded(x, shapes), shapes["state"][0], "lstm"))


def bag(x, shapes):
    return layer.pooling(embedded(x, shapes), "avg")


def resnet(x, shapes):
    def unit(x, name, stride=1, act=None):
        filters, _, size, _ = shapes[name]
        x = layer.img_conv(x, size, filters, name, stride=stride, padding="same", bias_attr=False)
        return layer.batch_norm(x, act, epsilon=EPSILON)

    x = unit(x, "stem", act="relu")
    for name, stride in resnet_blocks(shapes):
        y = unit(unit(x, f"{name}_a", stride, "relu"), f"{name}_b")
        x = layer.addto([y, x if stride == 1 else unit(x, f"{name}_skip", stride)], "relu")
    return layer.img_pool(x, x.shape[1], pool_type="avg")


NETWORKS = {each.__name__: each for each in (mlp, lenet, lstm, bag, resnet)}


def build(workload):
    shapes, classes = workload.shapes, workload.shapes["out"][1]
    if workload.image is None:
        x = layer.data("x", data_type.integer_value_sequence(shapes["table"][0]))
    else:
        channels, height, width = workload.image
        pixels = data_type.dense_vector(channels * height * width)
        x = layer.data("x", pixels, height=height, width=width)
    output = layer.fc(NETWORKS[workload.model](x, shapes), classes, "softmax", "out")
    label = layer.data("label", data_type.integer_value(classes))
    topology = parse_network(layer.classification_cost(output, label))
    pool = parameters.create(topology)
    for name, w in workload.initial_weights().items():
        if name in ("lstm", "state"):
            input_gate, forget_gate, candidate, output_gate = np.split(w, 4, axis=1)
            w = np.hstack([candidate, input_gate, forget_gate, output_gate])
            pool["_lstm.wbias"] = np.zeros_like(w[:1])
        pool["_lstm.wh" if name == "state" else f"_{name}.w0"] = w
    return topology, pool


def build_encoder(workload):
    import optax

    from benchmarks import encoder

    def loss(net, batch):
        ids, mask = batch["x"]
        logits = net(input_ids=ids, attention_mask=mask).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])

    words = data_type.integer_value_sequence(workload.shapes["table"][0])
    inputs = {"x": words, "label": data_type.integer_value(2)}
    topology = from_torch(loss, encoder.module(workload), inputs)
    return topology, parameters.create(topology), optimizer.Adam(encoder.RATE)


def build_flax(workload):
    from benchmarks import flax_models

    topology = flax_models.topology_of(workload)
    return topology, parameters.create(topology)


def samples_of(workload, data):
    if workload.model == "gpt":
        return list(zip(data.inputs, data.labels, strict=True))
    if workload.image is None:
        inputs = [row[row >= 0].tolist() for row in data.inputs]
    else:
        inputs = channels_last(data.inputs, workload.image) if workload.flax else data.inputs
    return list(zip(inputs, data.labels.tolist(), strict=True))


def prepare(workload, data, *, own_equation=False):
    if workload.model == "encoder":
        topology, pool, rule = build_encoder(workload)
    elif workload.model == "gpt":
        (topology, pool), rule = build_flax(workload), optimizer.Adam(GPT_RATE)
    else:
        topology, pool = (build_flax if workload.flax else build)(workload)
        equation = momentum if workload.momentum else descent
        rule = equation if own_equation else optimizer.Momentum(RATE, workload.momentum)
    trainer = SGDTrainer(rule, precision=workload.precision)
    samples = samples_of(workload, data)

    def train(batches, clock):
        costs = []

        def reader():
            for x, label in repeated(samples, batches * workload.batch_size):
                yield {"x": x, "label": label}

        def handler(event):
            if isinstance(event, EndIteration):
                costs.append(event.cost)

        trainer.train(reader, topology, pool, event_handler=handler, batch_size=workload.batch_size)
        return statistics.fmean(costs)

    return train
