"""Tell positive sentences of film reviews from negative ones, with no pretrained vectors.

The data is sentence polarity v1.0, by Bo Pang and Lillian Lee. A random tenth is held out, and
scored once. Another tenth picks the best pass.
"""

import argparse
import math
import re
from itertools import pairwise
from pathlib import Path

import numpy as np

from oarlock import parameters, readers
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, TestResult, optimizer

BATCH_SIZE = 64
SIZES = {"words": 64, "pairs": 32}


def read(folder):
    """Each sentence's words, pairs of neighbouring words, and label."""
    for label, name in enumerate(["rt-polarity.neg", "rt-polarity.pos"]):
        # Not splitlines: some lines hold characters that it would take for line ends.
        for line in (folder / name).read_bytes().decode("cp1252").split("\n"):
            if words := re.findall(r"\w+|[^\w\s]", line):
                yield {"words": words, "pairs": list(pairwise(words)), "label": label}


def vocabulary(sentences, field):
    keys = dict.fromkeys(key for sentence in sentences for key in sentence[field])
    return {key: at for at, key in enumerate(keys)}


def samples(sentences, ids):
    """What training never saw is left out. That may leave an empty sequence, which pools to 0."""
    return [
        each | {name: [ids[name][key] for key in each[name] if key in ids[name]] for name in ids}
        for each in sentences
    ]


def network(ids):
    def embedded(name):
        field = layer.data(name, data_type.integer_value_sequence(len(ids[name])))
        table = attr.Param(initial_std=0.01, sparse_update=True)
        vectors = layer.embedding(field, SIZES[name], name=f"{name}_vector", param_attr=table)
        return layer.dropout(vectors, 0.5)

    words, pairs = embedded("words"), embedded("pairs")
    phrases = layer.sequence_conv_pool(words, 3, 64, fc_act="relu", name="phrases")
    x = layer.concat([phrases, layer.pooling(words, "sqrt"), layer.pooling(pairs, "sqrt")])
    output = layer.fc(layer.dropout(x, 0.5), 2, act="softmax", name="output")
    label = layer.data("label", data_type.integer_value(2))
    return parse_network(layer.classification_cost(output, label))


def accuracy(result):
    return 1 - result.metrics["classification_error"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with rt-polarity.pos and rt-polarity.neg")
    parser.add_argument("--passes", type=int, default=6)
    parser.add_argument("--no-test", action="store_true", help="for trying settings")
    parser.add_argument("--seed", type=int, default=0, help="it does not change the split")
    options = parser.parse_args()

    sentences = list(read(options.data))
    sentences = [sentences[at] for at in np.random.default_rng(0).permutation(len(sentences))]
    tenth = len(sentences) // 10
    ids = {name: vocabulary(sentences[2 * tenth :], name) for name in SIZES}
    data = samples(sentences, ids)
    test, validation, train = data[:tenth], data[tenth : 2 * tenth], data[2 * tenth :]

    topology = network(ids)
    pool = parameters.create(topology, seed=options.seed)
    rate = optimizer.CosineDecay(0.002, steps=options.passes * math.ceil(len(train) / BATCH_SIZE))
    trainer = SGDTrainer(optimizer.Adam(rate), seed=options.seed)
    best = {"accuracy": -1.0}

    def keep_the_best(event):
        if isinstance(event, TestResult):
            print(f"pass {event.pass_id}: validation accuracy {accuracy(event):.2%}", flush=True)
            if accuracy(event) > best["accuracy"]:
                best.update(accuracy=accuracy(event), weights=dict(pool))

    shuffled = readers.shuffle(train, len(train), seed=options.seed)
    trainer.train(shuffled, topology, pool, options.passes, validation, keep_the_best, BATCH_SIZE)
    if not options.no_test:
        result = trainer.test(test, topology, parameters.ParameterPool(best["weights"]), BATCH_SIZE)
        print(f"test accuracy: {accuracy(result):.2%} of {result.num_samples} sentences")


if __name__ == "__main__":
    main()
