"""Holding signals back while the weights are between owners."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any


class InterruptGuard:
    """Inside `with guard:`, a signal's handler waits for the end of the block.

    The step donates the pool's arrays. A handler that ran between that call and the storing of its
    results would find no weights, and one that raised there would leave none. Only a second Ctrl-C
    does not wait.
    """

    def __init__(self) -> None:
        self._holding = False
        self._pending: list[int] = []
        self._handlers: dict[int, Any] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Stand before every Python signal handler. They only ever run in the main thread."""
        if threading.current_thread() is threading.main_thread():
            found = ((number, signal.getsignal(number)) for number in signal.valid_signals())
            self._handlers = {number: handler for number, handler in found if callable(handler)}
        try:
            for number in self._handlers:
                signal.signal(number, self._on_signal)
            yield
        finally:
            for number, handler in self._handlers.items():
                if signal.getsignal(number) == self._on_signal:
                    signal.signal(number, handler)

    def __enter__(self) -> None:
        self._holding = True

    def __exit__(self, *exception: object) -> None:
        self._holding = False
        if self._pending:
            # The stack runs each handler, in order of arrival, even if an earlier one raises.
            with ExitStack() as stack:
                while self._pending:
                    number = self._pending.pop()
                    stack.callback(self._handlers[number], number, None)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._holding:
            self._handlers[number](number, frame)
        elif number not in self._pending:
            self._pending.append(number)
        elif number == signal.SIGINT:
            self._pending.remove(number)
            self._handlers[number](number, frame)
