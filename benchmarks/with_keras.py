"""Keras 3's `fit` on JAX, one step or several to a dispatch. Setting up a fit is off the clock."""

import os

import numpy as np

from benchmarks.workloads import (
    EPSILON,
    RATE,
    channels_last,
    repeated,
    resnet_blocks,
    trimmed,
    weights_for_channels_last,
)

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
from keras import layers, ops


def mlp(shapes, x):
    for name in ("fc1", "fc2"):
        x = layers.Dense(shapes[name][1], "relu", name=name)(x)
    return x


def lenet(shapes, x):
    for name in ("conv1", "conv2"):
        x = layers.MaxPool2D()(layers.Conv2D(shapes[name][0], shapes[name][2], name=name)(x))
    return layers.Dense(shapes["fc1"][1], "relu", name="fc1")(layers.Flatten()(x))


def embedded(shapes, ids):
    return layers.Embedding(*shapes["table"], embeddings_initializer="zeros", name="table")(ids)


def lstm(shapes, ids, real):
    """Picking the last real step afterwards saves masking every step."""
    cells = layers.LSTM(
        shapes["state"][0], unit_forget_bias=False, return_sequences=True, name="lstm"
    )
    last = ops.expand_dims(ops.sum(ops.cast(real, "int32"), axis=1) - 1, (1, 2))
    return ops.squeeze(ops.take_along_axis(cells(embedded(shapes, ids)), last, axis=1), 1)


def bag(shapes, ids, real):
    return layers.GlobalAveragePooling1D()(embedded(shapes, ids), mask=real)


def resnet(shapes, x):
    def unit(x, name, stride=1):
        filters, _, size, _ = shapes[name]
        # With a stride, "same" would pad one side alone.
        if stride > 1:
            x = layers.ZeroPadding2D(size // 2)(x)
        padding = "valid" if stride > 1 else "same"
        x = layers.Conv2D(filters, size, stride, padding, use_bias=False, name=name)(x)
        return layers.BatchNormalization(momentum=0.9, epsilon=EPSILON)(x)

    x = ops.relu(unit(x, "stem"))
    for name, stride in resnet_blocks(shapes):
        y = unit(ops.relu(unit(x, f"{name}_a", stride)), f"{name}_b")
        x = ops.relu(y + (x if stride == 1 else unit(x, f"{name}_skip", stride)))
    return layers.GlobalAveragePooling2D()(x)


NETWORKS = {each.__name__: each for each in (mlp, lenet, lstm, bag, resnet)}


def ready_batches(workload, data, steps):
    """Sentences of the batches that are fused share one width, or Keras would run them singly."""
    for x, labels in data.batches(workload.batch_size * steps):
        if workload.image is None:
            ids, lengths = trimmed(x, multiple=8)
            inputs = ids, np.arange(ids.shape[1]) < lengths[:, None]
        else:
            inputs = (x if workload.model == "mlp" else channels_last(x, workload.image),)
        if len(labels) == workload.batch_size * steps:
            split = (np.split(each, steps) for each in inputs)
            yield from zip(zip(*split, strict=True), np.split(labels, steps), strict=True)


def build(workload, example):
    sentences = workload.image is None
    inputs = [
        keras.Input((None,) if sentences else x.shape[1:], dtype=x.dtype.name) for x in example
    ]
    hidden = NETWORKS[workload.model](workload.shapes, *inputs)
    model = keras.Model(tuple(inputs), layers.Dense(workload.shapes["out"][1], name="out")(hidden))
    for name, w in weights_for_channels_last(workload).items():
        layer, at = ("lstm", 1) if name == "state" else (name, 0)
        model.get_layer(layer).weights[at].assign(w)
    return model


def prepare(workload, data, *, fused=False):
    steps = workload.fused if fused else 1
    ready = list(ready_batches(workload, data, steps))
    model = build(workload, ready[0][0])
    model.compile(
        keras.optimizers.SGD(RATE, workload.momentum),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        steps_per_execution=steps,
        jit_compile=True,
    )

    def train(batches, clock):
        class Timing(keras.callbacks.Callback):
            def on_epoch_begin(self, epoch, logs=None):
                clock.start()

            def on_epoch_end(self, epoch, logs=None):
                jax.block_until_ready(logs)
                clock.stop()

        source = (batch for batch in repeated(ready, batches))
        fit = model.fit(
            source, steps_per_epoch=batches, shuffle=False, verbose=0, callbacks=[Timing()]
        )
        return fit.history["loss"][0]

    return train
