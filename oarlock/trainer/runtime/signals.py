"""Letting signals act only where no work can be lost."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

from oarlock.distributed.group import ProcessGroup

_STOPPING = (signal.SIGINT, signal.SIGTERM)
# JAX aborts, noisily, a process that sees the root's coordinator end before itself.
_ROOT_LINGERS_SECONDS = 0.5
# A scheduler signals a job's processes one by one, and may come to the workers first.
_STOP_FOLLOWS_SECONDS = 1.0
_SIGCHLD = getattr(signal, "SIGCHLD", None)


class Interrupted(BaseException):
    """Leaves the loop, from a place where the run can be saved, after SIGINT or SIGTERM."""


class SignalGuard:
    """Inside `with guard:`, a signal's handler waits for the end of the block.

    The step donates the pool's arrays. A handler that ran between that call and the storing of its
    results would find no weights, and one that raised there would leave none. Only a second Ctrl-C
    does not wait.

    In a group, a stop counts once an all-gather has made it known, so all stop at the same place.

    Attributes:
        requested: With `saves_first`, the SIGINT or SIGTERM that waits for the run to be saved.
        hurried: A second Ctrl-C has come.
    """

    def __init__(self, group: ProcessGroup, *, saves_first: bool) -> None:
        self.requested: int | None = None
        self.hurried = False
        self._group = group
        self._is_alone = group.size == 1
        self._saves_first = saves_first or not self._is_alone
        self._pid = os.getpid()
        self._holding = 0
        self._abandonable = self._waiting = False
        self._pending: list[int] = []
        self._handlers: dict[int, Any] = {}
        self._lacks_child_handler = False
        group.share_signal(None)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Stand before every Python signal handler. They only ever run in the main thread."""
        if threading.current_thread() is threading.main_thread():
            for number in map(int, signal.valid_signals()):
                handler = signal.getsignal(number)
                if callable(handler) or (handler is signal.SIG_DFL and self._stops(number)):
                    self._handlers[number] = handler
            self._lacks_child_handler = _SIGCHLD is not None and _SIGCHLD not in self._handlers
        try:
            for number in self._handlers:
                signal.signal(number, self._on_signal)
            yield
        finally:
            self._lacks_child_handler = False
            for number, handler in self._handlers.items():
                if signal.getsignal(number) == self._on_signal:
                    signal.signal(number, handler)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """A block that may stall and can be abandoned, so a stop request ends it at once.

        In a group, it ends only a `reading` block inside it.
        """
        try:
            self._abandonable, self._waiting = True, self._is_alone
            self.check()
            yield
        finally:
            self._abandonable = self._waiting = False
            self._adopt_child_handler()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A block with no collective in it, which this process's own signal may end at once."""
        try:
            self._waiting = self._abandonable
            if self._waiting and self.requested is not None:
                raise Interrupted
            yield
        finally:
            self._waiting = False

    def check(self) -> None:
        """Raise Interrupted if a stop was requested."""
        if self._group.agreed_signal(self.requested):
            raise Interrupted

    def check_if_waiting(self) -> None:
        """After the all-gather that follows `reading`."""
        if self._abandonable:
            self.check()

    def pass_on(self) -> None:
        """Let the requested signal do what it would have done, now that its handler is back."""
        self.requested = self.requested or self._group.agreed_signal(None)
        self._group.share_signal(None)
        if self.requested is not None:
            if not (self._is_alone or self._group.rank):
                time.sleep(_ROOT_LINGERS_SECONDS)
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

    def _adopt_child_handler(self) -> None:
        """torch sets one for SIGCHLD when a loader first starts workers, and so during the run."""
        if self._lacks_child_handler and _SIGCHLD and callable(found := signal.getsignal(_SIGCHLD)):
            self._lacks_child_handler = False
            self._handlers[_SIGCHLD] = found
            signal.signal(_SIGCHLD, self._on_signal)

    def _stop_follows(self) -> bool:
        """Whether a stop has been requested, or is within a moment."""
        deadline = time.monotonic() + _STOP_FOLLOWS_SECONDS
        while self._saves_first and self.requested is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return self.requested is not None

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
            self._group.share_signal(self.requested)
            self._adopt_child_handler()
            if self._waiting and not self._holding:
                raise Interrupted
        elif not self._holding:
            self._run_handler(number, frame)
        elif number not in self._pending:
            self._pending.append(number)

    def _run_handler(self, number: int, frame: FrameType | None) -> None:
        if callable(handler := self._handlers[number]):
            try:
                handler(number, frame)
            except Exception:
                # torch raises for a worker that the same SIGTERM has ended, which must not keep
                # the run from being saved.
                if number != _SIGCHLD or os.getpid() != self._pid or not self._stop_follows():
                    raise
        else:
            signal.signal(number, handler)
            signal.raise_signal(number)
