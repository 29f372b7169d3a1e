"""Running a case under jit, and holding it to its reference."""

import jax
import numpy as np

from oarlock import topology
from tests.topology.catalogue.case import by_key

RELATIVE = 2e-5
STEP = 1e-6


def widened(values):
    """`values` with float64 copies of the real arrays."""
    return {key: a.astype(np.float64) if _is_real(a) else a for key, a in values.items()}


def check_case(case):
    """Compare the output and all gradients, in test mode and in training."""
    config = case.config()
    params, batch = case.draw(config)
    results = _run(topology.compile(config), params, batch)
    v = widened(by_key(params, batch))
    seen = case.observe(results[True][0]) if case.observe else {}
    differences = {}
    for training, (output, cotangent, found) in results.items():
        mode = "training" if training else "test mode"
        reference = (training and case.in_training) or case.reference
        expected = np.asarray(reference({**v, **seen}))
        assert output.shape == expected.shape, mode
        if not _is_real(expected):
            np.testing.assert_array_equal(output, expected.astype(np.int32), mode, strict=True)
            continue
        assert output.dtype == np.float32
        _assert_close(case, output, expected, f"output in {mode}")

        if case.gradients:
            wanted = case.gradients({**v, **seen}, cotangent.astype(np.float64), training)
        else:
            if reference not in differences:
                differences[reference] = _central_differences(reference, v, seen, cotangent)
            wanted = differences[reference]
        found = by_key(*found)
        assert found.keys() == wanted.keys()
        assert any(gradient.any() for gradient in wanted.values())
        for key, gradient in wanted.items():
            _assert_close(case, found[key], gradient, f"gradient of {key} in {mode}")


def _run(model, params, batch):
    """For each mode: the output, a cotangent, and the gradients of parameters and real fields."""

    def in_mode(training, params, batch, key):
        def output(params, reals):
            fed = {**batch, **reals}
            return model.forward(params, fed, outputs="out", training=training, key=key)["out"]

        reals = {name: field for name, field in batch.items() if _is_real(field)}
        y, pull_back = jax.vjp(output, params, reals)
        if not _is_real(y):
            return y, None, None
        cotangent = np.random.default_rng(0).standard_normal(y.shape, np.float32)
        return y, cotangent, pull_back(cotangent)

    # One program for both modes halves the time spent compiling.
    both = jax.jit(lambda *given: {mode: in_mode(mode, *given) for mode in (False, True)})
    with jax.numpy_rank_promotion("raise"):
        return jax.device_get(both(params, batch, jax.random.key(0)))


def _central_differences(reference, v, seen, cotangent):
    gradients = {key: np.zeros(a.shape) for key, a in v.items() if _is_real(a)}
    for key, gradient in gradients.items():
        for at in np.ndindex(gradient.shape):
            up, down = v[key].copy(), v[key].copy()
            up[at] += STEP
            down[at] -= STEP
            change = reference({**v, **seen, key: up}) - reference({**v, **seen, key: down})
            gradient[at] = (change * cotangent).sum() / (2 * STEP)
    return gradients


def _assert_close(case, found, wanted, what):
    assert found.shape == wanted.shape, what
    np.testing.assert_allclose(
        found, wanted, RELATIVE, case.absolute, equal_nan=False, err_msg=f"{case.name}: {what}"
    )


def _is_real(array):
    return array.dtype.kind == "f"
