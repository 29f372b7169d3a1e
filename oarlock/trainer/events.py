"""The events that handlers receive."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar, Protocol

from oarlock.base.errors import ArgumentError, StaleEventError
from oarlock.parameters import IParameterPool, ParameterPool
from oarlock.parameters.pool import store_of
from oarlock.parameters.store import Store
from oarlock.readers.protocol import ReaderLike
from oarlock.topology.compiler.graph import TopologyLike
from oarlock.trainer.metrics import SKIPPED, Numbers, Report, Reporter
from oarlock.trainer.optimizer.schedules import Rate, rate_at
from oarlock.trainer.runtime.stopwatch import Stopwatch
from oarlock.trainer.session import Session
from oarlock.trainer.validation import Validation

Handler = Callable[[Any], object]
"""A function of one event."""


class StopTraining(Exception):
    """Raise this in a handler to end `train()` cleanly. The pool keeps the weights it has then.

    Example:
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type, layer
        >>> from oarlock.trainer import EndPass, SGDTrainer, StopTraining, handlers, optimizer
        >>> x = layer.data("x", data_type.dense_vector(1))
        >>> y = layer.data("y", data_type.dense_vector(1))
        >>> cost = layer.square_error_cost(layer.fc(x, 1, name="line"), y)
        >>> model = topology.parse_network(cost)
        >>> pool = parameters.create(model)
        >>> @handlers.on(EndPass)
        ... def stop(event):
        ...     if event.cost < 0.001:
        ...         raise StopTraining
        >>> trainer = SGDTrainer(optimizer.Momentum(0.25))
        >>> trainer.train([{"x": [1.0], "y": [2.0]}], model, pool, 10**9, event_handler=stop)
    """


class LazyParameterPool(ParameterPool):
    """The weights as an event shows them. It copies nothing until it is read.

    It works like the pool while the event is being handled. After that it raises
    StaleEventError, so that it never passes newer weights off as the event's own.

    One made by hand shows `pool`, or the values of a `GradientMachine` of `oarlock.compat.paddle`.

    Attributes:
        need_copy, arrays: False and empty: writes reach the weights, so none wait to be copied.
    """

    need_copy = False
    arrays: Mapping[str, Any] = MappingProxyType({})

    def __init__(
        self, pool: IParameterPool | None = None, *, gradient_machine: IParameterPool | None = None
    ) -> None:
        shown = pool if gradient_machine is None else gradient_machine
        self._shown: Store | None = store_of(shown)

    @property
    def _store(self) -> Store:  # type: ignore[override]
        if self._shown is None:
            raise _stale()
        return self._shown

    def __repr__(self) -> str:
        return "<LazyParameterPool of a past event>" if self._shown is None else super().__repr__()


def _stale() -> StaleEventError:
    return StaleEventError(
        "This event is over, and training may have changed the weights since. To keep them, copy "
        "them in the handler: `kept = dict(event.parameters)`."
    )


class Running(Protocol):
    """What an event can ask of the run, while it is being handled."""

    pool: IParameterPool
    topology: TopologyLike
    session: Session
    validation: Validation

    def test(self, reader: ReaderLike[Any] | str | None, announcer: object) -> "TestResult": ...

    def report_gradient_norms(self) -> None: ...

    def stopwatch(self) -> Stopwatch: ...

    def at_exit(self, callback: Callable[[], object]) -> None: ...

    def note_handler(self, handler: object) -> None: ...

    def note_request(self) -> None: ...


@dataclass(eq=False, kw_only=True)
class BaseEvent:
    """Any event."""

    _run: Running | None = field(default=None, init=False, repr=False)
    _view: LazyParameterPool | None = field(default=None, init=False, repr=False)
    _handler: object = field(default=None, init=False, repr=False)

    @property
    def parameters(self) -> LazyParameterPool:
        """The weights at this event. Writes to them reach the next batch."""
        if self._view is None:
            self._view = LazyParameterPool(self._running().pool)
        return self._view

    paramters = parameters

    @property
    def averaged_parameters(self) -> ParameterPool:
        """The weights that tests use: with `ema` a copy of the averages, and else `parameters`."""
        averaged = self._running().session.averaged_pool()
        return self.parameters if averaged is None else averaged

    def test(
        self, reader: ReaderLike[Any] | str | None = None, *, announce: bool = False
    ) -> "TestResult":
        """Measure `reader` now. It may be the name of a test reader, and is by default the first.

        With `announce`, all handlers get the result as an event, after this one.
        """
        return self._running().test(reader, self._handler if announce else None)

    def _running(self) -> Running:
        if self._run is None:
            raise _stale()
        return self._run


def deliver(event: BaseEvent, run: Running, handlers: Iterable[Handler]) -> StopTraining | None:
    """Give the event to every handler, also after one has asked to stop, and return that request.

    The event shows the weights for just this long.
    """
    stop, event._run = None, run
    try:
        for handler in handlers:
            event._handler = handler
            try:
                handler(event)
            except StopTraining as request:
                stop = request
                run.note_request()
    finally:
        if event._view is not None:
            event._view._shown = None
        event._run = event._view = event._handler = None
    return stop


def note_handler(event: BaseEvent, handler: object) -> None:
    """Tell the run that a ready-made handler with a state gets its events, whoever calls it."""
    if (run := getattr(event, "_run", None)) is not None:
        run.note_handler(handler)


def session_at(event: BaseEvent) -> Session | None:
    """That of the run which is announcing the event, if one is."""
    return None if event._run is None else event._run.session


def validation_at(event: BaseEvent) -> Validation | None:
    """The test readers of the run which is announcing the event, if one is."""
    return None if event._run is None else event._run.validation


@dataclass(eq=False)
class BeginTraining(BaseEvent):
    """Before the first pass of a `train()` call. `step` batches were trained on earlier."""

    num_passes: int
    step: int

    @property
    def topology(self) -> TopologyLike:
        """The model, as `train()` was given it."""
        return self._running().topology

    def ask_for_gradient_norms(self) -> None:
        """Have this call's batches report their `gradient_norms`."""
        self._running().report_gradient_norms()

    def at_exit(self, callback: Callable[[], object]) -> None:
        """Have `callback()` run when this call ends, also if it raises."""
        self._running().at_exit(callback)

    def watch_time(self) -> Stopwatch:
        """Start dividing this call's time into parts, which the result's `seconds` gives."""
        return self._running().stopwatch()


