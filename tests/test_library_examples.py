"""The examples that use other libraries run, and do what they say."""

import re
import runpy
from pathlib import Path

import pytest

from oarlock.trainer import handlers

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("example", "libraries"),
    [
        ("linen_and_equinox.py", ["Linen", "Equinox"]),
        ("other_loaders.py", ["torch", "Grain", "Hugging Face"]),
    ],
)
def test_each_library_learns_the_digits(example, libraries, capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if "torch" in libraries:
        for name in ("datasets", "grain", "torch"):
            pytest.importorskip(name)
    runpy.run_path(str(EXAMPLES / example))
    found = dict(re.findall(r"(.+): test accuracy ([\d.]+)%", capsys.readouterr().out))
    assert list(found) == libraries
    assert min(map(float, found.values())) > 90


def test_the_dashboards_are_written(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "dashboards.py"))
    tests = handlers.History.load("dashboards/log.jsonl").tests
    assert list(tests["step"]) == list(range(20, 181, 20))
    points = EventAccumulator("dashboards/board").Reload().Scalars("test/cost")
    assert [point.value for point in points] == pytest.approx(list(tests["cost"]))
    assert Path("dashboards/log.png").read_bytes().startswith(b"\x89PNG")
    assert "650 parameters" in Path("dashboards/model.dot").read_text(encoding="utf-8")
