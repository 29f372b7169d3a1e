"""The events that handlers receive."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

from oarlock.base.errors import StaleEventError
from oarlock.parameters import IParameterPool, ParameterPool
from oarlock.parameters.pool import store_of
from oarlock.parameters.store import Store
from oarlock.trainer.reports import Numbers, Report, Reporter


class StopTraining(Exception):
    """Raise this in a handler to end `train()` cleanly. The pool keeps the weights it has then."""


class LazyParameterPool(ParameterPool):
    """The weights as an event shows them. It copies nothing until it is read.

    It works like the pool while the event is being handled. After that it raises
    StaleEventError, so that it never passes newer weights off as the event's own.
    """

    def __init__(self, pool: IParameterPool) -> None:
        self._shown: Store | None = store_of(pool)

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


@dataclass(eq=False, kw_only=True)
class BaseEvent:
    """Any event."""

    _pool: IParameterPool | None = field(default=None, init=False, repr=False)
    _view: LazyParameterPool | None = field(default=None, init=False, repr=False)

    @property
    def parameters(self) -> LazyParameterPool:
        """The weights at this event. Writes to them reach the next batch."""
        if self._pool is None:
            raise _stale()
        if self._view is None:
            self._view = LazyParameterPool(self._pool)
        return self._view

    paramters = parameters


def open_event(event: BaseEvent, pool: IParameterPool) -> None:
    """Let an event show the weights."""
    event._pool = pool


def close_event(event: BaseEvent) -> None:
    """End an event's access to the weights."""
    if event._view is not None:
        event._view._shown = None
    event._pool = event._view = None


@dataclass(eq=False)
class BeginTraining(BaseEvent):
    """Before the first pass of a `train()` call. `step` batches were trained on earlier."""

    num_passes: int
    step: int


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


@dataclass(eq=False)
class CompleteTrainOneBatch(BaseEvent):
    """A batch's update is made. `step` counts from 1, across passes and `train()` calls.

    Reading `cost`, `metrics` or the weights waits for the device. The figures are this batch's
    own, from before its update, and stay readable if the event is kept.
    """

    pass_id: int
    batch_id: int
    step: int
    num_samples: int
    _report: Report = field(repr=False)
    _reporter: Reporter = field(repr=False)
    _verify: Callable[[int], None] = field(repr=False)

    @property
    def cost(self) -> float:
        """The mean cost of the batch's samples."""
        return self._reporter.cost(self._numbers())

    @property
    def metrics(self) -> dict[str, float]:
        """The batch's metrics by name."""
        return self._reporter.metrics(self._numbers())

    def _numbers(self) -> Numbers:
        numbers = self._report.fetch()
        if numbers[0][-1]:
            self._verify(self.step)
        return numbers


EndIteration = CompleteTrainOneBatch


@dataclass(eq=False)
class TestResult(BaseEvent):
    """Figures on test data, after a pass. `trainer.test` returns one too, with no pass or step."""

    __test__: ClassVar[bool] = False  # The name would make pytest collect it in users' tests.

    cost: float
    metrics: dict[str, float]
    num_samples: int
    pass_id: int | None = None
    step: int | None = None


@dataclass(eq=False)
class EndPass(BaseEvent):
    """After a whole pass and its test. The figures are those of its training batches."""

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
