"""Huge scores, bad labels and NaN: a result is right, or is plainly not a number."""

import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from oarlock import ConfigError, DataError, topology
from oarlock.topology import Value, attr, evaluator, layer, parse_network
from oarlock.topology.compiler.graph import Graph
from tests.topology.catalogue.case import as_paddle, conf_of, dense, image, integer

MULTI_LABEL = layer.multi_binary_label_cross_entropy_cost


def scored(cost, act, size=3, classes=3, **options):
    """A cost of scores that equal the field x."""
    scores = layer.fc(dense("x", size), size, act, "scores", bias_attr=False, **options)
    return parse_network(cost(scores, integer("y", classes), name="out"))


def costs_and_slopes(config, x, y):
    model, params = topology.compile(config), {"_scores.w0": np.eye(len(x[0]))}

    def total(x):
        costs = model.forward(params, {"x": x, "y": y})["out"][:, 0]
        return costs.sum(), costs

    slopes, costs = jax.jit(jax.grad(total, has_aux=True))(np.float32(x))
    return costs, slopes


@pytest.mark.parametrize(
    ("cost", "acts", "value", "slopes"),
    [
        (layer.classification_cost, ("softmax", None), 2e4, [1, -1, 0]),
        (layer.cross_entropy_cost, ("softmax",), 2e4, [1, -1, 0]),
        (MULTI_LABEL, ("sigmoid", None), 2e4 + math.log(2), [1, -1, 0.5]),
    ],
)
def test_cross_entropies_are_exact_for_huge_scores(cost, acts, value, slopes):
    configs = [scored(cost, act) for act in (acts[0], *acts)]
    as_paddle(configs[0])
    for config in configs:
        found = costs_and_slopes(config, [[1e4, -1e4, 0]], [1])
        assert_allclose(found[0], [value], 1e-6)
        assert_allclose(found[1], [slopes], 1e-6)


@pytest.mark.parametrize(
    ("cost", "act", "size", "classes"),
    [
        (layer.classification_cost, "softmax", 3, 3),
        (layer.cross_entropy_cost, "sigmoid", 3, 3),
        (MULTI_LABEL, "sigmoid", 3, 3),
        (MULTI_LABEL, "softmax", 3, 3),
        (layer.huber_classification_cost, None, 1, 2),
    ],
)
def test_a_label_out_of_range_gives_nan_for_that_sample_alone(cost, act, size, classes):
    labels = [-1, 0, classes - 1, classes]
    costs, _ = costs_and_slopes(scored(cost, act, size, classes), np.ones((4, size)), labels)
    assert_array_equal(np.isnan(costs), [True, False, False, True])


def test_a_nan_among_dense_labels_is_not_read_as_zero():
    config = parse_network(MULTI_LABEL(dense("x", 2), dense("y", 2), name="out"))
    batch = {"x": np.full((2, 2), 0.5), "y": [[0, np.nan], [0, 1]]}
    costs = jax.jit(topology.compile(config).forward)({}, batch)["out"]
    assert_allclose(costs, [[np.nan], [math.log(4)]], 1e-6)


def test_a_cost_does_not_bypass_the_dropout_of_its_input():
    config = scored(layer.classification_cost, "softmax", layer_attr=attr.Extra(drop_rate=0.5))
    as_paddle(config)
    assert_allclose(costs_and_slopes(config, [[0, 0, 0]], [1])[0], [math.log(6)], 1e-6)


def test_paddles_sigmoid_stops_short_of_one_and_keeps_its_slope():
    config = parse_network(layer.fc(dense("x", 1), 1, "sigmoid", "scores", bias_attr=False))
    conf_of(config, "scores").name = config.output_layer_names[0] = "out"
    as_paddle(config)
    y, slopes = costs_and_slopes(config, [[13], [100]], None)
    assert_allclose(y, 1 / (1 + math.exp(-13)), 2e-7)
    assert_allclose(slopes[:, 0], y * (1 - y), 1e-6)


def test_max_pooling_passes_a_nan_on_from_any_place():
    model = topology.compile(parse_network(layer.img_pool(image("x", 1, 2, 2), 2, name="out")))
    x = np.where(np.eye(4), np.nan, 1)
    assert np.isnan(jax.jit(model.forward)({}, {"x": x})["out"]).all()


def error_metric(config):
    return Graph(config).metrics["classification_error"]


def test_the_metric_counts_a_nan_prediction_and_a_bad_label_as_wrong():
    metric = error_metric(scored(layer.classification_cost, None))
    scores = np.float32([[np.nan, 0, 0], [9, 0, np.nan], [9, 0, 0], [0, 0, 9], [9, 0, 0]])
    labels = np.int32([0, 0, -1, 3, 0])
    statistics = jax.jit(lambda p, y: metric.statistics([Value(p), Value(y)]))(scores, labels)
    assert_array_equal(statistics, [4, 5])


def untyped(config, label_size=3):
    for conf in config.layers:
        conf.ClearField("input_type")
    conf_of(config, "y").size = label_size
    return config


def test_a_label_with_no_type_may_be_fed_as_integers():
    config = untyped(scored(layer.classification_cost, "softmax"))
    assert_allclose(costs_and_slopes(config, [[0, 0, 0]], [2])[0], [math.log(3)], 1e-6)
    with pytest.raises(ConfigError, match="needs integer labels.* data_types"):
        costs_and_slopes(config, [[0, 0, 0]], [[0.0, 0.0, 1.0]])


def test_integers_with_no_type_are_not_broadcast_in_place_of_a_vector():
    config = untyped(parse_network(layer.square_error_cost(dense("x", 3), dense("y", 3))))
    with pytest.raises(DataError, match=r"shape \(3,\) from its input 'y'"):
        topology.compile(config).forward({}, {"x": np.ones((2, 3)), "y": [1, 2]})


def test_a_label_of_size_one_with_no_type_is_not_broadcast_over_the_classes():
    with pytest.raises(DataError, match="Layer 'out' needs an integer label or 3 values"):
        costs_and_slopes(untyped(scored(MULTI_LABEL, "sigmoid"), 1), [[0, 0, 0]], [2])
    x = dense("x", 3)
    config = parse_network(x, evaluator.classification_error(x, integer("y", 3)))
    with pytest.raises(DataError, match="Evaluator 'classification_error' needs an integer label"):
        error_metric(untyped(config, 1)).statistics([Value(np.ones((2, n))) for n in (3, 1)])
