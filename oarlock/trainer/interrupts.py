"""Holding Ctrl-C back while the weights are between owners."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class InterruptGuard:
    """Inside `with guard:`, a first Ctrl-C waits for the end of the block. A second does not.

    The step donates the pool's arrays. An exception between that call and the storing of its
    results would leave no weights at all.
    """

    def __init__(self) -> None:
        self._holding = False
        self._pending = False
        self._previous: Any = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Take over SIGINT. Only the main thread can, and only it is ever interrupted."""
        self._previous = signal.getsignal(signal.SIGINT)
        possible = threading.current_thread() is threading.main_thread() and callable(
            self._previous
        )
        try:
            if possible:
                signal.signal(signal.SIGINT, self._on_signal)
            yield
        finally:
            if possible and signal.getsignal(signal.SIGINT) == self._on_signal:
                signal.signal(signal.SIGINT, self._previous)

    def __enter__(self) -> None:
        self._holding = True

    def __exit__(self, *exception: object) -> None:
        self._holding = False
        if self._pending:
            self._on_signal(signal.SIGINT, None)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._pending = self._holding and not self._pending
        if not self._pending:
            self._previous(number, frame)
