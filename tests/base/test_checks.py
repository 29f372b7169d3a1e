import numpy as np
import pytest

from oarlock.base.checks import describe, number, one_of, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.topology import data_type, layer


def test_descriptions_stay_short():
    assert describe(np.zeros((2, 3))) == "an array of shape (2, 3)"
    assert len(describe(list(range(10_000)))) < 50
    assert len(describe("x" * 10_000)) < 50


def test_a_numpy_integer_becomes_an_int():
    assert type(whole_number("size", np.int64(3))) is int
    assert whole_number("size", 0, least=0, most=0) == 0


@pytest.mark.parametrize("value", [0, -1, 2.0, True, "3", None])
def test_whole_number_refuses_by_name(value):
    with pytest.raises(ArgumentError, match="size must be a whole number of at least 1, got"):
        whole_number("size", value)


def test_whole_number_names_both_bounds():
    with pytest.raises(ArgumentError, match="from 1 to 4, got 5"):
        whole_number("size", 5, most=4)


@pytest.mark.parametrize("value", [2, 2.0, np.float32(2), np.array(2.0)])
def test_number_takes_any_real_scalar(value):
    result = number("rate", value)
    assert type(result) is float and result == 2


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, True, "1", None, np.ones(2), 1j])
def test_number_refuses_the_rest(value):
    with pytest.raises(ArgumentError, match="rate must be a finite number"):
        number("rate", value)


def test_number_tells_open_bounds_from_closed_ones():
    assert number("rate", 0, least=0, below=1) == 0
    assert number("rate", 1, above=0, most=1) == 1
    with pytest.raises(ArgumentError, match="at least 0 and below 1, got 1"):
        number("rate", 1, least=0, below=1)
    with pytest.raises(ArgumentError, match="above 0, got 0"):
        number("rate", 0, above=0)


def test_one_of_suggests_the_nearest():
    assert one_of("act", "relu", ["relu", "tanh"]) == "relu"
    with pytest.raises(ArgumentError, match="act cannot be 'reluu'. Did you mean 'relu'"):
        one_of("act", "reluu", ["relu", "tanh"])
    with pytest.raises(ArgumentError, match="Choose from 'relu', 'tanh'"):
        one_of("act", [], {"relu": 1, "tanh": 2})


def test_a_shape_alone_does_not_make_a_layer_an_array():
    assert "array" not in describe(layer.data("x", data_type.dense_vector(3)))