@dataclass(eq=False)
class BeginPass(BaseEvent):
    """Before a pass's reader is called. `pass_id` counts from 0 in each `train()` call."""

    pass_id: int
    step: int


@dataclass(eq=False)
class BeginIteration(BaseEvent):
    """A batch has been read. Changes made now count for it, and `step` will be its number."""

    pass_id: int
    batch_id: int
    step: int


@dataclass(eq=False, init=False)
class CompleteTrainOneBatch(BaseEvent):
    """A batch's update is made. `step` counts from 1, across passes and `train()` calls.

    Reading `cost`, `metrics`, `skipped` or the weights waits for the device. Cost and metrics are
    this batch's own, from before its update, and stay readable if the event is kept.

    To try a handler out, make one by hand, as in `CompleteTrainOneBatch(0, 3, 0.5, pool)`.
    """

    pass_id: int
    batch_id: int
    step: int
    num_samples: int
    _report: Report = field(repr=False)
    _reporter: Reporter = field(repr=False)
    _fetch: Callable[[Report, int], Numbers] = field(repr=False)
    _rate: Rate | None = field(repr=False)
    _update: int = field(repr=False)
    # The cost, the metrics and the parameters of one that was made by hand.
    _given: tuple[float, dict[str, float], Any] | None = field(default=None, repr=False)

    def __init__(
        self,
        pass_id: int,
        batch_id: int,
        cost: float,
        parameters: IParameterPool | None = None,
        *,
        metrics: Mapping[str, float] | None = None,
        step: int = 1,
        num_samples: int = 1,
    ) -> None:
        self.pass_id, self.batch_id = pass_id, batch_id
        self.step, self.num_samples = step, num_samples
        self._given, self._rate = (cost, dict(metrics or {}), parameters), None

    @classmethod
    def _of_step(cls, *fields: Any) -> "CompleteTrainOneBatch":
        """The trainer's own, whose figures are still on the device."""
        event = cls.__new__(cls)
        event.pass_id, event.batch_id, event.step, event.num_samples = fields[:4]
        event._report, event._reporter, event._fetch, event._rate, event._update = fields[4:]
        return event

    @property
    def parameters(self) -> LazyParameterPool:
        """The weights after this batch. Writes to them reach the next one."""
        return self._given[2] if self._given else super().parameters

    paramters = parameters

    @property
    def cost(self) -> float:
        """The mean cost of the batch's samples. With several objectives, the first one's."""
        if self._given:
            return self._given[0]
        return self._reporter.cost(self._fetch(self._report, self.step))

    @property
    def metrics(self) -> dict[str, float]:
        """The batch's metrics by name, with the cost of each objective."""
        if self._given:
            return self._given[1]
        return self._reporter.metrics(self._fetch(self._report, self.step))

    @property
    def skipped(self) -> bool:
        """Whether the batch was not finite, and `skip_nonfinite` or the rule has left it out."""
        return not self._given and bool(self._fetch(self._report, self.step)[0][SKIPPED])

    @property
    def gradient_norms(self) -> dict[str, float] | None:
        """Each trained parameter's L2 norm before clipping, or None if the batch made no update."""
        if self._given or (names := self._report.transfer.norms) is None:
            raise ArgumentError(
                "Gradient norms are only computed on request. Call "
                "event.ask_for_gradient_norms() at BeginTraining."
            )
        norms = self._fetch(self._report, self.step)[0][self._reporter.width : SKIPPED].tolist()
        return dict(zip(names, norms, strict=True)) or None

    @property
    def learning_rate(self) -> float | None:
        """The rate of this batch's update, if the (first objective's) rule is built in."""
        return None if self._rate is None else rate_at(self._rate, self._update)


EndIteration = CompleteTrainOneBatch


@dataclass(eq=False)
class TestResult(BaseEvent):
    """The result of a test, after a pass. That of `trainer.test` has no pass and no step.

    `name` is the reader's key if `test_data_reader` is a dict, and otherwise None.
    """

    __test__: ClassVar[bool] = False  # The name would make pytest collect it in users' tests.

    cost: float
    metrics: dict[str, float]
    num_samples: int
    pass_id: int | None = None
    step: int | None = None
    name: str | None = None
    _announcers: tuple[str, ...] | None = field(default=None, init=False, repr=False)

    def __repr__(self) -> str:
        shown = ["cost", "metrics", "num_samples", "pass_id", "step", *["name"] * bool(self.name)]
        return f"TestResult({', '.join(f'{each}={getattr(self, each)!r}' for each in shown)})"


@dataclass(eq=False)
class EndPass(BaseEvent):
    """After a whole pass and its tests. Cost and metrics are those of its training batches."""

    cost: float
    metrics: dict[str, float]
    num_samples: int
    pass_id: int
    step: int


@dataclass(eq=False)
class EndTraining(BaseEvent):
    """The last event, unless `train()` raises. `stopped` says that a handler ended it early."""

    step: int
    stopped: bool
