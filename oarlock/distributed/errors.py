"""What goes wrong between processes."""

from oarlock.base.errors import OarlockError


class ProcessError(OarlockError, RuntimeError):
    """The processes of a run disagree, or one of them has failed."""


class PeerError(ProcessError):
    """The cause lies in another process, which reports it."""


def lost_peer(cause: BaseException | None = None) -> PeerError:
    """The error for a collective that has failed, now or earlier."""
    reason = f" ({summary(cause)})" if cause else ""
    return PeerError(
        f"Another process has died, or cannot be reached{reason}. Start the run again."
    )


def summary(error: BaseException) -> str:
    """An error in one line."""
    text = " ".join(str(error).splitlines())[:1000]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
