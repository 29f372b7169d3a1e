"""After an error the run is saved and its resume is exact, or else its weights are rescued."""

import random
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest

import oarlock
from oarlock import parameters
from oarlock.compat.paddle import optimizer as paddle_optimizer
from oarlock.parameters import ParameterFlag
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
from oarlock.trainer.data import generators
from oarlock.trainer.metrics import Transfer
from oarlock.trainer.runtime.executor import Executor
from tests.trainer.checkpoints.runs import (
    HELD_OUT,
    SAMPLES,
    Meddler,
    names,
    plain_generator,
    run,
    stop_at,
)
from tests.trainer.models import OwnPool, classifier, regression, regression_samples
from tests.trainer.test_failed_steps import GOOD, quadratic_in_length


class Bug(Exception):
    pass


def newest_step(folder):
    return int(max(each.name for each in folder.glob("checkpoint-*")).rpartition("-")[2])


def assert_same(found, expected):
    for name, value in expected.items():
        np.testing.assert_array_equal(found[name], value)


@pytest.fixture(autouse=True)
def however_busy_the_machine(monkeypatch):
    monkeypatch.setattr(recovery, "_SECONDS_AT_FIRST", 1000)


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


class Counter:
    """Its count reaches the weights, so a resume that has it wrong differs."""

    count = 0

    def __call__(self, event):
        if isinstance(event, BeginIteration):
            event.parameters["_out.wbias"] += 0.001 * self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize(
    ("kind", "step", "saved"),
    [(BeginIteration, 9, 8), (EndIteration, 9, 9), (TestResult, 12, 12), (EndPass, 12, 12)],
)
def test_a_handlers_half_done_work_is_left_out_of_the_checkpoint(tmp_path, kind, step, saved):
    def script(fails, folder):
        random.seed(0)
        np.random.seed(0)
        model, pool = classifier(dropout=0.3, normalize=True)
        rule, counter, history = optimizer.Adam(0.01), Counter(), handlers.History()

        def meddle(is_last, event):
            if isinstance(event, kind):
                event.parameters["_out.wbias"] += np.random.randn() * random.random() / 9
                event.parameters.get_parameter("_out.w0", ParameterFlag.READ_WRITE)[0] *= 0.9
                rule.learning_rate *= 0.9
                counter.count += 1
            if is_last and isinstance(event, TestResult | EndPass):
                history(event)
            if is_last and fails and isinstance(event, kind) and event.step == step:
                left.append(event.parameters["_out.wbias"].copy())
                raise Bug

        chosen = [partial(meddle, False), counter, partial(meddle, True)]
        try:
            trainer = SGDTrainer(rule)
            trainer.train(plain_generator, model, pool, 3, HELD_OUT, chosen, 4, checkpoint=folder)
        finally:
            left.append(pool["_out.wbias"])
        return dict(pool), history.tests["cost"].tolist(), history.passes["cost"].tolist()

    left = []
    with pytest.raises(Bug, match=f"saved at step {saved}"):
        script(True, tmp_path)
    np.testing.assert_array_equal(*left)
    (found, *logs), (expected, *expected_logs) = script(False, tmp_path), script(False, None)
    assert_same(found, expected)
    assert logs == expected_logs


def test_an_error_at_an_announced_test_has_the_resume_announce_it_again(tmp_path):
    def script(fails, folder):
        def fail(event):
            if fails and isinstance(event, TestResult) and event.step == 9:
                raise Bug

        def announce(event):
            if isinstance(event, EndIteration) and event.step == 9:
                event.test(announce=True)

        return run(plain_generator, folder, [announce, fail])

    with pytest.raises(Bug, match="saved at step 9"):
        script(True, tmp_path)
    (found, history), (expected, whole) = script(False, tmp_path), script(False, None)
    assert_same(found, expected)
    assert history == whole


@pytest.mark.parametrize("cause", ["ready-made", "large state", "slow state", "own pool"])
def test_where_no_exact_checkpoint_can_be_made_the_weights_are_rescued(
    tmp_path, monkeypatch, cause
):
    def script(folder, *last):
        history, counter, (model, pool) = handlers.History(), Counter(), regression()
        if cause == "large state":
            counter.state_dict = lambda: {"count": counter.count, "more": np.zeros(2**18)}

        class Handler:
            state_dict, load_state_dict = map(
                staticmethod, (counter.state_dict, counter.load_state_dict)
            )

            def __call__(self, event):
                counter.count += isinstance(event, EndIteration)
                for each in [counter, *[history] * (cause == "ready-made"), *last]:
                    each(event)

        given = OwnPool(pool) if cause == "own pool" else pool
        saves = folder and Checkpoints(folder, keep=1)
        SGDTrainer(optimizer.Adam(0.1)).train(
            regression_samples(), model, given, 2, None, Handler(), 4, checkpoint=saves
        )
        return {name: given.get_parameter(name) for name in pool}

    def fail(event):
        if isinstance(event, EndIteration) and event.step == 9:
            if cause != "own pool":
                event.parameters["_out.w0"] += 1
            raise Bug

    if cause == "slow state":
        monkeypatch.setattr(recovery, "_SECONDS_AT_FIRST", -1000)
    with pytest.raises(Bug, match="goes on from step 6.*rescued-step-9.safetensors"):
        script(tmp_path, fail)
    assert_same(script(tmp_path), script(None))
    rescued = parameters.load(tmp_path / "rescued-step-9.safetensors")
    assert_same(rescued, script(None, stop_at(EndIteration, 9)))


