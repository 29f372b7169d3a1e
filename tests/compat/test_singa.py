"""Snapshots, against those that SINGA wrote."""

import gc
import json
import os
import struct
import sys

import numpy as np
import pytest

from oarlock import ArgumentError, FileFormatError, parameters
from oarlock.compat.singa import FeedForwardNet, Snapshot
from tests.parameters.formats.samples import assert_same

W = np.float32([[1, 2, 3], [4, 5, 6]])
DATA = b"\x22\x18" + W.tobytes()


def record(value, name=b"w"):
    return b"sg\1\0" + struct.pack("<Q", len(name)) + name + struct.pack("<Q", len(value)) + value


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "net.v2"


@pytest.mark.parametrize("version", ["v1.0.0", "v1.1.0", "v3.0.0"])
@pytest.mark.parametrize("case", ["tiny", "net", "mixed", "transposed"])
def test_singas_files_read_to_their_values_and_are_described_as_singa_does(
    shared, prefix, version, case
):
    stem = shared(f"reference/singa/{version}") / case
    with np.load(f"{stem}.npz") as arrays:
        listed = json.loads(stem.with_suffix(".json").read_bytes())
        expected = {each["name"]: arrays[each["key"]] for each in listed}
    stamp = expected.pop("SINGA_VERSION", [None])[0]
    snapshot = Snapshot(stem, False)
    assert snapshot.version == stamp
    for found in (snapshot.read(), parameters.load(stem), parameters.load(f"{stem}.desc")):
        assert_same(found, expected)

    number = {"v1.0.0": 1000, "v1.1.0": 1100, "v3.0.0": 3000}[version]
    with Snapshot(prefix, True, version=number) as copy:
        for name, array in expected.items():
            copy.write(name, array)
    assert_same(Snapshot(prefix, False).read(), expected)
    if number < 2000 or stamp:
        assert (
            prefix.with_name("net.v2.desc").read_bytes() == stem.with_suffix(".desc").read_bytes()
        )


def test_strides_are_packed_which_is_the_form_that_every_version_reads(prefix):
    with Snapshot(prefix, True) as snapshot:
        snapshot.write("w", np.asfortranarray(W))
        snapshot.write(7, np.int32(-1))
    matrix = bytes.fromhex("0802 0803 1000 1a020301") + DATA
    scalar = bytes.fromhex("0801 1002 1a0101 320a ffffffffffffffffff01")
    assert prefix.with_name("net.v2.bin").read_bytes() == record(matrix) + record(scalar, b"7")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (record(bytes.fromhex("0802 0803") + DATA) * 2, "two arrays named 'w'"),
        (record(bytes.fromhex("0802 0804") + DATA), "has 6 values"),
        (record(bytes.fromhex("0802 0802") + DATA), "has 6 values"),
        (record(bytes.fromhex("0802 0803 1804 1801") + DATA), "strides"),
        (record(bytes.fromhex("0801 0802 0803 1801") + DATA), "strides"),
        (record(bytes.fromhex("0806 1001") + DATA), "type 1"),
        (record(bytes.fromhex("0806 1009") + DATA), "damaged"),
        (record(bytes.fromhex("0800")), "damaged"),
        (b"sg\2\0" + bytes(8), "no SINGA record at byte 0"),
        (b"sg\1\0" + b"\xff" * 8, "cut short"),
    ],
)
def test_what_singa_would_misread_is_refused(prefix, content, message):
    prefix.with_name("net.v2.bin").write_bytes(content)
    with pytest.raises(FileFormatError, match=message):
        Snapshot(prefix, False)


def test_a_refused_tensor_leaves_the_snapshot_usable(prefix):
    with Snapshot(prefix, True) as snapshot:
        snapshot.write("w", W)
        for name, array in [("w", W), ("", W), ("none", W[:0]), ("wide", np.int64(W))]:
            with pytest.raises(ArgumentError, match=repr(name)):
                snapshot.write(name, array)
        with pytest.raises(ArgumentError, match="opened for writing"):
            snapshot.read()
    with pytest.raises(ArgumentError, match="is closed"):
        snapshot.write("late", W)
    reading = Snapshot(prefix, False)
    reading.read()["w"][:] = 0
    assert_same(reading.read(), {"w": W})


