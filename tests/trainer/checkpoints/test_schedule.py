"""When a run is saved, and which of its checkpoints are kept."""

from types import SimpleNamespace

import pytest

from oarlock import ArgumentError, parameters
from oarlock.base.runs import list_checkpoints
from oarlock.base.urls import as_location
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import Checkpoints, EndIteration, EndPass, SGDTrainer, handlers, optimizer
from oarlock.trainer.checkpoints import checkpointer

X, Y = (layer.data(name, data_type.dense_vector(1)) for name in "xy")
OUT = layer.fc(X, 1, name="f", bias_attr=False, param_attr=attr.Param(initializer=0.0))
MODEL = parse_network(layer.square_error_cost(OUT, Y))
# After n steps the weight is 10 - 10 * 0.9**n: 1, 1.9, 2.71, 3.44, 4.1, 4.69, 5.22, 5.7.
UP, LIKES_3, LIKES_5 = [(1.0, 10.0)], [(1.0, 3.0)], [(1.0, 5.0)]


def fit(saves, passes, test=LIKES_3, chosen=None, batches=1):
    trainer, pool = SGDTrainer(optimizer.Momentum(0.05)), parameters.create(MODEL)
    trainer.train(UP * batches, MODEL, pool, passes, test, chosen, 1, checkpoint=saves)


def steps(paths):
    return [int(str(each).split("-")[-1]) for each in paths]


def kept(folder):
    return steps(list_checkpoints(as_location(folder)))


@pytest.fixture(params=["disk", "url"])
def folder(request, tmp_path):
    return tmp_path if request.param == "disk" else f"memory:/{tmp_path}"


