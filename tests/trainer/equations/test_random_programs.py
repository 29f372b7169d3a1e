"""Random chains of views and writes, and every listed operation, recorded and lowered."""

import tracemalloc

import jax
import numpy as np
import pytest

from oarlock.trainer.rules.equations.lowering import run_tape
from oarlock.trainer.rules.equations.operations import OPERATIONS
from oarlock.trainer.rules.equations.recording import Recording
from oarlock.trainer.rules.equations.update import compiled, empty_tape


def assert_lowers_like_numpy(program, arrays):
    recording = Recording(empty_tape([each.shape for each in arrays]), fetch=None)
    program(*recording.arguments())
    _, numbers, constants = compiled(("w",), [recording])

    @jax.jit
    def lowered(arrays, numbers, constants):
        return run_tape(recording.node.tape(), arrays, iter(numbers), iter(constants))

    expected = [each.copy() for each in arrays]
    program(*expected)
    for actual, wanted in zip(lowered(arrays, numbers, constants), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)


def derive(random, x):
    """A view or a copy of `x`. Which of the two it is often depends on how `x` was made."""
    choice = random.integers(9)
    if choice < 3:
        steps = random.choice([1, 1, 2, -1, -2], x.ndim).tolist()
        return x[tuple(slice(None, None, step) for step in steps)]
    if choice == 3:
        return x[int(random.integers(len(x)))] if x.ndim > 1 else x[None]
    return [np.transpose, np.ravel, lambda x: x.reshape(-1), lambda x: x * 0.5, np.copy][
        choice - 4
    ](x)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 10)) for n in range(30)]
)
def test_random_views_and_writes(seed):
    def program(*arguments):
        random, live = np.random.default_rng(seed), list(arguments)
        for _ in range(14):
            live.append(derive(random, live[random.integers(len(live))]))
            target, other = (live[at] for at in random.integers(len(live), size=2))
            source = other if other.shape == target.shape else other.mean()
            choice = random.integers(5)
            if choice == 0:
                target += source
            elif choice == 1:
                target[...] = np.tanh(source)
            elif choice == 2:
                np.multiply(source, random.random(), out=target)
            elif choice == 3:
                target[target > 0.3] *= -0.5
        arguments[0][0, 0, 0] = sum(each.mean() for each in live)

    assert_lowers_like_numpy(program, list(np.random.default_rng(seed).random((2, 2, 3, 4), "f")))


CALLS = {
    "arccosh": lambda f, a, b: f(a + 1),
    **dict.fromkeys(
        ["bitwise_and", "bitwise_or", "bitwise_xor"], lambda f, a, b: f(a > 0.5, b > 0.5)
    ),
    "invert": lambda f, a, b: f(a > 0.5),
    **dict.fromkeys(["all", "any"], lambda f, a, b: f(a > 0.3, axis=0)),
    **dict.fromkeys(["dot", "inner", "matmul", "vdot"], lambda f, a, b: f(a, b)),
    **dict.fromkeys(["round", "around", "roll", "tril", "triu", "flip"], lambda f, a, b: f(a, 1)),
    **dict.fromkeys(["moveaxis", "swapaxes"], lambda f, a, b: f(a, 0, 1)),
    **dict.fromkeys(["percentile", "quantile", "full_like"], lambda f, a, b: f(a, 0.3)),
    **dict.fromkeys(["isclose", "tensordot"], lambda f, a, b: f(a, np.maximum(a, b))),
    "stack": lambda f, a, b: f([a[0], b[1], a[2]], 1),
    "concatenate": lambda f, a, b: f((a[:1], b[1:])),
    "einsum": lambda f, a, b: f("ij,kj->ik", a, b, optimize=True),
    "broadcast_to": lambda f, a, b: f(a[0], (3, 3)),
    "empty_like": lambda f, a, b: np.add(a, b, out=f(a)),
    "putmask": lambda f, a, b: f(a, a > b, b[0, :2]) or a,
    "outer": lambda f, a, b: f(a[0], b[0]),
    "cumsum": lambda f, a, b: f(a, axis=1),
    "ravel": lambda f, a, b: f(a[:, 0]),
    "expand_dims": lambda f, a, b: f(a[0], 1),
    "reshape": lambda f, a, b: f(a[0], (3, 1)),
    "std": lambda f, a, b: f(a, axis=0, ddof=1),
    "norm": lambda f, a, b: f(a, ord=np.inf) + f(b, 1, 0),
    "clip": lambda f, a, b: f(a, 0.3, b),
    "where": lambda f, a, b: f(a > b, a, 2),
    "copyto": lambda f, a, b: f(a, b[0]) or a,
    "power": lambda f, a, b: f(a, b) + f(-a, 2.0) + f(-a, 5) + f(a, 0.5) + f(2, b),
}


@pytest.mark.parametrize("function", OPERATIONS, ids=lambda function: function.__name__)
def test_each_operation(function):
    usual = lambda f, a, b: f(a, b) if getattr(f, "nin", 1) == 2 else f(a)  # noqa: E731

    def program(result, a, b):
        result[...] = CALLS.get(function.__name__, usual)(function, a, b)

    assert_lowers_like_numpy(program, list(np.random.default_rng(0).random((3, 3, 3), "f")))


@pytest.mark.parametrize(
    "largest",
    [
        np.max,
        lambda x: np.linalg.norm(x.ravel(), np.inf),
        lambda x: np.linalg.vector_norm(x, ord=-np.inf, axis=0),
    ],
)
def test_a_maximum_keeps_a_nan_in_a_large_array(largest):
    def program(value):
        value[0] = largest(value)

    array = np.ones((784, 128), "f")
    array[400, 3] = np.nan
    assert_lowers_like_numpy(program, [array])


def test_matrix_products_keep_full_precision_on_accelerators():
    recording = Recording(empty_tape([(3, 3)]), fetch=None)
    (value,) = recording.arguments()
    value[:] = value @ value
    lowered = jax.make_jaxpr(lambda x: run_tape(recording.node.tape(), [x], iter(()), iter(())))
    assert "HIGHEST" in str(lowered(np.ones((3, 3), "f")))


@pytest.mark.parametrize("to_host", [False, True])
def test_intermediate_results_are_not_all_kept(to_host):
    array = np.ones((1000, 1000), "f")
    recording = Recording(empty_tape([array.shape]), fetch=lambda: [array.copy()])
    (value,) = recording.arguments()
    tracemalloc.start()
    try:
        early = value + 1
        for _ in range(20):
            value -= 0.5 * np.sqrt(value * value)
        if to_host:
            assert (float(early[0, 0]), float(value[0, 0])) == (2, 0.5**20)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 6 * array.nbytes
