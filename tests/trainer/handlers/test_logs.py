import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from oarlock import ArgumentError, DivergenceError, FileAccessError
from oarlock.trainer import (
    BeginIteration,
    Checkpoints,
    EndIteration,
    EndPass,
    SGDTrainer,
    StopTraining,
    TestResult,
    optimizer,
)
from oarlock.trainer.handlers import CSVLog, EvaluateEvery, History, JSONLinesLog, recorder
from tests.trainer.handlers.runs import SAMPLES, Killed, Witness, raise_at, result, run, trainer_of
from tests.trainer.models import classifier, cost_and_gradients, regression, regression_samples

either_log = pytest.mark.parametrize("Log", [CSVLog, JSONLinesLog])


def records(path):
    with path.open(newline="", encoding="utf-8") as file:
        is_json = file.read(1) == "{"
        file.seek(0)
        return [json.loads(line) for line in file] if is_json else list(csv.DictReader(file))


def rows(path):
    return [
        (r["event"], int(r["step"]), float(r["cost"]), float(r["classification_error"]))
        for r in records(path)
    ]


@either_log
def test_a_log_has_every_figure_in_order(Log, tmp_path):
    run(Log(path := tmp_path / "new" / "log"))
    run(witness := Witness())
    assert rows(path) == witness.rows and len(witness.rows) == 21
    first = {name: str(value) for name, value in records(path)[0].items()}
    assert first.items() >= {"pass_id": "0", "num_samples": "4", "learning_rate": "0.1"}.items()


@pytest.mark.parametrize(("every", "steps"), [(7, [7, 14]), (None, [])])
def test_every_picks_batches_and_late_columns_are_added(every, steps, tmp_path):
    run(CSVLog(path := tmp_path / "log.csv", every=every))
    assert [row[1] for row in rows(path) if row[0] == "batch"] == steps
    assert [r["step"] for r in records(path) if r.get("learning_rate")] == list(map(str, steps))
    assert len({line.count(",") for line in path.read_text().splitlines()}) == 1


@either_log
@pytest.mark.parametrize("error", [Killed, StopTraining])
def test_a_run_cut_anywhere_leaves_the_same_log(Log, error, tmp_path):
    def script(folder, *extra):
        # With every=7, the CSV file gains a column after the first checkpoints.
        logs = [Log(folder / "all"), Log(folder / "few", every=7), EvaluateEvery(4)]
        run([*logs, *extra], checkpoint=Checkpoints(folder / "run", every=5))
        return {each.name: each.read_bytes() for each in folder.iterdir() if each.is_file()}

    unbroken = script(tmp_path / "unbroken")
    places = [(EndIteration, step) for step in (2, 5, 8, 15)]
    places += [(BeginIteration, 7), (TestResult, 8), (TestResult, 10), (EndPass, 10)]
    for at, place in enumerate(places):
        try:
            script(tmp_path / str(at), raise_at(error, *place))
        except Killed:
            with (tmp_path / str(at) / "all").open("a") as file:
                file.write("batch,9,1,4,0.12")
        assert script(tmp_path / str(at)) == unbroken, place


def logged_run(folder, fatal_step=None):
    def kill(event):
        if isinstance(event, EndIteration) and event.step == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)

    logs = [CSVLog(f"{folder}/log.csv"), JSONLinesLog(f"{folder}/log.jsonl")]
    run([*logs, kill], 4, checkpoint=Checkpoints(f"{folder}/run", every=3))


