"""The user's objects whose state a checkpoint holds."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, Protocol

from oarlock.base.errors import ArgumentError


class Stateful(Protocol):
    """A handler or an update equation that keeps a state of its own."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


class ReadyMade:
    """One of our own handlers. A checkpoint finds it also where another handler calls it.

    Attributes:
        _owner: The handler behind it whose state it saves, if any.
        _has_own_state: Whether there is more to its state than that.
    """

    _owner: Any = None
    _has_own_state = True

    def _fit(self, state: Any) -> int:
        """How surely a stored state of its class is its own, from 0 for no sign of that."""
        return 0

    def _final_weights(self) -> Mapping[str, Any]:
        """What it would put into the pool if the run ended now."""
        return self._owner._final_weights() if isinstance(self._owner, ReadyMade) else {}


class EquationStates:
    """The states that update equations keep themselves, for undoing a step.

    Attributes:
        owners: Those of the equations that have one.
    """

    def __init__(self, equations: Sequence[object]) -> None:
        self.owners = list(statefuls(equations).values())
        self._copies: list[Any] = []

    def copy(self) -> None:
        """Before a step."""
        self._copies = [deepcopy(each.state_dict()) for each in self.owners]

    def restore(self) -> None:
        """Give them back what `copy` took."""
        for owner, state in zip(self.owners, self._copies, strict=True):
            owner.load_state_dict(state)


def statefuls(candidates: Sequence[object]) -> dict[str, Stateful]:
    """Those that have a state, by class name, so that other handlers can come and go."""
    found: dict[str, Stateful] = {}
    for candidate in candidates:
        owner: Any = getattr(candidate, "__self__", candidate)
        if not hasattr(owner, "state_dict") or any(owner is each for each in found.values()):
            continue
        kind = _state_name(owner)
        if not hasattr(owner, "load_state_dict"):
            raise ArgumentError(f"{kind} has a state_dict, but no load_state_dict to resume with.")
        earlier = sum(_state_name(each) == kind for each in found.values())
        found[f"{kind} #{earlier + 1}" if earlier else kind] = owner
    return found


def _state_name(owner: object) -> str:
    """A handler that wraps another gives that one's name."""
    return getattr(owner, "_state_name", type(owner).__name__)
