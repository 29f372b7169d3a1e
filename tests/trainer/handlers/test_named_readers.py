import io
import os
import signal

import numpy as np
import pytest

from oarlock import ArgumentError, parameters
from oarlock.trainer import EndPass, SGDTrainer, StopTraining, TestResult, optimizer
from oarlock.trainer.handlers import (
    CSVLog,
    EarlyStopping,
    EvaluateEvery,
    History,
    JSONLinesLog,
    ProgressBar,
    ReduceOnPlateau,
    SaveBest,
    TensorBoard,
)
from oarlock.trainer.handlers.plots import plot_curves
from tests.trainer.handlers.runs import SAMPLES, run
from tests.trainer.handlers.test_tensorboard import scalars
from tests.trainer.models import assert_identical, classifier

# Training makes the first better at every pass, and the second worse.
SHIFTED = [{**each, "label": (each["label"] + 1) % 3} for each in SAMPLES[:12]]
NAMED = {"dev": SAMPLES, "shifted": SHIFTED}


def results_of(events):
    return [(it.name, it.step, it.cost) for it in events if isinstance(it, TestResult)]


def alone(reader):
    run((events := []).append, test=reader)
    return [(step, cost) for _, step, cost in results_of(events)]


def test_each_reader_gets_the_results_that_it_would_get_alone():
    run((events := []).append, test=NAMED)
    assert [name for name, _, _ in results_of(events)] == ["dev", "shifted"] * 3
    for name, reader in NAMED.items():
        assert [each[1:] for each in results_of(events) if each[0] == name] == alone(reader)
    assert repr(events[-3]).endswith("pass_id=2, step=15, name='shifted')")
    assert repr(TestResult(1.0, {}, 2)).endswith("num_samples=2, pass_id=None, step=None)")


def test_handlers_watch_the_first_reader_unless_told_another(tmp_path):
    first = SaveBest(tmp_path / "a.safetensors")
    told = SaveBest(tmp_path / "b.safetensors", reader="shifted")
    run([EvaluateEvery(5, "shifted"), first, told], test=NAMED)
    assert (first.best_step, first.best) == alone(SAMPLES)[-1]
    assert (told.best_step, told.best) == alone(SHIFTED)[0]
    assert_identical(parameters.load(tmp_path / "b.safetensors"), run(None, 1))

    for reader, lowered in [(None, False), ("shifted", True)]:
        rule = optimizer.Momentum(0.1)
        run(ReduceOnPlateau(rule, patience=1, reader=reader), rule=rule, test=NAMED)
        assert (rule.learning_rate < 0.1) == lowered


def test_an_early_stop_leaves_no_reader_untested():
    events, turned = [], {"shifted": SHIFTED, "dev": SAMPLES}
    run([EarlyStopping(patience=1), events.append], 9, test=turned)
    assert [each[:2] for each in results_of(events)][-2:] == [("shifted", 10), ("dev", 10)]
    assert isinstance(events[-2], EndPass)


def test_tests_between_batches_know_the_names():
    def by_hand(event):
        if isinstance(event, EndPass):
            found.extend(event.test(each).name for each in (None, "shifted", SHIFTED, SAMPLES[:2]))

    found, events = [], []
    run([EvaluateEvery(4), by_hand, events.append], 1, test=NAMED)
    assert found == ["dev", "shifted", "shifted", None]
    assert [each[:2] for each in results_of(events)] == [(n, s) for s in (4, 5) for n in NAMED]


@pytest.mark.slow
def test_records_keep_the_readers_apart(tmp_path):
    history, shown = History(), io.StringIO()
    logs = [CSVLog(tmp_path / "log.csv"), JSONLinesLog(tmp_path / "log.jsonl")]
    early = EvaluateEvery(100, "shifted")
    run([history, *logs, TensorBoard(tmp_path), ProgressBar(file=shown), early], test=NAMED)
    loaded = [History.load(tmp_path / name) for name in ("log.csv", "log.jsonl")]
    for name, reader in NAMED.items():
        expected = alone(reader)
        for each in (history, *loaded):
            table = each.tests_by_name[name]
            assert list(zip(table["step"], table["cost"], strict=True)) == expected
            np.testing.assert_equal(each.tests, each.tests_by_name["dev"])
        assert scalars(tmp_path)[f"test/{name}/cost"] == [(s, np.float32(c)) for s, c in expected]
        assert f"| test {name}: cost {expected[-1][1]:.4g}" in shown.getvalue()

    for runs, before in [({"": history}, ""), ({"a": history, "b": loaded[0]}, "b: ")]:
        figure = plot_curves(runs, None, "cost", False)
        legend = [each.get_text() for each in figure.legends[0].get_texts()]
        assert legend[-2:] == [f"{before}test dev", f"{before}test shifted"]
        dev, shifted = figure.axes[0].lines[-2:]
        assert list(shifted.get_ydata()) == [cost for _, cost in alone(SHIFTED)]
        assert len({(it.get_color(), it.get_linestyle()) for it in (dev, shifted)}) == 2


