"""Fields of any shape and dtype."""

import jax.numpy as jnp
import numpy as np
import pytest

from oarlock import OarlockError, infer, parameters, topology
from oarlock.topology import data_type, layer, parse_network


def reader_of(kind):
    return parse_network(layer.fc(layer.data("x", kind), 2, name="out", bias_attr=False))


@pytest.mark.parametrize("shape", [(), (3,), (2, 1, 3), (2, 2, 1, 2)])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", jnp.bfloat16, "float32"])
def test_samples_and_ready_batches_are_packed_exactly(shape, dtype):
    given = np.random.default_rng(0).integers(2 if dtype == "bool" else 200, size=(5, *shape))
    model = topology.compile(reader_of(data_type.array(shape, dtype)))
    for column in (given, given.tolist(), list(given.astype(dtype)), given.astype(float)):
        packed = model.pack({"x": column})["x"]
        assert (packed.dtype, packed.shape) == (np.dtype(dtype), given.shape)
        assert np.array_equal(packed, given)
        assert not np.shares_memory(packed, given)


def test_built_in_layers_read_float32_also_after_saving(tmp_path):
    topology.save(reader_of(data_type.array((2, 1, 2), "uint8")), tmp_path / "model.pbtxt")
    config = topology.load(tmp_path / "model.pbtxt")
    pool = parameters.create(config)
    images = np.arange(244, 256, dtype=np.uint8).reshape(3, 2, 1, 2)
    expected = images.reshape(3, 4) @ pool["_out.w0"].astype(float)
    np.testing.assert_allclose(infer(config, pool, list(images)), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "bad", "message"),
    [
        ("uint8", 256, "sample 1 has the value 256, which uint8 cannot hold"),
        ("uint8", -1, "value -1"),
        ("int64", 2**31, "which int32 cannot hold"),
        ("int32", 0.5, "value 0.5"),
        ("int32", np.nan, "value nan"),
        ("bool", 2, "which bool cannot hold"),
        ("float32", 1j, "needs float32 of shape"),
        ("float32", None, "needs float32 of shape"),
    ],
)
def test_a_value_that_the_dtype_would_change_is_refused(dtype, bad, message):
    model = topology.compile(reader_of(data_type.array(2, dtype)))
    for column in ([[0, 1], [1, bad]], np.array([[0, 1], [1, bad]])):
        with pytest.raises(OarlockError, match=message):
            model.pack({"x": column})


def test_other_shapes_and_fractions_are_refused():
    model = topology.compile(reader_of(data_type.array((2, 3), "int32")))
    with pytest.raises(OarlockError, match=r"has shape \(3, 2\), but .* needs \(2, 3\)"):
        model.pack({"x": np.zeros((4, 3, 2))})
    with pytest.raises(OarlockError, match="float32 of shape .* needs int32"):
        model.forward({"_out.w0": np.ones((6, 2))}, {"x": np.zeros((4, 2, 3))})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: data_type.array((0, 3)), r"Each length in shape \(0, 3\)"),
        (lambda: data_type.array(3, str), "dtype must be one of"),
        (lambda: data_type.array(3, "real"), "dtype must be one of"),
        (lambda: layer.data("x", data_type.array(4), 2, 2), "no use for a height"),
        (lambda: reader_of(data_type.array(4, complex)), "field 'x' is complex"),
    ],
)
def test_a_bad_type_is_refused(build, message):
    with pytest.raises(OarlockError, match=message):
        build()
