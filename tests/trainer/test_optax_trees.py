"""What an Optax transformation is given: the pytree that it expects, and extra arguments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from oarlock import OarlockError
from oarlock.topology import from_function
from tests.topology.functions.loops import (
    BATCHES,
    INPUTS,
    SAMPLES,
    assert_trees_close,
    by_hand,
    normal,
    trained,
)
from tests.trainer.models import B, W, cost_and_gradients, regression, regression_samples


class Params(NamedTuple):
    body: dict
    scale: float


PARAMS = Params({"w": normal(3), "b": np.float32(0.5)}, np.float32(0.7))


def squares(params, batch):
    return (params.scale * (batch["x"] @ params.body["w"] + params.body["b"]) - batch["y"]) ** 2


MODEL = from_function(squares, PARAMS, INPUTS)


def check(ours, theirs, **options):
    def mean_loss(params, state, batch, key):
        return squares(params, batch).mean(), None

    expected, _, _ = by_hand(mean_loss, PARAMS, theirs, batches=BATCHES[:2] * 2)
    assert_trees_close(MODEL.trained(trained(MODEL, ours, SAMPLES[:8], **options)[0]), expected)


def by_label(for_scale):
    rules = {"body": optax.adamw(0.1, weight_decay=0.5), "scale": for_scale}
    return optax.multi_transform(rules, Params("body", "scale"))


@pytest.mark.parametrize(
    "rule",
    [
        by_label(optax.sgd(0.01)),
        optax.adamw(0.1, weight_decay=0.5, mask=Params({"w": True, "b": False}, False)),
        optax.polyak_sgd(0.5),
        optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(0.5, patience=1, rtol=0.9)),
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
    ],
    ids=["labels", "mask", "polyak", "plateau", "line search"],
)
def test_a_transformation_does_what_it_does_by_hand(rule):
    check(rule, rule)


def mean_square(params, batch):
    return squares(params, batch).mean()


def test_lookahead_trains_the_fast_weights():
    rule = optax.lookahead(optax.sgd(0.05), 3, 0.5)

    @jax.jit
    def step(both, state, batch):
        changes, state = rule.update(jax.grad(mean_square)(both.fast, batch), state, both)
        return optax.apply_updates(both, changes), state

    both = optax.LookaheadParams.init_synced(PARAMS)
    state = rule.init(both)
    for batch in BATCHES[:2] * 2:
        both, state = step(both, state, batch)
    assert_trees_close(MODEL.trained(trained(MODEL, rule, SAMPLES[:8])[0]), both.fast)


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        (optax.contrib.sophia(0.1), "obj_fn"),
        (optax.contrib.sam(optax.sgd(0.05), optax.sgd(0.1), opaque_mode=True), "grad_fn"),
    ],
)
def test_a_transformation_may_ask_for_the_cost_or_its_gradient_as_a_function(rule, name):
    def cost(params, _=None):
        return mean_square(params, BATCHES[0])

    @jax.jit
    def step(params):
        extra = {name: cost if name == "obj_fn" else jax.grad(cost)}
        changes, _ = rule.update(jax.grad(cost)(params), rule.init(params), params, **extra)
        return optax.apply_updates(params, changes)

    assert_trees_close(MODEL.trained(trained(MODEL, rule, SAMPLES[:4], 1)[0]), step(PARAMS))


def test_labels_still_fit_when_parameters_are_frozen():
    check(by_label(optax.sgd(0.01)), by_label(optax.set_to_zero()), freeze="scale")


@pytest.mark.parametrize(
    "mask", [{W: True, B: False}, lambda params: {k: v.shape[0] > 1 for k, v in params.items()}]
)
def test_a_mask_of_built_layers_goes_by_name_also_when_some_are_frozen(mask):
    (model, start), samples = regression(), regression_samples(4)
    rule = optax.chain(optax.add_decayed_weights(0.5, mask), optax.sgd(0.1))
    pool, _ = trained(model, rule, samples, 1, freeze=B)
    slope = cost_and_gradients(start, samples)[1][W]
    assert_trees_close(dict(pool), {W: 0.95 * start[W] - 0.1 * slope, B: start[B]})


def test_a_transformation_may_take_the_value_alone():
    def update(gradients, state, params, *, value):
        return optax.tree.scale(-0.1 / (1 + value), gradients), state

    def tolerant(gradients, state, params, *, value, **_):
        return update(gradients, state, params, value=value)

    make = optax.GradientTransformationExtraArgs
    check(make(lambda _: (), update), make(lambda _: (), tolerant))


def test_a_window_has_a_value_but_no_function():
    joined = [{k: np.concatenate([each[k] for each in BATCHES[:2]]) for k in "xy"}]
    rule = optax.polyak_sgd(0.5)
    expected = by_hand(lambda p, s, b, k: (jnp.mean(squares(p, b)), s), PARAMS, rule, None, joined)
    pool, _ = trained(MODEL, rule, SAMPLES[:8], 1, accumulate=2)
    assert_trees_close(MODEL.trained(pool), expected[0])
    with pytest.raises(OarlockError, match="Leave out accumulate="):
        trained(MODEL, optax.scale_by_backtracking_linesearch(5), SAMPLES[:8], accumulate=2)


def test_an_error_of_optax_says_what_it_was_given():
    with pytest.raises(ValueError, match=r"(?s)oarlock gives .* structure .*Params.*'w'"):
        trained(MODEL, optax.masked(optax.sgd(0.1), {"w": True}))
    needy = optax.GradientTransformationExtraArgs(lambda _: (), lambda *_, hessian, **__: None)
    with pytest.raises(TypeError, match=r"(?s)hessian.*extra arguments value, grad, value_fn"):
        trained(MODEL, needy)
