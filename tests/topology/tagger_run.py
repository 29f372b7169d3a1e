"""A run with a batch norm, an unnamed CRF and a generator. It wrote kept/tagger-*/."""

import numpy as np
import optax

from oarlock import parameters
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import Checkpoints, EndIteration, SGDTrainer, optimizer

TRAINERS = {
    "adam": lambda: SGDTrainer(optimizer.Adam(0.1), accumulate=2, ema=0.9),
    "optax": lambda: SGDTrainer(optax.adam(0.1)),
}


def tagger():
    x = layer.data("x", data_type.dense_vector_sequence(2))
    tag = layer.data("tag", data_type.integer_value_sequence(2))
    scores = layer.fc(layer.batch_norm(x), 2)
    path = layer.crf_decoding(scores, name="path")
    inputs = [layer.StaticInput(layer.last_seq(x)), layer.GeneratedInput(2, "words", 1)]
    said = layer.beam_search(lambda *given: layer.fc(list(given), 2), inputs, 0, 1, 2, 3)
    return parse_network(layer.crf(scores, tag), path, said)


def run(trainer, folder, stop_after=None):
    """The costs of the batches that this call trains, out of six, and the pool."""
    random, model, costs = np.random.default_rng(0), tagger(), []
    samples = [{"x": random.normal(size=(4, 2)), "tag": [0, 1, 0, 1]} for _ in range(12)]
    pool = parameters.create(model, seed=0)

    def note(event):
        if isinstance(event, EndIteration):
            if event.batch_id == stop_after:
                raise InterruptedError
            costs.append(event.cost)

    checkpoint = folder and Checkpoints(folder, every=3)
    options = {"event_handler": note, "batch_size": 2, "checkpoint": checkpoint}
    TRAINERS[trainer]().train(samples, model, pool, 1, **options)
    return costs, pool
