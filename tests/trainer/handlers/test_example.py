import re
import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_example_stops_early_and_draws_its_curves(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["training_curves.py", str(tmp_path / "curves.png")])
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "training_curves.py"))
    best, last, error = map(float, re.findall(r"[\d.]+", capsys.readouterr().out))
    assert last == best + 6 * 45 and error < 5
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
