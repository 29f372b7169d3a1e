"""The pool as a mapping, and get_parameter."""

import copy

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from oarlock import ArgumentError
from oarlock.parameters import IParameterPool, ParameterFlag, ParameterPool
from oarlock.parameters.pool import store_of

W = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(params=["host", "device", "lent"])
def pool(request):
    """A pool in each of the states that its arrays can be in."""
    pool = ParameterPool({"w": W, "b": np.zeros((1, 3), np.float32)})
    if request.param == "device":
        store_of(pool).get(["w", "b"])
    if request.param == "lent":
        for name in pool:
            pool.get_parameter(name)
    return pool


def test_a_pool_is_a_mapping_in_order(pool):
    assert isinstance(pool, IParameterPool)
    assert list(pool) == pool.get_names() == ["w", "b"]
    assert (len(pool), "w" in pool, "x" in pool, pool.get("x")) == (2, True, False, None)
    assert_array_equal(dict(pool)["w"], W, strict=True)
    assert repr(pool) == "<ParameterPool 'w': (2, 3), 'b': (1, 3)>"
    assert pool in {pool}
    assert pool != ParameterPool(pool)


def test_an_unknown_name_is_a_key_error_that_lists_the_names(pool):
    for use in (pool.__getitem__, pool.get_parameter, lambda name: pool.__setitem__(name, W)):
        with pytest.raises(KeyError, match="no parameter 'x'. Choose from 'w', 'b'") as caught:
            use("x")
        assert isinstance(caught.value, ArgumentError)


def test_reading_and_writing_copy(pool):
    pool["w"][:] = -1
    assert_array_equal(pool["w"], W)
    pool["w"] = given = W + 1
    given[:] = -1
    assert_array_equal(pool["w"], W + 1)


def test_a_new_pool_copies_its_arrays():
    pool = ParameterPool({"w": (given := W.copy())})
    given[:] = -1
    store_of(pool).donate(["w"])
    assert given.flags.writeable
    assert_array_equal(pool["w"], W)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, ParameterPool])
def test_a_copy_of_a_pool_is_its_own(pool, duplicate):
    other = duplicate(pool)
    pool.get_parameter("w")[:] = -1
    other.get_parameter("b")[:] = -1
    assert_array_equal(other["w"], W)
    assert not pool["b"].any()


@pytest.mark.parametrize("given", [[1, 2, 3], np.float64([[1, 2, 3]]), jnp.arange(1, 4)])
def test_a_write_keeps_the_shape_and_the_type(pool, given):
    pool["b"] = given
    assert_array_equal(pool["b"], np.float32([[1, 2, 3]]), strict=True)


@pytest.mark.parametrize("given", [W.T, W.ravel(), W[0], 0, W * 1j, "text", None, [[1], [1, 2]]])
def test_a_write_that_does_not_fit_is_refused_and_changes_nothing(pool, given):
    with pytest.raises(
        ArgumentError, match=r"'w' (has shape \(2, 3\)|needs an array of|.* is complex)"
    ):
        pool["w"] = given
    assert_array_equal(pool["w"], W)


def test_an_integer_parameter_never_truncates_a_write():
    pool = ParameterPool({"n": np.int8([1, 2])})
    pool["n"] = [3.0, 4.0]
    for given in ([0.5, 1], [300, 1], [np.nan, 1]):
        with pytest.raises(ArgumentError, match="'n' is int8"):
            pool["n"] = given
    assert_array_equal(pool["n"], np.int8([3, 4]), strict=True)


def test_a_read_only_array_is_a_locked_snapshot(pool):
    snapshot = pool.get_parameter("w", ParameterFlag.READ_ONLY)
    with pytest.raises(ValueError, match="read-only"):
        snapshot += 1
    pool["w"] = W + 1
    assert_array_equal(snapshot, W)


@pytest.mark.parametrize("flag", [ParameterFlag.WRITE_ONLY, ParameterFlag.READ_WRITE])
def test_all_who_edit_a_parameter_see_one_array(pool, flag):
    first, second = pool.get_parameter("w", flag), pool.get_parameter("w", flag)
    first += 1
    second *= 2
    assert_array_equal(pool["w"], 2 * (W + 1))
    pool["w"] = W
    assert_array_equal(first, W)


@pytest.mark.parametrize("flag", [0, 4, "r", None])
def test_an_unknown_flag_is_refused(flag):
    with pytest.raises(ArgumentError, match="must be a ParameterFlag"):
        ParameterPool({"w": W}).get_parameter("w", flag)


@pytest.mark.parametrize("given", [[W], {0: W}, None])
def test_a_pool_is_made_from_names_and_arrays(given):
    with pytest.raises(ArgumentError, match="dict of names and arrays"):
        ParameterPool(given)
