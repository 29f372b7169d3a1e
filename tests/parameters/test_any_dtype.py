"""Every dtype, through files and between processes."""

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from oarlock import OarlockError, parameters
from oarlock.distributed.arrays import packed, unpacked
from oarlock.parameters.checkpoints import checkpoint_files

PLAIN = ["bool", "int8", "uint64", "float16", ml_dtypes.bfloat16, "float32", "float64"]
ENCODED = ["complex64", "complex128", ml_dtypes.float8_e4m3fn, ml_dtypes.int4]


def arrays_of(dtypes):
    arrays = {}
    for dtype in map(np.dtype, dtypes):
        values = np.arange(6).reshape(2, 3) * (1 / 3 + 1j / 7 if dtype.kind == "c" else 4 / 3)
        matrix = values.astype(dtype)
        arrays |= {dtype.name: matrix.T, f"{dtype.name}.one": np.array(matrix[1, 1])}
    return arrays


def assert_same(found, given):
    assert list(found) == list(given)
    for name, array in given.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape)
        assert found[name].tobytes() == array.tobytes()


@pytest.mark.parametrize(("dtypes", "version"), [(PLAIN, "1"), (PLAIN + ENCODED, "1.1")])
def test_files_checkpoints_and_messages_keep_every_bit(dtypes, version, tmp_path):
    arrays, path = arrays_of(dtypes), tmp_path / "w.safetensors"
    parameters.ParameterPool(arrays).save(path)
    assert_same(parameters.load(path), arrays)
    with safe_open(path, "numpy") as file:
        assert file.metadata()["oarlock.format"] == version
    for name, chunks in checkpoint_files({}, arrays, arrays, b""):
        (tmp_path / name).write_bytes(b"".join(chunks))
    assert_same(parameters.load(tmp_path), arrays)
    assert_same(unpacked(packed(arrays))[0], arrays)


def test_npz_holds_complex_numbers_and_a_table_shows_their_magnitudes(tmp_path):
    pool = parameters.ParameterPool({"z": np.array([3 + 4j, 5j])})
    pool.save(tmp_path / "w.npz")
    assert_same(parameters.load(tmp_path / "w.npz"), dict(pool))
    assert ">5<" in pool._repr_html_()


@pytest.mark.parametrize("dtypes", ["[", '{"v": "complex64"}', '{"w": "complex64"}', '{"w": "O"}'])
def test_a_damaged_list_of_dtypes_is_refused(dtypes, tmp_path):
    metadata = {"oarlock.format": "1.1", "oarlock.dtypes": dtypes}
    save_file({"w": np.ones(4, np.float32)}, tmp_path / "w.safetensors", metadata)
    with pytest.raises(OarlockError, match="damaged list of its arrays' dtypes"):
        parameters.load(tmp_path / "w.safetensors")
