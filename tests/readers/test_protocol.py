import subprocess
import sys

import numpy as np
import pytest

from oarlock.base.errors import ArgumentError
from oarlock.readers.protocol import as_reader, reading


def test_checking_a_reader_does_not_call_it():
    def reader(optional=1):
        raise AssertionError

    assert as_reader(reader) is reader


def test_a_collection_is_read_again_and_again():
    reader = as_reader([1, 2])
    assert list(reader()) == list(reader()) == [1, 2]


@pytest.mark.parametrize(
    ("reader", "message"),
    [
        ((n for n in range(3)), "generator object, which can be read only once"),
        (iter([1]), "can be read only once"),
        (lambda path: [], "must take no arguments"),
        ("data.txt", "must be a function"),
        ({"pixel": [1]}, "must be a function"),
        (None, "must be a function"),
    ],
)
def test_what_is_no_reader_is_refused_by_name(reader, message):
    with pytest.raises(ArgumentError, match=f"test_data_reader .*{message}"):
        as_reader(reader, "test_data_reader")


@pytest.mark.parametrize("result", [None, {"label": 1}, "text"])
def test_return_in_place_of_yield_is_explained(result):
    with pytest.raises(ArgumentError, match="should `yield`"), reading(lambda: result):
        pass


def test_leaving_the_block_closes_the_generator():
    with reading(lambda: (n for n in range(3))) as samples:
        assert next(samples) == 0
    assert list(samples) == []


def test_readers_do_not_import_jax():
    program = (
        "import sys; from oarlock import readers; next(readers.datasets.digits()());"
        "assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_a_dict_of_whole_arrays_is_refused_with_the_way_out():
    with pytest.raises(ArgumentError, match=r"use readers\.np_array"):
        as_reader({"x": np.zeros((4, 2)), "y": np.zeros(4)})
