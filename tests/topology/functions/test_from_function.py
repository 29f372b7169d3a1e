"""Plain JAX functions as topologies."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from oarlock import OarlockError, infer, parameters, topology
from oarlock.topology import data_type, from_function
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer import Checkpoints, EndIteration, SGDTrainer, StopTraining, optimizer
from oarlock.trainer.data.feeder import HostBatch
from oarlock.trainer.runtime.speculation import suits_bursts
from tests.topology.functions.loops import (
    INPUTS,
    SAMPLES,
    WHOLE,
    X,
    Y,
    assert_trees_close,
    by_hand,
    normal,
    trained,
)
from tests.trainer.models import assert_identical, counting_compiles

LINE = {"w": normal(3), "b": 0.5}
PARAMS = {"layers": [normal(3, 5), normal(5)], "scale": 0.5}
# float32 cannot count this far.
STATE = {"mean": np.zeros(5, "f"), "seen": 2**24 + 1}


def line(params, batch):
    return batch["x"] @ params["w"] + params["b"]


def squares(params, batch):
    return (line(params, batch) - batch["y"]) ** 2


def network(params, batch, state, training=False, key=None):
    """It centres each batch, so padding a short one would show."""
    hidden = jnp.tanh(batch["x"] @ params["layers"][0])
    mean = hidden.mean(axis=0) if training else state["mean"]
    hidden -= mean
    if training:
        hidden *= jax.random.bernoulli(key, 0.8, hidden.shape)
    later = {"mean": 0.9 * state["mean"] + 0.1 * mean, "seen": state["seen"] + len(hidden)}
    return params["scale"] * hidden @ params["layers"][1], later


def loss(params, batch, *, key, training, state):
    guess, state = network(params, batch, state, training, key)
    return ((guess - batch["y"]) ** 2, {"high": guess > batch["y"]}), state


def predict(params, batch, state):
    return network(params, batch, state)[0]


MODEL = from_function(loss, PARAMS, INPUTS, predict=predict, state=STATE)


def test_training_testing_and_inference_match_a_loop_by_hand():
    def mean_loss(params, state, batch, key):
        guess, state = network(params, batch, state, True, key)
        return jnp.mean((guess - batch["y"]) ** 2), state

    params, state, costs = by_hand(mean_loss, PARAMS, optax.sgd(0.1, 0.9), STATE)
    pool, reported = trained(MODEL, optimizer.Momentum(0.1, 0.9))
    assert list(pool) == ["layers.0", "layers.1", "scale", "state.mean", "state.seen"]
    assert_trees_close((MODEL.trained(pool), reported), ((params, state), costs))
    assert MODEL.trained(pool)[1]["seen"] == 2**24 + 23

    guesses = np.array(predict(params, WHOLE, state))
    result = SGDTrainer(optimizer.Adam()).test(SAMPLES, MODEL, pool, batch_size=4)
    assert result.cost == pytest.approx(np.mean((guesses - Y) ** 2), rel=1e-5)
    assert result.metrics == {"high": pytest.approx(np.mean(guesses > Y))}
    assert_trees_close(infer(MODEL, pool, list(X)), guesses)


def test_a_run_resumes_exactly_and_stores_no_code(tmp_path):
    trainer = SGDTrainer(optax.adam(0.05))

    def run(folder, stop=None):
        def handler(event):
            if isinstance(event, EndIteration) and event.step == stop:
                raise StopTraining

        pool, saves = parameters.create(MODEL), Checkpoints(tmp_path / folder)
        trainer.train(SAMPLES[:8], MODEL, pool, 3, None, handler, 4, checkpoint=saves)
        return pool

    unbroken = run("unbroken")
    with counting_compiles() as compiles:
        run("broken", stop=3)
        assert_identical(run("broken"), unbroken)
        assert compiles() == 0
    stored = topology.load(next(tmp_path.glob("broken/*/topology.pb")))
    assert stored == MODEL.config
    assert MODEL.trained(parameters.load(tmp_path / "broken"))[1]["seen"] == 2**24 + 25


def test_a_saved_config_says_what_it_lacks(tmp_path):
    topology.save(MODEL, tmp_path / "model.pbtxt")
    loaded = topology.load(tmp_path / "model.pbtxt")
    with pytest.raises(OarlockError, match="holds no code"):
        infer(loaded, parameters.create(MODEL), list(X))
    with pytest.raises(OarlockError, match="'layers.0' starts from an array .* given in Python"):
        parameters.create(loaded)
    assert "holds no code" in str(topology.summary(loaded))
    assert "21 trainable" in str(topology.summary(MODEL))
    assert "Cannot run" not in str(topology.summary(MODEL))


def test_equal_configs_with_other_functions_share_nothing():
    def scaled(factor):
        return from_function(lambda p, b: factor * squares(p, b), LINE, INPUTS, predict=line)

    first, second = scaled(1.0), scaled(3.0)
    assert first.config == second.config
    trainer, costs, changes = SGDTrainer(optimizer.Momentum(0.1)), [], []
    for model in (first, second):
        pool = parameters.create(model)
        costs.append(trainer.test(SAMPLES, model, pool).cost)
        trainer.train(SAMPLES, model, pool)
        changes.append(pool["w"] - LINE["w"])
    assert costs[1] == pytest.approx(3 * costs[0], rel=1e-6)
    assert_trees_close(changes[1], 3 * changes[0])


def test_compile_gives_the_gradient_and_needs_a_key_only_to_draw():
    model = from_function(squares, LINE, INPUTS)
    found = jax.jit(topology.compile(model).value_and_grad)(dict(parameters.create(model)), WHOLE)
    error = X @ LINE["w"] + 0.5 - Y
    slopes = {"b": 2 * error.mean(keepdims=True), "w": 2 * error @ X / len(X)}
    assert_trees_close(found, (np.mean(error**2), slopes))
    with pytest.raises(OarlockError, match="Pass key="):
        jax.eval_shape(topology.compile(MODEL).value_and_grad, MODEL.initial_values, WHOLE)


def test_leaves_and_fields_reach_the_function_as_they_were_given():
    params = {"half": np.ones(2, jnp.bfloat16), "wide": np.float64(2), "act": jnp.tanh, "no": None}
    state = [jax.random.key(7), np.array([True, False]), np.int32([-(2**31), 2**31 - 1])]
    fields = {"ids": data_type.array((2, 1), "int32"), "z": data_type.array((), "complex64")}

    def echo(params, batch, state):
        assert (params["half"].dtype, params["wide"].shape) == (jnp.bfloat16, ())
        assert (params["act"], params["no"]) == (jnp.tanh, None)
        assert list(batch) == ["ids", "z"]
        return {"next": batch["ids"] + 1, "angle": jnp.angle(batch["z"])}

    def nothing(params, batch, state):
        return batch["z"].real, state

    model = from_function(nothing, params, fields, predict=echo, state=state)
    pool = parameters.create(model)
    assert infer(model, pool, [{"ids": [2**30, 1]}], "next").tolist() == [[[2**30 + 1], [2]]]
    assert infer(model, pool, [{"z": 1j}], "angle") == pytest.approx(np.pi / 2)
    back, (key, flags, extremes) = model.trained(pool)
    assert back["half"].dtype == jnp.bfloat16
    assert key == state[0] and flags.dtype == bool and flags.tolist() == [True, False]
    assert np.array_equal(extremes, state[2])


def test_sequences_come_padded_with_a_mask():
    table = normal(6, 2)

    def totals(params, batch):
        words, mask = batch["words"]
        return (params[words].sum(axis=2) * mask).sum(axis=1)

    def running(params, batch):
        return jnp.cumsum(params[batch["words"].values], axis=1)

    fields = {"words": data_type.integer_value_sequence(6)}
    model = from_function(totals, table, fields, predict=running)
    pool, texts = parameters.create(model), [[1, 2], [5] * 17, [0]]
    cost = SGDTrainer(optimizer.Adam()).test(texts, model, pool).cost
    assert cost == pytest.approx(np.mean([table[each].sum() for each in texts]), rel=1e-5)
    assert_trees_close(infer(model, pool, texts), [table[each].cumsum(axis=0) for each in texts])


@pytest.mark.parametrize(
    ("term", "safe"),
    [
        (jax.nn.relu, True),
        (jax.jit(lambda x: jnp.convolve(x, jnp.ones(3), "same")), False),
        (lambda x: jax.lax.scan(lambda c, x: (c + x, c), 0.0, x)[1], False),
        (lambda x: jax.debug.print("{}", x) or x, False),
        (lambda x: (x[:, None, None] * jnp.ones((4, 4))).sum(axis=(1, 2)), False),
    ],
)
def test_only_plain_arithmetic_runs_in_bursts(term, safe):
    model = from_function(lambda p, b: term(squares(p, b)), LINE, INPUTS)
    assert suits_bursts(Graph(model), HostBatch([X, Y], 11, 11)) is safe


def test_bfloat16_rounds_the_products_alone():
    def rounded(array):
        return np.asarray(array).astype(jnp.bfloat16).astype(float)

    def loss(params, batch, state):
        guess = jax.jit(jax.checkpoint(line))(params, batch)
        exact = jnp.dot(batch["x"], params["w"], precision="highest")
        return ((guess - batch["y"]) ** 2, {"exact": exact}), state + batch["y"].sum()

    # It rounds to (1, 0, 0), so it does not matter whether XLA rounds the product's result.
    w = np.float32([1.003, 0, 0])
    model = from_function(loss, {"w": w, "b": 0.5}, INPUTS, state=0.0)
    pool, events = parameters.create(model), []
    trainer = SGDTrainer(optimizer.Momentum(0.1), precision="bfloat16")
    trainer.train(SAMPLES, model, pool, event_handler=events.append)
    event = next(each for each in events if isinstance(each, EndIteration))
    error = rounded(X[:, 0]) + 0.5 - Y
    assert event.cost == pytest.approx(np.mean(error**2), rel=1e-6)
    assert event.cost != pytest.approx(np.mean((X @ w + 0.5 - Y) ** 2), rel=1e-4)
    assert event.metrics["exact"] == pytest.approx(np.mean(X @ w), rel=1e-5)
    assert pool["state"] == pytest.approx(Y.sum(), rel=1e-6)
    assert pool["w"] == pytest.approx(w - 0.2 * error @ X / len(X), abs=3e-3)


def with_state(change, state=0.0):
    return lambda: from_function(
        lambda p, b, state: change(squares(p, b), state), LINE, INPUTS, state=state
    )


def giving(change):
    return lambda: from_function(lambda p, b: change(squares(p, b)), LINE, INPUTS)


def with_leaf(leaf):
    return partial(from_function, squares, {**LINE, "extra": leaf}, INPUTS)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (giving(jnp.mean), "gave a single number. Leave out the mean"),
        (giving(lambda costs: costs[:, None] - costs), "unwanted broadcasting"),
        (giving(lambda costs: (costs, {"top": costs[:2]})), "its metric 'top' as one real"),
        (giving(lambda costs: (costs, costs)), "To report metrics"),
        (with_state(lambda costs, state: costs), r"must return \(result, next_state\)"),
        (with_state(lambda costs, state: (costs, [state])), "in the structure"),
        (with_state(lambda costs, state: (costs, costs)), r"'state' as float32 of shape \(24,\)"),
        (with_state(lambda costs, state: (costs, state / 2), 1), "it began as int32"),
        (with_state(lambda *both: both, 2**40), "int32 cannot hold"),
        (with_leaf(0), "'extra' is int, which has no gradient"),
        (with_leaf(np.array(["a"])), "'extra' is <U1"),
        (with_leaf(1e39), "'extra' is not finite"),
        (partial(from_function, squares, {"a.b": 1.0, "a": {"b": 1.0}}, INPUTS), "named 'a.b'"),
        (partial(from_function, squares, LINE, INPUTS, state=0), "no argument named state"),
        (partial(from_function, lambda p, b, rng: 0, LINE, INPUTS), "may take key, training"),
        (partial(from_function, LINE, squares, INPUTS), "loss must be a function"),
        (partial(from_function, squares, LINE, ["x", "y"]), "inputs must give the type"),
        (partial(from_function, squares, LINE, {"x": (3,)}), "must come from data_type"),
        (partial(from_function, squares, LINE, INPUTS, predict=lambda p, b: b), "input's name"),
        (partial(from_function, squares, LINE, INPUTS, predict=lambda p, b: p["w"]), "one row"),
        (lambda: infer(giving(abs)(), parameters.create(MODEL), SAMPLES), "with predict="),
        (lambda: MODEL.trained(LINE), "'layers.0' is missing in the pool"),
    ],
)
def test_mistakes_are_refused(build, message):
    with pytest.raises(OarlockError, match=message):
        build()


def test_the_function_s_own_error_passes_through():
    with pytest.raises(KeyError, match="(?s)'y'.*'squares' was being traced on a batch of 24"):
        from_function(squares, LINE, {"x": INPUTS["x"]})