@pytest.mark.parametrize("at_url", [False, True])
def test_a_divergence_rescues_the_last_weights_and_pushes_out_no_checkpoint(
    tmp_path, either_step, at_url
):
    samples, folder = regression_samples(12), f"memory://rescue{tmp_path}" if at_url else tmp_path
    samples[7] = {**samples[7], "y": np.full(3, np.inf)}

    def script(samples, saves):
        model, pool = regression()
        SGDTrainer(optimizer.Adam(0.1)).train(samples, model, pool, batch_size=1, checkpoint=saves)
        return pool

    for _ in range(2):
        with pytest.raises(oarlock.DivergenceError, match="step 5. The weights after step 7 are"):
            script(samples, Checkpoints(folder, every=5, keep=1))
    rescued, expected = (
        parameters.load(f"{folder}/rescued-step-7.safetensors"),
        script(samples[:7], None),
    )
    assert list(rescued) == list(expected)
    assert_same(rescued, expected)
    assert_same(parameters.load(folder), script(samples[:5], None))


def test_weights_that_are_not_finite_are_not_rescued(tmp_path):
    def spoil(event):
        if isinstance(event, EndIteration) and event.step == 8:
            event.parameters["_out.w0"] *= np.nan

    with pytest.raises(oarlock.DivergenceError, match="Nothing was saved, since '_out.w0'"):
        run(plain_generator, tmp_path, [spoil])
    assert names(tmp_path) == ["checkpoint-000001-step-6"]


def test_weights_that_the_device_has_lost_are_put_back_from_the_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(Executor, "speculates", False)
    fetch, samples, saves = Transfer.fetch, regression_samples(9), Checkpoints(tmp_path, every=4)

    def failing(transfer):
        if transfer in transfers[6:]:
            raise jax.errors.JaxRuntimeError(
                "RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes."
            )
        return fetch(transfer)

    def read_cost(event):
        if isinstance(event, EndIteration):
            transfers.append(event._report.transfer)
            assert event.cost

    def trained(samples):
        model, pool = regression()
        SGDTrainer(optimizer.Adam(0.1)).train(samples, model, pool, batch_size=1)
        return pool

    transfers, trainer, (model, pool) = [], SGDTrainer(optimizer.Adam(0.1)), regression()
    said = r"(?s)\(step 7\), which has 1 sample.*are lost.*now holds the weights of step 4"
    with (
        mock.patch.object(Transfer, "fetch", failing),
        pytest.raises(oarlock.OutOfMemoryError, match=said),
    ):
        trainer.train(samples, model, pool, 1, None, read_cost, 1, checkpoint=saves)
    assert_same(pool, trained(samples[:4]))
    trainer.train(samples, model, pool, batch_size=1, checkpoint=saves)
    assert_same(pool, trained(samples))


def test_the_watch_on_the_generators_misses_no_draw():
    draws = [random.random, partial(random.gauss, 0, 1), np.random.rand, np.random.randn]
    draws += [partial(random.seed, 1), partial(np.random.seed, 1), list]
    watch = generators.Watch(())
    for at in np.random.default_rng(0).integers(len(draws), size=300):
        draws[at]()
        assert not generators.drawn_since(watch())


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

    with pytest.raises(Bug, match="saved at step 3"):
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


@pytest.mark.parametrize("is_paddles", [False, True])
def test_an_event_that_is_sent_again_has_the_rate_of_its_batch(is_paddles, tmp_path):
    def script(fails):
        decay = {"learning_rate_decay_a": 0.01, "learning_rate_decay_b": 0.5}
        rule = paddle_optimizer.Adam(0.05, **decay) if is_paddles else optimizer.Momentum(0.05)
        rates = {}

        def lower(event):
            if isinstance(event, EndIteration) and not is_paddles:
                rule.learning_rate *= 0.99

        def note(event):
            if isinstance(event, EndIteration):
                rates[event.step] = event.learning_rate
                if fails and event.step == 135:
                    raise Bug(rates[135])

        SGDTrainer(rule).train(
            regression_samples(140), *regression(), 1, None, [lower, note], 1, checkpoint=tmp_path
        )
        return rates

    with pytest.raises(Bug, match="saved at step 135") as caught:
        script(True)
    assert script(False)[135] == caught.value.args[0] < 0.04