def test_the_first_reader_of_a_log_is_not_the_first_to_be_tested(tmp_path):
    history = History()
    run([EvaluateEvery(2, "shifted"), history, CSVLog(tmp_path / "log.csv")], 1, test=NAMED)
    for each in (history, History.load(tmp_path / "log.csv")):
        assert list(each.tests["num_samples"]) == [len(SAMPLES)]


@pytest.mark.parametrize("how", ["handler", "signal"])
def test_resumes_between_tests_repeat_and_drop_nothing(how, tmp_path):
    """Each start gets one test further. The readers and a handler draw from one generator."""

    def script(folder, stops):
        def reader(name):
            def samples():
                noise = np.random.normal(0, 0.1, 5)
                if stops and how == "signal" and len(results_of(events)) > before:
                    os.kill(os.getpid(), signal.SIGINT)
                yield from ({**each, "x": each["x"] + noise} for each in SAMPLES[: len(name)])

            return samples

        def handler(event):
            if isinstance(event, TestResult | EndPass):
                events.append(event)
                event.parameters["_out.wbias"] += np.random.normal(0, 0.1, 3)
            if stops and how == "handler" and isinstance(event, TestResult):
                raise StopTraining

        np.random.seed(0)
        before, history = len(results_of(events)), History()
        tests = {name: reader(name) for name in ("a", "bb", "ccc")}
        chosen = [handler, history, CSVLog(folder / "log.csv")]
        pool = run(chosen, 2, test=tests, checkpoint=folder)
        return pool, history.tests_by_name, (folder / "log.csv").read_text()

    events = []
    expected, sent = script(tmp_path / "unbroken", False), list(map(repr, events))
    events = []
    previous = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        for count in range(1, 6):
            script(tmp_path / "broken", True)
            assert len(results_of(events)) == count
    finally:
        signal.signal(signal.SIGINT, previous)
    found = script(tmp_path / "broken", False)
    assert list(map(repr, events)) == sent
    assert_identical(found[0], expected[0])
    np.testing.assert_equal(found[1:], expected[1:])


def test_scores_on_two_readers_are_not_compared_after_a_resume(tmp_path):
    turned = {"shifted": SHIFTED, "dev": SAMPLES}
    run(EarlyStopping(), 1, test=NAMED, checkpoint=tmp_path)
    with pytest.raises(ArgumentError, match="watched the test reader 'dev' so far"):
        run(EarlyStopping(), 2, test=turned, checkpoint=tmp_path)
    run(stopper := EarlyStopping(reader="shifted"), 2, test=turned, checkpoint=tmp_path)
    assert stopper.best_step == 10


@pytest.mark.parametrize(
    ("test", "handler", "message"),
    [
        ({}, None, "empty dict"),
        ({1: SAMPLES}, None, "must be text"),
        ({"a,b": SAMPLES}, None, "no comma"),
        ({"dev": iter(SAMPLES)}, None, r"test_data_reader\['dev'\] is a list_iterator"),
        ({"x": np.ones((2, 5)), "label": np.ones(2)}, None, "readers.np_array"),
        (NAMED, EarlyStopping(reader="shift"), "'shift' for EarlyStopping.*'shifted'"),
        (NAMED, EvaluateEvery(9, "other"), "no test reader named 'other'"),
        (SAMPLES, EarlyStopping(reader="dev"), "Give train.. a dict"),
    ],
)
def test_mistakes_are_refused_before_any_training(test, handler, message):
    topology, pool = classifier()
    before = dict(pool)
    with pytest.raises(ArgumentError, match=message):
        SGDTrainer(optimizer.Adam()).train(SAMPLES, topology, pool, 1, test, handler)
    assert_identical(pool, before)
