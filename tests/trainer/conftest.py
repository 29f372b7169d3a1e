import pytest


@pytest.fixture(params=["in bursts", "singly"])
def either_step(request, monkeypatch):
    """Test models are small, so they would never take the single step that large ones do."""
    if request.param == "singly":
        monkeypatch.setattr(
            "oarlock.trainer.runtime.executor.runs_in_bursts", lambda graph, fed: False
        )
