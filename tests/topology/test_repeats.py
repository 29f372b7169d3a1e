import jax
import numpy as np
import pytest

from oarlock.backend.cpu.repeats import by_hashing, by_sorting


@pytest.mark.parametrize("find", [by_hashing, by_sorting])
@pytest.mark.parametrize("count", [1, 300])
def test_each_id_finds_its_first_place(find, count):
    random, find = np.random.default_rng(0), jax.jit(find)
    for spread, step in [(1, 1), (5, 1), (200, 1), (2**31 - 1, 1), (2**7, 2**24)]:
        ids = (random.integers(-1, spread, count) * step).astype(np.int32)
        assert find(ids).tolist() == [ids.tolist().index(each) for each in ids]
