"""Letting signals act only where no work can be lost."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

_STOPPING = (signal.SIGINT, signal.SIGTERM)


class Interrupted(BaseException):
    """Leaves the loop, from a place where the run can be saved, after SIGINT or SIGTERM."""


class InterruptGuard:
    """Inside `with guard:`, a signal's handler waits for the end of the block.

    The step donates the pool's arrays. A handler that ran between that call and the storing of its
    results would find no weights, and one that raised there would leave none. Only a second Ctrl-C
    does not wait.

    Attributes:
        requested: With `saves_first`, the SIGINT or SIGTERM that waits for the run to be saved.
        hurried: A second Ctrl-C has come.
    """

    def __init__(self, *, saves_first: bool) -> None:
        self.requested: int | None = None
        self.hurried = False
        self._saves_first = saves_first
        self._pid = os.getpid()
        self._holding = 0
        self._waiting = False
        self._pending: list[int] = []
        self._handlers: dict[int, Any] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Stand before every Python signal handler. They only ever run in the main thread."""
        if threading.current_thread() is threading.main_thread():
            for number in map(int, signal.valid_signals()):
                handler = signal.getsignal(number)
                if callable(handler) or (handler is signal.SIG_DFL and self._stops(number)):
                    self._handlers[number] = handler
        try:
            for number in self._handlers:
                signal.signal(number, self._on_signal)
            yield
        finally:
            for number, handler in self._handlers.items():
                if signal.getsignal(number) == self._on_signal:
                    signal.signal(number, handler)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """A block that may stall and can be abandoned, so a stop request ends it at once."""
        try:
            self._waiting = True
            self.check()
            yield
        finally:
            self._waiting = False

    def check(self) -> None:
        """Raise Interrupted if a stop was requested."""
        if self.requested is not None:
            raise Interrupted

    def pass_on(self) -> None:
        """Let the requested signal do what it would have done, now that its handler is back."""
        if self.requested is not None:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                with suppress(OSError, ValueError):
                    stream.flush()
            signal.raise_signal(self.requested)

    def __enter__(self) -> None:
        self._holding += 1

    def __exit__(self, *exception: object) -> None:
        self._holding -= 1
        if (
            self._pending
            and not self._holding
            and threading.current_thread() is threading.main_thread()
        ):
            # The stack runs each handler, in order of arrival, even if an earlier one raises.
            with ExitStack() as stack:
                while self._pending:
                    stack.callback(self._run_handler, self._pending.pop(), None)

    def _stops(self, number: int) -> bool:
        return self._saves_first and number in _STOPPING

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        again = number in self._pending or self.requested is not None
        if os.getpid() != self._pid:
            # A forked child has inherited this handler, and has no run to save.
            self._run_handler(number, frame)
        elif number == signal.SIGINT and again:
            self._pending, self.hurried = [], True
            self._run_handler(number, frame)
        elif self._stops(number):
            self.requested = self.requested or number
            if self._waiting and not self._holding:
                raise Interrupted
        elif not self._holding:
            self._run_handler(number, frame)
        elif number not in self._pending:
            self._pending.append(number)

    def _run_handler(self, number: int, frame: FrameType | None) -> None:
        if callable(handler := self._handlers[number]):
            handler(number, frame)
        else:
            signal.signal(number, handler)
            signal.raise_signal(number)
