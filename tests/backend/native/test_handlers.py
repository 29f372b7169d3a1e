"""What a kernel promises besides its numbers: errors, a fixed order of sums, and bfloat16."""

import hashlib
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oarlock.backend.kernels.normalization import BatchNorm
from oarlock.backend.kernels.update import Equation, Update, UpdateCheck
from oarlock.backend.native import library
from tests.backend.native import references
from tests.backend.native.references import Draw, assert_close

pytestmark = pytest.mark.skipif(not any(library.available()), reason="no kernels are built")


def recorded_calls(family, monkeypatch):
    """Each call of the library in a forward and a backward pass, with its operands' types."""
    kernel, operands = family(Draw(5))
    calls, ffi_call = [], jax.ffi.ffi_call

    def recording(target, types, **options):
        def call(*given, **attributes):
            calls.append((target, types, list(map(jax.typeof, given)), attributes))
            return ffi_call(target, types, **options)(*given, **attributes)

        return call

    def both(*operands):
        results = kernel.forward(*operands)
        kept, wanted = [results[at] for at in kernel.keeps], [True] * len(operands)
        return kernel.backward(operands, kept, results[:1], wanted)

    with monkeypatch.context() as patch:
        patch.setattr(jax.ffi, "ffi_call", recording)
        jax.eval_shape(both, *operands)
    return calls


def spoiled(types, operands, attributes):
    def last_changed(items, **change):
        at = max(at for at, each in enumerate(items) if each.size)
        changed = {"shape": items[at].shape, "dtype": items[at].dtype} | change
        return [*items[:at], jax.ShapeDtypeStruct(**changed), *items[at + 1 :]]

    yield types, operands[:-1], attributes
    yield types, [*operands, operands[0]], attributes
    yield types, last_changed(operands, dtype=np.int8), attributes
    yield last_changed(types, shape=(1, 1, 1, 1, 1)), operands, attributes
    yield last_changed(types, shape=(997,) + (1,) * (types[0].ndim - 1)), operands, attributes
    if attributes:
        yield types, operands, {"settings": attributes["settings"][:-1]}


@pytest.mark.parametrize(
    "family",
    [references.product, references.gelu]
    + [pytest.param(each, marks=pytest.mark.slow) for each in references.FAMILIES[1:-1]],
)
def test_wrong_buffers_or_settings_give_an_error(family, monkeypatch):
    calls = recorded_calls(family, monkeypatch)
    assert len(calls) >= 2
    for target, *call in calls:
        for types, operands, attributes in spoiled(*call):
            arrays = [np.zeros(each.shape, each.dtype) for each in operands]
            with pytest.raises(
                (jax.errors.JaxRuntimeError, ValueError), match="oarlock|buffers|filter"
            ):
                jax.block_until_ready(jax.ffi.ffi_call(target, types)(*arrays, **attributes))


def test_an_update_refuses_buffers_that_do_not_agree():
    equation = Equation(2, 1, ((0, 0, 1),), (3,), has_product=True)
    w, a, b, number = (np.ones(shape, "f") for shape in [(4, 6), (3, 4), (3, 6), (1,)])
    for kernel, *given in [
        (Update(equation), w, a, b[:, :5], number, 0 * number),
        (Update(equation), w, a, b[:2], number, 0 * number),
        (Update(replace(equation, results=(3, 3))), w, w, b, number, 0 * number),
        (UpdateCheck(equation), w, a, b, number, np.ones((1, 2), "f")),
        (UpdateCheck(replace(equation, steps=((0, 0, 3),))), w, a, b, number, None),
    ]:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="oarlock|update's"):
            jax.block_until_ready(kernel(*given))


def bfloat16(array):
    return array.astype(jnp.bfloat16)


@pytest.mark.parametrize("seed", range(4))
def test_a_rounded_product_is_the_exact_one_of_its_rounded_factors(seed):
    kernel, (a, b, _) = references.product(draw := Draw(seed), rounded=True)
    d_y = draw.array(*jax.eval_shape(kernel.plain, a, b)[0].shape)
    rounded = [np.float32(bfloat16(each)) for each in (a, b, d_y)]
    exact = references.exact_product(kernel)
    expected = references.in_float64(exact, [*rounded[:2], None], rounded[2])
    for each in library.available():
        assert_close(references.natively(kernel, [a, b, None], d_y, each), expected)


@pytest.mark.parametrize("seed", range(4))
def test_factors_may_be_stored_in_bfloat16(seed):
    kernel, (a, b, bias) = references.product(Draw(seed), rounded=seed < 2)
    a, b = bfloat16(a), bfloat16(b)
    a_wide, b_wide = np.float64(a), np.float64(b)
    expected = (a_wide.T if kernel.a_transposed else a_wide) @ (
        b_wide.T if kernel.b_transposed else b_wide
    )
    for each in library.available():
        with library.using(each):
            assert_close(kernel(a, b, bias), [expected + (0 if bias is None else bias)])


def test_a_large_mean_costs_batch_norm_no_digits():
    x = Draw(0).array(5000, 3) + np.float32([0, 1e4, -1e5])
    _, mean, variance = BatchNorm(1e-5)(x, None, None, None)
    np.testing.assert_allclose(mean, np.float64(x).mean(0), rtol=1e-6)
    np.testing.assert_allclose(variance, np.float64(x).var(0), rtol=1e-5)


@pytest.mark.parametrize("family", references.FAMILIES)
def test_a_nan_reaches_the_result(family):
    kernel, (x, *others) = family(Draw(5))
    x = np.array(x)
    x[0] = np.nan
    assert np.isnan(kernel(x, *others)[0]).any()


def print_digest():
    jax.config.update("jax_disable_most_optimizations", True)
    digest = hashlib.sha256()
    for family in references.FAMILIES:
        for seed in range(3):
            kernel, operands = family(draw := Draw(seed))
            d_y = draw.array(*jax.eval_shape(kernel.plain, *operands)[0].shape)
            for each in references.natively(kernel, operands, d_y, library.in_use()):
                digest.update(np.asarray(each).tobytes())
    print(digest.hexdigest())


@pytest.mark.slow
def test_no_bit_depends_on_the_number_of_threads():
    code = "from tests.backend.native.test_handlers import *; print_digest()"
    digests = [
        subprocess.check_output(
            [sys.executable, "-c", code],
            cwd=Path(__file__).parents[3],
            env={**os.environ, "PJRT_NPROC": threads},
        )
        for threads in ("1", "2", "7")
    ]
    assert len(digests[0]) > 60
    assert len(set(digests)) == 1
