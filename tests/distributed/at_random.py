"""Quiet processes do things at random between two steps, and the result must be one device's.

The arguments are the seeds, as for `range`.
"""

import faulthandler
import json
import random
import signal
import sys
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax

from oarlock.distributed import ProcessError, rank, world_size
from oarlock.trainer import BeginIteration, Checkpoints, EndIteration, StopTraining
from oarlock.trainer.checkpoints import checkpointer
from tests.distributed.cases import assert_same_weights
from tests.distributed.lone import BEGIN, END, RUN, SAMPLES, W, collective, train, wanted
from tests.distributed.quiet import at, resumed_from_first, terminate

NAMES, EVENTS, SCHEDULE = (W, "_hidden.wbias"), (END, BEGIN), "the schedule"
PLACES = *EVENTS, SCHEDULE
LOOKS = "", "", "", "", "read", "read", "test"
ACTS = "", "", "", "", "", "", "add", "add", "edit", "borrow", "stop", "signal"


def name_of(kind, step):
    return f"{kind.__name__} {step}"


class Plot:
    """What each process does at each place. All draw the same.

    It keeps no changing numbers, which a checkpoint would take for settings of the schedule.
    """

    def __init__(self, seed, total):
        draw, ranks = random.Random(seed), range(world_size())
        self.total, self.run = total, "first"
        self.saves = Checkpoints(f"run-{seed}", None, None, minutes=draw.choice([1, 60]))
        self.shards = draw.random() < 0.6
        self.acts = {it: [(draw.choice(ACTS), draw.choice(NAMES)) for _ in ranks] for it in EVENTS}
        self.acts[SCHEDULE] = [("", None) for _ in ranks]
        self.looks = {it: [draw.choice(LOOKS) for _ in ranks] for it in EVENTS}
        self.looks[SCHEDULE] = [draw.choice(["", "read"]) for _ in ranks]
        if draw.random() < 0.2:
            self.looks[draw.choice(EVENTS)] = ["test" for _ in ranks]
        self.naps = {it: [draw.choice([0, 0, 0.03]) for _ in ranks] for it in PLACES}
        self.fails_at, self.failer = draw.choice([*PLACES, *[None] * 4]), draw.choice(ranks)
        self.meets = {it: draw.choice([None, "before", "after"]) for it in EVENTS}
        for place in EVENTS:
            # No jitted collective may follow a lone test at its own event, or an error.
            if self.meets[place] and "test" in self.looks[place]:
                self.meets[place] = "before"
        if self.fails_at == END:
            self.meets[BEGIN] = None

    def added(self, place):
        """By name, what the first writer adds."""
        acts = reversed(list(enumerate(self.acts[place])))
        return {name: 0.01 * (it + 1) for it, (kind, name) in acts if kind in ("add", "edit")}

    def alone(self):
        def add(event):
            for name, change in self.added((type(event), event.step)).items():
                RUN.pool[name] += change

        return dict(train(*(at(*it, True, add) for it in EVENTS), devices=1, shard_weights=False))

    def together(self):
        def rate(step):
            if step == BEGIN[1]:
                self.play(SCHEDULE)
            return 0.1

        def handle(event):
            if isinstance(event, BeginIteration | EndIteration):
                self.events.append(name_of(type(event), event.step))
                if (place := (type(event), event.step)) in EVENTS:
                    self.play(place, event)

        self.events = []
        clock = SimpleNamespace(monotonic=lambda: 61 * (name_of(*END) in self.events))
        with mock.patch.object(checkpointer, "time", clock):
            return dict(train(handle, rate=rate, checkpoint=self.saves, shard_weights=self.shards))

    def resumed(self):
        self.run, self.events = "resumed", []
        while name_of(EndIteration, 8) not in self.events:
            found = self.together()
        return found

    def play(self, place, event=None):
        look, (kind, name) = self.looks[place][rank()], self.acts[place][rank()]
        self.meet(place, "before")
        time.sleep(self.naps[place][rank()])
        if look == "test":
            event.test(SAMPLES[:6])
        if look and self.run == "first":
            self.check(PLACES[: PLACES.index(place)], dict(RUN.pool))
        if kind == "add":
            RUN.pool[name] += 0.01 * (rank() + 1)
        elif kind in ("edit", "borrow"):
            RUN.pool.get_parameter(name)[...] += 0.01 * (rank() + 1) * (kind == "edit")
        self.meet(place, "after")
        if self.run == "first":
            if (self.fails_at, self.failer) == (place, rank()):
                raise ZeroDivisionError
            if kind == "stop":
                raise StopTraining
            if kind == "signal":
                terminate(event)

    def meet(self, place, when):
        if self.meets.get(place) == when:
            assert self.total() == jax.device_count()

    def check(self, earlier, found):
        weights = dict(wanted()[END[1]][0])
        for name, change in [it for place in earlier for it in self.added(place).items()]:
            weights[name] = weights[name] + change
        assert_same_weights(found, weights)


def play(plot):
    """The events of a first run with no error, which must be the same in all processes."""
    try:
        found, events = plot.together(), plot.events
    except (ZeroDivisionError, ProcessError) as error:
        events, note = None, error.__notes__[-1]
        if "ZeroDivisionError" not in repr(error):
            raise
        assert note == f"The run is saved at step {END[1]}."
    alone = plot.alone()
    if name_of(EndIteration, 8) in plot.events:
        assert_same_weights(found, alone)
        if plot.saves.minutes > 1:
            return events
    assert_same_weights(resumed_from_first(plot.saves.folder, plot.resumed), alone)
    return events


if __name__ == "__main__":
    warnings.simplefilter("error")
    signal.signal(signal.SIGTERM, lambda *_: None)
    wanted()
    total, results = collective(jax.devices()), {}
    for seed in range(*map(int, sys.argv[1:])):
        print("seed", seed, file=sys.stderr)
        faulthandler.dump_traceback_later(60, exit=True)
        results[seed] = play(Plot(seed, total))
    faulthandler.cancel_dump_traceback_later()
    Path(f"{rank()}.json").write_text(json.dumps(results))
