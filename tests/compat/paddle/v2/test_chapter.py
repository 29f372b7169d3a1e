"""A whole v2 script, as `oarlock run` runs it."""

from pathlib import Path

import pytest

from tests.cli.test_run_script import run


@pytest.mark.slow
def test_a_chapter_trains_and_saves_and_another_process_infers(tmp_path):
    script = str(Path(__file__).with_name("chapter.py"))
    trained = run(tmp_path, script, "train")
    assert (trained.returncode, trained.stderr) == (0, "")
    errors = [float(line.split()[1]) for line in trained.stdout.splitlines()]
    assert len(errors) == 5
    assert errors[-1] < 0.03
    assert run(tmp_path, script, "infer").stdout == "[0 1]\n"
