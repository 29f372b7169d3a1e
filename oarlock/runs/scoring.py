"""The work of `oarlock test`: a model's predictions for labelled data, beside the labels."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from oarlock.runs.feeds import is_class, is_dense, targets_of
from oarlock.runs.flags import Settings
from oarlock.runs.folder import Trained
from oarlock.runs.predicting import inferred, tell_unseen, with_source
from oarlock.runs.predictions import not_finite
from oarlock.runs.report import ClassReport, NumberReport, Report
from oarlock.runs.samples import Samples, labelled_rows
from oarlock.runs.tables import Block
from oarlock.runs.whole import REGRESSIONS
from oarlock.topology.compiler.classes import classes_of, labels_of, target_columns
from oarlock.topology.compiler.compiled import require_cost
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer import SGDTrainer, optimizer
from oarlock.trainer.inference import predictions


def score(
    trained: Trained, data: Any, settings: Settings, batch_size: int = 128, *, tells: bool = False
) -> Report:
    """A classifier's or a regression's report, or for any other model its cost and metrics.

    With `tells`, unknown categories are noted on standard error.
    """
    graph = Graph(trained.config)
    require_cost(graph)
    trained, source, layers = with_source(trained, data, list(graph.vertices), settings)
    graph = Graph(trained.config)
    rows = labelled_rows(source, [layers[name].conf.columns_conf for name in targets_of(graph)])
    title = f"{rows.sum():,} samples of {source.name}"
    if not rows.all():
        title += f", without the {(~rows).sum():,} that have no label"

    outputs = predictions(graph)
    output, labels = outputs[0], labels_of(graph, outputs[0]) if len(outputs) == 1 else []
    classes = classes_of(graph, output) if labels and is_class(labels[0]) else []
    is_regression = all(cost.conf.type in REGRESSIONS for cost in graph.costs.values())
    is_plain = len(labels) == len(graph.costs) == 1 and not labels[0].conf.columns_conf.offsets
    if not (is_plain and (classes or (is_regression and is_dense(labels[0])))):
        batches = Samples(source, layers, rows).in_order(batch_size)
        found = SGDTrainer(optimizer.Adam()).test(batches, graph.config, trained.pool, None)
        return Report(title, {"cost": found.cost, **found.metrics})

    truths: deque[Any] = deque()

    def blocks() -> Iterator[Block]:
        for block in source.blocks(layers, rows):
            truths.append(block[labels[0].conf.name])
            yield block

    parts = inferred(trained, source, layers, blocks(), outputs, batch_size)
    values = np.concatenate([each[output].reshape(len(each[output]), -1) for each in parts])
    truth = np.concatenate(truths)
    if tells:
        tell_unseen(source)
    if not (finite := np.isfinite(values).all(axis=1)).all():
        raise not_finite(output, int(finite.argmin()) + 1)
    if not classes:
        names = target_columns(graph, output) or [str(at) for at in range(values.shape[1])]
        return NumberReport(title, names, truth.reshape(values.shape), values)
    (cost,) = graph.costs.values()
    is_probability = cost.conf.type.startswith("multi") and not cost.conf.from_logits
    if not (is_probability or graph.vertices[output].kind.conf.active_type == "softmax"):
        values = np.exp(values - values.max(axis=1, keepdims=True))
    return ClassReport(title, classes, truth, values / values.sum(axis=1, keepdims=True))
