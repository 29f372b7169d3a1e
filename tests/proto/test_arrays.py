"""Arrays in repeated fields, against protobuf's own element-by-element conversions."""

import tracemalloc

import numpy as np
import pytest

from oarlock import ArgumentError
from oarlock.proto import arrays
from oarlock.proto.caffe2_pb2 import Argument, TensorProto

EDGES = [sign * 2**power + step for power in range(63) for sign in (1, -1) for step in (-1, 0)]


@pytest.mark.parametrize(
    ("kind", "field", "values"),
    [
        (Argument, "ints", np.int64([*EDGES, 2**63 - 1, -(2**63)])),
        (Argument, "ints", np.arange(70_000, dtype=">u4").reshape(7, -1).T),
        (Argument, "floats", np.float64([0.1, -0.0, 1e300, 1e-50])),
        (TensorProto, "int32_data", np.int32([-1, 0, 2**31 - 1, -(2**31)])),
        (TensorProto, "int32_data", np.array([True, False])),
        (TensorProto, "double_data", np.arange(6.0).reshape(2, 3)[:, ::-2]),
        (TensorProto, "float_data", np.zeros((0, 2))),
    ],
)
def test_a_field_gets_what_extend_would_give_it(kind, field, values):
    plain = [int(each) if isinstance(each, bool) else each for each in values.ravel().tolist()]
    ours, theirs = kind(**{field: [5]}), kind(**{field: [5, *plain]})
    arrays.extend_field(ours, field, values)
    assert ours.SerializeToString() == theirs.SerializeToString()
    assert arrays.read_field(ours, field).tolist() == list(getattr(theirs, field))


@pytest.mark.parametrize(("field", "dtype"), [("floats", "f4"), ("ints", "i8")])
def test_no_python_object_is_made_for_each_element(field, dtype):
    values, message = np.arange(500_000, dtype=dtype), Argument()
    tracemalloc.start()
    arrays.extend_field(message, field, values)
    result = arrays.read_field(message, field)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * values.nbytes
    assert np.array_equal(result, values)


def test_what_no_message_can_hold_is_refused(monkeypatch):
    monkeypatch.setattr(arrays, "MOST_BYTES", 100)
    with pytest.raises(ArgumentError, match="less than 2 GiB"):
        arrays.extend_field(Argument(), "floats", np.zeros(25, "f4"))
