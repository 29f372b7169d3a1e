import os

import pytest

from tests.topology.functions.pytorch.architectures import ARCHITECTURES, IN_CI
from tests.topology.functions.pytorch.comparing import assert_trains_as_in_torch

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ARCHITECTURES if os.getenv("ALL_ARCHITECTURES") else IN_CI)
def test_three_steps_equal_pytorchs(name):
    model, pool = assert_trains_as_in_torch(*ARCHITECTURES[name])
    assert set(pool) <= set(model.trained(pool).state_dict())
