"""What holds for every format: it gives back what it was given, or refuses it and loses nothing."""

import errno
import os

import numpy as np
import pytest

from oarlock import ArgumentError, FileAccessError, OarlockError, parameters
from oarlock.parameters import ParameterPool
from tests.parameters.formats.samples import ALL_TYPES, FILES, HOLDS, any_bits, assert_same

W = np.arange(6, dtype=np.float32).reshape(2, 3)
NAMES = ["_fc.w0", "größe 权重", "file", "allow_pickle", ".hidden", "a\tb\nc", "x" * 150, "sg"]


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", HOLDS)
def test_any_bits_in_any_layout_come_back(tmp_path, name):
    rng = np.random.default_rng(list(name.encode()))
    names = [each for each in NAMES if each.isascii() or ".tar" not in name]
    for trial in range(6):
        arrays, types = {}, HOLDS[name]
        if name in ("pass-00003", "w.paddle"):
            types = [types[trial % 2]] * 2  # A build of Paddle has one type.
        for at, dtype in enumerate(rng.permutation(types * 2)):
            array = any_bits(rng, dtype, rng.integers(1, 5, rng.integers(1, 5)))
            arrays[f"{rng.choice(names)}{at or ''}"] = rng.choice([np.transpose, np.flip])(array)
        ParameterPool(arrays).save(tmp_path / name)
        assert_same(parameters.load(tmp_path / name), arrays)


@pytest.mark.parametrize("name", HOLDS)
def test_a_type_that_would_not_come_back_is_refused(tmp_path, name):
    for dtype in set(ALL_TYPES) - set(HOLDS[name]):
        pool = ParameterPool({"fine": W, "odd": any_bits(np.random.default_rng(0), dtype, (2,))})
        with pytest.raises(ArgumentError, match=f"'odd' is {dtype}"):
            pool.save(tmp_path / name)
    assert tree(tmp_path) == {}


@pytest.mark.parametrize("name", HOLDS)
def test_scalars_empty_arrays_and_big_endian_values(tmp_path, name):
    arrays = {"scalar": np.float32(2.5), "swapped": W.astype(">f4"), "zero": np.float32([[0]])}
    if name not in ("w.bin", "w.model"):
        arrays = {"empty": np.zeros((0, 3), np.float32), **arrays}
    ParameterPool(arrays).save(tmp_path / name)
    needs_an_axis = name in ("w.tar", "w.tar.gz", "w.paddle", "w.bin", "w.model")
    scalar = np.float32([2.5] if needs_an_axis else 2.5)
    assert_same(parameters.load(tmp_path / name), {**arrays, "scalar": scalar, "swapped": W})


@pytest.mark.parametrize("name", [name for name in HOLDS if ".tar" not in name])
def test_an_empty_pool(tmp_path, name):
    ParameterPool({}).save(tmp_path / name)
    assert len(parameters.load(tmp_path / name)) == 0


@pytest.mark.parametrize("name", FILES)
def test_a_format_is_known_by_its_content(tmp_path, name):
    ParameterPool({"w": W}).save(tmp_path / name)
    for other in ("weights", "weights.caffemodel", "weights.npz"):
        (tmp_path / other).write_bytes((tmp_path / name).read_bytes())
        assert_same(parameters.load(tmp_path / other), {"w": W})


def test_a_format_can_be_named(tmp_path):
    pool = ParameterPool({"w": W})
    for format in ("safetensors", "paddle_folder", "caffe2_tensors", "singa"):
        pool.save(tmp_path / format, format)
        assert_same(parameters.load(tmp_path / format), {"w": W})
    assert (tmp_path / "singa.bin").exists()
    pool.save(f"{tmp_path}/new/")
    assert (tmp_path / "new" / "done").exists()
    with pytest.raises(ArgumentError, match="Did you mean 'caffemodel'"):
        pool.save(tmp_path / "w", "cafemodel")


@pytest.mark.parametrize("name", HOLDS)
def test_no_name_leads_out_of_the_target(tmp_path, name):
    target = tmp_path / "inner" / name
    for odd in (
        "../out",
        str(tmp_path / "out"),
        "a/../../out",
        "..",
        "",
        "a\\..\\b",
        "a\0",
        "\udc80",
    ):
        try:
            ParameterPool({odd: W}).save(target)
        except ArgumentError:
            continue
        assert name not in ("w.npz", "w.tar", "w.tar.gz", "pass-00003")
        assert_same(parameters.load(target), {odd: W})
    assert {path.name for path in tree(tmp_path)} <= {"inner", name, "w.desc"}


@pytest.mark.parametrize("name", HOLDS)
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_files(tmp_path, monkeypatch, name, failure):
    def fail(descriptor):
        raise failure

    ParameterPool({"w": W}).save(tmp_path / name)
    before = tree(tmp_path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(FileAccessError if isinstance(failure, OSError) else KeyboardInterrupt):
        ParameterPool({"w": W + 1, "more": W}).save(tmp_path / name)
    assert tree(tmp_path) == before


@pytest.mark.parametrize("name", HOLDS)
def test_a_loaded_pool_can_be_edited(tmp_path, name):
    ParameterPool({"w": W}).save(tmp_path / name)
    pool = parameters.load(tmp_path / name)
    pool.get_parameter("w")[:] += 1
    assert_same(pool, {"w": W + 1})


def test_numpy_reads_our_archive_and_we_read_its(tmp_path):
    ParameterPool({"a/b": W}).save(tmp_path / "ours.npz")
    with np.load(tmp_path / "ours.npz") as archive:
        assert_same(archive, {"a/b": W})
    np.savez_compressed(tmp_path / "theirs.npz", columns=np.asfortranarray(W), words=[b"a", b"bc"])
    assert_same(parameters.load(tmp_path / "theirs.npz"), {"columns": W, "words": [b"a", b"bc"]})


def test_nothing_is_unpickled(tmp_path):
    np.savez(tmp_path / "objects.npz", w=np.array([{}], object))
    with pytest.raises(OarlockError, match="'w' in .*objects.npz holds object"):
        parameters.load(tmp_path / "objects.npz")
