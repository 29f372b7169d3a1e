import numpy as np
import pytest

from oarlock import ArgumentError, readers

X, Y = np.arange(6.0).reshape(3, 2), [7, 8, 9]


def test_rows_tuples_and_dicts():
    np.testing.assert_equal(list(readers.np_array(X)()), [[0, 1], [2, 3], [4, 5]])
    pair, named = list(readers.np_array(X, Y)())[2], list(readers.np_array(x=X, y=Y)())[2]
    assert type(pair) is tuple
    np.testing.assert_equal(pair, ([4, 5], 9))
    np.testing.assert_equal(named, {"x": [4, 5], "y": 9})


def test_editing_a_row_leaves_the_array_alone():
    ones = np.ones((2, 2))
    for row in readers.np_array(ones)():
        row *= 2
    assert (ones == 1).all()


def test_a_memory_map_gives_plain_rows(tmp_path):
    np.save(tmp_path / "x.npy", X)
    rows = list(readers.np_array(np.load(tmp_path / "x.npy", mmap_mode="r"))())
    assert type(rows[0]) is np.ndarray
    np.testing.assert_array_equal(rows, X)


@pytest.mark.parametrize(
    ("arrays", "fields", "message"),
    [
        ((), {}, "got none"),
        ((X,), {"y": Y}, "got both"),
        ((X, Y[:2]), {}, "Array 2 of np_array has 2 rows, but array 1 has 3"),
        ((), {"x": X, "y": Y[:2]}, "Array 'y' of np_array has 2 rows, but array 'x' has 3"),
        ((3,), {}, "one row per sample"),
        (([[1], [2, 3]],), {}, "rows of one shape"),
        (({"x": X},), {}, r"np_array\(\*\*arrays\)"),
    ],
)
def test_bad_arrays_are_refused(arrays, fields, message):
    with pytest.raises(ArgumentError, match=message):
        readers.np_array(*arrays, **fields)
