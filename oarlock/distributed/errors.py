"""What goes wrong between processes."""

from oarlock.base.errors import OarlockError


class ProcessError(OarlockError, RuntimeError):
    """The processes of a run disagree, or one of them has failed."""


class PeerError(ProcessError):
    """The cause lies in another process, which reports it."""


def summary(error: BaseException) -> str:
    """An error in one line."""
    text = " ".join(str(error).splitlines())[:1000]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
