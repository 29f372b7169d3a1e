"""Redoing, on a resume, what handlers have changed in a built-in rule's settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import numpy as np

from oarlock.base.errors import CheckpointError
from oarlock.trainer.optimizer import schedules

_SCHEDULES: dict[str, Any] = {
    each.__name__: each
    for each in (
        schedules.CosineDecay,
        schedules.ExponentialDecay,
        schedules.PiecewiseConstant,
        schedules.PolynomialDecay,
        schedules.StepDecay,
        schedules.Warmup,
    )
}


class Settings:
    """Tells the values that the script gave a rule from those that handlers set during a run."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._given, self._left = self._values(), self._values()
        # Those that a handler had set to a function, each with what it is after the resume.
        self._lost: dict[str, Any] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Surrounds a `train()` call. A change between two calls is the script's."""
        self._given |= {
            name: it for name, it in self._values().items() if _differ(it, self._left[name])
        }
        try:
            yield
        finally:
            self._left, self._lost = self._values(), {}

    def given(self) -> dict[str, Any]:
        """The script's values. A built-in schedule stands as its name and arguments."""
        return {
            name: it if _stored(it) is None else _stored(it) for name, it in self._given.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """A function that is not a built-in schedule stands as None."""
        current = self._values()
        replaced = [
            n for n, it in current.items() if _differ(it, self._given[n]) and _stored(it) is None
        ]
        return {
            "given": {name: _stored(each) for name, each in self._given.items()},
            "current": {name: _stored(each) for name, each in current.items()},
            "replaced": sorted({*replaced, *self._lost}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Redo what handlers changed, except where this run was given another value."""
        for name, value in state.get("current", {}).items():
            if name not in self._given:
                continue
            given, before = self._given[name], state["given"][name]
            if not (_stored(given) == before or (before is None and callable(given))):
                continue
            if value is not None:
                setattr(self._optimizer, name, _restored(value))
            elif name in state.get("replaced", ()):
                self._lost[name] = given

    def require_restored(self) -> None:
        """Before an update. By now, handlers have had their chance to set a function again."""
        if self._lost:
            for name, given in self._lost.items():
                if not _differ(getattr(self._optimizer, name), given):
                    raise CheckpointError(
                        f"A handler had set {type(self._optimizer).__name__}'s {name} to a "
                        "function, which a checkpoint cannot hold, so this resume would differ. "
                        "Give the rule that function in the script, or have the handler set it "
                        "again in a load_state_dict. Built-in schedules are saved."
                    )
            self._lost = {}

    def _values(self) -> dict[str, Any]:
        return {each.name: getattr(self._optimizer, each.name) for each in fields(self._optimizer)}


def _stored(value: Any) -> Any:
    """A number as it is, and a built-in schedule as its name and arguments."""
    if not callable(value):
        return value
    if not schedules.is_built_in(value):
        return None
    arguments = {each.name: getattr(value, each.name) for each in fields(value)}
    return {"schedule": type(value).__name__, **{n: _plain(it) for n, it in arguments.items()}}


def _differ(first: Any, second: Any) -> bool:
    """Functions that cannot be stored go by identity."""
    return first is not second and (_stored(first) is None or _stored(first) != _stored(second))


def _plain(argument: Any) -> Any:
    return _stored(argument) if callable(argument) else np.asarray(argument).tolist()


def _restored(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    arguments = {name: _restored(each) for name, each in stored.items() if name != "schedule"}
    return _SCHEDULES[stored["schedule"]](**arguments)
