"""Each kernel against the plain operation in float64, for every instruction set that runs here."""

import os

import pytest

from oarlock.backend.native import library
from tests.backend.native import references

pytestmark = pytest.mark.skipif(not any(library.available()), reason="no kernels are built")

SEEDS = range(int(os.environ.get("KERNEL_SEEDS", "4")))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", references.FAMILIES)
def test_values_and_gradients_equal_the_plain_ones(family, seed):
    references.check(family, seed)
