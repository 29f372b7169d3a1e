"""Each of the twelve data types takes the sample that the manual shows for it."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest

from oarlock import topology
from oarlock.topology import data_type, layer, parse_network

PAGE = (Path(__file__).parents[2] / "docs" / "sequences.md").read_text(encoding="utf-8")
SHOWN = dict(re.findall(r"^\| `(\w+)\(n\)` \| `(.+?)`", PAGE, re.MULTILINE))


def as_vector(item, type):
    if type == data_type.DENSE:
        return item
    if type == data_type.SPARSE_FLOAT:
        return [dict(item).get(at, 0) for at in range(3)]
    return [at in np.atleast_1d(item) for at in range(3)]


def assert_same(found, sample, type, depth):
    if depth == 0:
        np.testing.assert_array_equal(found, as_vector(sample, type))
        return
    for part, given in zip(found, sample, strict=True):
        assert_same(part, given, type, depth - 1)


@pytest.mark.parametrize("name", sorted(set(data_type.__all__) - {"InputType", "array"}))
def test_the_sample_arrives_whole(name):
    kind, sample = getattr(data_type, name)(3), ast.literal_eval(SHOWN[name])
    x = layer.data("x", kind)
    if kind.type == data_type.INTEGER:
        out = layer.embedding(x, 3, name="out")
    else:
        out = layer.fc(x, 3, name="out", bias_attr=False)
    model = topology.compile(parse_network(out))
    found = model.forward({"_out.w0": np.eye(3)}, model.pack({"x": [sample]}))["out"]
    assert_same(found.unpack() if kind.seq_type else found, [sample], kind.type, kind.seq_type + 1)
