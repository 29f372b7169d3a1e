"""Equations and built-in rules on float64 and complex parameters."""

import jax
import numpy as np
import optax
import pytest

from oarlock import parameters, topology
from oarlock.topology import data_type
from oarlock.trainer import SGDTrainer, optimizer
from oarlock.trainer.rules.equations.lowering import run_tape
from oarlock.trainer.rules.equations.recording import Recording
from oarlock.trainer.rules.equations.update import compiled, empty_tape


@pytest.fixture(autouse=True)
def _x64():
    with jax.enable_x64(True):
        yield


def normal(dtype, count):
    parts = np.random.default_rng(0).normal(size=(2, count, 4, 3))
    return list(
        (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)
    )


def run(program, arrays):
    """The arrays afterwards, and why the program needed the host, if it did."""
    start = empty_tape([each.shape for each in arrays], arrays[0].dtype)
    recording = Recording(start, lambda: [each.copy() for each in arrays])
    program(*recording.arguments())
    if recording.reason:
        return recording.outcome(None), recording.reason
    _, numbers, constants = compiled(("w",), [recording])
    tape = recording.node.tape()
    lowered = jax.jit(lambda a, n, c: run_tape(tape, a, iter(n), iter(c)))
    return lowered(arrays, np.array(numbers, np.float64), constants), None


def assert_like_numpy(program, dtype, reason=None):
    arrays = normal(dtype, 3)
    results, found = run(program, arrays)
    assert found is None if reason is None else reason in found
    program(*arrays)
    for result, wanted in zip(results, arrays, strict=True):
        assert result.dtype == dtype
        np.testing.assert_allclose(result, wanted, rtol=0, atol=50 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_an_equation_is_computed_in_its_parameter_s_dtype(dtype):
    def program(value, gradient, state):
        state.real = 0.9 * state.real + 0.1 * (gradient * gradient.conj()).real
        agreeing = (value.real > 0).mean()
        value.T[1:] -= agreeing * np.full(4, 1 / 3) * gradient.T[1:] / np.linalg.norm(state)
        value[np.abs(value) > 1] *= 0.7

    assert_like_numpy(program, dtype)


def test_writes_through_the_parts_of_a_complex_array():
    def program(value, gradient, state):
        imaginary = value.imag
        value -= gradient
        imaginary[0] *= 2
        state.imag -= imaginary

    assert_like_numpy(program, "complex128")


def test_an_epsilon_below_float32_compiles_in_float64():
    def program(value, gradient, state):
        value -= (0 * gradient + 1e-60) / (0 * state + 2e-60)

    assert_like_numpy(program, "float64")


@pytest.mark.parametrize(
    ("dtype", "program", "reason"),
    [
        ("float64", lambda v, g, s: np.subtract(v, g.astype(np.float32), v), "not of float64"),
        ("complex128", lambda v, g, s: np.maximum(v, g, out=v), "on complex numbers"),
        ("complex64", lambda v, g, s: np.add(v, g.astype(complex), v), "asks for complex128"),
    ],
)
def test_what_a_dtype_cannot_compile_runs_on_the_host(dtype, program, reason):
    assert_like_numpy(program, dtype, reason)


@pytest.mark.parametrize(
    ("rule", "reference", "slots"),
    [
        (optimizer.Adam(0.1), optax.adam(0.1), 2),
        (optimizer.Adamax(0.1), optax.adamax(0.1), 2),
        (optimizer.RMSProp(0.1), optax.rmsprop(0.1, eps_in_sqrt=False), 1),
        (optimizer.AdaGrad(0.1, 0), optax.adagrad(0.1, 0, 0), 1),
    ],
)
def test_built_in_rules_on_complex_parameters_equal_optax(rule, reference, slots):
    value, *gradients = normal("complex128", 3)
    wanted, state = value, reference.init(value)
    own = [np.zeros_like(value)] * slots
    for gradient in gradients:
        change, state = reference.update(gradient, state)
        wanted = wanted + change
    for step, gradient in enumerate(gradients, 1):
        arrays = [value, gradient, *own]
        (value, _, *own), reason = run(lambda *a, step=step: rule(*a, step=step), arrays)
        assert reason is None
    np.testing.assert_allclose(value, wanted, rtol=1e-12)


def adam(value, gradient, mean, square, *, step):
    mean[...] = 0.9 * mean + 0.1 * gradient
    square[...] = 0.999 * square + 0.001 * np.abs(gradient) ** 2
    value -= 0.1 * mean / (1 - 0.9**step) / (np.sqrt(square.real / (1 - 0.999**step)) + 1e-8)


def adam_on_the_host(value, gradient, mean, square, *, step):
    if gradient.any():
        adam(value, gradient, mean, square, step=step)


@pytest.mark.filterwarnings("ignore:The update equation adam_on_the_host runs on the host")
@pytest.mark.parametrize("equation", [optimizer.Adam(0.1), adam, adam_on_the_host])
def test_one_model_trains_and_resumes_with_parameters_of_every_dtype(equation, tmp_path):
    start = {name: normal(name, 1)[0] for name in ("float32", "float64", "complex64", "complex128")}

    def loss(params, batch):
        return batch["x"] * sum(((w - 1) * (w - 1).conj()).real.sum() for w in params.values())

    model = topology.from_function(loss, start, {"x": data_type.array(())})
    for passes in (1, 2):
        pool = parameters.create(model)
        trainer = SGDTrainer(equation)
        trainer.train([{"x": 1.0}] * 2, model, pool, passes, batch_size=1, checkpoint=tmp_path)
    for name, wanted in start.items():
        wanted, state = wanted.copy(), np.zeros((2, 4, 3), name)
        for step in range(1, 5):
            adam(wanted, 2 * (wanted - 1), *state, step=step)
        assert pool[name].dtype == name
        np.testing.assert_allclose(pool[name], wanted, rtol=0, atol=50 * np.finfo(name).eps)