def test_dropping_the_object_finishes_the_files_unless_there_was_an_error(prefix, monkeypatch):
    Snapshot(prefix, True).write("w", W)
    with pytest.raises(ZeroDivisionError), Snapshot(prefix, True) as snapshot:
        snapshot.write("other", W)
        snapshot.write("never", 1 / 0)
    snapshot = Snapshot(prefix, True)
    monkeypatch.setattr(sys, "last_value", KeyboardInterrupt(), raising=False)
    with pytest.warns(UserWarning, match="was not written"):
        del snapshot
    assert_same(Snapshot(prefix, False).read(), {"w": W})
    assert {each.name for each in prefix.parent.iterdir()} == {"net.v2.bin", "net.v2.desc"}


def test_a_tensor_beyond_the_buffer_is_written_with_advice(prefix):
    large = np.ones(2**18, np.float32)
    with Snapshot(prefix, True, 1) as snapshot, pytest.warns(UserWarning, match="buffer_size=2 "):
        snapshot.write("large", large)
    assert_same(Snapshot(f"{prefix}.bin", False, 1).read(), {"large": large})


def test_an_empty_and_a_missing_snapshot(prefix):
    with pytest.raises(FileNotFoundError, match="no .bin or .model"):
        Snapshot(prefix, False)
    Snapshot(prefix, True).close()
    assert Snapshot(prefix, False).read() == {}


@pytest.mark.parametrize(
    "mistake",
    [
        lambda snapshot: snapshot.read(),
        lambda snapshot: snapshot.write("ragged", [[1], [1, 2]]),
        lambda snapshot: snapshot.write(b"\xff", W),
    ],
)
def test_after_any_mistake_dropping_the_object_keeps_the_earlier_snapshot(prefix, mistake):
    Snapshot(prefix, True).write("w", W)
    snapshot = Snapshot(prefix, True)
    with pytest.raises(ArgumentError):
        mistake(snapshot)
    with pytest.warns(UserWarning, match="was not written"):
        del snapshot
        gc.collect()
    assert_same(Snapshot(prefix, False).read(), {"w": W})


def test_reading_what_is_not_closed_yet_says_so(prefix):
    with Snapshot(prefix, True) as snapshot:
        snapshot.write("w", W)
        with pytest.raises(FileNotFoundError, match="still open for writing"):
            Snapshot(prefix, False)
    with Snapshot(prefix, True), pytest.warns(UserWarning, match="earlier snapshot"):
        assert_same(Snapshot(prefix, False).read(), {"w": W})


def test_a_prefix_that_two_versions_and_a_folder_share(prefix):
    prefix.mkdir()
    parameters.ParameterPool({"w": W}).save(f"{prefix}.bin")
    os.utime(f"{prefix}.bin", (0, 0))
    parameters.ParameterPool({"w": -W, "more": W}).save(f"{prefix}.model")
    with pytest.warns(UserWarning, match="net.v2.model is newer"):
        assert_same(parameters.load(prefix), {"w": W})
    assert_same(Snapshot(f"{prefix}.model", False).read(), {"w": -W, "more": W})


def test_all_of_singas_names(tmp_path):
    pool = parameters.ParameterPool({"w": np.float32([1, 2]), "b": np.float32([3])})
    net = FeedForwardNet(pool)
    net.save(f=tmp_path / "model", buffer_size=20)
    assert list(Snapshot(f=tmp_path / "model", mode=False).read()) == ["w", "b"]
    assert [spec.name for spec in net.param_specs()] == ["w", "b"]
    net.param_values()[0][...] = 0
    with Snapshot(prefix=tmp_path / "part", mode=Snapshot.kWrite, max_param_size=1) as snapshot:
        snapshot.Write(key="w", param=np.float32([5, 6]))
    ((name, values),) = Snapshot(tmp_path / "part", Snapshot.kRead).Read()
    assert (name, values.tolist()) == ("w", [5, 6])
    with pytest.raises(ValueError, match="has no 'b'"):
        net.load(tmp_path / "part")
    assert not pool["w"].any()
    net.load(tmp_path / "model", 20)
    assert pool["w"].tolist() == [1, 2]
