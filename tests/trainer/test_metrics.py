"""Metrics as the trainer reports them."""

import numpy as np
import pytest

from oarlock import parameters
from oarlock.base.errors import ConfigError, UnknownNameError
from oarlock.topology import evaluator, layer, parse_network
from oarlock.trainer import EndIteration, EndPass, SGDTrainer, TestResult
from tests.topology.catalogue import figures
from tests.topology.catalogue.case import dense, integer

SAMPLES = 12


def stand_still(value, gradient):
    return value


def model(nesting, *, with_auc):
    x, y, weight = dense("x", 2, nesting), integer("y", 2, nesting), dense("weight", 1, nesting)
    metrics = {
        evaluator.sum(x, "sum", weight): figures.mean_of(sum),
        evaluator.column_sum(x, "last", weight): figures.mean_of(lambda row: row[-1]),
        evaluator.precision_recall(x, y, None, weight, "all"): figures.precision_recall(2),
        evaluator.precision_recall(x, y, 1, weight, "one"): figures.precision_recall(2, 1),
    }
    if with_auc:
        metrics[evaluator.auc(x, y, "auc", weight=weight)] = figures.area
    if nesting:
        metrics[evaluator.chunk(x, y, "plain", 1, "chunk")] = figures.chunk_scores("plain", 1)
        metrics[evaluator.seq_classification_error(x, y, "whole")] = lambda v: (
            figures.sequence_error({"x": v["x"], "y": v["y"]})
        )
    config = parse_network(layer.sum_cost(layer.fc(x, 1)), *metrics)

    def expected(samples):
        v = {name: [each[name] for each in samples] for name in samples[0]}
        if not nesting:
            v = {name: np.array(column) for name, column in v.items()}
        wanted = {
            made._conf.name + key[1:]: figure
            for made, reference in metrics.items()
            for key, figure in reference(v).items()
        }
        return pytest.approx(wanted, rel=1e-12)

    return config, expected


def samples_of(nesting):
    """Small whole numbers, whose sums are exact in any order."""
    random = np.random.default_rng(0)
    shapes = [(at * 3 % 7,) * nesting for at in range(SAMPLES)]
    return [
        {
            "x": random.integers(9, size=(*shape, 2)).astype(float),
            "y": random.integers(2, size=shape),
            "weight": random.integers(1, 4, size=(*shape, 1)).astype(float),
        }
        for shape in shapes
    ]


# With no AUC, a small model of plain rows runs several steps in one dispatch.
@pytest.mark.parametrize(("nesting", "with_auc"), [(0, False), (0, True), (1, True)])
@pytest.mark.parametrize("size", [5, SAMPLES])
def test_figures_do_not_depend_on_the_batch_size(nesting, with_auc, size, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (config, expected), samples, events = model(nesting, with_auc=with_auc), samples_of(nesting), []
    trainer, pool = SGDTrainer(stand_still), parameters.create(config, seed=0)
    trainer.train(
        lambda: iter(samples),
        config,
        pool,
        test_data_reader=lambda: iter(samples),
        event_handler=events.append,
        batch_size=size,
    )
    batches = [event.metrics for event in events if isinstance(event, EndIteration)]
    assert batches == [expected(samples[at : at + size]) for at in range(0, SAMPLES, size)]
    passes = [event.metrics for event in events if isinstance(event, EndPass | TestResult)]
    tested = trainer.test(lambda: iter(samples), config, pool, batch_size=size).metrics
    assert [*passes, tested] == [expected(samples)] * 3
    assert list(tmp_path.iterdir()) == []


def metrics_of(*made):
    config = parse_network(layer.sum_cost(X), *made)
    samples = [{"x": [0, 1], "y": 1}, {"x": [1, 0], "y": 1}]
    pool = parameters.create(config, seed=0)
    return SGDTrainer(stand_still).test(lambda: iter(samples), config, pool).metrics


X, Y = dense("x", 2), integer("y", 2)


def test_a_figure_is_also_found_by_its_type_and_by_the_right_spelling():
    metrics = metrics_of(evaluator.precision_recall(X, Y, 1, name="spam"))
    assert list(metrics) == ["spam.precision", "spam.recal", "spam.F1-score"]
    assert metrics["spam.recall"] == metrics["precision_recall.recall"] == 0.5
    for name in ("spam", "precision_recall"):
        with pytest.raises(UnknownNameError, match=f"no metric '{name}'.*spam.precision"):
            metrics[name]


def test_one_figure_does_not_replace_another():
    with pytest.raises(ConfigError, match=r"reports 'a\.recal', as another does"):
        metrics_of(evaluator.precision_recall(X, Y, 1, name="a"), evaluator.sum(X, "a.recal"))
