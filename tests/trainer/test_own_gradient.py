"""`SGDTrainer(gradient=f)`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from oarlock import ArgumentError, ConfigError, parameters, topology
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import EndIteration, SGDTrainer, optimizer
from tests.trainer.models import (
    B,
    W,
    assert_close,
    classifier,
    classifier_samples,
    cost_and_gradients,
    regression,
    regression_samples,
)


def plain(loss, params, batch, key):
    return jax.value_and_grad(lambda params: loss(params, batch).mean())(params)


def by_sample(loss, params, batch, key, limit=np.inf):
    def one(sample):
        cost, gradients = plain(loss, params, jax.tree.map(lambda x: x[None], sample), key)
        return cost, optax.tree.scale(
            jnp.minimum(1, limit / (optax.tree.norm(gradients) + 1e-30)), gradients
        )

    return jax.tree.map(lambda x: x.mean(axis=0), jax.vmap(one)(batch))


def trained(model, samples, rule=None, **options):
    pool, figures = parameters.create(model), []

    def note(event):
        if isinstance(event, EndIteration):
            figures.append([event.cost, *event.metrics.values()])

    trainer = SGDTrainer(rule or optimizer.Momentum(0.1), **options)
    trainer.train(samples, model, pool, 1, None, note, 4)
    return {**pool, "figures": figures}


def test_value_and_grad_gives_the_usual_step_with_its_dropout_statistics_and_metrics():
    model, samples = classifier(dropout=0.3, normalize=True)[0], classifier_samples(8)
    assert_close(trained(model, samples, gradient=plain), trained(model, samples))


@pytest.mark.slow
def test_sequences_and_sparse_vectors_come_with_a_row_for_each_sample():
    words = layer.data("words", data_type.integer_value_sequence(7))
    tags = layer.data("tags", data_type.integer_value_sequence(2))
    bag = layer.data("bag", data_type.sparse_binary_vector(5))
    tagged = layer.classification_cost(layer.fc(layer.embedding(words, 3), 2), tags)
    model = parse_network(tagged, layer.sum_cost(layer.fc(bag, 1, act="tanh")))
    samples = [([1, 2, 3], [0, 1, 1], [0, 4]), ([6], [1], [2]), ([4, 4], [0, 0], [])]
    assert_close(trained(model, samples, gradient=by_sample), trained(model, samples))


def test_clipping_each_sample_also_in_a_window():
    (model, start), samples = regression(), regression_samples(7)
    clipped = []
    for sample in samples:
        gradients = cost_and_gradients(start, [sample])[1]
        norm = np.sqrt(sum((each**2).sum() for each in gradients.values()))
        clipped.append({name: each * min(1, 5 / norm) for name, each in gradients.items()})
    found = trained(model, samples, accumulate=2, gradient=lambda *given: by_sample(*given, 5))
    expected = {n: start[n] - 0.1 * np.mean([each[n] for each in clipped], 0) for n in start}
    assert_close({name: found[name] for name in start}, expected)


def test_a_weighted_cost_has_the_mean_of_the_whole_batch():
    def loss(w, batch):
        return topology.weighted((w - batch["x"]) ** 2, batch["x"] > 0)

    model = topology.from_function(loss, 0.0, {"x": data_type.array(2)})
    found = trained(model, [[1.0, 2.0], [6.0, -1.0]], gradient=plain)
    assert_close(found, {"params": [0.1 * 2 * 3], "figures": [[41 / 3]]})


def test_mapped_samples_draw_apart_and_repeated_calls_alike():
    def loss(w, batch, key):
        return w * jax.random.uniform(key, batch["x"].shape)

    def differences(loss, params, batch, key):
        costs = jax.vmap(lambda x: loss(params, {"x": x[None]})[0])(batch["x"])
        again = loss(params, batch) - loss(params, {"x": batch["x"] + 1})
        own = loss(params, batch, key) - loss(params, batch)
        return (costs[:, None] == costs).sum() + jnp.abs(again).sum() + (own == 0).sum(), params

    model = topology.from_function(loss, 1.0, {"x": data_type.array(())})
    assert trained(model, [0.0] * 4, gradient=differences)["figures"] == [[4]]


def test_a_rule_that_asks_for_more_gradients_gets_the_functions():
    def halved(*given):
        cost, gradients = plain(*given)
        return cost, optax.tree.scale(0.5, gradients)

    def sam(rate):
        return optax.contrib.sam(optax.sgd(rate), optax.sgd(rate), opaque_mode=True)

    model, samples = regression()[0], regression_samples(4)
    assert_close(
        trained(model, samples, sam(0.2), gradient=halved), trained(model, samples, sam(0.1))
    )


def test_a_short_batch_cannot_see_a_global_that_has_changed():
    scale = [1.0]

    def scaled(*given):
        cost, gradients = plain(*given)
        return cost, optax.tree.scale(scale[0], gradients)

    def change(event):
        scale[0] += isinstance(event, EndIteration)

    trainer = SGDTrainer(optimizer.Momentum(0.1), gradient=scaled)
    with pytest.raises(ConfigError, match="gradient function reads a value from outside"):
        trainer.train(regression_samples(6), *regression(), 1, None, change, 4)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda loss, params: 0, r"f\(loss, params, batch, key\)"),
        (lambda loss, params, batch, key: params, r"must return \(cost, gradients\)"),
        (lambda loss, params, batch, key: (loss(params, batch), params), "Take the mean"),
        (lambda loss, params, batch, key: (0.0, {W: params[W]}), "gradients like its params"),
        (lambda loss, params, batch, key: (0.0, params | {B: params[W]}), "gradients like"),
        (lambda loss, params, batch, key: jax.vmap(loss, (None, 0))(params, batch), "batch of one"),
        (lambda loss, params, batch, key: loss(params, batch["x"]), "dict of fields"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(ArgumentError, match=message):
        trained(regression()[0], regression_samples(4), gradient=function)


def test_a_summed_reduction_is_refused():
    with pytest.raises(ArgumentError, match="reduction='sum' does not go with gradient"):
        SGDTrainer(optimizer.Adam(), gradient=plain, reduction="sum")


def test_summed_costs_keep_their_own_normalisers():
    losses = {
        "tokens": lambda w, batch: topology.weighted((w - batch["x"]) ** 2, batch["x"] > 0),
        "samples": lambda w, batch: (w - batch["x"][:, 0]) ** 2,
    }
    model = topology.from_function(losses, 0.0, {"x": data_type.array(2)})
    samples = [[1.0, 2.0]] * 4 + [[-1.0, -3.0]] * 4
    assert_close(trained(model, samples, gradient=plain), trained(model, samples))


def test_single_samples_keep_their_weights():
    def loss(w, batch):
        return topology.weighted(w * batch["x"], batch["weight"])

    model = topology.from_function(loss, 1.0, dict.fromkeys(["x", "weight"], data_type.array(())))
    found = trained(model, [(1.0, 9.0), (-1.0, 1.0), (5.0, 0.0)], gradient=by_sample)
    assert_close(found, {"params": [1 - 0.1 * 0.8], "figures": [[0.8]]})


def test_single_samples_are_refused_where_a_batch_norm_mixes_them():
    model, samples = classifier(normalize=True)[0], classifier_samples(4)
    with pytest.raises(ArgumentError, match=r"single sample.*'norm'.*freeze='_norm\.\*'"):
        trained(model, samples, gradient=by_sample)
    frozen = trained(model, samples, gradient=by_sample, freeze="_norm.*")
    assert_close(frozen, trained(model, samples, freeze="_norm.*"))
