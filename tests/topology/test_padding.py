"""Padding makes no NaN, and hides none, where layers of different families meet."""

import jax
import numpy as np

from oarlock import parameters, topology
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, optimizer
from tests.topology.catalogue.case import dense, integer

STEPS, TAGS = dense("steps", 3, 1), integer("tags", 3, 1)


def cost_and_gradients(costs, columns):
    config = parse_network(*costs)
    model, params = topology.compile(config), dict(parameters.create(config, seed=0))
    return jax.jit(model.value_and_grad)(params, model.pack(columns))


def constant(weight, act=None):
    return layer.fc(STEPS, 3, act, param_attr=attr.Param(initial_mean=weight, initial_std=0))


def test_empty_sequences_stay_clear_of_the_poles_of_activations_and_costs():
    zeros = layer.clip(constant(0), 0, 1)
    steps = [constant(40, "exponential"), *(constant(0, f) for f in ("log", "sqrt", "reciprocal"))]
    costs = [
        layer.sum_cost(layer.fc(steps, 1)),
        layer.cross_entropy_cost(zeros, TAGS, weight=layer.fc(STEPS, 1)),
        layer.cross_entropy_with_selfnorm_cost(zeros, TAGS),
        layer.multi_binary_label_cross_entropy_cost(zeros, TAGS),
        layer.soft_binary_class_cross_entropy_cost(zeros, STEPS),
    ]
    found = cost_and_gradients(costs, {"steps": [[], []], "tags": [[], []]})
    assert not any(leaf.any() for leaf in jax.tree.leaves(found))


def test_a_certain_prediction_is_not_wrong_on_the_padding_of_a_sparse_label():
    marks = layer.data("marks", data_type.sparse_binary_vector_sequence(3))
    p = layer.scale_shift(STEPS, name="p")
    cost, gradients = cost_and_gradients(
        [layer.multi_binary_label_cross_entropy_cost(layer.slope_intercept(p), marks)],
        {"steps": [[[1, 0, 0.5]]], "marks": [[[0]]]},
    )
    np.testing.assert_allclose(cost, np.log(2), rtol=1e-6)
    np.testing.assert_allclose(gradients["_p.w0"], [[0]], atol=1e-6)  # -1 / 1 + 0.5 / 0.5
    np.testing.assert_allclose(gradients["_p.wbias"], [[2]], rtol=1e-6)  # -1 + 1 + 2


def test_used_rows_give_the_dense_update_through_a_context_and_an_empty_batch():
    words, table = integer("words", 500, 1), attr.Param("table")
    both = layer.concat([layer.table_projection(words, 2, param_attr=table) for _ in range(2)])
    config = parse_network(layer.sum_cost(layer.sequence_conv(both, 3, 2, act="tanh")))
    model, pool = topology.compile(config), parameters.create(config, seed=0)
    params, step = {name: np.array(pool[name]) for name in pool}, jax.jit(model.value_and_grad)
    batches = [[[4, 499, 4], [0]], [[], []], [[], [7, 4]]]
    for batch in batches:
        _, gradients = step(params, model.pack({"words": batch}))
        params = {name: params[name] - 0.1 * gradients[name] for name in params}
    samples = [{"words": each} for batch in batches for each in batch]
    SGDTrainer(optimizer.Momentum(0.1)).train(samples, config, pool, batch_size=2, progress=False)
    for name, expected in params.items():
        np.testing.assert_allclose(pool[name], expected, atol=1e-6)


def test_a_nan_survives_maxima_and_ids_in_its_own_sample():
    ids, clean = layer.max_id(STEPS), layer.fc(layer.embedding(TAGS, 2), 3)
    outputs = [
        layer.pooling(STEPS),
        layer.clip(STEPS, 0, 1),
        layer.addto(STEPS, act="brelu"),
        layer.multiplex([ids, clean, clean, clean]),
        layer.embedding(layer.eos(ids, 1), 2),
        layer.hsigmoid(clean, ids),
        layer.multi_binary_label_cross_entropy_cost(clean, ids),
        layer.multi_binary_label_cross_entropy_cost(clean, STEPS),
        layer.crf_decoding(clean, label=ids),
    ]
    config = parse_network(*outputs)
    model, params = topology.compile(config), dict(parameters.create(config, seed=0))
    batch = model.pack({"steps": [[[0, np.nan, 1]], [[0, 0, 1]]], "tags": [[0], [0]]})
    for name, found in jax.jit(model.forward)(params, batch).items():
        bad, good = found.unpack() if hasattr(found, "unpack") else found
        assert np.isnan(bad).any() and np.isfinite(good).all(), name
