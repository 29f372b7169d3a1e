"""A call of an ATen operator, and comparing our result and gradients with torch's."""

import zlib
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.topology.functions.aten import registry

NAN, INF = np.nan, np.inf


@dataclass(frozen=True)
class Call:
    """Tensors are NumPy arrays. So many `results` are compared, and perhaps the `gradient`."""

    name: str
    arguments: tuple
    named: dict
    results: int | None
    gradient: bool


def call(name, *arguments, results=None, gradient=True, **named):
    name = f"aten.{name}" if "." in name else f"aten.{name}.default"
    return Call(name, arguments, named, results, gradient)


def normal(*shape, seed=0):
    generator = np.random.default_rng(zlib.crc32(repr((shape, seed)).encode()))
    return np.asarray(generator.standard_normal(shape), np.float32)


def tied(*shape, seed=0):
    """Whole numbers around 0, so that many are equal."""
    return np.asarray(np.round(normal(*shape, seed=seed)) + 0.0)


def floats(values):
    return np.array(values, np.float32)


def ints(values):
    return np.array(values, np.int64)


def half(x):
    return x.astype(jnp.bfloat16)


def to_torch(value):
    import torch

    if isinstance(value, np.dtype):
        return getattr(torch, value.name)
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype == jnp.bfloat16:
        return torch.tensor(value.astype(np.float32)).bfloat16()
    return torch.tensor(value.copy())


def to_numpy(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    is_half = "bfloat16" in str(tensor.dtype)
    return half(tensor.float().numpy()) if is_half else tensor.numpy()


def overload(name):
    import torch

    _, packet, which = name.split(".")
    return getattr(getattr(torch.ops.aten, packet), which)


def as_function(call):
    """Our operator as a function of the call's tensors that gives a list, and those tensors."""
    leaves, structure = jax.tree.flatten((call.arguments, call.named))
    key = {"key": jax.random.key(0)} if call.name in registry.RANDOM else {}

    def function(*tensors, operator=registry.OPERATORS[call.name], convert=lambda x: x, key=key):
        rest = iter(tensors)
        filled = [next(rest) if isinstance(it, np.ndarray) else convert(it) for it in leaves]
        arguments, named = jax.tree.unflatten(structure, filled)
        results = operator(*arguments, **named, **key)
        return list(results if isinstance(results, tuple | list) else [results])[: call.results]

    return function, [each for each in leaves if isinstance(each, np.ndarray)]


def check(call):
    function, arrays = as_function(call)
    tensors = [to_torch(each) for each in arrays]
    # Statistics that torch refuses to differentiate come after the weights.
    free = [at for at, each in enumerate(arrays) if each.dtype == np.float32 and call.gradient]
    free = [at for at in free if at < 3 or "batch_norm" not in call.name]
    # Nor does it differentiate the weights of classes.
    free = [at for at in free if at < 2 or "cross_entropy_loss" not in call.name]
    for at in free:
        tensors[at].requires_grad_()
    expected = function(*tensors, operator=overload(call.name), convert=to_torch, key={})
    weights = {
        at: normal(*each.shape, seed=at + 7)
        for at, each in enumerate(expected)
        if each.requires_grad
    }

    def weighed(results, convert):
        return sum(_real(results[at] * convert(each)).sum() for at, each in weights.items())

    def ours(chosen, arrays):
        results = function(*(chosen.get(at, each) for at, each in enumerate(arrays)))
        return weighed(results, jnp.asarray) + 0.0, results

    chosen = {at: arrays[at] for at in free}
    gradients, results = jax.jit(jax.grad(ours, has_aux=True))(chosen, arrays)
    for found, wanted in zip(results, expected, strict=True):
        assert_same(found, to_numpy(wanted), "value")
    if weights:
        weighed(expected, to_torch).backward()
    for at, found in gradients.items():
        wanted = tensors[at].grad
        assert_same(found, np.zeros_like(found) if wanted is None else to_numpy(wanted), "gradient")


def _real(x):
    return x.real + 2 * x.imag if "complex" in str(x.dtype) else x


def assert_same(found, wanted, what):
    assert (found.shape, found.dtype) == (wanted.shape, jax.dtypes.canonicalize_dtype(wanted.dtype))
    if not jnp.issubdtype(wanted.dtype, jnp.inexact):
        np.testing.assert_array_equal(found, wanted, what)
        return
    tolerance = 2**-7 if wanted.dtype.itemsize == 2 else 2e-5
    wide = np.complex128 if np.iscomplexobj(wanted) else np.float64
    found, wanted = np.asarray(found).astype(wide), wanted.astype(wide)
    np.testing.assert_allclose(found, wanted, tolerance, tolerance, err_msg=what)
