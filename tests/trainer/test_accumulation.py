"""A window of batches is one batch of their joined samples."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from oarlock import DivergenceError, parameters
from oarlock.parameters import ParameterPool
from oarlock.topology import CostKind, Spec, attr, data_type, layer, layer_kind, parse_network
from oarlock.trainer import (
    BeginTraining,
    CompleteTrainOneBatch,
    EndPass,
    SGDTrainer,
    StopTraining,
    optimizer,
)
from tests.trainer.models import (
    OwnPool,
    assert_close,
    assert_identical,
    classifier,
    classifier_samples,
    cost_and_gradients,
    numpy_training,
    regression,
    regression_samples,
)


def decaying(value, gradient, velocity, *, step):
    velocity[:] = 0.9 * velocity - 0.1 / step * gradient
    value += velocity


def on_the_host(value, gradient, velocity, *, step):
    if gradient.max() < 1e9:
        decaying(value, gradient, velocity, step=step)


@pytest.mark.filterwarnings("ignore:.*runs on the host")
@pytest.mark.parametrize("equation", [decaying, on_the_host])
@pytest.mark.parametrize("count", [22, 18], ids=["short batch", "short window"])
def test_it_equals_numpy_on_the_joined_batches(equation, count):
    topology, pool = regression()
    samples = regression_samples(count)
    expected, _ = numpy_training(decaying, pool, samples, batch_size=12)
    SGDTrainer(equation, accumulate=3).train(samples, topology, pool, batch_size=4)
    assert_close(pool, expected)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (optimizer.Adam(lambda step: 0.1 / step), {"clip_norm": 0.5}),
        (optax.sgd(0.01, momentum=0.5), {"reduction": "sum"}),
    ],
)
def test_other_options_see_the_whole_window(rule, options):
    topology, pool = regression(attr.Param(l2_rate=0.1, learning_rate=0.5))
    joined, own, samples = ParameterPool(pool), OwnPool(pool), regression_samples(20)
    SGDTrainer(rule, **options).train(samples, topology, joined, 2, batch_size=8)
    trainer = SGDTrainer(rule, accumulate=2, **options)
    trainer.train(samples, topology, pool, 2, batch_size=4)
    trainer.train(samples, topology, own, 2, batch_size=4)
    assert_close(pool, joined)
    assert_identical(own.arrays, pool)


def test_each_cost_keeps_its_own_normaliser():
    @layer_kind("mean_where_positive")
    class MeanWherePositive(CostKind):
        def setup(self):
            return Spec((2,))

        def forward(self, weights, inputs, run):
            counts = inputs[1].data[:, 0] > 0
            return jnp.stack([inputs[0].data[:, 0] ** 2 * counts, counts], axis=1)

        def total(self, value, run):
            return value.data[:, 0].sum(), value.data[:, 1].sum()

    x, y = (layer.data(name, data_type.dense_vector(n)) for name, n in [("x", 4), ("y", 3)])
    out = layer.fc(x, 3)
    costs = [layer.square_error_cost(out, y), layer.of_kind("mean_where_positive", [out, y])]
    topology, samples = parse_network(*costs), regression_samples(24)
    pool, joined = parameters.create(topology), parameters.create(topology)
    SGDTrainer(decaying).train(samples, topology, joined, batch_size=12)
    SGDTrainer(decaying, accumulate=3).train(samples, topology, pool, batch_size=4)
    assert_close(pool, joined)


def test_sparse_rows_are_those_of_the_whole_window():
    word = layer.data("word", data_type.integer_value(30))
    vector = layer.embedding(word, 3, param_attr=attr.Param(sparse_update=True))
    topology = parse_network(
        layer.square_error_cost(vector, layer.data("y", data_type.dense_vector(3)))
    )
    samples = [(7 * at % 11, each["y"]) for at, each in enumerate(regression_samples(16))]
    pool, joined = parameters.create(topology), parameters.create(topology)
    SGDTrainer(optimizer.Adam(0.1)).train(samples, topology, joined, batch_size=4)
    SGDTrainer(optimizer.Adam(0.1), accumulate=2).train(samples, topology, pool, batch_size=2)
    assert_close(pool, joined)


def test_each_batch_has_its_event_and_the_last_window_precedes_the_end_of_the_pass():
    topology, pool = regression()
    samples, start, seen = regression_samples(12), dict(pool), []

    def handler(event):
        if isinstance(event, BeginTraining):
            event.ask_for_gradient_norms()
        elif isinstance(event, CompleteTrainOneBatch | EndPass):
            seen.append((event, dict(event.parameters)))

    trainer = SGDTrainer(optimizer.Momentum(lambda step: 0.1 * step), accumulate=2)
    trainer.train(samples, topology, pool, event_handler=handler, batch_size=4)
    events, weights = zip(*seen, strict=True)
    assert [each.step for each in events] == [1, 2, 3, 3]
    assert [each.learning_rate for each in events[:3]] == [0.1, 0.1, 0.2]
    assert events[1].cost == pytest.approx(cost_and_gradients(start, samples[4:8])[0])
    gradients = cost_and_gradients(start, samples[:8])[1]
    norms = {name: np.linalg.norm(each) for name, each in gradients.items()}
    assert [each.gradient_norms for each in events[:3]] == [None, pytest.approx(norms), None]
    assert_identical(weights[0], start)
    assert_identical(weights[2], weights[1])
    last = cost_and_gradients(weights[2], samples[8:])[1]
    assert_close(weights[3], {name: weights[2][name] - 0.2 * last[name] for name in last})


@pytest.mark.slow
def test_a_resume_from_any_batch_is_exact(tmp_path):
    samples, rule = classifier_samples(20), optimizer.Adam(0.05)
    topology, start = classifier(dropout=0.3, normalize=True)
    trainer = SGDTrainer(rule, accumulate=3, ema=0.7)

    def run(folder, stop=None):
        def handler(event):
            if isinstance(event, CompleteTrainOneBatch) and event.step == stop:
                raise StopTraining

        pool = ParameterPool(start)
        trainer.train(samples, topology, pool, 2, None, handler, 4, checkpoint=folder)
        return pool

    whole = run(None)
    for stop in range(1, 11):
        run(tmp_path / str(stop), stop)
        resumed = run(tmp_path / str(stop))
        assert_identical(resumed, whole)
        assert_identical(trainer.averaged(topology, resumed), trainer.averaged(topology, whole))
    with pytest.raises(ValueError, match="accumulate=3, and this run has 1"):
        SGDTrainer(rule, ema=0.7).train(
            samples, topology, start, batch_size=4, checkpoint=tmp_path / "1"
        )


@pytest.mark.parametrize("bad", [3, 4, 5])
def test_a_divergence_keeps_the_last_update_and_drops_the_window(bad):
    topology, pool = regression()
    good, samples = regression_samples(40), regression_samples(40)
    samples[4 * bad]["x"][0] = np.nan
    start, trainer = dict(pool), SGDTrainer(decaying, accumulate=3)
    with pytest.raises(DivergenceError, match=f"batch {bad} .*field 'x'"):
        trainer.train(samples, topology, pool, batch_size=4)
    assert_close(pool, numpy_training(decaying, start, good[:12], 12)[0])
    trainer.train(good[12:24], topology, pool, batch_size=4)
    assert_close(pool, numpy_training(decaying, start, good[:24], 12)[0])


def test_a_short_window_may_diverge_too():
    topology, pool = regression()
    start, trainer = dict(pool), SGDTrainer(optimizer.Momentum(3e38), accumulate=3)
    with pytest.raises(DivergenceError, match="batch 1 .*new value of parameter"):
        trainer.train(regression_samples(8), topology, pool, batch_size=4)
    assert_identical(pool, start)