def test_minutes_count_from_the_last_save_of_any_kind(tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(checkpointer, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def take_25_seconds(event):
        now[0] += 25 * isinstance(event, EndIteration)

    fit(Checkpoints(tmp_path, 7, None, minutes=1), 1, None, take_25_seconds, batches=12)
    assert kept(tmp_path) == [3, 6, 7, 10, 12]


def test_the_best_are_kept_beside_the_newest_across_resumes(folder):
    saves = Checkpoints(folder, keep=1, keep_best=2)
    for passes, expected in [(2, [1, 2]), (3, [2, 3]), (6, [3, 4, 6]), (8, [3, 4, 8])]:
        fit(saves, passes)
        assert kept(folder) == expected
    assert steps(saves.best()) == [3, 4]
    assert parameters.load(saves.best()[0])["_f.w0"].item() == pytest.approx(2.71)
    assert parameters.load(folder)["_f.w0"].item() == pytest.approx(10 - 10 * 0.9**8)


@pytest.mark.parametrize(
    ("options", "best"),
    [({}, 3), ({"reader": "five"}, 7), ({"mode": "max"}, 9), ({"source": "train"}, 9)],
)
def test_keep_best_watches_what_it_is_told(options, best, tmp_path):
    saves = Checkpoints(tmp_path, keep=1, keep_best=1, **options)
    fit(saves, 9, {"three": LIKES_3, "five": LIKES_5})
    assert steps(saves.best()) == [best]
    assert kept(tmp_path) == sorted({best, 9})


def test_a_best_result_between_two_saves_gets_a_checkpoint(tmp_path):
    fit(Checkpoints(tmp_path, None, None, keep_best=1), 1, LIKES_3, handlers.EvaluateEvery(1), 8)
    assert {1, 2, 3, 8} <= set(kept(tmp_path)) <= {1, 2, 3, 4, 8}


def test_scores_of_another_figure_are_not_compared(tmp_path):
    fit(Checkpoints(tmp_path, keep=1, keep_best=1), 4)
    fit(saves := Checkpoints(tmp_path, keep=1, keep_best=1, mode="max"), 6)
    assert steps(saves.best()) == [6]
    assert kept(tmp_path) == [3, 4, 6]


def test_a_resume_without_keep_best_prunes_none_of_the_best(folder):
    fit(saves := Checkpoints(folder, keep=1, keep_best=1), 3)
    with pytest.warns(UserWarning, match="KeepBest"):
        fit(Checkpoints(folder, keep=1), 5)
    fit(Checkpoints(folder, keep=1), 7)
    assert kept(folder) == [3, 7] and steps(saves.best()) == [3]


def test_a_step_has_one_checkpoint_where_every_falls_on_the_end_of_a_pass(folder):
    saves = Checkpoints(folder, every=2, keep=3, keep_best=1)
    fit(saves, 3, LIKES_3, handlers.EvaluateEvery(2), batches=4)
    assert kept(folder) == [4, 8, 10, 12]


@pytest.mark.parametrize(
    "options",
    [
        {"minutes": 0},
        {"minutes": "5"},
        {"keep_best": 0},
        {"keep_best": 1, "monitor": "oddness"},
        {"monitor": "accuracy"},
    ],
)
def test_unusable_options_are_refused(options):
    with pytest.raises(ArgumentError):
        Checkpoints("run", **options)


def test_a_metric_that_the_run_lacks_is_named(tmp_path):
    with pytest.raises(ArgumentError, match="no metric 'accuracy'"):
        fit(Checkpoints(tmp_path, keep_best=1, monitor="accuracy"), 1)


def test_weights_that_were_written_after_their_test_do_not_get_its_score(tmp_path):
    def spoil(event):
        if isinstance(event, EndPass) and event.step == 3:
            event.parameters["_f.w0"] *= 0

    saves = Checkpoints(tmp_path, keep=1, keep_best=1)
    with pytest.warns(UserWarning, match="cannot rank that checkpoint"):
        fit(saves, 4, chosen=spoil)
    assert steps(saves.best()) == [2]


def test_a_loan_keeps_the_score_and_an_edit_of_it_does_not(tmp_path):
    def lend(event, factor=1):
        if isinstance(event, EndIteration | EndPass) and event.step == 3:
            event.parameters.get_parameter("_f.w0")[...] *= factor ** isinstance(event, EndPass)

    kept, spoiled = (Checkpoints(tmp_path / name, keep=1, keep_best=1) for name in "ab")
    fit(kept, 4, chosen=lend)
    with pytest.warns(UserWarning, match="cannot rank that checkpoint"):
        fit(spoiled, 4, chosen=lambda event: lend(event, 0))
    assert (steps(kept.best()), steps(spoiled.best())) == ([3], [2])


def test_naming_the_reader_that_was_first_keeps_its_ranking(tmp_path):
    fit(Checkpoints(tmp_path, keep=1, keep_best=1), 5, {"three": LIKES_3, "five": LIKES_5})
    saves = Checkpoints(tmp_path, keep=1, keep_best=1, reader="three")
    fit(saves, 6, {"five": LIKES_5, "three": LIKES_3})
    assert steps(saves.best()) == [3]


def test_a_test_that_an_error_had_put_off_gets_its_checkpoint(tmp_path):
    def fails(event):
        if isinstance(event, EndIteration) and event.step == 3:
            raise ValueError

    saves = Checkpoints(tmp_path, keep=1, keep_best=1)
    with pytest.raises(ValueError, match="saved at step 3"):
        fit(saves, 1, chosen=[fails, handlers.EvaluateEvery(1)], batches=6)
    fit(saves, 1, chosen=handlers.EvaluateEvery(1), batches=6)
    assert steps(saves.best()) == [3]


@pytest.mark.filterwarnings("error")
def test_a_resume_between_the_last_tests_misses_no_result(tmp_path):
    def second():
        if failures.pop():
            raise OSError
        return LIKES_5

    saves, failures = Checkpoints(tmp_path, keep_best=1), [False, True, False]
    with pytest.raises(OSError, match="saved at step 2"):
        fit(saves, 2, {"three": LIKES_3, "five": second})
    fit(saves, 2, {"three": LIKES_3, "five": second})
    assert steps(saves.best()) == [2]


@pytest.mark.filterwarnings("error")
def test_a_finished_run_does_not_ask_for_the_test_reader_that_it_has(tmp_path):
    fit(tmp_path, 2)
    fit(Checkpoints(tmp_path, keep_best=1), 2)
    assert kept(tmp_path) == [1, 2]
