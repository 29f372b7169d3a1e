"""A run that the first release began goes on, though its script is refused for a new one."""

import shutil
from pathlib import Path

import pytest

from oarlock import ArgumentError
from tests.trainer.checkpoints.doubtful_run import train


@pytest.mark.slow
def test_it_resumes_again_and_again(tmp_path):
    shutil.copytree(Path(__file__).parent / "kept" / "doubtful_6ac999e", tmp_path / "run")
    for passes in (2, 3):
        steps = train(tmp_path / "run", passes)
        assert (steps[0], steps[-1]) == (2 * passes - 2, 2 * passes)
    with pytest.raises(ArgumentError, match="History was called by another handler"):
        train(tmp_path / "new", 1)
