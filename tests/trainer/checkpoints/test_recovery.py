"""After an error the run is saved, and its resume is exact."""

import random
from functools import partial

import numpy as np
import pytest

import oarlock
from oarlock import parameters
from oarlock.trainer import (
    BeginIteration,
    Checkpoints,
    EndIteration,
    EndPass,
    SGDTrainer,
    StopTraining,
    TestResult,
    handlers,
    optimizer,
)
from oarlock.trainer.checkpoints import recovery
from tests.trainer.checkpoints.runs import HELD_OUT, SAMPLES, Meddler, plain_generator, run
from tests.trainer.models import classifier, regression, regression_samples
from tests.trainer.test_failed_steps import GOOD, quadratic_in_length


class Bug(Exception):
    pass


def newest_step(folder):
    return int(max(each.name for each in folder.glob("checkpoint-*")).rpartition("-")[2])


def assert_same(found, expected):
    for name, value in expected.items():
        np.testing.assert_array_equal(found[name], value)


@pytest.fixture(autouse=True)
def as_if_steps_were_slow(monkeypatch):
    monkeypatch.setattr(recovery, "_SECONDS_BETWEEN_NOTES", -1)


def test_running_out_of_memory_saves_the_run(tmp_path):
    model = quadratic_in_length()

    def script(last, folder):
        pool, samples = parameters.create(model), [*GOOD, {"x": np.ones((last, 1))}]
        SGDTrainer(optimizer.Adam(0.1)).train(samples, model, pool, batch_size=1, checkpoint=folder)
        return pool

    with pytest.raises(oarlock.OutOfMemoryError, match="saved at step 3"):
        script(2**20, tmp_path)
    assert newest_step(tmp_path) == 3
    assert_same(script(3, tmp_path), script(3, None))


def test_what_an_equation_did_before_it_raised_does_not_count(tmp_path):
    class Noisy:
        def __init__(self, fails_at):
            self.calls, self._fails_at = 0, fails_at

        def __call__(self, value, gradient):
            self.calls += 1
            value -= gradient / (9 + self.calls) + 0.01 * np.random.randn()
            if self.calls == self._fails_at:
                raise Bug

        def state_dict(self):
            return self.calls

        def load_state_dict(self, state):
            self.calls = state

    def script(fails_at, folder):
        np.random.seed(0)
        model, pool = regression()
        trainer = SGDTrainer(Noisy(fails_at))
        trainer.train(regression_samples(), model, pool, 2, batch_size=4, checkpoint=folder)
        return pool

    with pytest.raises(Bug, match=r"pass 1, batch 2 \(step 9\), which has 4 samples"):
        script(18, tmp_path)
    assert newest_step(tmp_path) == 8
    assert_same(script(None, tmp_path), script(None, None))


def test_a_test_reader_that_raises_costs_no_pass(tmp_path):
    def script(fails, folder):
        def held_out():
            np.random.rand()
            yield from HELD_OUT
            if fails:
                raise Bug

        np.random.seed(0)
        model, pool = classifier()

        def reader():
            return (SAMPLES[at] for at in np.random.permutation(len(SAMPLES)))

        SGDTrainer(optimizer.Adam()).train(reader, model, pool, 2, held_out, checkpoint=folder)
        return pool

    with pytest.raises(Bug):
        script(True, tmp_path)
    assert newest_step(tmp_path) == 1
    assert_same(script(False, tmp_path), script(False, None))


