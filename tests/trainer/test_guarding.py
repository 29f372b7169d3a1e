"""The flags that say which of a step's results are finite."""

import jax
import numpy as np
import pytest

from oarlock.trainer.step.guard import all_finite, finite_flags

SHAPES = [(), (0, 3), (3, 5), (5000,), (1, 5000), (5000, 2), (8, 4, 16, 16)]


@pytest.mark.optimized
def test_one_bad_value_lowers_its_own_flag_alone_and_huge_values_none():
    flags = jax.jit(lambda arrays, state: finite_flags(np.ones(2, "f"), arrays, [state], {}))
    draw = np.random.default_rng(0)
    for at, shape in enumerate([*SHAPES, (70, 70)]):
        for bad in (np.nan, np.inf, -np.inf):
            arrays = [np.full(each, np.finfo("f").max, "f") for each in SHAPES]
            arrays.append(np.full((70, 70), np.finfo("f2").max, "f2"))
            if 0 not in shape:
                arrays[at].flat[draw.integers(arrays[at].size)] = bad
            found = np.flatnonzero(~flags(arrays[:-1], arrays[-1:]))
            assert found.tolist() == ([] if 0 in shape else [1 + at])


@pytest.mark.parametrize("height", [1, 2, 3, 5, 8, 9])
def test_a_bad_value_is_found_in_every_row_of_a_table_and_its_state(height):
    check = jax.jit(all_finite)
    assert check(list(np.ones((2, height, 3), "f")))
    for at in np.ndindex(2, height):
        arrays = np.ones((2, height, 3), "f")
        arrays[at][1] = np.inf
        assert not check(list(arrays)), at
