"""Find the phrases in a sentence with a BiLSTM-CRF, on the data of the CoNLL-2000 shared task.

The data is by Erik Tjong Kim Sang and Sabine Buchholz. A tenth of the training sentences picks the
best pass, and the test set is scored once, with that pass's weights.
"""

import argparse
import gzip
import math
import re
from collections import Counter
from pathlib import Path

from oarlock import infer, parameters, readers
from oarlock.topology import attr, data_type, evaluator, layer, parse_network
from oarlock.trainer import EndPass, SGDTrainer, optimizer

BATCH_SIZE = 32
TYPES = ["ADJP", "ADVP", "CONJP", "INTJ", "LST", "NP", "PP", "PRT", "SBAR", "UCP", "VP"]
TAGS = [*(f"{edge}-{type}" for type in TYPES for edge in "BI"), "O"]
SIZES = {"word": 64, "part": 32, "suffix": 24, "shape": 8}


def read(folder, name):
    """A file's sentences, each a list of (word, part of speech, chunk tag)."""
    path = folder / f"{name}.txt"
    data = path.read_bytes() if path.exists() else gzip.decompress(Path(f"{path}.gz").read_bytes())
    blocks = re.split(r"\n\s*\n", data.decode().strip())
    return [[line.split() for line in block.splitlines()] for block in blocks]


def features(sentence):
    words = [re.sub(r"\d", "0", word) for word, _, _ in sentence]
    return {
        "word": [word.lower() for word in words],
        "part": [part for _, part, _ in sentence],
        "suffix": [word[-3:].lower() for word in words],
        "shape": [re.sub("[a-z]+", "a", re.sub("[A-Z]+", "A", word)) for word in words],
    }


def vocabularies(sentences):
    """Ids from 1. What is seen once shares 0 with what is never seen, so that 0 gets trained."""
    counts = {name: Counter() for name in SIZES}
    for sentence in sentences:
        for name, values in features(sentence).items():
            counts[name].update(values)
    common = {name: [key for key, n in each.items() if n > 1] for name, each in counts.items()}
    return {name: {key: at for at, key in enumerate(keys, 1)} for name, keys in common.items()}


def samples(sentences, ids):
    return [
        {name: [ids[name].get(key, 0) for key in keys] for name, keys in features(each).items()}
        | {"tag": [TAGS.index(tag) for _, _, tag in each]}
        for each in sentences
    ]


def network(ids, hidden):
    def embedded(name):
        field = layer.data(name, data_type.integer_value_sequence(len(ids[name]) + 1))
        return layer.embedding(field, SIZES[name], name=f"{name}_vector")

    x = layer.dropout(layer.concat([embedded(name) for name in SIZES]), 0.35)
    x = layer.dropout(layer.lstm(x, hidden, bidirectional=True, name="lstm"), 0.25)
    scores = layer.fc(x, len(TAGS), name="scores")
    tag = layer.data("tag", data_type.integer_value_sequence(len(TAGS)))
    shared = attr.Param(name="transitions")
    path = layer.crf_decoding(scores, param_attr=shared, name="path")
    cost = layer.crf(scores, tag, param_attr=shared)
    chunks = evaluator.chunk(path, tag, "IOB", len(TYPES), name="chunk")
    # Training leaves out the decoding, which it has no use for.
    return parse_network(cost), parse_network(cost, chunks)


def spans(tags):
    """The (type, first, last) of each chunk."""
    found = []
    for at, tag in enumerate(tags):
        if tag.startswith("I-") and at and tags[at - 1][2:] == tag[2:]:
            found[-1] = (*found[-1][:2], at)
        elif tag != "O":
            found.append((tag[2:], at, at))
    return set(found)


def counted_f1(sentences, paths):
    """F1 from the spans themselves, as a check of the metric."""
    right = total = 0
    for sentence, path in zip(sentences, paths, strict=True):
        wanted, found = spans([tag for _, _, tag in sentence]), spans([TAGS[at] for at in path])
        right, total = right + len(wanted & found), total + len(wanted) + len(found)
    return 2 * right / total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="a folder with train.txt and test.txt, or their .gz"
    )
    parser.add_argument("--passes", type=int, default=8)
    parser.add_argument("--hidden", type=int, default=128, help="units in each direction")
    parser.add_argument("--no-test", action="store_true", help="for trying settings")
    parser.add_argument("--save", help="a .safetensors file for the weights")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    sentences = read(options.data, "train")
    cut = len(sentences) * 9 // 10
    ids = vocabularies(sentences[:cut])
    train, validation = samples(sentences[:cut], ids), samples(sentences[cut:], ids)
    training, tagging = network(ids, options.hidden)
    pool = parameters.create(training, seed=options.seed)
    rate = optimizer.CosineDecay(0.008, steps=options.passes * math.ceil(cut / BATCH_SIZE))
    trainer = SGDTrainer(optimizer.Adam(rate), clip_norm=5.0, seed=options.seed)
    best = {"f1": -1.0}

    def keep_the_best(event):
        if isinstance(event, EndPass):
            f1 = trainer.test(validation, tagging, pool, batch_size=128).metrics["chunk.F1-score"]
            print(
                f"pass {event.pass_id}: cost {event.cost:.3f}, validation F1 {f1:.2%}", flush=True
            )
            if f1 > best["f1"]:
                best.update(f1=f1, weights=dict(pool))

    batches = readers.bucket(
        train, BATCH_SIZE, "word", buf_size=max(cut, BATCH_SIZE), seed=options.seed
    )
    trainer.train(batches, training, pool, options.passes, event_handler=keep_the_best)
    pool = parameters.ParameterPool(best["weights"])
    if options.save:
        pool.save(options.save)
    if options.no_test:
        return

    sentences = read(options.data, "test")
    test = samples(sentences, ids)
    f1 = trainer.test(test, tagging, pool, batch_size=128).metrics["chunk.F1-score"]
    check = counted_f1(sentences, infer(tagging, pool, test, "path"))
    print(f"test F1: {f1:.2%} (by counting spans: {check:.2%})")


if __name__ == "__main__":
    main()
