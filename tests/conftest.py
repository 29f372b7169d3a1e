from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture
def shared():
    """Find a file of the real systems' corpus beside the checkout, or skip the test."""

    def find(relative):
        if not (SHARED / relative).exists():
            pytest.skip(f"../shared/{relative} is absent")
        return SHARED / relative

    return find
