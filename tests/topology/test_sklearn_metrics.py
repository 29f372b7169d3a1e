"""The builders' evaluators beside scikit-learn, and the figures that loaded models keep."""

import shutil
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from sklearn import metrics as sk

from oarlock import ConfigError, parameters, topology
from oarlock.topology import attr, data_type, evaluator, layer, parse_network
from oarlock.trainer import EndIteration, EndPass, SGDTrainer, optimizer
from tests.topology import stored_metrics
from tests.topology.catalogue.case import dense, integer

CLASSES = 5
STEPS = dense("steps", 1, 1)


def raw(size, act=None, name="x", nesting=0):
    """The fed numbers, as the output of a layer with weights."""
    return layer.fc(dense(name, size, nesting), size, act, param_attr=same(size))


def same(size):
    return attr.Param(initializer=np.eye(size))


def measured(model, batch_size=64, **fields):
    samples = [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
    trainer = SGDTrainer(optimizer.Momentum(0.0))
    return trainer.test(samples, model, parameters.create(model), batch_size).metrics


def undefined_as_nan(function, *arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return function(*arguments, **options)
        except (ValueError, ZeroDivisionError):
            assert not options["sample_weight"].any()
            return [np.nan] * 3 if function is sk.precision_recall_fscore_support else np.nan


def test_every_evaluator_equals_scikit_learn_on_random_data():
    scores, score, w = raw(CLASSES), raw(1, "sigmoid", "z"), dense("w", 1)
    chances = layer.addto(scores, "softmax")
    label, side, marks = integer("y", CLASSES), integer("side", 2), dense("marks", CLASSES)
    model = parse_network(
        layer.sum_cost(scores),
        evaluator.classification_error(chances, label, "error", weight=w),
        evaluator.classification_error(scores, label, "top2", weight=w, top_k=2),
        evaluator.classification_error(scores, marks, "hamming", weight=w),
        evaluator.auc(score, side, "auc", weight=w),
        evaluator.precision_recall(chances, label, weight=w, name="all"),
        evaluator.precision_recall(scores, label, 2, weight=w, name="two"),
        evaluator.precision_recall(scores, marks, weight=w, name="marks"),
        evaluator.precision_recall(scores, marks, 1, weight=w, name="mark"),
        evaluator.sum(scores, "sum", w),
        evaluator.column_sum(scores, "last", w),
    )
    random, undefined = np.random.default_rng(0), 0
    for _ in range(40):
        count = 4 * random.choice([1, 1, 2, 10])
        # Few distinct values give ties, and narrow ranges leave classes out.
        x = random.integers(-2, 2, (count, CLASSES)) + 0.25 - 3 * (random.random(CLASSES) < 0.3)
        x *= random.choice([1, 200])
        z = random.integers(-3, 4, count) + random.choice([0, 25, -150])
        y = random.integers(random.integers(1, CLASSES + 1), size=count)
        sides = (random.random(count) < random.choice([0.1, 0.5])).astype(int)
        has = (random.random((count, CLASSES)) < random.choice([0, 0.1, 0.5])).astype(int)
        weights = (
            random.integers(1, 9, count)
            / 4
            * (random.random(count) < random.choice([0, 0.6, 0.6, 1, 1]))
        )
        found = measured(model, 4, x=x, z=z, w=weights, y=y, side=sides, marks=has)

        def by(function, *arguments, weights=weights, **options):
            return undefined_as_nan(function, *arguments, sample_weight=weights, **options)

        best, prf = x.argmax(axis=1), sk.precision_recall_fscore_support
        expected = {
            "error": by(sk.zero_one_loss, y, best),
            "top2": 1 - by(sk.top_k_accuracy_score, y, x, k=2, labels=range(CLASSES)),
            "hamming": by(sk.hamming_loss, has, x > 0),
            "auc": by(sk.roc_auc_score, sides, z),
            "sum": np.average(x.sum(axis=1), weights=weights) if weights.any() else np.nan,
            "last": np.average(x[:, -1], weights=weights) if weights.any() else np.nan,
            "all.micro-average-precision": by(prf, y, best, average="micro")[0],
        }
        for stem, figures in {
            "all.macro-average-": by(prf, y, best, average="macro"),
            "two.": by(prf, y == 2, best == 2, average="binary"),
            "marks.macro-average-": by(prf, has, x > 0, average="macro"),
            "marks.micro-average-": by(prf, has, x > 0, average="micro"),
            "mark.": by(prf, has[:, 1], x[:, 1] > 0, average="binary"),
        }.items():
            endings = "precision", "recal" if stem.endswith(".") else "recall", "F1-score"
            expected |= {stem + end: figures[at] for at, end in enumerate(endings)}
        assert dict(found) == pytest.approx(expected, abs=1e-6, nan_ok=True)
        undefined += np.isnan([expected["auc"], expected["error"]])
    assert 0 < undefined[1] < undefined[0] < 35


def custom(function):
    return lambda x: layer.custom(function, x)


def sigmoid(x):
    return layer.addto(x, "sigmoid")


def beside_zero(x):
    return layer.concat([layer.slope_intercept(x, slope=0.0), x])


def twice(x):
    return layer.expand(x, STEPS)


def stepwise(x):
    return layer.recurrent_group(lambda each: layer.dropout(sigmoid(each), 0.5), twice(x))


# Each makes something that grows with the one raw score, and that saturates.
INCREASING = {
    "activation": sigmoid,
    "tanh": lambda x: layer.addto(x, "tanh"),
    "softmax": lambda x: layer.addto(beside_zero(x), "softmax"),
    "softmax_axis": lambda x: layer.softmax_axis(beside_zero(x)),
    "dropout": lambda x: layer.dropout(layer.addto(sigmoid(x)), 0.5),
    "log": lambda x: layer.addto(sigmoid(layer.slope_intercept(x, slope=0.5)), "log"),
    "complement": lambda x: layer.concat(
        [sigmoid(x), layer.slope_intercept(sigmoid(negated(x)), slope=-1.0, intercept=1.0)]
    ),
    "ensemble": lambda x: layer.slope_intercept(layer.addto([sigmoid(x), sigmoid(x)]), slope=0.5),
    "scaling": lambda x: layer.scale_shift(layer.scaling(sigmoid(x), dense("half", 1))),
    "slice": lambda x: layer.slice_axis(layer.addto(thrice(x), "softmax"), 2, 3),
    "projection": lambda x: layer.mixed(input=layer.identity_projection(sigmoid(x))),
    "last_seq": lambda x: layer.last_seq(sigmoid(twice(x))),
    "mean of steps": lambda x: layer.pooling(sigmoid(twice(x)), "avg"),
    "group": lambda x: layer.last_seq(stepwise(x)),
    "custom identity": lambda x: custom(lambda p: 1.0 * p)(sigmoid(x)),
    "custom sigmoid": custom(jax.checkpoint(jax.jit(jax.nn.sigmoid))),
    "custom softmax": custom(lambda x: jax.nn.softmax(jnp.hstack([0 * x, -x, x]))[:, 2:]),
}


def negated(x):
    return layer.slope_intercept(x, slope=-1.0)


def thrice(x):
    return layer.concat([negated(x), beside_zero(x)])


def test_auc_keeps_the_order_of_confident_scores_through_any_layer():
    x, y, random = raw(1), integer("y", 2), np.random.default_rng(0)
    areas = [evaluator.auc(make(x), y, name) for name, make in INCREASING.items()]
    model = parse_network(layer.sum_cost(x), areas)
    for shift in (0, 20, -20, 120):
        labels = random.integers(2, size=64)
        scores = np.round(4 * random.normal(size=64) + 6 * labels) / 4 + shift
        found = measured(model, 32, x=scores, y=labels, half=[0.5] * 64, steps=[[0, 0]] * 64)
        expected = dict.fromkeys(INCREASING, sk.roc_auc_score(labels, scores))
        assert dict(found) == pytest.approx(expected, abs=1e-9), shift


@pytest.mark.slow
def test_the_largest_of_confident_scores_is_found():
    """As in multiple-instance learning, where a bag has the probability of its best member."""
    random, y = np.random.default_rng(0), integer("y", 2)
    steps, chances = raw(1, "sigmoid", "steps", 1), raw(3, "sigmoid")
    best, dropped = integer("best", 3), layer.dropout(chances, 0.5)
    model = parse_network(
        layer.sum_cost(chances),
        evaluator.auc(layer.pooling(steps, "max"), y, "steps"),
        evaluator.auc(layer.custom(lambda p: p.max(axis=1, keepdims=True), chances), y, "custom"),
        evaluator.auc(layer.pooling(steps, "avg"), y, "mean"),
        evaluator.classification_error(dropped, best, "error"),
        evaluator.precision_recall(dropped, best, name="pr"),
    )
    labels = random.integers(2, size=64)
    x = (random.normal(size=(64, 3)) + labels[:, None] + 25).astype(np.float32)
    found = measured(model, x=x, steps=x[..., None], y=labels, best=x.argmax(axis=1))
    assert found["steps"] == found["custom"] == pytest.approx(sk.roc_auc_score(labels, x.max(1)))
    assert found["mean"] == pytest.approx(sk.roc_auc_score(labels, -special.expit(-x).mean(1)))
    assert (found["error"], found["pr.macro-average-F1-score"]) == (0, 1)


def test_values_that_a_layer_makes_equal_stay_tied():
    y = integer("y", 2)
    clipped = layer.clip(raw(1, "sigmoid"), 0.1, 0.9)
    model = parse_network(layer.sum_cost(clipped), evaluator.auc(clipped, y, "auc"))
    assert measured(model, x=[20, 21, 22, 23], y=[0, 0, 1, 1])["auc"] == 0.5


@pytest.mark.slow
def test_training_reports_the_auc_of_confident_scores():
    y, results = integer("y", 2), []
    noisy = layer.custom(lambda x, key: jax.nn.sigmoid(x + 0 * jax.random.normal(key)), raw(1))
    model = parse_network(layer.sum_cost(noisy), evaluator.auc(noisy, y, "auc"))

    def note(event):
        if isinstance(event, EndPass):
            results.append(event.metrics["auc"])

    samples = [{"x": 20 + at, "y": label} for at, label in enumerate([0, 1, 0, 1])]
    trainer = SGDTrainer(optimizer.Momentum(0.0))
    trainer.train(samples, model, parameters.create(model), event_handler=note, batch_size=2)
    assert results == [0.75]


def with_parameter(function):
    return lambda x: layer.custom(lambda scale, x: function(scale * x), x, np.ones(2))


# Each keeps the sign of the raw scores, or makes probabilities of them.
SAME_SIDE = {
    "dropout": lambda x: layer.dropout(x, 0.5),
    "addto": lambda x: layer.addto([x, x]),
    "concat": lambda x: layer.concat([layer.slice_axis(x, 0, 1), layer.slice_axis(x, 1, 2)]),
    "slope": lambda x: layer.slope_intercept(x, slope=0.5),
    "steps": lambda x: layer.pooling(twice(x), "avg"),
    "group": lambda x: layer.last_seq(layer.recurrent_group(layer.addto, twice(x))),
    "custom": custom(lambda x: x / 2),
    "custom with weights": with_parameter(lambda x: x),
    "activation": sigmoid,
    "dropout of chances": lambda x: layer.dropout(sigmoid(x), 0.5),
    "ensemble": INCREASING["ensemble"],
    "custom sigmoid": custom(jax.nn.sigmoid),
    "custom sigmoid with weights": with_parameter(jax.nn.sigmoid),
}
NEAR_ZERO = np.array([[0.2, -0.2], [-0.1, 0.1], [2, 0.1]])


def test_the_threshold_and_the_cost_suit_the_scores_through_any_layer():
    x, y = raw(2), dense("y", 2)
    outputs = {name: make(x) for name, make in SAME_SIDE.items()}
    errors = [evaluator.classification_error(out, y, name) for name, out in outputs.items()]
    fields = {"x": NEAR_ZERO, "y": NEAR_ZERO > 0, "steps": [[0, 0]] * 3}
    found = measured(parse_network(layer.sum_cost(x), errors), **fields)
    assert dict(found) == dict.fromkeys(SAME_SIDE, 0)

    costs = {name: layer.multi_binary_label_cross_entropy_cost(outputs[name], y) for name in found}
    means = [evaluator.sum(cost, name) for name, cost in costs.items()]
    factors = dict.fromkeys(SAME_SIDE, 1) | {"addto": 2, "slope": 0.5, "custom": 0.5}
    expected = {
        name: 2 * sk.log_loss(fields["y"].ravel(), special.expit(factor * NEAR_ZERO).ravel())
        for name, factor in factors.items()
    }
    found = measured(parse_network(layer.sum_cost(x), means), **fields)
    assert dict(found) == pytest.approx(expected, rel=1e-5)


def threshold_of(out, cost, **options):
    y = dense("y", out.size)
    model = parse_network(cost(out, y), evaluator.precision_recall(out, y, **options))
    return model.evaluators[-1].classification_threshold


def no_label(out, y):
    return layer.sum_cost(out)


def test_a_cost_shows_where_the_classes_part():
    assert threshold_of(raw(2), layer.square_error_cost) == 0.5
    assert threshold_of(raw(2, "relu"), layer.square_error_cost) == 0.5
    assert threshold_of(raw(2, "tanh"), layer.sigmoid_cost) == 0


@pytest.mark.parametrize("given", [0, 0.5, 2])
def test_a_given_threshold_is_compared_with_the_values_as_they_are(given):
    assert threshold_of(raw(2), no_label, threshold=given) == given


def test_a_threshold_that_cannot_be_known_is_asked_for():
    def softmax_cost(out, y):
        return layer.classification_cost(out, integer("class", 2))

    mixed = layer.concat([raw(1), raw(1, "sigmoid", "z")])
    for out, cost in [(raw(2, "relu"), no_label), (mixed, no_label), (raw(2), softmax_cost)]:
        with pytest.raises(ConfigError, match="'precision_recall' needs the value.*threshold="):
            threshold_of(out, cost)


def test_two_raw_scores_are_refused_for_auc_through_other_layers():
    with pytest.raises(ConfigError, match="two raw scores"):
        evaluator.auc(layer.dropout(raw(2), 0.5), integer("y", 2))


def test_accuracy_with_an_ignored_label_does_not_depend_on_the_batches():
    x, y = layer.data("x", data_type.array((3, 4))), layer.data("y", data_type.array(4))
    accuracy = evaluator.sum(layer.accuracy(x, y, ignore_label=9), "accuracy")
    model = parse_network(layer.softmax_cost(x, y, ignore_label=9), accuracy)
    random = np.random.default_rng(0)
    scores, labels = random.normal(size=(8, 3, 4)), random.integers(3, size=(8, 4))
    labels[random.random((8, 4)) < np.linspace(0, 1, 8)[:, None]] = 9
    kept = labels != 9
    expected = sk.accuracy_score(labels[kept], scores.argmax(axis=1)[kept])
    assert measured(model, 2, x=scores, y=labels)["accuracy"] == pytest.approx(expected)


def test_a_paddle_config_keeps_paddles_figures(tmp_path):
    from oarlock.compat.paddle import parse_config

    (path := tmp_path / "config.py").write_text(
        "from paddle.trainer_config_helpers import *\n"
        "x, y, side = data_layer('x', 4), data_layer('y', 4), data_layer('side', 2)\n"
        "precision_recall_evaluator(x, y, name='pr')\n"
        "classification_error_evaluator(x, y, name='top2', top_k=2)\n"
        "auc_evaluator(x, side, name='auc')\n"
        "inputs(x, y, side)\n"
        "outputs(sum_cost(x))\n"
    )
    model, integers = parse_config(path).model_config, data_type.integer_value
    types = {"x": data_type.dense_vector(4), "y": integers(4), "side": integers(2)}
    samples = [([1, 0, 0, 0], 1, 0), ([0, 1, 0, 0], 0, 0)]
    trainer = SGDTrainer(optimizer.Momentum(0.0))
    found = trainer.test(samples, model, parameters.create(model), data_types=types).metrics
    assert (found["pr.macro-average-F1-score"], found["top2"], found["auc"]) == (0.5, 0, 0)


def test_a_saved_topology_keeps_its_rules(tmp_path):
    out, y = raw(2), dense("y", 2)
    model = parse_network(layer.sum_cost(out), evaluator.classification_error(out, y, "error"))
    topology.save(model, tmp_path / "model.pbtxt")
    loaded = topology.load(tmp_path / "model.pbtxt")
    assert measured(loaded, x=NEAR_ZERO, y=NEAR_ZERO > 0)["error"] == 0


def test_a_pass_that_was_stored_with_paddles_rules_goes_on_with_its_totals(tmp_path):
    shutil.copytree(Path(__file__).parent / "kept" / "metrics-run", tmp_path / "run")
    steps, found = [], {}

    def note(event):
        if isinstance(event, EndIteration):
            steps.append(event.step)
        elif isinstance(event, EndPass):
            found.update(event.metrics)

    stored_metrics.train(tmp_path / "run", note)
    x, labels = stored_metrics.SCORES, stored_metrics.LABELS
    assert steps == [4, 5, 6]
    assert found["auc"] == pytest.approx(sk.roc_auc_score(stored_metrics.SIDES, x[:, 0]))
    assert found["hamming"] == pytest.approx(sk.hamming_loss(stored_metrics.MARKS, x > 0))
    f1 = sk.f1_score(labels, x.argmax(axis=1), average="macro")
    assert found["pr.macro-average-F1-score"] == pytest.approx(f1)
