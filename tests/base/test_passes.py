import pytest

from oarlock.base.passes import current_pass, reading_pass


def test_passes_nest_and_are_restored_after_an_error():
    assert current_pass() is None
    with reading_pass(3):
        with pytest.raises(KeyError), reading_pass(0):
            assert current_pass() == 0
            raise KeyError
        assert current_pass() == 3
    assert current_pass() is None
