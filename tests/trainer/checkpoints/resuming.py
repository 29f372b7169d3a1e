"""Breaking off a run on any loader, and seeing that a resume ends as an unbroken run does."""

import random

import numpy as np

from oarlock import parameters
from oarlock.trainer import Checkpoints, EndIteration, EndPass, SGDTrainer, optimizer
from tests.trainer.checkpoints.runs import stop_at
from tests.trainer.models import assert_identical, regression, regression_samples

ROWS = regression_samples(40)
TOPOLOGY, _ = regression()
TRAINER = SGDTrainer(optimizer.Momentum(0.01, 0.9))
# Ten batches a pass: the first, one with many read ahead, one after reading has ended, and an end.
STOPS = [(EndIteration, 1), (EndIteration, 15), (EndIteration, 19), (EndPass, 20)]


def train(reader, checkpoint=None, handlers=(), **options):
    pool = parameters.create(TOPOLOGY)
    options = {"num_passes": 3, "batch_size": 4, **options}
    TRAINER.train(reader, TOPOLOGY, pool, event_handler=handlers, checkpoint=checkpoint, **options)
    return pool


def check_resumes(start, folder, stops=STOPS, **settings):
    """`start()` does what the top of a script does, and gives the arguments of `train`."""

    def run(checkpoint=None, *handlers):
        random.seed(0)
        np.random.seed(0)
        options = start()
        return train(
            checkpoint=checkpoint, handlers=[*options.pop("handlers", ()), *handlers], **options
        )

    unbroken = run()
    for number, stop in enumerate(stops):
        saves = Checkpoints(folder / str(number), **settings)
        run(saves, stop_at(*stop))
        assert_identical(run(saves), unbroken)
    return unbroken
