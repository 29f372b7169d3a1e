import copy
from collections import OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest

from oarlock.readers import Batch
from oarlock.readers.transforms.snapshots import snapshot

Pair = namedtuple("Pair", "pixel label")


def in_object_array(buffer):
    holder = np.empty(1, object)
    holder[0] = buffer
    return holder


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a: a,
        lambda a: a[::-1],
        lambda a: np.broadcast_to(a, (2, 2)),
        lambda a: {"pixel": a, "label": 1},
        lambda a: (1, [{"deep": (a,)}]),
        lambda a: Pair(a, 1),
        lambda a: Batch([{"pixel": a}]),
        lambda a: OrderedDict(pixel=a),
        lambda a: defaultdict(list, pixel=a),
        lambda a: np.ma.masked_array(a, [False, True]),
        lambda a: a.view([("x", float), ("y", float)])[0],
        in_object_array,
    ],
)
def test_a_snapshot_keeps_types_and_outlives_an_edit(wrap):
    buffer = np.array([1.0, 2.0])
    sample = wrap(buffer)
    expected, kept = repr(sample), snapshot(sample)
    buffer[:] = 9
    assert repr(sample) != expected
    assert type(kept) is type(sample) and repr(kept) == expected


@pytest.mark.parametrize("sample", [[1, 2], {"a": 1}, bytearray(b"ab"), {1, 2}])
def test_containers_of_plain_values_are_copied(sample):
    expected, kept = copy.copy(sample), snapshot(sample)
    sample.clear()
    assert kept == expected


def test_other_objects_are_shared():
    thing = object()
    assert snapshot({"thing": thing})["thing"] is thing
