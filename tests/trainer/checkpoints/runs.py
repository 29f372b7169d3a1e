"""A small run with everything that a resume can get wrong."""

import random

import numpy as np

from oarlock import readers
from oarlock.trainer import (
    BeginIteration,
    BeginPass,
    BeginTraining,
    EndIteration,
    EndPass,
    SGDTrainer,
    StopTraining,
    TestResult,
    optimizer,
)
from tests.trainer.models import classifier, classifier_samples

SAMPLES, HELD_OUT = classifier_samples(22), classifier_samples(4, seed=1)


class Meddler:
    """Keeps a history, and changes the rate and the weights at every kind of event."""

    def __init__(self, rule):
        self.rule, self.history = rule, []

    def __call__(self, event):
        if isinstance(event, BeginTraining | BeginPass | BeginIteration):
            event.parameters["_out.wbias"] += 0.01
        if isinstance(event, BeginPass | TestResult):
            self.rule.learning_rate *= 0.9
        if isinstance(event, EndIteration | TestResult | EndPass):
            self.history.append((type(event).__name__, event.step, event.cost, dict(event.metrics)))

    def state_dict(self):
        return {"history": self.history}

    def load_state_dict(self, state):
        self.history = state["history"]


def plain_generator():
    """Shuffles and augments with the global generators, as most people's do."""
    samples = list(SAMPLES)
    random.shuffle(samples)
    for sample in samples:
        yield {**sample, "x": sample["x"] + np.random.normal(0, 0.1, 5)}


def pipeline():
    def augment(sample):
        noise = np.random.default_rng([readers.current_pass(), sample["label"]]).normal(0, 0.1, 5)
        return {**sample, "x": sample["x"] + noise}

    return readers.buffered(readers.xmap_readers(augment, readers.shuffle(SAMPLES, 8), 2, 4), 4)


def run(reader, checkpoint=None, handlers=(), num_passes=3, **options):
    """Do what starting a script does: everything is new but the folder."""
    random.seed(0)
    np.random.seed(0)
    topology, pool = classifier(dropout=0.3, normalize=True)
    meddler = Meddler(rule := optimizer.Adam(0.01))
    trainer = SGDTrainer(rule)
    handlers = [meddler, *handlers]
    trainer.train(
        reader, topology, pool, num_passes, HELD_OUT, handlers, 4, checkpoint=checkpoint, **options
    )
    return dict(pool), meddler.history


def stop_at(kind, step):
    def handler(event):
        if isinstance(event, kind) and event.step == step:
            raise StopTraining

    return handler


def names(folder):
    return sorted(each.name for each in folder.iterdir())
