"""One weight climbs from 0 towards 10, and after n steps is 10 * (1 - 0.9**n)."""

import shutil
from pathlib import Path

import pytest

from oarlock import parameters
from oarlock.cli import main
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import (
    Checkpoints,
    EndIteration,
    EndPass,
    SGDTrainer,
    StopTraining,
    TestResult,
    optimizer,
)
from oarlock.trainer.handlers import EarlyStopping, EvaluateEvery, ReduceOnPlateau, SaveBest, on
from tests.trainer.handlers.runs import Killed, raise_at

BEST = "best.safetensors"


def after(steps):
    return pytest.approx(10 * (1 - 0.9**steps), rel=1e-5)


def best_at(step):
    return [(1.0, 10 * (1 - 0.9**step))]


CLIMB, EARLY = [(1.0, 10.0)], best_at(4)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(rule=None, **options):
    x, y = (layer.data(name, data_type.dense_vector(1)) for name in "xy")
    out = layer.fc(x, 1, name="line", bias_attr=False, param_attr=attr.Param(initializer=0.0))
    model = parse_network(layer.square_error_cost(out, y, name="cost"))
    return SGDTrainer(rule or optimizer.Momentum(0.05), **options), model, parameters.create(model)


def train(passes, handlers, test=EARLY, rule=None, **options):
    trainer, model, pool = start(rule)
    trainer.train(CLIMB, model, pool, passes, test, handlers, **options)
    return pool["_line.w0"].item()


def stored(path=BEST):
    return parameters.load(path)["_line.w0"].item()


def files():
    return sorted(each.name for each in Path().glob("*.safetensors"))


def called_by_a_function(chosen):
    return lambda event: [each(event) for each in chosen]


@pytest.mark.parametrize("source", ["test", "train"])
@pytest.mark.parametrize("wrap", [list, called_by_a_function])
def test_save_best_keeps_its_state_behind_a_new_one(source, wrap):
    train(6, wrap([SaveBest(BEST)]), checkpoint="run")
    train(8, wrap([SaveBest("new.safetensors", source=source), SaveBest(BEST)]), checkpoint="run")
    assert stored() == after(4) and files() == [BEST, "new.safetensors"]
    assert stored("new.safetensors") == after(7 if source == "test" else 8)


def test_monitors_behind_filters_keep_their_states_when_they_change_places():
    def script(passes, order):
        savers = [SaveBest(f"{it}.safetensors", source=it) for it in ("test", "train")]
        kinds = EndPass | TestResult
        train(passes, [on(kinds, it, every=2) for it in savers[::order]], checkpoint="run")
        return [each.best_step for each in savers]

    assert script(6, 1) == [4, 6] and script(8, -1) == [4, 8]


def test_stoppers_and_plateaus_are_told_apart_by_their_arguments():
    train(6, EarlyStopping(patience=3), checkpoint="run")
    new, old = EarlyStopping(patience=9), EarlyStopping(patience=3)
    assert train(20, [new, old], checkpoint="run") == after(7)
    assert (new.best_step, old.best_step) == (7, 4)

    train(6, ReduceOnPlateau(rule := optimizer.Momentum(0.05)), rule=rule, checkpoint="other")
    rule = optimizer.Momentum(0.05)
    chosen = [ReduceOnPlateau(rule, patience=9), ReduceOnPlateau(rule)]
    train(7, chosen, rule=rule, checkpoint="other")
    assert rule.learning_rate == pytest.approx(0.005)


def test_the_state_of_a_removed_monitor_goes_to_no_other():
    train(6, [SaveBest("gone.safetensors", source="train"), SaveBest(BEST)], checkpoint="run")
    with pytest.warns(UserWarning, match="holds the state of SaveBest, but"):
        train(8, SaveBest(BEST), checkpoint="run")
    assert stored() == after(4)


@pytest.mark.parametrize("in_front", [False, True])
def test_a_run_of_the_first_release_keeps_its_best_and_its_file(in_front):
    # Six passes of `train`, with SaveBest(BEST).
    shutil.copytree(Path(__file__).parent / "kept" / "save_best", ".", dirs_exist_ok=True)
    front = [SaveBest("new.safetensors")] * in_front
    train(7, [*front, SaveBest(BEST)], checkpoint="run")
    assert stored() == after(4)
    train(8, [*front, SaveBest(BEST)], best_at(8), checkpoint="run")
    assert stored() == after(8) and "best.1.safetensors" not in files()


@pytest.mark.parametrize("same_handler", [False, True])
def test_a_new_run_moves_each_earlier_file_aside(same_handler):
    train(5, saver := SaveBest(BEST))
    for number, passes in ((1, 2), (2, 1)):
        with pytest.warns(UserWarning, match=rf"moved it to .*best\.{number}\.safetensors"):
            train(passes, saver if same_handler else SaveBest(BEST))
    assert [stored(each) for each in files()] == [after(4), after(2), after(1)]


def test_a_file_that_holds_no_weights_is_moved_aside_too():
    Path(BEST).write_text("mine")
    with pytest.warns(UserWarning, match="moved it to"):
        train(1, SaveBest(BEST))
    assert Path("best.1.safetensors").read_text() == "mine"


