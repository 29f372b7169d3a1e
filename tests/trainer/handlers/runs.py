"""A small run, started as a script would start it: everything is new but the files."""

from oarlock.trainer import EndIteration, EndPass, SGDTrainer, TestResult, optimizer
from tests.trainer.models import classifier, classifier_samples

SAMPLES, HELD_OUT = classifier_samples(20), classifier_samples(8, seed=1)
BATCHES = 5


class Killed(Exception):
    """An error in a handler saves nothing, so the files are left as after a kill."""


class Witness:
    """Reads every figure at its event."""

    def __init__(self):
        self.rows = []

    def __call__(self, event):
        kinds = {EndIteration: "batch", EndPass: "pass", TestResult: "test"}
        if type(event) in kinds:
            error = event.metrics["classification_error"]
            self.rows.append((kinds[type(event)], event.step, event.cost, error))


def trainer_of(rule=None):
    return SGDTrainer(rule or optimizer.Momentum(0.1))


def run(handlers, num_passes=3, *, rule=None, samples=SAMPLES, test=HELD_OUT, **options):
    topology, pool = classifier()
    trainer_of(rule).train(samples, topology, pool, num_passes, test, handlers, 4, **options)
    return pool


def raise_at(error, kind, step):
    def handler(event):
        if isinstance(event, kind) and event.step == step:
            raise error

    return handler


def result(cost, step=None, **metrics):
    return TestResult(cost, metrics, 1, 0, step)
