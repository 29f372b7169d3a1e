"""Samples become the same batches with the library as without, in whatever form they come."""

import sys

import numpy as np
import pyarrow as pa
import pytest

from oarlock import DataError
from oarlock.backend.native import library
from oarlock.topology import data_type, from_function
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer.data.feeder import Feeder

INPUTS = {
    "ids": data_type.integer_value_sequence(2**31 - 1),
    "x": data_type.dense_vector(6),
    "pixels": data_type.array((2, 3), "uint8"),
    "weight": data_type.array(()),
    "frames": data_type.array((None, 2)),
    "label": data_type.integer_value(300),
}
GRAPH = Graph(from_function(lambda w, batch: batch["x"] @ w, np.ones(6, "f"), INPUTS))

pytestmark = pytest.mark.parametrize("kernels", [*library.available(), library.PLAIN])


def batches(samples, size, kernels):
    with library.using(kernels):
        return list(Feeder(GRAPH, INPUTS, size, None).batches(samples, "the data"))


def plain_sample(random):
    return {
        "ids": random.integers(2 ** random.integers(1, 31), size=random.integers(5)).tolist(),
        "x": random.standard_normal(6, np.float32),
        "pixels": random.integers(256, size=(2, 3), dtype=np.uint8),
        "weight": np.array(random.random(), np.float32),
        "frames": random.standard_normal((random.integers(1, 4), 2), np.float32),
        "label": int(random.integers(300)),
    }


OTHER_FORMS = {
    "ids": [
        tuple,
        lambda it: np.array(it, np.int32),
        lambda it: [*it[:1], *map(np.uint32, it[1:])],
    ],
    "x": [np.float64, list, lambda it: it.astype(">f4"), lambda it: np.repeat(it, 2)[::2]],
    "pixels": [np.asfortranarray, np.int64, np.ndarray.tolist, lambda it: it[None]],
    "weight": [float, np.float32, np.float64],
    "frames": [np.ndarray.tolist, np.float64],
    "label": [np.int64, np.uint16, float, lambda it: np.array([it]), pa.scalar],
}


def in_some_form(sample, random):
    changed = {
        name: random.choice(OTHER_FORMS[name])(it) if random.random() < 0.3 else it
        for name, it in sample.items()
    }
    values = tuple(changed.values())
    return [changed, values, changed | {"note": "a"}, list(values)][random.integers(31) // 10]


@pytest.mark.parametrize("seed", range(4))
def test_each_value_arrives_in_its_place(kernels, seed):
    random = np.random.default_rng(seed)
    samples = [plain_sample(random) for _ in range(150)]
    found = batches([in_some_form(each, random) for each in samples], 3 + 2 * seed, kernels)
    for at, name in enumerate(INPUTS):
        columns = [each.arrays[at] for each in found]
        rows = [row for it in columns for row in (it.unpack() if hasattr(it, "unpack") else it)]
        for row, sample in zip(rows, samples, strict=True):
            np.testing.assert_array_equal(row, sample[name])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("ids", [1, each]) for each in (-1, 2**31 - 1, 2**70, 0.5, "a")),
        *(("label", each) for each in (-1, 300, 2**32, 2**70, None)),
        ("label", pa.scalar(None, pa.int64())),
        ("label", np.ma.array(3, mask=True)),
        ("label", np.timedelta64(3, "s")),
        ("x", np.ones(5, "f")),
        ("pixels", np.ones((3, 2), np.uint8)),
        ("pixels", np.full((2, 3), -1, np.int8)),
        ("weight", np.array("2020", "datetime64[Y]")),
    ],
)
def test_a_wrong_value_is_refused_with_its_place(kernels, name, value):
    samples = [plain_sample(np.random.default_rng(at)) for at in range(8)]
    samples[6][name] = value
    with pytest.raises(DataError, match=f"field '{name}' of sample 6 "):
        batches(samples, 4, kernels)


def test_a_readers_own_error_passes_through(kernels):
    def reader():
        yield plain_sample(np.random.default_rng(0))
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught:
        batches(reader(), 4, kernels)
    assert caught.traceback[-1].name == "reader"


def test_no_reference_is_kept_or_lost(kernels):
    plain = plain_sample(np.random.default_rng(0))
    other = plain | {"x": np.float64(plain["x"]), "label": 299.0}
    as_list = list(plain.values())
    watched = [plain, other, as_list, plain["ids"], plain["x"], other["x"], other["label"]]
    before = list(map(sys.getrefcount, watched))
    assert len(batches([plain, other, as_list] * 40, 4, kernels)) == 30
    assert list(map(sys.getrefcount, watched)) == before


@pytest.mark.parametrize("size", [4, 30000])
def test_xla_can_read_a_batchs_arrays_where_they_lie(kernels, size):
    (batch,) = batches([plain_sample(np.random.default_rng(0))] * 3, size, kernels)
    assert [each.ctypes.data % 64 for each in batch.arrays[1:4]] == [0, 0, 0]
