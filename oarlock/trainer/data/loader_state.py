"""A loader's own state, taken as batches are read, since the trainer reads ahead of its steps."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from oarlock.base.errors import ArgumentError
from oarlock.base.ranks import world_size
from oarlock.readers.foreign import forget_start, state_methods
from oarlock.trainer.checkpoints.codec import decode, encode

_TENSOR = "torch.Tensor"
# A state may hold the order of a whole data set. So much of it may be copied for each batch.
_BYTES_A_BATCH = 4096


class Bookmarks:
    """The state of one pass, from the first of a reader, its loader and its iterator to have one.

    With several processes there is none: they would have to agree on whether to trust it.
    """

    def __init__(self, start: Any = None) -> None:
        """`start` is from `take`, and is set as soon as something can take it."""
        self._start = start
        self._get: Callable[[], Any] | None = None
        self._holder: object = None
        self._batches_to_wait = 0
        self.undo: Callable[[], object] = lambda: None

    @property
    def found(self) -> bool:
        """Whether anything has a state."""
        return self._get is not None

    def offer(self, holder: object, *, lasts: bool) -> None:
        """Look at one of the three. If it `lasts` beyond the pass, `undo` puts its state back."""
        if self.found or world_size() > 1 or not (methods := state_methods(holder)):
            return
        (self._get, put), self._holder = methods, holder
        if self._start is not None:
            if lasts and (before := self.take()) is not None:
                self.undo = lambda: put(_restored(before))
            put(_restored(self._start))

    def started(self) -> None:
        """Say that the loader has begun from `start`, so that later passes must not."""
        forget_start(self._holder)

    def take_if_due(self) -> Any:
        """Call this before each batch. It gives None for most of them if the state is large."""
        self._batches_to_wait -= 1
        return self.take() if self._batches_to_wait < 0 else None

    def take(self) -> Any:
        """A copy of the state, or None if there is none that a checkpoint can hold."""
        if self._get is not None:
            arrays: dict[str, Any] = {}
            state = _mapped(self._get(), _from_torch)
            with suppress(ArgumentError):
                plain = encode(state, arrays, "the loader")
                size = len(repr(plain)) + sum(each.nbytes for each in arrays.values())
                self._batches_to_wait = size // _BYTES_A_BATCH
                return decode(plain, arrays)
        return None


def _restored(state: Any) -> Any:
    return _mapped(state, _to_torch)


def _mapped(state: Any, change: Callable[[Any], Any]) -> Any:
    state = change(state)
    if isinstance(state, dict):
        return {key: _mapped(each, change) for key, each in state.items()}
    if type(state) in (list, tuple):
        return type(state)(_mapped(each, change) for each in state)
    return state


def _from_torch(value: Any) -> Any:
    is_tensor = isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
    return {_TENSOR: np.asarray(value)} if is_tensor else value


def _to_torch(value: Any) -> Any:
    is_tensor = isinstance(value, dict) and _TENSOR in value
    return sys.modules["torch"].tensor(value[_TENSOR]) if is_tensor else value
