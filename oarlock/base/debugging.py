"""The post-mortem debugger, where there is someone to use it."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar, overload

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError

F = TypeVar("F", bound=Callable[..., Any])

_SEEN = "_oarlock_debugged"


@overload
def debug(function: F) -> F: ...
@overload
def debug() -> AbstractContextManager[None]: ...
def debug(function: Callable[..., Any] | None = None) -> Any:
    """Open the debugger where an exception was raised: `@debug`, or `with debug():`.

    The exception then goes on its way. With no terminal it does so at once, so a batch job ends
    with a plain traceback rather than waits for input.
    """
    if function is None:
        return _watch()
    if not callable(function):
        raise ArgumentError(f"debug takes a function, or nothing, got {describe(function)}.")
    return _watch()(function)


def was_debugged(error: BaseException) -> bool:
    """Whether the debugger has been opened for `error`."""
    return hasattr(error, _SEEN)


@contextmanager
def _watch() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _on_terminal() and not was_debugged(error):
            import pdb

            vars(error)[_SEEN] = True
            print("".join(traceback.format_exception_only(error)), file=sys.stderr)
            print('Entering the debugger: "bt" shows the stack, "q" leaves.', file=sys.stderr)
            pdb.post_mortem(error.__traceback__)
        raise


def _on_terminal() -> bool:
    # A stream may be closed, or None.
    with suppress(AttributeError, ValueError):
        return sys.stdin.isatty() and sys.stdout.isatty()
    return False
