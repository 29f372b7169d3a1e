"""Several costs and rules in one step."""

import jax
import numpy as np
import optax
import pytest

from oarlock import ArgumentError, CheckpointError, DivergenceError, parameters, topology
from oarlock.topology import data_type, evaluator, layer, parse_network
from oarlock.trainer import (
    BeginTraining,
    EndIteration,
    Objective,
    SGDTrainer,
    StopTraining,
    handlers,
    optimizer,
)
from tests.trainer.models import assert_close, assert_identical

XS = np.float32([1.0, -0.5, 2.0, 0.5, 1.5, -1.0])
SAMPLES = [{"x": x} for x in XS]
LOSSES = {
    "first": lambda p, batch: (p["a"] * batch["x"] - p["b"]) ** 2,
    "second": lambda p, batch: (p["a"] + p["b"] * batch["x"] - 1) ** 2,
    "unused": lambda p, batch: (np.nan * p["a"] * batch["x"], {"never": batch["x"]}),
}
MODEL = topology.from_function(LOSSES, {"a": 1.0, "b": 0.5}, {"x": data_type.array(())})


def by_hand(every=2, rate=0.1):
    """The second objective has momentum, and the rate `rate / its own step`."""
    a, b, velocity, costs = 1.0, 0.5, 0.0, []
    for step, x in enumerate(XS.astype(float), 1):
        first = (a * x - b) ** 2
        a -= 0.1 * 2 * (a * x - b) * x
        costs.append([first, (a + b * x - 1) ** 2])
        if step % every == 0:
            velocity = 0.5 * velocity + 2 * (a + b * x - 1) * x
            b -= rate / (step // every) * velocity
    return {"a": [a], "b": [b]}, costs, velocity


def on_the_host(value, gradient, velocity, *, step):
    velocity[:] = 0.5 * velocity + float(gradient[0])
    value -= 0.1 / step * velocity


def two(second=None, every=2, **options):
    second = second or optimizer.Momentum(lambda step: 0.1 / step, 0.5)
    first = Objective("first", optax.sgd(0.1), only="a")
    return SGDTrainer([first, Objective("second", second, only="b", every=every)], **options)


def train(trainer, handler=None, samples=SAMPLES, pool=None, **options):
    pool = parameters.create(MODEL) if pool is None else pool
    trainer.train(samples, MODEL, pool, 1, None, handler, 1, **options)
    return pool


@pytest.mark.filterwarnings("ignore:.*runs on the host")
@pytest.mark.parametrize("second", [None, on_the_host])
def test_each_runs_on_the_weights_that_the_one_before_left(second, either_step):
    events, trainer = [], two(second)
    pool, (weights, costs, velocity) = train(trainer, events.append), by_hand()
    assert_close(pool, weights)
    events = [each for each in events if isinstance(each, EndIteration)]
    assert [list(each.metrics) for each in events] == [["first", "second"]] * 6
    np.testing.assert_allclose([list(each.metrics.values()) for each in events], costs, 1e-4)
    assert [each.cost for each in events] == [each.metrics["first"] for each in events]
    np.testing.assert_allclose(trainer.optimizer_state(MODEL, pool)["second"]["b"], velocity, 1e-5)
    result, (a, b) = trainer.test(SAMPLES, MODEL, pool), weights.values()
    assert result.cost == pytest.approx(((a * XS - b) ** 2).mean(), 1e-4)
    assert result.metrics["second"] == pytest.approx(((a + b * XS - 1) ** 2).mean(), 1e-4)


def test_a_resume_is_exact_and_other_objectives_are_refused(tmp_path):
    def stop(event):
        if isinstance(event, EndIteration) and event.step == 3:
            raise StopTraining

    train(two(), stop, checkpoint=tmp_path)
    with pytest.raises(CheckpointError, match="objectives=.*every 2.*every 3"):
        train(two(every=3), checkpoint=tmp_path)
    first, second = Objective("first", optax.sgd(1), only="b"), optimizer.Momentum(1)
    swapped = SGDTrainer([first, Objective("second", second, every=2, only="a")])
    with pytest.raises(CheckpointError, match="'a' is trained by other objectives"):
        train(swapped, checkpoint=tmp_path)
    assert_identical(train(two(), checkpoint=tmp_path), train(two()))


def test_a_divergence_in_a_later_objective_undoes_the_whole_step(either_step):
    pool = parameters.create(MODEL)

    def rule(value, gradient, *, step):
        value -= 0.1 * gradient / (2 - step)

    with pytest.raises(DivergenceError, match="step 4.*objective 'second'.*parameter 'b'"):
        train(two(rule), pool=pool)
    assert_identical(pool, train(two(rule), samples=SAMPLES[:3]))


def test_norms_are_of_the_objectives_that_update():
    found = []

    def note(event):
        if isinstance(event, BeginTraining):
            event.ask_for_gradient_norms()
        if isinstance(event, EndIteration):
            found.append(list(event.gradient_norms))

    train(two(), note, SAMPLES[:2])
    assert found == [["a"], ["a", "b"]]


def test_a_plateau_slows_down_the_objective_whose_equation_it_has():
    def second(value, gradient, velocity, *, step):
        velocity[:] = 0.5 * velocity + gradient
        value -= 0.1 / step * velocity

    plateau = handlers.ReduceOnPlateau(second, source="train")
    plateau.load_state_dict(plateau.state_dict() | {"rate": 0.5})
    assert_close(train(two(second), plateau), by_hand(rate=0.05)[0])
    with pytest.raises(ArgumentError, match="none of the trainer's objectives"):
        train(two(second), handlers.ReduceOnPlateau(optax.sgd(1), source="train"))


def test_cost_layers_train_what_they_read_each_with_its_own_dropout():
    x = layer.data("x", data_type.dense_vector(64))
    dropped = layer.dropout(x, 0.5)
    heads = [layer.fc(dropped, 1, name=name, bias_attr=False) for name in "ab"]
    costs = [layer.sum_cost(each) for each in heads]
    model = parse_network(*costs, evaluator.sum(heads[1], name="of b"))
    pool, events = parameters.create(model), []
    start = dict(pool)
    trainer = SGDTrainer([Objective(it, optimizer.Momentum(1, weight_decay=0.5)) for it in costs])
    trainer.train([np.ones(64)], model, pool, event_handler=events.append)
    masks = [np.round(start[name] / 2 - pool[name], 3) for name in ("_a.w0", "_b.w0")]
    assert [set(each.flat) for each in masks] == [{0, 2}] * 2
    assert (masks[0] != masks[1]).any()
    assert events[-2].metrics["of b"] == pytest.approx(events[-2].metrics[costs[1].name])


def test_only_trains_what_matches_and_freezes_the_rest():
    model = topology.from_function(
        LOSSES["first"], {"a": 1.0, "b": 0.5}, {"x": data_type.array(())}
    )
    pool, trainer = parameters.create(model), SGDTrainer(optimizer.AdamW(0.1), only="b")
    trainer.train(SAMPLES, model, pool)
    assert pool["a"] == 1 and pool["b"] != 0.5
    assert list(trainer.optimizer_state(model, pool)) == ["b"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: two(every=1, accumulate=2), "accumulate does not go with several objectives"),
        (lambda: SGDTrainer(Objective("first", optax.sgd(1), every=2), accumulate=2), "every"),
        (lambda: SGDTrainer([optax.sgd(1)]), "must hold one or more Objective"),
        (lambda: SGDTrainer([]), "must hold one or more Objective"),
        (lambda: Objective(LOSSES["first"], optax.sgd(1)), "name of a loss"),
        (lambda: Objective("first", optax.sgd), "Call it"),
        (lambda: train(SGDTrainer(Objective("frist", optax.sgd(1)))), "'frist'.*'first'"),
        (lambda: train(SGDTrainer(Objective("first", optax.sgd(1), only="c"))), "matches no"),
        (lambda: train(two(freeze="b")), "'second' has no parameter to train"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()


def test_the_state_of_optax_is_its_own_tree_and_a_copy():
    rule = optax.adam(0.1)
    trainer, seen = SGDTrainer(Objective("first", rule)), []
    pool = parameters.create(MODEL)

    def note(event):
        if isinstance(event, EndIteration):
            seen.append(trainer.optimizer_state(MODEL, pool)["first"])

    train(trainer, note, pool=pool)
    assert [each[0].count for each in seen] == [1, 2, 3, 4, 5, 6]
    assert jax.tree.structure(seen[0]) == jax.tree.structure(rule.init({"a": 0.0, "b": 0.0}))
    assert seen[0][0].mu == pytest.approx({"a": 0.1, "b": -0.1})


def test_an_objective_does_not_decay_what_its_loss_does_not_read():
    losses = {"a": lambda p, batch: (p["a"] * batch["x"], {"m": p["b"]}), "b": LOSSES["first"]}
    model = topology.from_function(losses, {"a": 1.0, "b": 0.5}, {"x": data_type.array(())})
    pool = parameters.create(model)
    SGDTrainer(Objective("a", optimizer.Momentum(0.1, weight_decay=1))).train([2.0], model, pool)
    assert_close(pool, {"a": [0.7], "b": [0.5]})


def test_a_rule_starts_from_the_weights_of_its_first_step():
    rule = optax.lookahead(optax.sgd(0), 1, 0.5)
    trainer, pool = SGDTrainer(Objective("first", rule)), parameters.create(MODEL)
    trainer.optimizer_state(MODEL, pool)
    pool["a"] = [3]
    assert train(trainer, pool=pool)["a"] == 3
