"""Train a multilayer perceptron or a convolutional network on Fashion-MNIST.

The test set is read once, after the last pass.
"""

import argparse
import math

from oarlock import parameters, readers
from oarlock.topology import data_type, layer, parse_network, summary
from oarlock.trainer import SGDTrainer, optimizer

BATCH_SIZE = 64


def mlp(x):
    for at, size in enumerate([256, 128, 100]):
        x = layer.dropout(layer.fc(x, size, act="relu", name=f"hidden{at}"), 0.1)
    return x


def convnet(x):
    for at, filters in enumerate([32, 64]):
        x = layer.img_conv(x, 3, filters, padding="same", bias_attr=False, name=f"conv{at}")
        x = layer.batch_norm(layer.img_pool(x, 2), act="relu", name=f"norm{at}")
    x = layer.fc(layer.dropout(x, 0.25), 256, act="relu", name="hidden")
    return layer.dropout(x, 0.25)


MODELS = {"mlp": (mlp, 20), "convnet": (convnet, 8)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--passes", type=int, help="default: 20 for mlp, 8 for convnet")
    parser.add_argument("--data", help="a folder with the four IDX files (default: find or fetch)")
    parser.add_argument("--save", help="a .safetensors file for the weights")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    body, passes = MODELS[options.model]
    passes = options.passes or passes

    pixel = layer.data("pixel", data_type.dense_vector(784), height=28, width=28)
    label = layer.data("label", data_type.integer_value(10))
    output = layer.fc(body(pixel), 10, act="softmax", name="output")
    topology = parse_network(layer.classification_cost(output, label))
    pool = parameters.create(topology, seed=options.seed)
    print(summary(topology), flush=True)

    train = readers.datasets.fashion_mnist("train", options.data)
    size = sum(1 for _ in train())
    rate = optimizer.CosineDecay(0.002, steps=passes * math.ceil(size / BATCH_SIZE))
    trainer = SGDTrainer(optimizer.AdamW(rate), seed=options.seed)
    shuffled = readers.shuffle(train, size, seed=options.seed)
    trainer.train(shuffled, topology, pool, passes, batch_size=BATCH_SIZE)
    if options.save:
        pool.save(options.save)

    test = readers.datasets.fashion_mnist("test", options.data)
    result = trainer.test(test, topology, pool, batch_size=250)
    print(f"test accuracy: {1 - result.metrics['classification_error']:.2%}")


if __name__ == "__main__":
    main()
