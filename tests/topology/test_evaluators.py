"""Evaluators on random tags, on predictions that are not numbers, and with misfit inputs."""

import jax
import numpy as np
import pytest

from oarlock import topology
from oarlock.base.errors import ArgumentError, ConfigError, DataError
from oarlock.topology import Value, evaluator, layer, parse_network
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.inputs.ragged import Level
from tests.topology.catalogue.case import dense, integer
from tests.topology.catalogue.figures import TAGS, chunk_scores


def metric_of(made):
    (metric,) = Graph(parse_network(made._inputs[0], made)).metrics.values()
    return metric


def figures(made, *arrays, lengths=None, ids=None):
    metric = metric_of(made)

    def statistics(first, *rest):
        levels = (Level(np.int32(lengths), len(first), len(first)),) if lengths else ()
        extras = {} if ids is None else {"ids": np.int32(ids)}
        inputs = [Value(first, extras=extras, levels=levels)]
        return metric.statistics(inputs + [Value(each, levels=levels) for each in rest])

    return metric.results("m", np.float64(jax.jit(statistics)(*map(np.array, arrays))))


@pytest.mark.parametrize("scheme", TAGS)
def test_chunks_of_random_tags_match_the_reference(scheme):
    classes, random = 3 * len(TAGS[scheme]) + 1, np.random.default_rng(0)
    x, y = integer("x", classes, 1), integer("y", classes, 1)
    metric = metric_of(evaluator.chunk(x, y, scheme, 3, excluded_chunk_types=[1]))
    reference = chunk_scores(scheme, 3, [1])

    @jax.jit
    def statistics(ids, lengths):
        return metric.statistics([Value(each, levels=(Level(lengths, 32, 8),)) for each in ids])

    for _ in range(300):
        lengths = random.choice([0, 1, 2, 5, 8, 8, 8], 4)
        # Few different tags in a batch make long chunks, and few changes make many right ones.
        ids = np.tile(random.choice(random.integers(classes, size=4), 32), (2, 1))
        ids[0] = np.where(random.random(32) < 0.2, random.integers(classes, size=32), ids[0])
        v = dict(zip("xy", (np.split(each, lengths.cumsum())[:-1] for each in ids), strict=True))
        assert metric.results("m", np.float64(statistics(ids, lengths))) == reference(v)


SCORES, CLASS, REAL = dense("scores", 2), integer("class", 2), dense("real", 1)
STEPS, TAG, STEP = dense("steps", 2, 1), integer("tag", 2, 1), dense("step", 1, 1)
MARKS, IDS = dense("marks", 2), integer("ids", 2, 1)
BROKEN, FINE = [[0, 1.0], [1, np.nan]], [[0, 1.0], [1, 0]]

NOT_NUMBERS = {
    "auc": (evaluator.auc(SCORES, CLASS), BROKEN, [1, 0]),
    "auc-label": (evaluator.auc(SCORES, REAL), FINE, [[1.0], [-1]]),
    "auc-weight": (evaluator.auc(SCORES, CLASS, weight=REAL), FINE, [1, 0], [[1.0], [-1]]),
    "precision": (evaluator.precision_recall(SCORES, CLASS), BROKEN, [1, 1]),
    "precision-label": (evaluator.precision_recall(SCORES, CLASS, 1), FINE, [1, 2]),
    "precision-multi-label": (evaluator.precision_recall(SCORES, MARKS), BROKEN, FINE),
    "precision-marks": (evaluator.precision_recall(SCORES, MARKS), FINE, [[0, 1.0], [2, 0]]),
    "error-marks": (evaluator.classification_error(SCORES, MARKS), FINE, [[0, 1.0], [2, 0]]),
    "sum": (evaluator.sum(SCORES), BROKEN),
    "sum-ids": (evaluator.sum(CLASS), [1, -2]),
    "chunk": (evaluator.chunk(STEPS, TAG, "plain", 1), BROKEN, [1, 0]),
    "chunk-ids": (evaluator.chunk(IDS, TAG, "plain", 1), [0, 2], [0, 1]),
}


