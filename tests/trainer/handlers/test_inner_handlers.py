"""Ready-made handlers that a handler of the user's calls, in a run that is stopped and resumed."""

from functools import partial

import numpy as np
import pytest

from oarlock import ArgumentError, parameters, readers
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import EndIteration, EndPass, SGDTrainer, StopTraining, handlers, optimizer

_x, _y = (layer.data(name, data_type.dense_vector(1)) for name in "xy")
MODEL = parse_network(layer.square_error_cost(layer.fc(_x, 1), _y))
READER = readers.np_array(x=np.ones((4, 1)), y=np.ones((4, 1)))


def train(handler, folder=None, stop_at=None, rule=None):
    def stop(event):
        if isinstance(event, EndIteration) and event.step == stop_at:
            raise StopTraining

    trainer, pool = SGDTrainer(rule or optimizer.Momentum(0.1)), parameters.create(MODEL)
    trainer.train(READER, MODEL, pool, 9, READER, [handler, stop], 2, checkpoint=folder)
    return pool


def call_all(inner, event):
    for each in inner:
        each(event)


class Group:
    def __init__(self, inner):
        self.by_name = {str(at): each for at, each in enumerate(inner)}

    def __call__(self, event):
        call_all(self.by_name.values(), event)


HELD = []


def in_a_global(inner):
    HELD[:] = inner
    return lambda event: [each(event) for each in HELD]


WRAPPERS = {
    "closure": lambda inner: lambda event: call_all(inner, event),
    "global": in_a_global,
    "partial": lambda inner: partial(call_all, inner),
    "object": Group,
    "method": lambda inner: Group(inner).__call__,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_resumed_run_decides_and_logs_as_an_unbroken_one(wrap, tmp_path):
    def script(name, *stops):
        thirds = []
        for stop_at in (*stops, None):
            rule, history = optimizer.Momentum(0.1), handlers.History()
            inner = [
                history,
                handlers.CSVLog(tmp_path / f"{name}.csv"),
                handlers.ReduceOnPlateau(rule, patience=3, min_delta=100),
                handlers.on(EndPass, lambda event: thirds.append(event.step), every=3),
                handlers.EarlyStopping(patience=6, min_delta=100),
            ]
            pool = train(wrap(inner), tmp_path / name, stop_at, rule)
        log = (tmp_path / f"{name}.csv").read_text()
        weights = [pool[name].tolist() for name in pool]
        return thirds, rule.learning_rate, history.state_dict()["batch"]["seen"], log, weights

    unbroken = script("whole")
    assert unbroken[:3] == ([6, 12], pytest.approx(0.001), 14)
    assert script("pieces", 5) == unbroken


def test_a_filtered_method_that_its_object_calls_keeps_its_count(tmp_path):
    steps = []

    class Reporter:
        def __call__(self, event):
            self.report(event)

        @handlers.on(EndPass, every=3)
        def report(self, event):
            steps.append(event.step)

    train(Reporter(), tmp_path, stop_at=5)
    train(Reporter(), tmp_path)
    assert steps == [6, 12, 18]


def test_a_handler_that_is_only_looked_at_is_left_alone(tmp_path):
    for stop_at, best in ((3, 1.0), (None, 2.0)):
        other = handlers.EarlyStopping()
        other.best = best
        train(lambda event, other=other: other.best, tmp_path, stop_at)
    assert other.best == 2.0


class MakesItLate:
    stopper = None

    def __call__(self, event):
        self.stopper = self.stopper or handlers.EarlyStopping(patience=3, min_delta=100)
        self.stopper(event)


class SavesItItself(MakesItLate):
    def state_dict(self):
        return self.stopper.state_dict()

    def load_state_dict(self, state):
        self.stopper = handlers.EarlyStopping(patience=3, min_delta=100)
        self.stopper.load_state_dict(state)


def test_one_that_is_made_during_the_run_is_refused_unless_its_owner_saves_it(tmp_path):
    with pytest.raises(ArgumentError, match="EarlyStopping was called by another handler"):
        train(MakesItLate(), tmp_path / "refused")
    train(MakesItLate())
    train(SavesItItself(), tmp_path / "run", stop_at=5)
    train(resumed := SavesItItself(), tmp_path / "run")
    assert resumed.stopper.stopped and resumed.stopper.best_step == 2
