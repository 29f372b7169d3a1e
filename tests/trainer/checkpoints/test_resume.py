"""A resumed run equals an unbroken one, bit for bit."""

import random
import shutil
import threading
from collections import deque

import numpy as np
import optax
import pytest

from oarlock import ArgumentError, CheckpointError, parameters, readers
from oarlock.topology import data_type, evaluator, layer, parse_network
from oarlock.trainer import (
    BeginIteration,
    BeginPass,
    Checkpoints,
    EndIteration,
    EndPass,
    SGDTrainer,
    TestResult,
    optimizer,
)
from oarlock.trainer.checkpoints.codec import decode, encode
from tests.trainer.checkpoints.runs import SAMPLES, names, pipeline, plain_generator, run, stop_at
from tests.trainer.models import (
    OwnPool,
    assert_identical,
    classifier,
    regression,
    regression_samples,
)

READERS = {"plain generator": lambda: plain_generator, "pipeline": pipeline}


def assert_same_run(actual, expected):
    assert_identical(actual[0], expected[0])
    assert actual[1] == expected[1]


@pytest.mark.usefixtures("either_step")
@pytest.mark.parametrize("reader", READERS)
def test_stopping_and_resuming_at_every_step_and_event(reader, tmp_path):
    expected = run(READERS[reader]())
    stops = [(EndIteration, step) for step in range(1, 19)]
    stops += [(TestResult, 6), (EndPass, 6), (BeginIteration, 9), (EndPass, 18)]
    order = [BeginIteration, EndIteration, TestResult, EndPass]
    for kind, step in sorted(stops, key=lambda stop: (stop[1], order.index(stop[0]))):
        _, history = run(READERS[reader](), tmp_path, [stop_at(kind, step)])
        assert history == expected[1][: len(history)]
        assert history[-1][1] == step - (kind is BeginIteration)
    assert_same_run(run(READERS[reader](), tmp_path), expected)


def test_every_checkpoint_of_a_run_leads_to_the_same_end(tmp_path):
    expected = run(plain_generator, Checkpoints(tmp_path / "all", every=4, keep=None))
    saved = names(tmp_path / "all")
    assert [int(name.split("-")[-1]) for name in saved] == [4, 6, 8, 12, 16, 18]
    assert_same_run(run(plain_generator), expected)
    for name in saved:
        shutil.copytree(tmp_path / "all" / name, tmp_path / name / name)
        assert_same_run(run(plain_generator, tmp_path / name), expected)


def test_a_finished_run_trains_nothing_or_goes_on_to_more_passes(tmp_path):
    finished, events = run(plain_generator, tmp_path, num_passes=2), []
    before = names(tmp_path)
    assert_same_run(run(plain_generator, tmp_path, [events.append], num_passes=2), finished)
    assert ([event.step for event in events], names(tmp_path)) == ([12, 12], before)
    assert_same_run(run(plain_generator, tmp_path), run(plain_generator))


def test_a_readers_error_saves_the_batches_before_it(tmp_path):
    def failing():
        for at, sample in enumerate(plain_generator()):
            if (readers.current_pass(), at) == (1, 10):
                raise OSError("mine")
            yield sample

    with pytest.raises(OSError, match="mine"):
        run(failing, tmp_path)
    assert names(tmp_path)[-1].endswith("step-8")
    assert_same_run(run(plain_generator, tmp_path), run(plain_generator))


def draws_late():
    for at, sample in enumerate(SAMPLES):
        yield {**sample, "x": sample["x"] + (np.random.normal(0, 0.1, 5) if at >= 8 else 0)}


def shuffles_a_copy():
    return random.sample(SAMPLES, len(SAMPLES))


def shakes_the_weights(event):
    if isinstance(event, EndIteration):
        event.parameters["_out.wbias"] += np.random.normal(0, 0.01, 3)


@pytest.mark.parametrize(
    ("reader", "handlers"),
    [
        (draws_late, []),
        (shuffles_a_copy, [shakes_the_weights]),
        (
            readers.map_readers(
                lambda x: (x + np.random.rand(), 1), readers.np_array(np.eye(22, 5))
            ),
            [],
        ),
    ],
)
def test_the_global_generators_resume_whoever_draws_from_them(reader, handlers, tmp_path):
    for stop in (stop_at(EndIteration, 2), stop_at(BeginPass, 6)):
        run(reader, tmp_path, [*handlers, stop], num_passes=2)
    assert_same_run(*(run(reader, folder, handlers, num_passes=2) for folder in (tmp_path, None)))


