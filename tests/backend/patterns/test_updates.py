"""Large weights are checked and then updated in place, to the numbers that NumPy gives."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from oarlock import DivergenceError, parameters
from oarlock.backend.finite import all_finite
from oarlock.backend.kernels import update
from oarlock.backend.native import library
from oarlock.backend.patterns import with_updates_in_place
from oarlock.topology import data_type, from_function
from oarlock.trainer import SGDTrainer, optimizer
from oarlock.trainer.runtime.executor import Executor
from tests.backend.native.references import Draw, assert_close
from tests.backend.patterns.comparing import arrays, needs_kernels

pytestmark = needs_kernels

SHAPE = (181, 183)
START, *GRADIENTS = arrays(*[SHAPE] * 4)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_equation_equals_the_plain_one(seed):
    draw, steps = Draw(seed), []
    for operation in draw.random.permutation(len(update.OPERATIONS)).tolist():
        a, b = draw.random.integers([3, 5 + len(steps)]).tolist()
        a = 4 + len(steps) if steps and draw.flag() else a
        # Roots are taken of a positive array.
        steps.append((operation, 2 if "sqrt" in update.OPERATIONS[operation] else a, b))
    equation = update.Equation(
        3, 2, tuple(steps), (15, 15 - seed % 11)[:: 1 if seed % 2 else -1], draw.flag()
    )
    size = draw.number(100, 40000)
    given = [draw.array(size), draw.array(size), np.abs(draw.array(size)) + 1, draw.array(2)]
    with jax.disable_jit():
        expected = equation.plainly(given)
    for each in library.available():
        with library.using(each):
            found = update.Update(equation)(*given, np.zeros(1, "f"))
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
            np.testing.assert_array_equal(
                update.Update(equation)(*given, np.ones(1, "f")), given[:2]
            )
            assert update.UpdateCheck(equation)(*given, None)[0] == 0


@pytest.mark.parametrize("place", [0, 8191, 8192, 20000])
def test_the_check_finds_one_overflow_anywhere(place):
    squared = update.Equation(1, 1, ((update.OPERATIONS.index("mul"), 0, 0),), (2,))
    x = np.full(20001, 1e19, "f")
    x[place] = 2e19
    for each in library.available():
        with library.using(each):
            assert np.isnan(update.UpdateCheck(squared)(x, np.ones(1, "f"), None)[0])


@pytest.mark.parametrize("seed", range(4))
def test_ranges_never_hide_a_result_that_is_not_finite(seed):
    """NaNs stand in for the arrays, so a verdict of 0 comes from the ranges alone."""
    random, settled = np.random.default_rng(seed), 0
    for _ in range(6):
        steps = [(random.integers(11), *random.integers(3 + at, size=2)) for at in range(3)]
        equation = update.Equation(2, 1, tuple(tuple(map(int, it)) for it in steps), (5, 4))
        check, plainly = jax.jit(update.UpdateCheck(equation)), jax.jit(equation.plainly)
        for _ in range(40):
            ends = random.choice([-1, 0, 1, 1], 5) * 10.0 ** random.choice([-30, 0, 1, 20, 38], 5)
            ranges, number = np.sort(np.float32(ends[:4]).reshape(2, 2)), np.float32(ends[4:])
            points = [np.clip([*it, 0, -1e-37, 1e-37, -1, 1], *it).astype("f") for it in ranges]
            grid = [each.ravel() for each in np.meshgrid(*points)]
            if check(*np.full((2, 49), np.nan, "f"), number, ranges)[0] == 0:
                settled += 1
                assert all(np.isfinite(each).all() for each in plainly([*grid, number]))
    assert settled > 20


@pytest.mark.parametrize("seed", range(4))
def test_a_gradient_may_be_made_inside_its_update(seed):
    draw = Draw(seed)
    rows, depth, columns = draw.number(5, 900), draw.number(1, 70), 16 * draw.number(1, 20) - seed
    w, a, b = draw.array(rows, columns), draw.array(depth, rows), draw.array(depth, columns)
    steps = (update.OPERATIONS.index("mul"), 1, 2), (update.OPERATIONS.index("sub"), 0, 3)
    kernel = update.Update(update.Equation(2, 1, steps, (4,), is_small=True, has_product=True))
    given = w, a, b, np.float32([0.5]), np.zeros(1, "f")
    expected = [w - 0.5 * np.float64(a).T @ b]
    assert_close(kernel.plain(*given), expected)
    for each in library.available():
        with library.using(each):
            assert_close(kernel(*given), expected)


def spied_updates():
    forward = update.Update.forward
    return mock.patch.object(update.Update, "forward", autospec=True, side_effect=forward)


def trained(rule, gradients=GRADIENTS, pool=None, bursts=False):
    """The weights, and whether the kernel updated them. Each batch is its own gradient."""
    model = from_function(
        lambda params, batch: (params["w"] * batch["g"]).sum((1, 2)),
        {"w": START},
        {"g": data_type.array(SHAPE)},
    )
    pool = parameters.create(model) if pool is None else pool
    with mock.patch.object(Executor, "speculates", bursts), spied_updates() as spy:
        SGDTrainer(rule).train([{"g": each} for each in gradients], model, pool, batch_size=1)
    return pool["w"], spy.called


def rms_sign(value, gradient, square, velocity):
    square[:] = np.maximum(0.9 * square, gradient**2)
    velocity[:] = 0.5 * velocity - gradient / np.sqrt(square + 1e-3)
    value += 0.1 * np.sign(velocity) * np.minimum(np.abs(velocity), 0.7)


def clipped(value, gradient, velocity):
    velocity[:] = 0.5 * velocity + np.tanh(gradient) / np.linalg.norm(gradient)
    value -= np.where(velocity > 0, velocity, 2 * velocity) + velocity.mean(0)


def with_old_values(value, gradient, last, twin):
    """Each array is read after its new value is known, and two get the same one."""
    new = 0.5 * last + gradient
    value -= 0.1 * (new + last) - 0.2 * twin + new / np.linalg.norm(new)
    last[:] = twin[:] = new


@pytest.mark.parametrize("bursts", [False, True])
@pytest.mark.parametrize(("equation", "slots"), [(rms_sign, 2), (clipped, 1), (with_old_values, 2)])
def test_an_equation_gives_what_it_gives_on_numpy(equation, slots, bursts):
    value, state = START.copy(), [np.zeros_like(START) for _ in range(slots)]
    for gradient in GRADIENTS:
        equation(value, gradient, *state)
    found, is_native = trained(equation, bursts=bursts)
    assert is_native
    np.testing.assert_allclose(found, value, atol=1e-6)


@pytest.mark.parametrize(
    "rule",
    [optax.adamw(0.1), optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1, 0.9, True))],
)
def test_an_optax_rule_gives_what_its_own_loop_gives(rule):
    value, state = START, rule.init(START)
    for gradient in GRADIENTS:
        change, state = jax.jit(rule.update)(jnp.asarray(gradient), state, value)
        value = value + change
    found, is_native = trained(rule)
    assert is_native
    np.testing.assert_allclose(found, value, atol=1e-6)


@pytest.mark.parametrize("rule", [optax.adam(0.01, eps=1e-3), optax.sgd(0.1, 0.9)])
def test_layers_in_a_burst_get_what_a_plain_loop_gives(rule):
    def costs(params, batch):
        return jnp.sin(jnp.tanh(batch["x"] @ params["first"]) @ params["second"]).mean(1)

    first, second, rows = arrays((300, 181), (181, 190), (6, 20, 300))
    params = {"first": first / 17, "second": second / 13}
    model = from_function(costs, params, {"x": data_type.array((300,))})
    pool, state = parameters.create(model), rule.init(params)
    with spied_updates() as spy:
        SGDTrainer(rule).train([{"x": it} for it in np.vstack(rows)], model, pool, batch_size=20)
    assert [each.args[0].equation.has_product for each in spy.call_args_list[:2]] == [True, True]
    for x in rows:
        gradients = jax.grad(lambda it, x=x: costs(it, {"x": x}).mean())(params)
        change, state = rule.update(gradients, state, params)
        params = optax.apply_updates(params, change)
    for name, expected in params.items():
        np.testing.assert_allclose(pool[name], expected, atol=1e-6)


def test_a_step_is_the_same_program_every_time():
    """Or else a second run would not find it in the compile cache."""

    def step(weights):
        new = [0.5 * each for each in weights]
        halted = ~jax.jit(all_finite)(new)
        return [jnp.where(halted, *pair) for pair in zip(weights, new, strict=True)]

    def text():
        function = jax.jit(lambda weights: with_updates_in_place(lambda: step(weights), weights))
        return function.lower([START[:, at:] for at in range(12)]).as_text()

    first = text()
    assert first.count("@oarlock_update_check") == 12
    assert text() == text() == first


def test_a_real_state_may_be_made_of_complex_gradients():
    def step(square, gradient):
        new = 0.9 * square + jnp.abs(gradient) ** 2
        return jnp.where(~jax.jit(all_finite)([new]), square, new)

    gradient = GRADIENTS[0] + 1j * GRADIENTS[1]
    found = jax.jit(lambda *given: with_updates_in_place(lambda: step(*given), given))
    expected = 0.9 * START + np.abs(gradient) ** 2
    np.testing.assert_allclose(found(START, gradient), expected, atol=1e-5)


def test_a_state_that_overflows_alone_changes_nothing():
    """Adam's weights stay finite when its squares do not."""
    huge = GRADIENTS[1].copy()
    huge[-1, -1] = 1e30
    pool = parameters.ParameterPool({"w": START})
    with pytest.raises(DivergenceError):
        trained(optimizer.Adam(0.1), [GRADIENTS[0], huge, GRADIENTS[2]], pool)
    np.testing.assert_array_equal(pool["w"], trained(optimizer.Adam(0.1), GRADIENTS[:1])[0])
