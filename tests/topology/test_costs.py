"""Costs at their extremes, in Paddle's form, and with inputs that do not fit."""

import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from oarlock import parameters, topology
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.topology import attr, data_type, layer, parse_network
from tests.topology.catalogue.case import as_paddle, conf_of, dense, integer

SOFT = layer.soft_binary_class_cross_entropy_cost
SELFNORM = layer.cross_entropy_with_selfnorm_cost
MULTI_LABEL = layer.multi_binary_label_cross_entropy_cost


def costs_and_slopes(config, x, **fields):
    """Every weight matrix is the identity, so the scores are `x`."""
    model = topology.compile(config)
    params = {each.name: np.eye(*each.dims, dtype=np.float32) for each in config.parameters}

    def total(x):
        costs = model.forward(params, {"x": x, **fields})["out"][:, 0]
        return costs.sum(), costs

    slopes, costs = jax.jit(jax.grad(total, has_aux=True))(np.float32(x))
    return costs, slopes


def scores(act=None):
    return layer.fc(dense("x", 2), 2, act, bias_attr=False)


def rank(**options):
    return layer.rank_cost(dense("x", 1), dense("b", 1), dense("y", 1), name="out", **options)


def tree(**options):
    return layer.hsigmoid(dense("x", 1), integer("y", 2), name="out", bias_attr=False, **options)


def total(**options):
    return layer.sum_cost(dense("x", 1), "out", **options)


@pytest.mark.parametrize("act", [None, "sigmoid"])
def test_soft_labels_are_exact_for_huge_scores(act):
    config = parse_network(SOFT(scores(act), dense("y", 2), "out"))
    costs, slopes = costs_and_slopes(config, [[1e4, -1e4], [1e4, -1e4]], y=[[0.25, 1], [1, 0]])
    assert_allclose(costs, [17500, 0])
    assert_allclose(slopes, [[0.75, -1], [0, 0]])


def test_a_certain_and_right_probability_costs_nothing():
    config = parse_network(SOFT(dense("x", 2), dense("y", 2), "out"))
    costs, slopes = costs_and_slopes(config, [[0, 1]], y=[[0, 1]])
    assert_array_equal(costs, [0])
    assert_array_equal(slopes, [[1, -1]])


def test_self_normalization_is_finite_where_the_exponential_is_not():
    config = parse_network(SELFNORM(scores(), integer("y", 2), "out"))
    costs, slopes = costs_and_slopes(config, [[1000, -1000]], y=[1])
    assert_allclose(costs, [2000 + 0.1 * 1000**2], 1e-6)
    assert_allclose(slopes, [[201, -1]], 1e-6)


@pytest.mark.parametrize("build", [rank, tree])
def test_only_paddles_form_clips_the_value_and_neither_clips_the_slope(build):
    config = parse_network(build())
    for wanted in (1000, 40):
        costs, slopes = costs_and_slopes(config, [[1000], [-1000]], b=[[0], [0]], y=[0, 1])
        assert_allclose(costs, [wanted, wanted])
        assert_allclose(slopes, [[1], [-1]])
        as_paddle(config)


@pytest.mark.parametrize("build", [rank, tree, total])
def test_a_loaded_config_ignores_coeff_where_paddle_did(build):
    def run(config):
        params = {each.name: np.ones(each.dims, np.float32) for each in config.parameters}
        model = topology.compile(config)

        def cost(x):
            return model.value_and_grad(params, {"x": x, "b": [[0]], "y": [1]})

        value, gradients = jax.jit(cost)(np.float32([[2]]))
        return np.array([value, *(each.item() for each in gradients.values())])

    plain, config = run(parse_network(build())), parse_network(build(coeff=3))
    assert_allclose(run(config), 3 * plain, 1e-6)
    conf_of(config).ClearField("coeff_scales_value")
    assert_allclose(run(config), plain, 1e-6)
    assert conf_of(config).coeff == 3


@pytest.mark.parametrize(
    ("build", "x", "y"),
    [
        (lambda: MULTI_LABEL(scores(), dense("y", 2), "out"), 2, [[0, -1], [0, 1], [2, 0]]),
        (lambda: SOFT(scores(), dense("y", 2), "out"), 2, [[0, -0.1], [0.3, 1], [1.1, 0]]),
        (lambda: SELFNORM(scores(), integer("y", 2), "out"), 2, [-1, 1, 2]),
        (rank, 1, [-1, 0.5, 2]),
        (tree, 1, [-1, 1, 2]),
    ],
)
def test_a_label_out_of_range_gives_nan_for_that_sample_alone(build, x, y):
    costs, _ = costs_and_slopes(parse_network(build()), np.ones((3, x)), b=np.ones(3), y=y)
    assert_array_equal(np.isnan(costs), [True, False, True])


