"""One call of a solver's `step`, as a reader and two handlers on SGDTrainer."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from oarlock.base.errors import ArgumentError, DivergenceError
from oarlock.compat.caffe.data.sources import Batch, Source
from oarlock.compat.caffe.machine import copied
from oarlock.compat.caffe.passes import Inputs
from oarlock.compat.caffe.process import say
from oarlock.trainer.events import (
    BaseEvent,
    BeginIteration,
    BeginTraining,
    CompleteTrainOneBatch,
    EndPass,
    Handler,
    TestResult,
    deliver,
)

if TYPE_CHECKING:
    from oarlock.compat.caffe.solver import Solver

# A batch this far back has been computed, so reading its gradient's norm waits for nothing.
_LAG = 32


def log_clipping(norm: float, limit: float) -> None:
    """Caffe's line, if gradients of this norm are clipped."""
    if 0 <= limit < norm:
        say(
            f"Gradient clipping: scaling down gradients (L2 norm {norm:g} > {limit:g}) by scale "
            f"factor {limit / norm:g}"
        )


class _Read(NamedTuple):
    """One batch: an array for each top of a data layer, and what each source gave for it."""

    arrays: Batch
    taken: list[tuple[Source, Batch]]


class Iterations:
    """`before` and `after` go round the program's own handlers.

    Attributes:
        latest: The events of the last `average_loss` iterations, a list for each.
        stepped: The iterations at which the policy has taken a step.
        closed: Whether it has come to the end of a `solve`, which a handler may prevent.
    """

    def __init__(
        self,
        solver: "Solver",
        count: int,
        handlers: Sequence[Handler],
        *,
        shows: bool,
        closes: bool,
    ) -> None:
        self._solver, self._handlers, self._closes = solver, handlers, closes
        self._given, self._machine = solver.param, solver.net._machine
        self._size, self._display = self._given.iter_size, self._given.display * shows
        self._batches = count * self._size
        self.latest: deque[list[CompleteTrainOneBatch]] = deque(maxlen=self._given.average_loss)
        self.stepped: list[int] = []
        self.closed = False
        self._ahead: deque[_Read] = deque()
        self._unlogged: deque[CompleteTrainOneBatch] = deque()
        self._kept: Inputs | None = None
        self._has_shown = False
        self._status: str | None = None
        self._shown_at = solver.iter, time.perf_counter()
        self._scalars = solver._scalars()

    def reader(self) -> Iterator[Batch]:
        """The batches, whose samples are as the topology takes them."""
        machine = self._machine
        shapes = {blob: machine.translation.shapes[v] for v, blob in machine.whole.known.items()}
        for _ in range(self._batches):
            read = _Read({}, [])
            self._ahead.append(read)
            for source in machine.sources.values():
                read.taken.append((source, batch := source.take()))
                for top in source.tops:
                    blob = machine.blobs[top]
                    read.arrays[top] = array = batch[top] if top in batch else blob.data.copy()
                    if array.shape != shapes[top]:
                        raise source.data_error(
                            f"gives {top!r} the new shape {array.shape} inside one step() call. "
                            "Resize or crop the data, or reshape an input between calls."
                        )
            by_sample = machine.translation.by_sample
            yield {top: each if by_sample else each[None] for top, each in read.arrays.items()}

    def before(self, event: BaseEvent) -> None:
        """What Caffe does, less the snapshot."""
        if isinstance(event, CompleteTrainOneBatch):
            self._complete(event)
        elif isinstance(event, BeginIteration) and event.batch_id % self._size == 0:
            self._begin(event)
        elif isinstance(event, BeginTraining):
            self._start()
            event.at_exit(self._leave)
            if self._given.clip_gradients >= 0:
                event.ask_for_gradient_norms()
        elif isinstance(event, EndPass):
            self._log_clipping()
            if self._closes:
                self.closed = True
                losses = [self.mean(each, lambda event: event.cost) for each in self.latest]
                self._solver._close(losses, partial(self._announce, event))

    def after(self, event: BaseEvent) -> None:
        """What must see the changes that handlers have made to the weights."""
        solver = self._solver
        if isinstance(event, BeginIteration):
            self._keep(event)
        ended = isinstance(event, CompleteTrainOneBatch) and self._ends_iteration(event.batch_id)
        if ended and self._is_due(self._given.snapshot, solver.iter):
            self._log_clipping()
            solver.snapshot()

    @staticmethod
    def mean(
        events: Sequence[CompleteTrainOneBatch], figure: Callable[[CompleteTrainOneBatch], float]
    ) -> float:
        """A figure over the batches of one iteration."""
        return sum(map(figure, events)) / len(events)

    def losses(self) -> dict[str, float]:
        """The last iteration's loss as "total", and each output that is one number."""
        events = self.latest[-1]
        outputs = {name: sum(each.metrics[name] for each in events) for name in self._scalars}
        total = self.mean(events, lambda event: event.cost)
        return {**{name: each / len(events) for name, each in outputs.items()}, "total": total}

    @staticmethod
    def _is_due(interval: int, iteration: int) -> bool:
        return interval > 0 and iteration % interval == 0

    def _ends_iteration(self, batch_id: int) -> bool:
        return (batch_id + 1) % self._size == 0

    def _start(self) -> None:
        self._machine.withhold()

    def _keep(self, event: BeginIteration) -> None:
        """Copy the weights, if more than the step's report will be asked of this batch."""
        solver, machine = self._solver, self._machine
        if self._handlers and (blob := machine.edited_seed()):
            raise ArgumentError(
                f"A handler has changed the diff of {blob!r}, which this call's step does not "
                "read. Change it between calls, or in a callback of solver.add_callback."
            )
        has_arrays = len(self._scalars) < len(machine.translation.outputs)
        is_shown = has_arrays and self._is_due(self._display, solver.iter)
        if self._ends_iteration(event.batch_id) and (
            event.batch_id + 1 == self._batches or is_shown
        ):
            span = machine.whole
            known = {value: self._ahead[0].arrays[blob] for value, blob in span.known.items()}
            weights = copied(machine.weights.on_device(span.parameters))
            self._kept = Inputs(weights, known, np.uint32(solver._step_seed), np.uint32(event.step))

    def _test(self, announce: Callable[[TestResult], None]) -> None:
        solver, given = self._solver, self._given
        if self._is_due(given.test_interval, solver.iter) and (
            solver.iter or given.test_initialization
        ):
            self._log_clipping()
            solver._test_all(announce)

    def _begin(self, event: BeginIteration) -> None:
        self._test(partial(self._announce, event))
        self._set_rate()

    def _set_rate(self) -> None:
        solver = self._solver
        self._status = solver._set_rate()
        if self._status:
            self.stepped.append(solver.iter)

    def _announce(self, during: BaseEvent, event: BaseEvent) -> None:
        if stop := deliver(event, during._running(), self._handlers):
            raise stop

    def _complete(self, event: CompleteTrainOneBatch) -> None:
        solver = self._solver
        if event.batch_id % self._size == 0:
            self.latest.append([])
        self.latest[-1].append(event)
        self._fill_blobs(event)
        if not self._ends_iteration(event.batch_id):
            return
        if self._handlers or self._given.snapshot_diff:
            solver._show_changes()
        shows = self._is_due(self._display, solver.iter)
        self._log_clipping(leave=0 if shows or self._status else _LAG)
        if shows:
            self._show_loss(event)
        if self._status:
            say(self._status)
        if shows:
            say(f"Iteration {solver.iter}, lr = {event.learning_rate:g}")
        if self._given.clip_gradients >= 0:
            self._unlogged.append(event)
        solver._iter += 1

    def _fill_blobs(self, event: CompleteTrainOneBatch) -> None:
        machine, kept = self._machine, self._kept
        for _, batch in self._ahead.popleft().taken:
            for top, array in batch.items():
                machine.blobs[top]._replace(array, array.shape)
        ready = {name: lambda name=name: event.metrics[name] for name in self._scalars}
        if kept is None:
            if self._has_shown:
                machine.withhold()
                self._has_shown = False
            for name, source in ready.items():
                if name not in machine.fed:
                    machine.blobs[name]._memory().set(source)
            return
        machine.show(kept, ready, with_diffs=True)
        self._kept, self._has_shown = None, True

    def _show_loss(self, event: CompleteTrainOneBatch) -> None:
        solver = self._solver
        loss = np.mean([self.mean(each, lambda event: event.cost) for each in self.latest])
        (iteration, then), now = self._shown_at, time.perf_counter()
        self._shown_at, speed = (solver.iter, now), (solver.iter - iteration) / (now - then)
        say(
            f"Iteration {solver.iter} ({speed:g} iter/s, {now - then:g}s/{self._display} iters), "
            f"loss = {loss:g}"
        )
        outputs = {name: solver.net.blobs[name].data for name in solver.net.outputs}
        solver._report("Train", solver.net, outputs, "")

    def _log_clipping(self, leave: int = 0) -> None:
        while len(self._unlogged) > leave:
            norms = self._unlogged.popleft().gradient_norms or {}
            # The step has the mean over an iteration's batches, where Caffe has their sum.
            log_clipping(math.hypot(*norms.values()) * self._size, self._given.clip_gradients)

    def _leave(self) -> None:
        while self._ahead:
            for source, batch in self._ahead.pop().taken:
                source.give_back(batch)
        with suppress(DivergenceError):
            self._log_clipping()
