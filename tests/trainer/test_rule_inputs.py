"""The shapes, gradients and costs that a rule gets."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from oarlock import parameters
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, handlers, optimizer
from oarlock.trainer.rules.norms import norm
from tests.trainer.models import B, W, cost_and_gradients, regression, regression_samples


def test_optax_sees_vectors_on_one_axis_and_matrices_on_two():
    image = layer.data("image", data_type.dense_vector(16), height=4, width=4)
    words = layer.data("words", data_type.dense_vector_sequence(2))
    one = layer.fc(layer.batch_norm(layer.img_conv(image, 3, 2, name="c"), name="n"), 1, name="f")
    scaled = layer.custom(
        lambda p, x: p["s"] * x @ p["m"], one, {"s": 1.0, "m": np.zeros((1, 3))}, name="u"
    )
    steps = layer.recurrent_group(lambda x: layer.fc(x, 3, name="r"), words, name="g")
    wide = layer.layer_norm(layer.fc(one, 3, name="w"), name="l")
    model = parse_network(layer.sum_cost(layer.addto([scaled, wide, layer.last_seq(steps)])))
    state = SGDTrainer(optax.trace(0.5)).optimizer_state(model, parameters.create(model))
    assert {name: each.shape for name, each in state.trace.items()} == {
        "_c.w0": (2, 1, 3, 3),
        "_c.wbias": (2,),
        "_n.w0": (2,),
        "_n.wbias": (2,),
        "_f.w0": (8, 1),
        "_f.wbias": (1,),
        "_u.m": (1, 3),
        "_u.s": (),
        "_w.w0": (1, 3),
        "_w.wbias": (3,),
        "_l.w0": (3,),
        "_l.wbias": (3,),
        "_r@g.w0": (2, 3),
        "_r@g.wbias": (3,),
    }


def probing():
    """A rule that changes nothing, and notes what it is told of a step of ones."""

    def update(gradients, state, params, *, value, grad, value_fn):
        moved = jax.tree.map(lambda each: each + 1, params)
        ones = optax.tree.ones_like(params)
        curvature = jax.jvp(jax.grad(value_fn), (params,), (ones,))[1]
        return optax.tree.zeros_like(params), (
            value,
            *jax.value_and_grad(value_fn)(moved),
            curvature,
        )

    return optax.GradientTransformationExtraArgs(lambda p: (0.0, 0.0, p, p), update)


def test_clipping_decay_and_multipliers_reach_the_cost_that_a_rule_evaluates():
    weight = attr.Param(
        learning_rate=0.5, l2_rate=0.3, l1_rate=0.2, gradient_clipping_threshold=0.4
    )
    (model, pool), samples = regression(weight), regression_samples(4)
    start, trainer = dict(pool), SGDTrainer(probing(), clip_norm=2)
    trainer.train(samples, model, pool)
    value, moved_value, gradients, curvature = trainer.optimizer_state(model, pool)

    def penalty(w):
        return 0.3 / 2 * (w**2).sum() + 0.2 * np.abs(w).sum()

    moved = {W: start[W] + 0.5, B: start[B] + 1}
    cost, raw = cost_and_gradients(moved, samples)
    factor = 2 / np.sqrt(sum((each**2).sum() for each in raw.values()))
    assert factor < 1
    assert value == pytest.approx(cost_and_gradients(start, samples)[0] + penalty(start[W]), 1e-5)
    assert moved_value == pytest.approx(cost + penalty(moved[W]), 1e-5)
    decay = 0.3 * moved[W] + 0.2 * np.sign(moved[W])
    np.testing.assert_allclose(gradients[W], np.clip(factor * raw[W], -0.4, 0.4) + decay, 1e-4)
    np.testing.assert_allclose(gradients[B], factor * raw[B][0], 1e-4)
    further = cost_and_gradients({name: each + 1 for name, each in moved.items()}, samples)[1]
    np.testing.assert_allclose(curvature[W], further[W] - raw[W] + 0.3, 1e-4, 1e-5)


def test_a_line_search_finds_the_minimum_of_the_decayed_cost():
    (model, pool), samples = regression(attr.Param(l2_rate=1.0)), regression_samples(8)
    SGDTrainer(optax.lbfgs()).train(samples, model, pool, 15)
    x, y = (np.stack([sample[name] for sample in samples]) for name in "xy")
    x = np.c_[x, np.ones(8)]
    ridge = np.linalg.solve(x.T @ x / 4 + np.diag([1, 1, 1, 1, 0]), x.T @ y / 4)
    np.testing.assert_allclose(np.r_[pool[W], pool[B]], ridge, atol=1e-3)


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e25, 5e37])
def test_a_norm_neither_overflows_nor_underflows(scale):
    assert float(norm(jnp.float32([3, -4]) * scale)) == pytest.approx(5 * scale, 1e-6, 0)


def test_a_log_has_the_norm_of_a_gradient_whose_squares_overflow():
    (model, pool), history = regression(), handlers.History(gradient_norms=True)
    samples = [{"x": np.full(4, 1e12, "f"), "y": np.zeros(3, "f")}]
    gradients = cost_and_gradients({name: pool[name].astype(float) for name in pool}, samples)[1]
    SGDTrainer(optimizer.Momentum(1), clip_norm=1).train(samples, model, pool, 1, None, history)
    assert history.batches["gradient_norm"][0] == pytest.approx(np.linalg.norm(gradients[W]), 1e-5)