def test_a_repeated_index_of_a_sparse_label_is_one_mark():
    label = layer.data("y", data_type.sparse_binary_vector(2))
    config = parse_network(MULTI_LABEL(dense("x", 2), label, "out"))
    batch = topology.compile(config).pack({"y": [[1, 1]]})
    assert_allclose(costs_and_slopes(config, [[0.5, 0.25]], **batch)[0], [math.log(8)], 1e-6)


def test_the_entries_of_a_sparse_label_add_up_before_it_is_checked():
    label = layer.data("y", data_type.sparse_float_vector(2))
    config = parse_network(MULTI_LABEL(dense("x", 2), label, "out"))
    batch = topology.compile(config).pack({"y": [[(1, 1.5), (1, -0.5)]]})
    assert_allclose(costs_and_slopes(config, [[0.5, 0.25]], **batch)[0], [math.log(8)], 1e-6)


@pytest.mark.parametrize("entries", [[(1, 2.0)], [(1, 0.7), (1, 0.7)], [(1, 1.0), (1, 0.5)]])
def test_a_sparse_label_above_one_gives_no_number(entries):
    label = layer.data("y", data_type.sparse_float_vector(2))
    config = parse_network(MULTI_LABEL(dense("x", 2), label, "out"))
    batch = topology.compile(config).pack({"y": [entries]})
    assert np.isnan(costs_and_slopes(config, [[0.5, 0.25]], **batch)[0]).all()


def test_paddles_own_hsigmoid_config_costs_log_two_a_level_at_zero(shared):
    config = topology.load(shared("corpus/paddle/protostr/test_hsigmoid.protostr"))
    params = {each.name: np.zeros(each.dims, np.float32) for each in config.parameters}
    batch = {"data": np.ones((10, 100)), "label": np.arange(10)}
    (costs,) = jax.jit(topology.compile(config).forward)(params, batch).values()
    assert_allclose(costs, np.full((10, 1), 4 * math.log(2)), 1e-6)


ONE, TWO, CLASS = dense("one", 1), dense("two", 2), integer("class", 3)
MISFITS = {
    "input 'two' has size 2": lambda: layer.rank_cost(ONE, TWO, ONE),
    r"label of dense_vector\(1\) or": lambda: layer.rank_cost(ONE, ONE, CLASS),
    "as its weight": lambda: layer.rank_cost(ONE, ONE, ONE, TWO),
    "right must be a layer": lambda: layer.rank_cost(ONE, 0, ONE),
    r"num_classes 4, but its label is integer_value\(3": lambda: layer.hsigmoid(ONE, CLASS, 4),
    "needs one integer a row": lambda: layer.hsigmoid(ONE, TWO),
    "must be from 2 to": lambda: layer.hsigmoid(ONE, integer("y", 1)),
    "one attr.Param for each of 1": lambda: layer.hsigmoid(
        ONE, CLASS, param_attr=[attr.Param()] * 2
    ),
    "size 2 and a label of size 1": lambda: SOFT(TWO, ONE),
    "has act='relu'": lambda: SOFT(scores("relu"), TWO),
    "has act='tanh'": lambda: SELFNORM(scores("tanh"), integer("y", 2)),
    "softmax_selfnorm_alpha must": lambda: SELFNORM(
        TWO, integer("y", 2), softmax_selfnorm_alpha=-1
    ),
    "size 1 and a label of size 2": lambda: layer.smooth_l1_cost(ONE, TWO),
    "needs real numbers": lambda: layer.sum_cost(CLASS),
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_misfit_is_refused_when_it_is_built(message):
    with pytest.raises((ArgumentError, ConfigError), match=message):
        MISFITS[message]()


def test_the_classes_of_an_uneven_tree_have_probabilities_that_sum_to_one():
    config = parse_network(layer.hsigmoid(dense("x", 2), integer("y", 6), name="out"))
    batch = {"x": np.ones((6, 2), np.float32), "y": np.arange(6)}
    costs = topology.compile(config).forward(dict(parameters.create(config)), batch)["out"]
    assert np.exp(-np.float64(costs)).sum() == pytest.approx(1)


def test_a_built_softmax_cost_has_no_cap():
    config = parse_network(layer.softmax_cost(dense("x", 2), integer("y", 2), name="out"))
    batch = {"x": np.float32([[200, 0]]), "y": np.array([1])}
    assert topology.compile(config).forward({}, batch)["out"].item() == 200