@pytest.mark.parametrize("name", NOT_NUMBERS)
def test_what_cannot_be_judged_makes_every_figure_nan(name):
    found = figures(*NOT_NUMBERS[name], lengths=[2] if "chunk" in name else None)
    assert found and np.isnan(list(found.values())).all()


@pytest.mark.parametrize(
    "made",
    [
        evaluator.auc(STEPS, TAG),
        evaluator.precision_recall(STEPS, TAG),
        evaluator.chunk(STEPS, TAG, "plain", 1),
        evaluator.seq_classification_error(STEPS, TAG),
    ],
)
def test_nan_in_the_padding_does_not_show(made):
    padded = figures(made, [*FINE, [np.nan] * 2], [1, 0, -2], lengths=[2])
    assert padded == figures(made, FINE, [1, 0], lengths=[2])


def test_a_sequence_with_a_nan_is_wrong():
    made = evaluator.seq_classification_error(STEPS, TAG)
    assert figures(made, BROKEN, [1, 1], lengths=[1, 1]) == {"m": 0.5}


def test_ids_are_taken_from_beside_a_real_output():
    made = evaluator.chunk(STEP, TAG, "plain", 1)
    given = [[0.0], [0], [1]], [0, 1, 0]
    found = figures(made, *given, lengths=[3], ids=[0, 1, 1])
    assert found == {"m.precision": 1, "m.recall": 0.5, "m.F1-score": 2 / 3}
    with pytest.raises(DataError, match="'chunk' needs predicted classes"):
        figures(made, *given, lengths=[3])


def test_auc_tells_apart_the_closest_scores():
    assert figures(evaluator.auc(REAL, CLASS), [[2e-30], [1e-30]], [1, 0]) == {"m": 1}


def test_paddles_text_printer_takes_inputs_of_any_nesting(shared):
    config = parse_network(integer("sent_id", 9), integer("__beam_search_predict__", 9, 2))
    loaded = topology.load(shared("corpus/paddle/parsed/rnn_gen_beam.protostr"))
    config.evaluators.extend(loaded.evaluators)
    assert [each.width for each in Graph(config).metrics.values()] == [0]


def chunk(*given, **options):
    return evaluator.chunk(STEPS, TAG, *given, **options)


MISFITS = {
    "chunk_scheme cannot be 'BIO'": lambda: chunk("BIO", 1),
    r"makes 9 tags, but its label is integer_value\(2": lambda: chunk("IOBES", 2),
    "excludes chunk type 1": lambda: chunk("plain", 1, excluded_chunk_types=[1]),
    "excluded_chunk_types must be a list": lambda: chunk("plain", 1, excluded_chunk_types=0),
    "needs a sequence, but its input 0": lambda: evaluator.chunk(SCORES, CLASS, "plain", 1),
    "needs an integer_value as its label": lambda: evaluator.chunk(TAG, STEPS, "plain", 1),
    "prediction of 3 classes": lambda: evaluator.precision_recall(integer("x", 3), CLASS),
    "positive_label 2, which must be from 0 to 1": lambda: evaluator.precision_recall(
        SCORES, CLASS, 2
    ),
    "as its weight": lambda: evaluator.sum(REAL, weight=SCORES),
    "needs one label a row": lambda: evaluator.auc(REAL, SCORES),
    "is for two classes": lambda: evaluator.auc(dense("x", 3), integer("y", 3)),
    "two raw scores": lambda: evaluator.auc(layer.fc(REAL, 2), CLASS),
    "needs a sequence, but its input 1": lambda: evaluator.seq_classification_error(STEPS, CLASS),
    "needs one row a sample": lambda: evaluator.seq_classification_error(STEPS, TAG, weight=STEP),
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_misfit_is_refused_when_it_is_built(message):
    with pytest.raises((ArgumentError, ConfigError), match=message):
        MISFITS[message]()
