"""When a batch norm leaves the batch's statistics aside: frozen, or given a single row."""

import jax
import numpy as np
import pytest

from oarlock import parameters, topology
from oarlock.topology import data_type, layer, parse_network
from oarlock.topology.compiler.batch_statistics import layers_that_need_two_samples
from oarlock.topology.compiler.freezing import with_frozen
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer import EndIteration, SGDTrainer, optimizer
from tests.topology.catalogue.case import dense, image

MEAN, VARIANCE = np.float32([1, -2]), np.float32([4, 0.25])
STATISTICS = {
    layer.batch_norm: {"_bn.w1": MEAN, "_bn.w2": VARIANCE},
    layer.summed_batch_norm: {"_bn.means": 2 * MEAN, "_bn.variances": 2 * VARIANCE, "_bn.count": 2},
}
ROWS = np.float32([[3, 5], [-1, 0], [7, 2]])


def by_averages(x):
    return (x - MEAN) / np.sqrt(VARIANCE + 1e-5)


def by_themselves(x):
    return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)


def model_and_pool(norm, x, **options):
    """Its cost is the sum of the normalized values' squares."""
    squares = layer.addto(norm(x, name="bn", **options), act="square")
    model = parse_network(layer.sum_cost(layer.scale_shift(squares, name="head")))
    pool = parameters.create(model)
    pool["_head.w0"] = np.ones_like(pool["_head.w0"])
    for name, value in STATISTICS[norm].items():
        pool[name] = np.reshape(value, pool[name].shape)
    return model, pool


def train_once(model, pool, values, **options):
    """The cost of one batch in training, and whether the statistics moved."""
    before, costs = dict(pool), []

    def note(event):
        if isinstance(event, EndIteration):
            costs.append(event.cost)

    samples = [{"x": each} for each in values]
    SGDTrainer(optimizer.Momentum(0.01), **options).train(samples, model, pool, event_handler=note)
    names = [name for each in STATISTICS.values() for name in each if name in pool]
    return *costs, any(not np.array_equal(before[name], pool[name]) for name in names)


@pytest.mark.parametrize(
    ("norm", "freeze", "options", "reference", "moves"),
    [
        (layer.batch_norm, "_bn.*", {}, by_averages, False),
        (layer.batch_norm, "_bn.w1", {}, by_averages, False),
        (layer.batch_norm, "_bn.w0", {}, by_themselves, True),
        (layer.batch_norm, "_bn.*", {"use_global_stats": False}, by_themselves, False),
        (layer.summed_batch_norm, "_bn.*", {}, by_averages, False),
    ],
)
def test_frozen_statistics_hold_in_training(norm, freeze, options, reference, moves):
    found = train_once(*model_and_pool(norm, dense("x", 2), **options), ROWS, freeze=freeze)
    assert found == (pytest.approx((reference(ROWS) ** 2).sum() / 3, rel=1e-5), moves)


def in_training(model, pool, values):
    compiled = topology.compile(model)
    (cost, state), _ = jax.jit(lambda p, b: compiled.value_and_grad(p, b, with_state=True))(
        dict(pool), compiled.pack({"x": values})
    )
    moved = any(not np.array_equal(value, pool[name]) for name, value in state.items())
    return float(cost) * len(values), moved


def steps():
    return layer.data("x", data_type.dense_vector_sequence(2))


@pytest.mark.parametrize(
    ("norm", "x", "values", "options"),
    [
        (layer.batch_norm, lambda: dense("x", 2), ROWS[:1], {}),
        (layer.batch_norm, lambda: dense("x", 2), ROWS[:1], {"use_global_stats": False}),
        (layer.batch_norm, lambda: image("x", 2, 1, 1), ROWS[:1], {}),
        (layer.batch_norm, steps, [ROWS[:0], ROWS[:1]], {}),
        (layer.summed_batch_norm, lambda: dense("x", 2), ROWS[:1], {}),
    ],
    ids=["row", "never-global", "pixel", "step", "summed"],
)
def test_a_single_row_gets_the_averages_and_leaves_them(norm, x, values, options):
    found = in_training(*model_and_pool(norm, x(), **options), values)
    assert found == (pytest.approx((by_averages(ROWS[0]) ** 2).sum(), rel=1e-5), False)


@pytest.mark.parametrize(
    ("x", "sample"), [(steps, ROWS), (lambda: image("x", 2, 1, 3), ROWS.T.ravel())]
)
def test_one_sample_of_several_steps_or_pixels_has_its_own_statistics(x, sample):
    found = in_training(*model_and_pool(layer.batch_norm, x()), [sample])
    assert found == (pytest.approx((by_themselves(ROWS) ** 2).sum(), rel=1e-5), True)


@pytest.mark.parametrize("norm", STATISTICS)
def test_a_loaded_model_normalizes_a_single_row_by_itself(norm):
    model, pool = model_and_pool(norm, dense("x", 2))
    model.layers[1].ClearField("single_row_uses_averages")
    assert in_training(model, pool, ROWS[:1]) == (0, True)
    assert layers_that_need_two_samples(Graph(model)) == []


def test_the_layers_that_need_two_samples():
    flat = dense("flat", 4)
    halves = layer.reshape(flat, [2], regroup=True)
    graph = Graph(
        parse_network(
            layer.batch_norm(flat, name="plain"),
            layer.batch_norm(flat, name="frozen"),
            layer.batch_norm(flat, name="global", use_global_stats=True),
            layer.summed_batch_norm(flat, name="summed"),
            layer.summed_batch_norm(flat, name="summed-global", use_global_stats=True),
            layer.batch_norm(image("pixel", 3, 1, 1), name="of-pixel"),
            layer.batch_norm(image("image", 3, 2, 1), name="of-image"),
            layer.batch_norm(x := steps(), name="of-steps"),
            layer.batch_norm(layer.last_seq(x), name="of-last"),
            layer.batch_norm(halves, name="of-halves"),
            layer.batch_norm(layer.slice_axis(halves, 0, 1, axis=0, parts=2), name="of-half"),
            layer.batch_norm(layer.concat_axis([flat, flat], axis=0), name="of-twins"),
        )
    )
    found = layers_that_need_two_samples(with_frozen(graph, ["_frozen.*"]))
    assert sorted(found) == ["of-half", "of-last", "of-pixel", "plain", "summed"]
