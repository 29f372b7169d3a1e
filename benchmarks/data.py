"""The workloads' samples, read once for all contenders."""

from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.workloads import Data
from oarlock import readers

POLARITY_FILES = ("rt-polarity.neg", "rt-polarity.pos")
_COLOUR_IMAGES, _WIDEST_SENTENCE = 4096, 64


def data_for(workload, fashion_folder, polarity_folder):
    if workload.model == "gpt":
        data = _text(polarity_folder, workload.shapes["positions"][0])
    elif workload.image is None:
        data = _sentences(polarity_folder, workload.shapes["table"][0])
    else:
        data = _fashion_mnist(fashion_folder)
    if workload.image and workload.image[0] == 3:
        data = data.first(_COLOUR_IMAGES)
        frames = [((side - 28) // 2, (side - 27) // 2) for side in workload.image[1:]]
        framed = np.pad(data.inputs.reshape(-1, 28, 28), [(0, 0), *frames])
        data = Data(np.tile(framed.reshape(len(framed), -1), 3), data.labels)
    if workload.model == "encoder":
        # Every round then has the same sentences, and no new length to compile for.
        data = data.first(workload.checked * workload.batch_size)
    return data.first(len(data.labels) // workload.batch_size * workload.batch_size)


@cache
def _fashion_mnist(folder):
    samples = list(readers.datasets.fashion_mnist("train", folder)())
    pixels, labels = ([each[field] for each in samples] for field in ("pixel", "label"))
    return Data(np.array(pixels, np.float32), np.array(labels, np.int32))


def _text(folder, length):
    """The sentences' bytes end to end, in pieces of one length, in one random order."""
    text = b"".join(Path(folder, name).read_bytes() for name in POLARITY_FILES)
    tokens = np.frombuffer(text, np.uint8).astype(np.int32)
    pieces = np.lib.stride_tricks.sliding_window_view(tokens, length + 1)[::length]
    pieces = np.random.default_rng(0).permutation(pieces)
    return Data(pieces[:, :-1], pieces[:, 1:])


def _sentences(folder, height):
    """In one random order, with each word at a random row of the table."""
    labelled = [
        (line.split(), label)
        for label, name in enumerate(POLARITY_FILES)
        for line in Path(folder, name).read_bytes().split(b"\n")
        if line.strip()
    ]
    random = np.random.default_rng(0)
    words = dict.fromkeys(word for sentence, _ in labelled for word in sentence)
    row_of = dict(zip(words, random.choice(height, len(words), replace=False), strict=True))
    ids = np.full((len(labelled), _WIDEST_SENTENCE), -1, np.int32)
    for row, (sentence, _) in zip(ids, labelled, strict=True):
        row[: len(sentence)] = [row_of[word] for word in sentence]
    order = random.permutation(len(ids))
    return Data(ids[order], np.int32([label for _, label in labelled])[order])