def test_a_reader_with_a_state_is_refused_and_then_exact_with_replay_all(tmp_path):
    def make():
        samples, own = list(SAMPLES), np.random.default_rng(0)

        def reader():
            random.shuffle(samples)
            for sample in samples:
                yield {**sample, "x": sample["x"] + own.normal(0, 0.1, 5)}

        return reader

    run(make(), tmp_path, [stop_at(EndIteration, 14)])
    with pytest.raises(CheckpointError, match="replay_all=True"):
        run(make(), tmp_path)
    assert_same_run(run(make(), Checkpoints(tmp_path, replay_all=True)), run(make()))


@pytest.mark.parametrize(
    "make",
    [
        lambda pool: OwnPool({name: np.asfortranarray(each) for name, each in pool.items()}),
        lambda pool: parameters.ParameterPool(
            {name: np.float16(each) for name, each in pool.items()}
        ),
    ],
)
def test_transposed_and_half_precision_pools_resume(make, tmp_path):
    def start(**options):
        topology, pool = regression()
        pool = make(pool)
        SGDTrainer(optimizer.Adam()).train(
            regression_samples(), topology, pool, batch_size=4, **options
        )
        return {name: pool.get_parameter(name) for name in pool.get_names()}

    start(checkpoint=tmp_path, event_handler=stop_at(EndIteration, 2))
    assert_identical(start(checkpoint=tmp_path), start())


def test_a_rate_that_is_lowered_between_two_calls_is_kept(tmp_path):
    rule, model = optimizer.Momentum(0.08), regression()
    trainer = SGDTrainer(rule)
    trainer.train(
        regression_samples(),
        *model,
        1,
        None,
        lambda _: setattr(rule, "learning_rate", 0.04),
        checkpoint=tmp_path,
    )
    rule.learning_rate = 0.001
    trainer.train(regression_samples(), *model, 2, checkpoint=tmp_path)
    assert rule.learning_rate == 0.001


def test_training_in_another_thread(tmp_path):
    thread = threading.Thread(target=run, args=(SAMPLES, tmp_path, [stop_at(EndIteration, 8)]))
    thread.start()
    thread.join()
    assert names(tmp_path)[-1].endswith("step-8")
    assert_same_run(run(SAMPLES, tmp_path), run(SAMPLES))


class Counting:
    """An equation with a state of its own, and noise from the global generator."""

    calls = 0

    def __call__(self, value, gradient, velocity):
        self.calls += 1
        velocity[:] = 0.5 * velocity + gradient + np.random.normal(0, 0.1, value.shape)
        value -= 0.1 / self.calls * velocity

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def sometimes_on_the_host(value, gradient, square, *, step):
    square += gradient**2
    value -= 0.1 * gradient / np.sqrt(square) * (bool(value.any()) if step == 2 else 1)


@pytest.mark.filterwarnings("ignore:.*runs on the host")
@pytest.mark.parametrize(
    "make",
    [
        Counting,
        lambda: sometimes_on_the_host,
        lambda: optax.chain(optax.add_noise(0.1, 0.5, key=1), optax.adam(0.1)),
    ],
)
def test_every_form_of_update_resumes(make, tmp_path):
    def start(**options):
        np.random.seed(0)
        topology, pool = regression()
        SGDTrainer(make()).train(regression_samples(), topology, pool, 2, batch_size=4, **options)
        return pool

    start(checkpoint=tmp_path, event_handler=stop_at(EndIteration, 4))
    assert_identical(start(checkpoint=tmp_path), start())


def test_sequences_sparse_rows_and_a_metric_that_keeps_rows_resume(tmp_path):
    words = layer.data("words", data_type.integer_value_sequence(999))
    bag = layer.data("bag", data_type.sparse_binary_vector(999))
    label = layer.data("label", data_type.integer_value(2))
    out = layer.fc([layer.pooling(layer.embedding(words, 2)), bag], 2, act="softmax")
    topology = parse_network(layer.classification_cost(out, label), evaluator.auc(out, label))
    samples = [([n, 7] * (n % 5), [n], n % 2) for n in range(20)]
    trainer = SGDTrainer(optimizer.AdaGrad(0.1))

    def start(*handlers, **options):
        pool, events = parameters.create(topology), []
        trainer.train(
            readers.bucket(samples, 4),
            topology,
            pool,
            1,
            None,
            [events.append, *handlers],
            **options,
        )
        return dict(pool), getattr(events[-2], "metrics", None)

    start(stop_at(EndIteration, 3), checkpoint=tmp_path)
    assert_same_run(start(checkpoint=tmp_path), start())


