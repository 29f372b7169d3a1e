"""The script whose run, stopped after 3 of 6 batches by release 6ac999e, is in kept/metrics-run."""

import numpy as np

from oarlock import parameters, readers
from oarlock.topology import attr, data_type, evaluator, layer, parse_network
from oarlock.trainer import SGDTrainer, optimizer

_random = np.random.default_rng(0)
SCORES = _random.integers(-3, 4, (24, 3)) + 0.75
LABELS, SIDES = _random.integers(2, size=24), _random.integers(2, size=24)
MARKS = _random.integers(2, size=(24, 3))


def train(folder, handler):
    """Its rate is 0, so the scores are the fed numbers throughout."""
    x, marks = (layer.data(name, data_type.dense_vector(3)) for name in ("x", "marks"))
    label = layer.data("label", data_type.integer_value(3))
    side = layer.data("side", data_type.integer_value(2))
    scores = layer.fc(x, 3, param_attr=attr.Param(initializer=np.eye(3)))
    chance = layer.addto(layer.slice_axis(scores, 0, 1), "sigmoid")
    model = parse_network(
        layer.multi_binary_label_cross_entropy_cost(scores, marks),
        evaluator.auc(chance, side, "auc"),
        evaluator.precision_recall(scores, label, name="pr"),
        evaluator.classification_error(scores, marks, "hamming"),
        evaluator.classification_error(scores, marks, "given", threshold=0.5),
    )
    reader = readers.np_array(x=SCORES, marks=MARKS, label=LABELS, side=SIDES)
    trainer, pool = SGDTrainer(optimizer.Momentum(0.0)), parameters.create(model)
    trainer.train(reader, model, pool, event_handler=handler, batch_size=4, checkpoint=folder)
