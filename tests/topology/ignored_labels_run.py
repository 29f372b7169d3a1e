"""The script whose run, stopped after 2 of 3 batches of a window by release 6ac999e, is in
kept/ignored-labels-run.
"""

import numpy as np

from oarlock import parameters, readers
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, optimizer

_random = np.random.default_rng(0)
X, Y = _random.normal(size=(12, 2)), _random.normal(size=(12, 3))
LABELS, MARKS = _random.integers(3, size=12), _random.integers(2, size=(12, 3))


def train(folder, handler=None):
    """No label is the ignored one, so both releases should reach the same weights."""
    x = layer.data("x", data_type.dense_vector(2))
    y, marks = (layer.data(name, data_type.dense_vector(3)) for name in ("y", "marks"))
    scores = layer.fc(x, 3)
    model = parse_network(
        layer.softmax_cost(scores, layer.data("label", data_type.integer_value(3)), ignore_label=9),
        layer.euclidean_cost(scores, y),
        layer.sigmoid_cost(scores, marks, ignore_label=9, normalization="valid"),
    )
    reader = readers.np_array(x=X, y=Y, marks=MARKS, label=LABELS)
    trainer, pool = SGDTrainer(optimizer.Momentum(0.5), accumulate=3), parameters.create(model)
    trainer.train(reader, model, pool, event_handler=handler, batch_size=4, checkpoint=folder)
    return pool