@pytest.mark.slow
def test_sigkill_between_checkpoints(tmp_path):
    program = f"from tests.trainer.handlers.test_logs import *; logged_run({str(tmp_path)!r}, 11)"
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        timeout=300,
    )
    assert done.returncode == -signal.SIGKILL and len(rows(tmp_path / "log.csv")) >= 14
    logged_run(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["log.csv", "log.jsonl", "run"]
    logged_run(tmp_path / "unbroken")
    for name in ("log.csv", "log.jsonl"):
        assert (tmp_path / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()


@either_log
def test_another_runs_log_is_kept(Log, tmp_path):
    path = tmp_path / "log.txt"
    run(Log(path))
    first = path.read_bytes()
    run(Log(path))
    assert os.listdir(tmp_path) == ["log.txt"] and path.read_bytes() == first
    for copy, options in [("log.1.txt", {"num_passes": 2}), ("log.2.txt", {"test": None})]:
        before = path.read_bytes()
        with pytest.warns(UserWarning, match=f"did not repeat. It is kept as .*{copy}"):
            run([Log(path), witness := Witness()], **options)
        assert (tmp_path / copy).read_bytes() == before and rows(path) == witness.rows


@either_log
@pytest.mark.parametrize("content", [b"my notes", b'a,"b\n1,2\n', b"\x00\xff\n" * 3])
def test_a_file_that_is_no_log_is_kept(Log, content, tmp_path):
    (path := tmp_path / "log").write_bytes(content)
    with pytest.warns(UserWarning, match="It is kept as"):
        run(Log(path), 1)
    assert (tmp_path / "log.1").read_bytes() == content and len(rows(path)) == 7


@either_log
def test_a_resume_goes_on_if_the_log_was_changed(Log, tmp_path):
    run(Log(path := tmp_path / "log"), 1, checkpoint=tmp_path / "run")
    path.write_text(edited := path.read_text().replace("test", "pass"))
    with pytest.warns(UserWarning) as caught:
        run(Log(path), 2, checkpoint=tmp_path / "run")
    assert "no longer holds the 7 rows" in str(caught[0].message)
    assert (tmp_path / "log.1").read_text() == edited
    assert [row[1] for row in rows(path)] == [6, 7, 8, 9, 10, 10, 10]


def test_a_script_of_two_stages_can_be_run_again(tmp_path):
    def script(num_passes):
        log = CSVLog(tmp_path / "log.csv")
        run(log, 1, checkpoint=tmp_path / "first")
        run(log, num_passes, checkpoint=tmp_path / "second")

    script(1)
    script(2)
    assert [step for kind, step, *_ in rows(tmp_path / "log.csv") if kind == "pass"] == [5, 5, 10]


@either_log
def test_many_short_calls_make_one_log(Log, tmp_path):
    (topology, pool), trainer = classifier(), trainer_of()
    handlers = [Log(path := tmp_path / "log"), witness := Witness()]
    for at in range(0, 20, 4):
        trainer.train(SAMPLES[at : at + 4], topology, pool, event_handler=handlers, batch_size=4)
        assert rows(path) == witness.rows
    assert [row[1] for row in witness.rows] == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]


@pytest.mark.usefixtures("either_step")
def test_a_log_ends_with_the_last_batch_before_a_divergence(tmp_path):
    samples = SAMPLES * 10
    samples[50] = {**samples[50], "x": np.full(5, np.nan)}
    with pytest.raises(DivergenceError, match="step 13"):
        run(CSVLog(path := tmp_path / "log.csv"), samples=samples)
    assert [row[1] for row in rows(path)] == list(range(1, 13))


@pytest.mark.parametrize(("silence", "lags"), [(1e9, range(32, 65)), (0, [1])])
def test_batches_are_read_late_unless_they_are_slow(silence, lags, tmp_path, monkeypatch):
    def watch(event):
        if isinstance(event, EndIteration):
            steps.append(event.step)

    def cost(event):
        if steps[-1] < 100:
            found.add(steps[-1] - event.step)
        return 0.0

    steps, found = [], set()
    monkeypatch.setattr(recorder, "_LONGEST_SILENCE", silence)
    monkeypatch.setattr(EndIteration, "cost", property(cost))
    run([watch, CSVLog(tmp_path / "log")], 1, samples=SAMPLES * 20)
    assert found == set(lags)


def test_gradient_norms_are_those_of_the_closed_form(tmp_path):
    (topology, pool), samples = regression(), regression_samples(4)
    _, gradients = cost_and_gradients(dict(pool), samples)
    handlers = [CSVLog(path := tmp_path / "log.csv", gradient_norms=True), plain := History()]
    SGDTrainer(optimizer.Momentum(0.1)).train(samples, topology, pool, event_handler=handlers)
    row = records(path)[0]
    for name, gradient in gradients.items():
        assert float(row[f"gradient_norm/{name}"]) == pytest.approx(np.linalg.norm(gradient), 1e-5)
    joint = np.linalg.norm(np.concatenate([each.ravel() for each in gradients.values()]))
    assert float(row["gradient_norm"]) == pytest.approx(joint, 1e-5)
    assert "gradient_norm" not in plain.batches


NAMES = ["=1+1", "+a", "-a", "@a", "\t=a", " =a", "'=a", "'", 'a,"b"\nc', "größe", "a\rb"]


@either_log
def test_names_stay_text_and_come_back(Log, tmp_path):
    log = Log(path := tmp_path / "log")
    log(result(1.0, 1, **dict.fromkeys(NAMES, -2.5)))
    again = Log(path)
    again.load_state_dict(log.state_dict())
    again(result(2.0, 2, step_=3.0, **{"cost ": 4.0}))
    again(TestResult(3.0, {"step": 0.5, "cost": 0.25, "metrics/cost": 0.125}, 1, 0, 3))
    if Log is CSVLog:
        assert [name for name in records(path)[0] if name.strip()[:1] in "=+-@"] == []
    tests = History.load(path).tests
    assert [tests[name][0] for name in NAMES] == [-2.5] * len(NAMES)
    assert list(tests["step"]) == [1, 2, 3] and list(tests["cost"]) == [1, 2, 3]
    taken = ["metrics/step", "metrics/cost", "metrics/metrics/cost"]
    assert [tests[name][2] for name in taken] == [0.5, 0.25, 0.125]


def test_json_lines_are_strict_json(tmp_path):
    JSONLinesLog(path := tmp_path / "log")(result(float("inf"), 1, auc=float("nan")))
    row = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert row["cost"] is None and row["auc"] is None


def test_a_log_takes_the_same_room_in_every_checkpoint(tmp_path):
    run(log := CSVLog(tmp_path / "log.csv"), 1, samples=SAMPLES * 40)
    assert len(json.dumps(log.state_dict())) < 200


def test_a_bad_path_is_refused_before_any_training(tmp_path):
    (tmp_path / "file").touch()
    for path, error in [(tmp_path, ArgumentError), (tmp_path / "file" / "log", FileAccessError)]:
        with pytest.raises(error, match=str(path)):
            run([CSVLog(path), raise_at(Killed, BeginIteration, 1)])


@pytest.mark.filterwarnings("ignore:.*(did not repeat|no longer holds)")
def test_two_writers_of_one_file_are_refused(tmp_path):
    with pytest.raises(FileAccessError, match="Something else keeps writing"):
        run([CSVLog(tmp_path / "log"), JSONLinesLog(tmp_path / "log")])