class Seekable:
    def __init__(self, samples, version="1"):
        self.samples, self.version, self.given = samples, version, []

    def __call__(self):
        return self.starting_at(0)

    def starting_at(self, first):
        for at in range(first, len(self.samples)):
            self.given.append(at)
            yield self.samples[at]

    def fingerprint(self):
        return self.version


def test_a_source_that_can_seek_is_not_replayed(tmp_path):
    run(Seekable(SAMPLES), tmp_path, [stop_at(EndIteration, 4)], num_passes=1)
    for other in (Seekable(SAMPLES, "2"), Seekable(SAMPLES[::-1]), Seekable(SAMPLES[:12])):
        with pytest.raises(CheckpointError, match="data of pass 0 differs"):
            run(other, tmp_path, num_passes=1)
    source = Seekable(SAMPLES)
    assert_same_run(run(source, tmp_path, num_passes=1), run(SAMPLES, num_passes=1))
    assert source.given == [*range(4), *range(12, 22)]


ONE_CHANGED = [*SAMPLES[:5], {**SAMPLES[5], "x": SAMPLES[5]["x"] + 1e-3}, *SAMPLES[6:]]


@pytest.mark.parametrize(
    ("stop", "other"),
    [(3, ONE_CHANGED), (3, SAMPLES[:8]), (None, ONE_CHANGED), (None, SAMPLES + SAMPLES[:1])],
)
def test_other_data_is_refused_unless_that_is_turned_off(stop, other, tmp_path):
    run(SAMPLES, tmp_path, [stop_at(EndIteration, stop)], num_passes=1)
    before = names(tmp_path)
    with pytest.raises(CheckpointError, match="data of pass 0 differs .*check_data=False"):
        run(other, tmp_path, num_passes=2)
    assert names(tmp_path) == before
    _, history = run(other, Checkpoints(tmp_path, check_data=False), num_passes=2)
    assert [name for name, *_ in history].count("EndPass") == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": classifier(dropout=0.1)}, "topology differs .* layer '__dropout_0__'"),
        ({"batch_size": 5}, "batch_size=4, and this run has 5"),
        ({"seed": 1}, "seed=0"),
        ({"rule": lambda value, gradient: value}, "state does not fit"),
        ({"rule": optimizer.Adam()}, "rule="),
    ],
)
def test_another_run_is_refused_before_its_pool_is_touched(change, message, tmp_path):
    def start(model, rule=lambda v, g, m: v - g, batch_size=4, seed=0):
        SGDTrainer(rule, seed=seed).train(
            SAMPLES[:4], *model, batch_size=batch_size, checkpoint=tmp_path
        )

    start(classifier())
    change = {"model": classifier(), **change}
    before = dict(change["model"][1])
    with pytest.raises(CheckpointError, match=message):
        start(**change)
    assert_identical(change["model"][1], before)


def test_a_rate_that_the_user_changes_between_runs_is_kept(tmp_path):
    def start(rate, passes):
        rule = optimizer.Momentum(rate)

        def halve(event):
            if isinstance(event, EndPass):
                rule.learning_rate /= 2

        SGDTrainer(rule).train(
            regression_samples(), *regression(), passes, None, halve, checkpoint=tmp_path
        )
        return rule.learning_rate

    assert [start(0.08, 1), start(0.08, 2), start(0.01, 3)] == [0.04, 0.02, 0.005]


def test_states_come_back_as_they_were_or_are_refused():
    state = {
        1: (2.5, None),
        "a": [{"b"}, b"\xff", -np.inf],
        (3, 4): deque([True], 7),
        "n": np.float32(1),
    }
    restored = decode(encode({**state, "w": np.eye(2)[::-1]}, arrays := {}, ""), arrays)
    assert restored.pop("w").tolist() == [[0, 1], [1, 0]]
    assert repr(restored) == repr(state)
    with pytest.raises(ArgumentError, match="state_dict of Mine holds <built-in"):
        encode({"f": print}, {}, "Mine")


def test_a_missing_handler_is_reported(tmp_path):
    run(SAMPLES, tmp_path, num_passes=1)
    with pytest.warns(UserWarning, match="state of Meddler"):
        model = classifier(dropout=0.3, normalize=True)
        SGDTrainer(optimizer.Adam(0.01)).train(SAMPLES, *model, batch_size=4, checkpoint=tmp_path)
