"""Values that a function closes over, and that change while it is in use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oarlock import OarlockError, infer, parameters, topology
from oarlock.topology import from_function, layer, parse_network
from oarlock.topology.functions.topology import code_of, refresh_code
from oarlock.trainer import EndIteration, EndPass, SGDTrainer, optimizer
from tests.topology.functions.loops import INPUTS, SAMPLES, WHOLE, X, Y, normal

W = normal(3)


def squares(w, batch):
    return (batch["x"] @ w - batch["y"]) ** 2


def run(model, change=None):
    """Batches of 4, 4 and 3, and a test. `change` is called after the first batch."""
    pool, costs = parameters.create(model), []

    def handler(event):
        if isinstance(event, EndIteration):
            costs.append(event.cost)
            if change and event.step == 1:
                change()
        elif isinstance(event, EndPass):
            costs.append(trainer.test(SAMPLES, model, pool).cost)

    trainer = SGDTrainer(optimizer.Momentum(0.01))
    trainer.train(SAMPLES, model, pool, 1, None, handler, 4)
    return costs, pool["params"].tolist()


def test_changed_values_count_for_no_batch():
    outside = {"number": 2.0, "inner": 3.0, "array": np.float32([1, 2, 3]), "jax": jnp.ones(3)}

    @jax.jit
    def inner(x):
        return jax.lax.scan(lambda x, _: (x * outside["inner"], None), x, length=1)[0]

    def loss(w, batch):
        return outside["number"] * inner(squares(w * outside["array"] + outside["jax"], batch))

    def change():
        outside.update(number=4.0, inner=5.0, jax=7 * jnp.ones(3))
        outside["array"][0] = 9

    expected = run(from_function(loss, W, INPUTS))
    assert run(from_function(loss, W, INPUTS), change) == expected


@jax.custom_vjp
def reversed_gradient(x):
    return x


OUTSIDE = {}
reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-OUTSIDE["n"] * g,))


@pytest.mark.parametrize(
    ("term", "later"),
    [
        (lambda x: x ** OUTSIDE["n"], 3),
        (lambda x: x * (OUTSIDE["n"] / len(x)), 3),
        (lambda x: x * (OUTSIDE["n"] / len(x)), 0),
        (lambda x: x * np.full(len(x), OUTSIDE["n"]), 3),
        (reversed_gradient, 3),
    ],
)
def test_a_change_that_cannot_be_undone_is_refused(term, later):
    def loss(w, batch):
        return term(squares(w, batch))

    OUTSIDE["n"] = 2
    with pytest.raises(OarlockError, match="'loss' reads a value from outside.* named step"):
        run(from_function(loss, W, INPUTS), lambda: OUTSIDE.update(n=later))


def test_a_refresh_gives_new_code_only_for_a_new_trace():
    large, outside = np.zeros(1 << 21, np.float32), {"scale": 1.0}
    scaled = jax.jit(lambda x: outside["scale"] * x)

    def loss(w, batch):
        # Each call makes new functions, arrays and keys, which all mean the same.
        noise = jax.pure_callback(lambda x: x, batch["y"], batch["y"]) * jnp.asarray(normal(1))
        costs = jax.checkpoint(lambda w: jax.nn.relu(squares(w, batch)))(w)
        return scaled(costs), {"rest": noise + jnp.asarray(large)[0] + jax.random.normal(key, ())}

    def cost():
        refresh_code(model)
        return SGDTrainer(optimizer.Adam()).test(SAMPLES, model, parameters.create(model)).cost

    key = jax.random.key(0)
    model = from_function(loss, W, INPUTS)
    first, before = code_of(model)["cost"], cost()
    key = jax.random.key(0)
    assert cost() == before and code_of(model)["cost"] is first
    outside["scale"] = 3.0
    assert cost() == pytest.approx(3 * before, rel=1e-6)
    second = code_of(model)["cost"]
    large[-1] = 1
    refresh_code(model)
    assert len({first, second, code_of(model)["cost"]}) == 3


@pytest.mark.slow
def test_a_new_trainer_sees_the_new_value_and_the_old_one_does_not():
    outside = {"cost": 1.0}
    model = from_function(lambda w, batch: outside["cost"] + 0 * squares(w, batch), W, INPUTS)
    pool, old, new = parameters.create(model), *(SGDTrainer(optimizer.Adam()) for _ in range(2))

    def costs(trainer, samples):
        events = []
        trainer.train(samples, model, pool, 1, None, events.append, 4)
        return [each.cost for each in events if isinstance(each, EndIteration)]

    assert costs(old, SAMPLES[:4]) == [1]
    outside["cost"] = 2.0
    assert costs(new, SAMPLES[:4]) == [2]
    assert costs(old, SAMPLES[:7]) == [1, 1]


@pytest.mark.slow
def test_a_prediction_is_pinned_by_its_first_use():
    outside = {"scale": 1.0}
    model = from_function(squares, W, INPUTS, predict=lambda w, b: outside["scale"] * b["y"])
    pool = parameters.create(model)
    SGDTrainer(optimizer.Adam()).train(SAMPLES, model, pool)
    outside["scale"] = 2.0
    assert np.array_equal(infer(model, pool, SAMPLES[:4]), 2 * Y[:4])
    outside["scale"] = 3.0
    assert np.array_equal(infer(model, pool, SAMPLES, batch_size=4), 2 * Y)


def test_a_prediction_is_not_given_zeros_for_a_field_that_it_has_begun_to_read():
    outside = {"field": "x"}
    model = from_function(squares, W, INPUTS, predict=lambda w, b: b[outside["field"]])
    outside["field"] = "y"
    with pytest.raises(OarlockError, match="now reads the field 'y'"):
        infer(model, parameters.create(model), SAMPLES)


def test_a_compiled_model_is_a_plain_function():
    outside = {"scale": 1.0}
    scaled = layer.custom(lambda x: outside["scale"] * x, layer.data("x", INPUTS["x"]), name="y")
    compiled = topology.compile(parse_network(scaled))
    for outside["scale"] in (2.0, 3.0):
        assert np.array_equal(compiled.forward({}, WHOLE)["y"], outside["scale"] * X)