@pytest.mark.parametrize(
    ("kind", "step", "saved"),
    [(BeginIteration, 9, 8), (EndIteration, 9, 9), (TestResult, 12, 12), (EndPass, 18, 18)],
)
def test_a_resume_sends_the_event_to_the_handlers_that_an_error_kept_it_from(
    tmp_path, kind, step, saved
):
    def script(failing, folder):
        random.seed(0)
        np.random.seed(0)
        model, pool = classifier(dropout=0.3, normalize=True)
        before, after = handlers.History(), Meddler(rule := optimizer.Adam(0.01))

        def fail(at, event):
            if at == failing and isinstance(event, kind) and event.step == step:
                raise Bug

        def first(event):
            fail(1, event)

        def second(event):
            fail(2, event)
            if isinstance(event, kind):
                rule.beta1 *= 0.99

        chosen = [before, first, second, after]
        trainer = SGDTrainer(rule)
        trainer.train(plain_generator, model, pool, 3, HELD_OUT, chosen, 4, checkpoint=folder)
        return dict(pool), after.history, before.batches["cost"].tolist()

    for failing in (1, 2):
        with pytest.raises(Bug, match=f"saved at step {saved}"):
            script(failing, tmp_path)
        assert newest_step(tmp_path) == saved
    (found, *logs), (expected, *expected_logs) = script(0, tmp_path), script(0, None)
    assert_same(found, expected)
    assert logs == expected_logs


@pytest.mark.parametrize("half_done", ["weights", "rate", "draw", "state", "inner"])
def test_a_handlers_half_done_work_is_never_saved(tmp_path, half_done):
    def script(fails, folder):
        history = handlers.History()

        def handler(event):
            if half_done == "inner":
                history(event)
            if isinstance(event, EndIteration) and event.step == 9:
                if half_done == "weights":
                    event.parameters["_out.wbias"] += 1
                elif half_done == "rate":
                    event._run.session.options.rule_makers[0].equation.learning_rate /= 2
                elif half_done == "draw":
                    np.random.rand()
                if fails:
                    raise Bug

        class Keeper:
            def __call__(self, event):
                handler(event)

            def state_dict(self):
                return {}

            def load_state_dict(self, state):
                pass

        return run(plain_generator, folder, [Keeper() if half_done == "state" else handler])

    with pytest.raises(Bug, match="not saved"):
        script(True, tmp_path)
    assert newest_step(tmp_path) == 6
    assert_same(script(False, tmp_path)[0], script(False, None)[0])


def test_skipped_batches_in_a_row_are_counted_across_a_resume(tmp_path):
    samples = regression_samples(6)
    samples[2:5] = [{**samples[0], "y": np.full(3, np.inf)}] * 3

    def stop(event):
        if isinstance(event, EndIteration) and event.step == 4:
            raise oarlock.trainer.StopTraining

    def script(handler):
        trainer = SGDTrainer(optimizer.Adam(), skip_nonfinite=2)
        trainer.train(samples, *regression(), 1, None, handler, 1, checkpoint=Checkpoints(tmp_path))

    script(stop)
    with pytest.raises(oarlock.DivergenceError, match="step 5"):
        script(None)


def test_an_error_does_not_make_a_resume_miss_another_handlers_stop(tmp_path):
    def script(errors, folder):
        def raising(error, event):
            if isinstance(event, EndIteration) and event.step == 3:
                raise error

        (model, pool), chosen = regression(), [partial(raising, each) for each in errors]
        trainer = SGDTrainer(optimizer.Adam(0.1))
        trainer.train(regression_samples(), model, pool, 1, None, chosen, 4, checkpoint=folder)
        return pool

    with pytest.raises(Bug, match="not saved at this event"):
        script([StopTraining, Bug], tmp_path)
    assert_same(script([StopTraining], tmp_path), script([StopTraining], None))


@pytest.mark.parametrize("read_ahead", [0, 32])
def test_a_reader_that_fails_before_it_draws_keeps_what_others_drew(tmp_path, read_ahead):
    def script(fails_at, folder):
        def reader():
            for at, sample in enumerate(regression_samples()):
                if at == fails_at:
                    raise Bug
                yield {**sample, "x": sample["x"] + np.random.rand()}

        def draw(event):
            if isinstance(event, BeginIteration):
                np.random.rand()

        np.random.seed(0)
        (model, pool), trainer = regression(), SGDTrainer(optimizer.Adam(0.1), accumulate=2)
        trainer.train(
            reader, model, pool, 1, None, draw, 4, checkpoint=folder, read_ahead=read_ahead
        )
        return pool

    with pytest.raises(Bug):
        script(12, tmp_path)
    assert_same(script(None, tmp_path), script(None, None))
