"""Weight files."""

import errno
import os
import stat
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

from oarlock import ArgumentError, FileAccessError, FileFormatError, parameters
from oarlock.parameters import ParameterPool
from oarlock.parameters.pool import store_of

W = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ARRAYS = {
    "z/größe": W,
    "transposed": W.T,
    "strided": W[:, ::-1, ::2],
    "broadcast": np.broadcast_to(W[0, 0], (2, 4)),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), np.float32),
    "special": np.float32([np.nan, np.inf, 1e-45]),
    **{np.dtype(t).name: W.astype(t) for t in ("f2", "f8", "i8", "u1", "?", jnp.bfloat16)},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def assert_holds(found, arrays):
    assert found.keys() == arrays.keys()
    for name, array in arrays.items():
        assert_array_equal(found[name], array, name, strict=True)


def test_layouts_types_and_order_survive_and_the_library_reads_them(path):
    ParameterPool(ARRAYS).save(str(path))
    assert_holds(load_file(path), ARRAYS)
    loaded = parameters.load(path.rename(path.with_suffix(".anything")))
    assert_holds(loaded, ARRAYS)
    assert list(loaded) == list(ARRAYS)


def test_big_endian_values_survive(path):
    ParameterPool({"w": W.astype(">f4")}).save(path)
    assert_holds(parameters.load(path), {"w": W})


def test_a_save_holds_trained_values_and_pending_edits(path):
    pool = ParameterPool({"trained": W, "edited": W})
    store_of(pool).put({"trained": store_of(pool).donate(["trained"])["trained"] + 1})
    pool.get_parameter("edited")[:] *= 2
    pool.save(path)
    assert_holds(parameters.load(path), {"trained": W + 1, "edited": 2 * W})


def test_a_file_from_the_library_alone_loads_and_is_then_not_needed(path):
    save_file({"w": W}, path, {"format": "pt"})
    pool = parameters.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    pool.get_parameter("w")[:] += 1
    assert_holds(pool, {"w": W + 1})


def test_a_format_1_file_stays_readable():
    """Never regenerate this file: users have files like it."""
    pool = parameters.load(Path(__file__).parent / "kept" / "format_1.safetensors")
    assert list(pool) == ["_out.w0", "_out.wbias", "_hidden.w0"]
    assert_holds(pool, {"_out.w0": W[0], "_out.wbias": -W[1, :1], "_hidden.w0": np.float16(W)})


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), FileAccessError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failed_save_leaves_the_earlier_file_and_no_litter(path, monkeypatch, failure, raised):
    def fail(arrays, metadata):
        yield b"half a file"
        raise failure

    ParameterPool({"w": W}).save(path)
    monkeypatch.setattr("oarlock.parameters.files.weights_chunks", fail)
    with pytest.raises(raised):
        ParameterPool({"w": W + 1}).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert_holds(parameters.load(path), {"w": W})


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(path):
    earlier = os.umask(0o027)
    try:
        ParameterPool({"w": W}).save(path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o604)
        ParameterPool({"w": W}).save(path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o604
    finally:
        os.umask(earlier)


@pytest.mark.parametrize(
    ("arrays", "name", "message"),
    [
        ({"w": W}, "weights.pickle", "Use .safetensors"),
        ({"__metadata__": W}, "weights.safetensors", "reserves the name"),
        ({"w": np.array([b"a"])}, "weights.safetensors", "'w' is bytes"),
    ],
)
def test_what_could_not_be_read_back_is_not_written(tmp_path, arrays, name, message):
    with pytest.raises(ArgumentError, match=message):
        ParameterPool(arrays).save(tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_a_file_cut_anywhere_is_refused(path):
    ParameterPool({"w": W}).save(path)
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(FileFormatError, match="weights.safetensors is not a whole"):
            parameters.load(path)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [({"oarlock.format": "2"}, "format 2.*Upgrade"), ({"oarlock.order": "["}, "damaged list")],
)
def test_metadata_that_cannot_be_honoured_is_refused(path, metadata, message):
    save_file({"w": W}, path, metadata)
    with pytest.raises(FileFormatError, match=message):
        parameters.load(path)


def test_a_missing_file_and_a_folder_are_named(path):
    with pytest.raises(FileNotFoundError, match="Cannot read .*weights.safetensors"):
        parameters.load(path)
    with pytest.raises(FileAccessError, match="Cannot read"):
        parameters.load(path.parent)