def test_a_resume_knows_a_file_that_is_newer_than_its_checkpoint():
    def script(*extra):
        chosen = [EvaluateEvery(2, EARLY), SaveBest(BEST), *extra]
        trainer, model, pool = start()
        saving = Checkpoints("run", every=1)
        trainer.train(CLIMB * 6, model, pool, 1, None, chosen, 1, checkpoint=saving)

    def kill_once_written(event):
        if files():
            raise Killed

    with pytest.raises(Killed):
        script(kill_once_written)
    script()
    assert files() == [BEST] and stored() == after(4)


def test_a_resume_does_not_replace_the_file_of_a_run_in_between():
    train(2, SaveBest(BEST), checkpoint="run")
    with pytest.warns(UserWarning, match="moved it to"):
        train(1, SaveBest(BEST))
    with pytest.warns(UserWarning, match="no longer holds|moved it to") as said:
        train(5, SaveBest(BEST), checkpoint="run")
    assert len(said) == 2
    assert [stored(each) for each in files()] == [after(2), after(1), after(4)]


def test_a_second_set_counts_for_no_monitor():
    stopper = EarlyStopping(patience=2)
    assert train(20, [EvaluateEvery(1, CLIMB), stopper, SaveBest(BEST)]) == after(6)
    assert stored() == after(4) and stopper.best_step == 4


@pytest.mark.parametrize("reader", [None, EARLY])
def test_the_runs_own_reader_counts_between_batches(reader):
    trainer, model, pool = start()
    trainer.train(CLIMB * 6, model, pool, 1, EARLY, [EvaluateEvery(1, reader), SaveBest(BEST)], 1)
    assert stored() == after(4)


@pytest.mark.parametrize("cut", [2, 4, 8])
def test_without_a_test_reader_the_first_announced_counts_also_after_a_resume(cut):
    for passes in (cut, 10):
        chosen = [EvaluateEvery(3, best_at(9)), EvaluateEvery(2, [(1.0, 3.4)]), SaveBest(BEST)]
        train(passes, chosen, None, checkpoint="run")
    assert stored() == after(4)


def test_a_handler_may_make_its_readers_anew_for_each_test():
    @on(EndIteration)
    def both(event):
        event.test([(1.0, 3.4)], announce=True)
        event.test(best_at(6), announce=True)

    train(7, [both, SaveBest(BEST)], None)
    assert stored() == after(4)


@pytest.mark.parametrize("extra", [[], [raise_at(StopTraining, EndPass, 6)]])
def test_the_best_is_restored_however_the_call_ends(extra):
    assert train(7, [EarlyStopping(patience=9, restore_best=True), *extra]) == after(4)


def test_a_resume_goes_on_from_the_latest_weights():
    for passes in (6, 6, 8):
        seen = []
        note = on(
            EndPass, lambda event, seen=seen: seen.append(event.parameters["_line.w0"].item())
        )
        stopper = EarlyStopping(patience=9, restore_best=True)
        assert train(passes, [stopper, note], checkpoint="run") == after(4)
    assert seen == [after(7), after(8)]


@pytest.mark.parametrize("ema", [None, 0.5])
def test_short_calls_that_restore_train_as_one_call_does(ema):
    def script(calls, passes):
        (trainer, model, pool), costs = start(ema=ema), []
        chosen = [EarlyStopping(patience=9, restore_best=True), on(EndPass, costs.append)]
        for _ in range(calls):
            trainer.train(CLIMB, model, pool, passes, EARLY, chosen)
        return [each.cost for each in costs], pool["_line.w0"].item()

    assert script(8, 1) == script(1, 8)


def test_weights_that_were_set_after_a_restore_are_trained_on():
    (trainer, model, pool), ends = start(), []
    chosen = [EarlyStopping(patience=9, restore_best=True), on(EndPass, ends.append)]
    trainer.train(CLIMB, model, pool, 6, EARLY, chosen)
    pool["_line.w0"] = pool["_line.w0"] * 0
    trainer.train(CLIMB, model, pool, 1, EARLY, chosen)
    assert ends[-1].cost == ends[0].cost


@pytest.mark.parametrize("wrap", [list, called_by_a_function, lambda it: on(TestResult, it[0])])
@pytest.mark.parametrize(("patience", "last"), [(2, 6), (9, 7)])
def test_the_folder_gives_the_best_and_its_checkpoint_the_latest(wrap, patience, last):
    chosen = wrap([EarlyStopping(patience=patience, restore_best=True)])
    assert train(7, chosen, checkpoint="run") == stored("run") == after(4)
    assert stored(max(Path("run").glob("checkpoint-*"))) == after(last)


def test_the_folder_gives_the_best_after_a_kill_and_only_with_restore_best():
    with pytest.raises(Killed):
        chosen = [EarlyStopping(patience=9, restore_best=True), raise_at(Killed, EndPass, 7)]
        train(9, chosen, checkpoint="run")
    assert stored("run") == after(4)
    assert train(8, EarlyStopping(patience=9), checkpoint="run") == stored("run") == after(8)


def test_the_commands_get_the_best_weights_from_the_folder():
    train(7, EarlyStopping(restore_best=True), checkpoint="run")
    Path("rows.csv").write_text("x\n1\n")
    assert main(["infer", "run", "--data", "rows.csv", "--out", "guesses.csv"]) == 0
    assert float(Path("guesses.csv").read_text().split()[-1].split(",")[-1]) == after(4)
    assert main(["convert", "run", BEST]) == 0 and stored() == after(4)
