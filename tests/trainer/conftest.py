from unittest import mock

import pytest

from oarlock.trainer.runtime.executor import Executor


@pytest.fixture(params=["in bursts", "singly"])
def either_step(request):
    """Test models are small, so they would never take the single step that large ones do."""
    with mock.patch.object(Executor, "speculates", request.param == "in bursts"):
        yield
