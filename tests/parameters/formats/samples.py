"""Arrays of arbitrary bits, and what each format can hold."""

import jax.numpy as jnp
import numpy as np

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
ALL_TYPES = ["float16", "bfloat16", "float32", "float64", "bool", "bytes", *INTEGERS]
FLOATS = ["float32", "float64"]


def all_but(*names):
    return [each for each in ALL_TYPES if each not in names]


HOLDS = {
    "w.safetensors": all_but("bytes"),
    "w.npz": all_but("bfloat16"),
    "w.tar": ["float32"],
    "w.tar.gz": ["float32"],
    "pass-00003": FLOATS,
    "w.paddle": FLOATS,
    "w.caffemodel": FLOATS,
    "init_net.pb": ["float32", "int16", "int32", "int64", "uint8", "bool", "bytes"],
    "w.tensors.pb": all_but("bfloat16", "uint32", "uint64"),
    "w.bin": [*FLOATS, "int32"],
    "w.model": [*FLOATS, "int32"],
}
FILES = [name for name in HOLDS if "." in name]


def any_bits(rng, dtype, shape):
    """Floats include infinities, subnormals and NaNs of every payload."""
    if dtype == "bytes":
        strings = [rng.bytes(rng.integers(5)) + b"!" for _ in range(int(np.prod(shape)))]
        return np.array(strings, object).reshape(shape)
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    dtype = jnp.dtype(dtype)
    octets = rng.integers(0, 256, int(np.prod(shape)) * dtype.itemsize, np.uint8)
    octets[rng.random(octets.size) < 0.4] = rng.choice([0, 0x7F, 0x80, 0xFF])
    return octets.view(dtype).reshape(shape)


def bits(array):
    array = np.asarray(array)
    if array.dtype.kind in "OS":
        return "bytes", array.shape, array.ravel().tolist()
    return array.dtype.name, array.shape, array.tobytes()


def assert_same(found, expected):
    """The same names in the same order, with the same types, shapes and bits."""
    assert list(found) == list(expected)
    for name in expected:
        assert bits(found[name]) == bits(expected[name]), name
