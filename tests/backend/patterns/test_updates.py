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
from tests.backend.native.references import Draw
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
            assert update.UpdateCheck(equation)(*given)[0] == 0


@pytest.mark.parametrize("place", [0, 8191, 8192, 20000])
def test_the_check_finds_one_overflow_anywhere(place):
    squared = update.Equation(1, 1, ((update.OPERATIONS.index("mul"), 0, 0),), (2,))
    x = np.full(20001, 1e19, "f")
    x[place] = 2e19
    for each in library.available():
        with library.using(each):
            assert np.isnan(update.UpdateCheck(squared)(x, np.ones(1, "f"))[0])


def trained(rule, gradients=GRADIENTS, pool=None, bursts=False):
    """The weights, and whether the kernel updated them. Each batch is its own gradient."""
    model = from_function(
        lambda params, batch: (params["w"] * batch["g"]).sum((1, 2)),
        {"w": START},
        {"g": data_type.array(SHAPE)},
    )
    pool = parameters.create(model) if pool is None else pool
    forward = mock.patch.object(
        update.Update, "forward", autospec=True, side_effect=update.Update.forward
    )
    with mock.patch.object(Executor, "speculates", bursts), forward as spy:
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


def test_the_gradient_of_what_is_broadcast_is_summed_natively():
    x, shift = arrays((3, 2, 120, 100), (120, 100))

    def step(x, shift):
        gradient = jax.grad(lambda it: jnp.sin(x + it[None, None]).sum())(shift)
        return gradient, x.sum(1)

    function = jax.jit(lambda *given: with_updates_in_place(lambda: step(*given), given))
    assert function.lower(x, shift).as_text().count("@oarlock_column_sums") == 1
    gradient, other = function(x, shift)
    np.testing.assert_allclose(gradient, np.cos(x + shift).sum((0, 1)), atol=2e-6)
    np.testing.assert_allclose(other, x.sum(1), atol=1e-6)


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
