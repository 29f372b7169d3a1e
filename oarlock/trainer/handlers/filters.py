"""Giving a handler only some of the events."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import UnionType
from typing import Any, get_args, overload

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.trainer.checkpoints.stateful import ReadyMade
from oarlock.trainer.events import (
    BaseEvent,
    BeginIteration,
    BeginPass,
    BeginTraining,
    CompleteTrainOneBatch,
    EndTraining,
    note_handler,
)

Handler = Callable[[Any], object]
EventTypes = type[BaseEvent] | tuple[type[BaseEvent], ...] | UnionType

_OF_A_BATCH = (BeginIteration, CompleteTrainOneBatch)
_WITHOUT_FIGURES = (BeginTraining, BeginPass, BeginIteration, EndTraining)


class Follower(ReadyMade, ABC):
    """A ready-made handler. Behind a filter it still gets the events that have no figures, since
    it starts, stops and tidies up at those.
    """

    @abstractmethod
    def __call__(self, event: BaseEvent) -> None:
        note_handler(event, self)


@overload
def on(events: EventTypes, *, every: int = 1) -> Callable[[Callable[..., object]], Handler]: ...
@overload
def on(events: EventTypes, handler: Handler, *, every: int = 1) -> Handler: ...
def on(events: EventTypes, handler: Handler | None = None, *, every: int = 1) -> Any:
    """A handler that passes only some events on to `handler`. Without one, a decorator.

    Args:
        events: An event class, or several as a tuple or with `|`.
        handler: A function or an object. If it has a state, checkpoints still save that.
        every: Pass the batches whose step this divides, and every such event of other classes,
            counted across `train()` calls and resumes.

    Example:
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type, layer
        >>> from oarlock.trainer import EndIteration, SGDTrainer, handlers, optimizer
        >>> x = layer.data("x", data_type.dense_vector(1))
        >>> y = layer.data("y", data_type.dense_vector(1))
        >>> cost = layer.square_error_cost(layer.fc(x, 1, name="line"), y)
        >>> model = topology.parse_network(cost)
        >>> pool = parameters.create(model)
        >>> @handlers.on(EndIteration, every=2)
        ... def report(event):
        ...     print("step", event.step)
        >>> trainer = SGDTrainer(optimizer.Momentum(0.25))
        >>> trainer.train([{"x": [1.0], "y": [2.0]}], model, pool, 4, event_handler=report)
        step 2
        step 4
    """
    kinds = events if isinstance(events, tuple) else get_args(events) or (events,)
    if not kinds or not all(isinstance(k, type) and issubclass(k, BaseEvent) for k in kinds):
        raise ArgumentError(
            f"on() needs an event class or several, as in on(EndPass | TestResult), got "
            f"{describe(events)}."
        )
    wrap = functools.partial(_Filter, kinds, whole_number("every", every))
    return wrap if handler is None else wrap(handler)


class _Filter(ReadyMade):
    def __init__(self, kinds: tuple[type, ...], every: int, handler: Any) -> None:
        if isinstance(handler, BaseEvent):
            raise ArgumentError(
                "on() was given no handler. Write on(EndPass, handler), or use it as a decorator."
            )
        idle = (inspect.isclass, inspect.iscoroutinefunction, inspect.isgeneratorfunction)
        if not callable(handler) or any(test(handler) for test in idle):
            raise ArgumentError(
                f"on() needs a plain function or an instance to call, got {describe(handler)}. "
                "Join several event classes with |, as in on(EndPass | TestResult, every=2)."
            )
        functools.update_wrapper(self, handler, updated=())
        self._kinds, self._every, self._handler = kinds, every, handler
        self._follows: bool = isinstance(handler, Follower) or getattr(handler, "_follows", False)
        # By class, how many have come and the step of the latest, which a resume may send again.
        self._seen: dict[str, tuple[int, int | None]] = {}

        owner = getattr(handler, "__self__", handler)
        self._owner = owner if hasattr(owner, "state_dict") else None
        name = getattr(owner, "_state_name", getattr(owner, "__name__", type(owner).__name__))
        if self._owner is not None and not hasattr(owner, "load_state_dict"):
            raise ArgumentError(f"{name} has a state_dict, but no load_state_dict to resume with.")
        # A filter with nothing to save has no state, and so can come and go between runs.
        self._has_own_state = every > 1 and not all(issubclass(it, _OF_A_BATCH) for it in kinds)
        if self._has_own_state:
            self._state_name = f"on({name})"
            self.state_dict, self.load_state_dict = self._state, self._load_state
        elif self._owner is not None:
            self._state_name = name
            self.state_dict, self.load_state_dict = owner.state_dict, owner.load_state_dict

    def __call__(self, event: Any) -> None:
        if self._has_own_state:
            note_handler(event, self)
        wanted = isinstance(event, self._kinds) and self._is_due(event)
        if wanted or (self._follows and isinstance(event, _WITHOUT_FIGURES)):
            self._handler(event)

    def __get__(self, instance: object, owner: type | None = None) -> "_Filter":
        """As a method's decorator, it gives each instance a filter of its own."""
        if instance is None or not inspect.isfunction(self._handler):
            return self
        filters: dict[str, _Filter] = vars(instance).setdefault("_event_filters", {})
        if (name := self._handler.__qualname__) not in filters:
            filters[name] = _Filter(self._kinds, self._every, self._handler.__get__(instance))
        return filters[name]

    def _is_due(self, event: Any) -> bool:
        if self._every == 1 or isinstance(event, _OF_A_BATCH):
            return self._every == 1 or bool(event.step % self._every == 0)
        count, step = self._seen.get(kind := type(event).__name__, (0, None))
        count += event.step is None or event.step != step
        self._seen[kind] = count, event.step
        return bool(count % self._every == 0)

    def _fit(self, state: Any) -> int:
        if not isinstance(self._owner, ReadyMade):
            return 0
        return self._owner._fit(state.get("handler") if self._has_own_state else state)

    def _state(self) -> dict[str, Any]:
        inner = {} if self._owner is None else {"handler": self._owner.state_dict()}
        return {"seen": dict(self._seen), **inner}

    def _load_state(self, state: dict[str, Any]) -> None:
        self._seen = dict(state["seen"])
        if self._owner is not None and "handler" in state:
            self._owner.load_state_dict(state["handler"])
