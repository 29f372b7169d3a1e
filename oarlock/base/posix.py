"""Refusing what needs POSIX signals on a system that lacks them."""

import os
import signal

from oarlock.base.errors import ArgumentError

_NEEDED = ("SIGKILL", "SIGUSR1", "SIGUSR2", "pthread_sigmask", "siginterrupt")


def require_posix_signals(feature: str, way_out: str) -> None:
    """Raise unless processes can be shielded from signals, and ended by them."""
    if os.name != "posix" or not all(hasattr(signal, name) for name in _NEEDED):
        raise ArgumentError(
            f"{feature} needs POSIX signals, as Linux and macOS have, and this system lacks them. "
            f"{way_out}"
        )
