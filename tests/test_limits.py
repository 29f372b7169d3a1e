"""What is too large, or claims to be, is refused before memory is spent on it."""

import gzip
import json
import struct
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

from oarlock import ConfigError, FileFormatError, parameters, readers, topology
from oarlock.base import memory
from oarlock.proto import ModelConfig
from oarlock.topology import data_type, layer, parse_network

MIB = 2**20


@contextmanager
def refused(kind, message, most=8 * MIB):
    tracemalloc.start()
    try:
        with pytest.raises(kind, match=message):
            yield
        assert tracemalloc.get_traced_memory()[1] < most
    finally:
        tracemalloc.stop()


@pytest.fixture
def small_machine(monkeypatch):
    monkeypatch.setattr(memory, "_bounds", lambda: [(20 * MIB, "this machine")])


def model(*sizes):
    config = ModelConfig()
    for n, size in enumerate(sizes):
        config.parameters.add(name=f"p{n}", size=size)
    return config


def test_a_model_too_large_for_any_machine():
    wide = layer.fc(layer.data("x", data_type.dense_vector(10**8)), 10**8, name="wide")
    with refused(ConfigError, r"needs .* GiB .* '_wide.w0', of shape \(100000000, 100000000\)"):
        parameters.create(parse_network(wide))


def test_parameters_that_fit_alone_but_not_together(small_machine):
    with refused(ConfigError, "6,291,456 weights", most=MIB):
        parameters.create(model(*[MIB] * 6))


def test_creating_takes_no_more_than_was_checked():
    tracemalloc.start()
    try:
        parameters.create(model(*[MIB // 4] * 8))
        assert tracemalloc.get_traced_memory()[1] < 9.5 * MIB
    finally:
        tracemalloc.stop()


def test_a_parameter_with_too_many_axes():
    config = model(1)
    config.parameters[0].dims.extend([1] * 100)
    with refused(ConfigError, "100 dims"):
        parameters.create(config)


def safetensors(header, length=None):
    text = json.dumps(header).encode()
    return struct.pack("<Q", length or len(text)) + text + bytes(4)


def tensor(count, end):
    return {"w": {"dtype": "F32", "shape": [count], "data_offsets": [0, end]}}


@pytest.mark.parametrize(
    "content",
    [
        safetensors(tensor(1, 4), length=2**60),
        safetensors(tensor(1, 4), length=90_000_000),
        safetensors(tensor(2**38, 2**40)),
        safetensors(tensor(2**38, 4)),
        safetensors(tensor(2**62 + 1, 4)),
        safetensors({**tensor(1, 4), "__metadata__": {"oarlock.order": "[" * 100_000}}),
    ],
    ids=["header", "shorter header", "offsets", "shape", "overflow", "nested names"],
)
def test_weights_that_claim_more_than_they_hold(tmp_path, content):
    (tmp_path / "weights").write_bytes(content)
    with refused(FileFormatError, "weights (is not a whole|has a damaged)"):
        parameters.load(tmp_path / "weights")


def test_weights_too_large_to_load(tmp_path, small_machine):
    parameters.ParameterPool({"w": np.zeros(3 * MIB, np.float32)}).save(tmp_path / "w.safetensors")
    with refused(FileFormatError, "w.safetensors needs 24 MiB"):
        parameters.load(tmp_path / "w.safetensors")


@pytest.mark.parametrize(
    ("claimed", "message"),
    [(10, "more than 10 bytes"), (17 * MIB, "holds 16,777,216 bytes"), (30 * MIB, "needs 30 MiB")],
)
def test_a_gzip_bomb(tmp_path, small_machine, claimed, message):
    content = struct.pack(">2xBBI", 8, 1, claimed) + bytes(16 * MIB)
    (tmp_path / "data").write_bytes(gzip.compress(content, 1))
    with refused(FileFormatError, message):
        next(readers.idx(tmp_path / "data")())


def test_a_gzip_file_of_several_members_is_no_bomb(tmp_path):
    parts = [struct.pack(">2xBBI", 8, 1, 3) + b"\1", b"\2\3"]
    (tmp_path / "data").write_bytes(b"".join(map(gzip.compress, parts)))
    assert list(readers.idx(tmp_path / "data")()) == [1, 2, 3]


@pytest.mark.parametrize(
    "content",
    [b"layers {\n" * 100_000, b"layers { inputs <" * 50_000, b"\x13" * 1_000_000],
    ids=["text", "one line", "binary"],
)
def test_a_config_nested_without_end(tmp_path, content):
    (tmp_path / "config").write_bytes(content)
    with refused(FileFormatError, "config", most=32 * MIB):
        topology.load(tmp_path / "config")


def test_a_config_larger_than_any_message(tmp_path):
    with (tmp_path / "config").open("wb") as file:
        file.truncate(2**31)
    with refused(FileFormatError, "more than 2,147,483,647 bytes"):
        topology.load(tmp_path / "config")
