import sys
import xml.etree.ElementTree as ElementTree
from contextlib import nullcontext

import numpy as np
import pytest

from oarlock import ArgumentError, FileFormatError, MissingExtraError, cli
from oarlock.trainer import Checkpoints, EndIteration, optimizer
from oarlock.trainer.handlers import CSVLog, History, JSONLinesLog, plots
from tests.trainer.handlers.runs import Killed, Witness, raise_at, result, run

HEADER = "event,step,cost\n"


def tables(history):
    return {"batch": history.batches, "pass": history.passes, "test": history.tests}


def test_it_holds_every_figure_and_equals_the_logs(tmp_path):
    logs = [CSVLog(tmp_path / "a"), JSONLinesLog(tmp_path / "b")]
    run([history := History(), witness := Witness(), *logs])
    for kind, table in tables(history).items():
        kept = zip(table["step"], table["cost"], table["classification_error"], strict=True)
        assert list(kept) == [row[1:] for row in witness.rows if row[0] == kind]
    assert history.tests["step"].dtype == np.int64
    for name in "ab":
        np.testing.assert_equal(tables(History.load(tmp_path / name)), tables(history))


def test_it_is_current_inside_a_handler():
    def check(event):
        if isinstance(event, EndIteration):
            seen.append(history.batches["cost"][-1] == event.cost)

    history, seen = History(), []
    run([history, check], 1)
    assert seen == [True] * 5


@pytest.mark.parametrize("max_rows", [4, None])
def test_it_survives_a_kill(max_rows, tmp_path):
    run(unbroken := History(max_rows=max_rows))
    checkpoint = Checkpoints(tmp_path, every=4)
    with pytest.raises(Killed):
        run([History(max_rows=max_rows), raise_at(Killed, EndIteration, 14)], checkpoint=checkpoint)
    run(resumed := History(max_rows=max_rows), checkpoint=checkpoint)
    np.testing.assert_equal(tables(resumed), tables(unbroken))


@pytest.mark.parametrize("max_rows", [2, 3, 7, 8])
def test_a_long_table_is_thinned_evenly_and_keeps_its_ends(max_rows):
    history = History(max_rows=max_rows)
    for step in range(200):
        history(result(step / 2, step))
        steps = history.tests["step"]
        assert min(step + 1, max_rows // 2) <= len(steps) <= max_rows
        assert (steps[0], steps[-1]) == (0, step) and len(set(np.diff(steps[:-1]))) <= 1
        assert list(history.tests["cost"]) == list(steps / 2)


@pytest.mark.parametrize(
    ("content", "is_cut"),
    [
        (HEADER + "test,1,0.5\ntest,2,0.2", True),
        ("\ufeff" + (HEADER + "\ntest,1,0.5\n,,\n").replace("\n", "\r\n"), False),
        ('{"event": "test", "step": 1, "cost": 0.5}\n{"event": "test", "st', True),
        ('\n{"event": "test", "step": 1, "cost": 0.5}', False),
    ],
)
def test_loading_drops_a_line_that_may_be_half_written(content, is_cut, tmp_path):
    (path := tmp_path / "log").write_bytes(content.encode())
    with pytest.warns(UserWarning, match="half written") if is_cut else nullcontext():
        np.testing.assert_equal(History.load(path).tests, {"step": [1], "cost": [0.5]})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("event;step\ntest;1\n", "line 1: the header needs"),
        (HEADER + "test,1,0,5\n", "line 2: there are more cells"),
        (HEADER + "test,1,low\n", "line 2: 'cost' is 'low', no number"),
        (HEADER + "test,1.5,1\n", "line 2: 'step' is '1.5', no whole number"),
        (HEADER + "epoch,1,1\n", "line 2: a row needs"),
        ('{"event": "test", "step": 1}\n[]\n', "line 2: this is not a JSON object"),
        ('{"event": "test", "step": 1, "cost": []}\n', "line 1: 'cost' is \\[\\]"),
    ],
)
def test_loading_refuses_what_is_no_log(content, message, tmp_path):
    (path := tmp_path / "log").write_text(content)
    with pytest.raises(FileFormatError, match=message):
        History.load(path)


def titles(figure):
    return [axes.get_title("left") for axes in figure.axes]


def test_the_plot_draws_the_recorded_numbers(tmp_path):
    rule = optimizer.Momentum(optimizer.StepDecay(0.1, 5, 0.5))
    run(history := History(), rule=rule)
    figure = history.plot()
    assert titles(figure) == ["cost", "classification_error", "learning_rate"]
    assert [text.get_text() for text in figure.legends[0].texts] == ["batches", "train", "test"]
    for line, table in zip(figure.axes[0].lines, tables(history).values(), strict=True):
        np.testing.assert_equal(line.get_data(), (table["step"], table["cost"]))
    alone = history.plot(names="cost", log_scale=True)
    assert titles(alone) == ["cost"] and alone.axes[0].get_yscale() == "log"
    assert alone._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(ArgumentError, match="Did you mean 'cost'"):
        history.plot(names=["costs"])
    with pytest.raises(ArgumentError, match="names no image format"):
        history.plot(tmp_path / "curves.txt")


def test_no_line_leads_back_to_the_start_of_another_trainer():
    run(history := History(), 1)
    run(history, 1)
    figure = history.plot()
    assert titles(figure) == ["cost", "classification_error"]
    steps = figure.axes[0].lines[0].get_xdata()
    np.testing.assert_equal(steps, [1, 2, 3, 4, 5, np.nan, 1, 2, 3, 4, 5])


def test_the_command_compares_logs_and_keeps_names_as_text(tmp_path, monkeypatch, capsys):
    import matplotlib

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")
    name = r"$\nosuch_{$ <b>"
    CSVLog("_a/log.csv")(result(1.0, 1, **{name: 1.0, "b\1": 2.0}))
    JSONLinesLog("$b$")(result(2.0, 1))
    assert cli.main(["plot", "_a", "$b$", "--out", "x.svg", "--only", name, "--only", "b\1"]) == 0
    texts = {each.text for each in ElementTree.parse("x.svg").iter()}
    assert {name, r"b\x01", "_a: test"} <= texts
    assert cli.main(["plot", "$b$"]) == 0
    assert (tmp_path / "$b$.png").read_bytes().startswith(b"\x89PNG")
    assert capsys.readouterr().out == "Wrote x.svg\nWrote $b$.png\n"


@pytest.mark.parametrize(
    ("log", "message"),
    [(".", "has no log.csv"), ("no", "Cannot read"), ("empty", "nothing to plot")],
)
def test_the_command_says_what_is_wrong(log, message, tmp_path, capsys):
    (tmp_path / "empty").touch()
    assert cli.main(["plot", str(tmp_path / log)]) == 1
    assert message in capsys.readouterr().err


def test_a_missing_matplotlib_names_the_extra(monkeypatch):
    (history := History())(result(1.0, 1))
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    plots._figure_class.cache_clear()
    with pytest.raises(MissingExtraError, match="extra 'plot'"):
        history.plot()
