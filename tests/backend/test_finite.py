"""Checking that arrays are finite."""

import jax
import numpy as np
import pytest

from oarlock.backend.finite import all_finite, tables_finite

SHAPES = [(), (0, 3), (3, 5), (5000,), (1, 5000), (5000, 2), (8, 4, 16, 16)]


@pytest.mark.optimized
def test_one_bad_value_is_found_in_any_array_and_huge_values_are_fine():
    check = jax.jit(all_finite)
    draw = np.random.default_rng(0)
    for at, shape in enumerate([*SHAPES, (70, 70)]):
        for bad in (np.nan, np.inf, -np.inf):
            arrays = [np.full(each, np.finfo("f").max, "f") for each in SHAPES]
            arrays.append(np.full((70, 70), np.finfo("f2").max, "f2"))
            assert check(arrays)
            if 0 not in shape:
                arrays[at].flat[draw.integers(arrays[at].size)] = bad
            assert check(arrays) == (0 in shape)


@pytest.mark.parametrize("height", [1, 2, 3, 5, 8, 9])
def test_a_bad_value_is_found_in_every_row_of_a_table_and_its_state(height):
    check = jax.jit(tables_finite)
    assert check(list(np.ones((2, height, 3), "f")))
    for at in np.ndindex(2, height):
        arrays = np.ones((2, height, 3), "f")
        arrays[at][1] = np.inf
        assert not check(list(arrays)), at
