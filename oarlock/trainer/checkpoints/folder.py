"""A run's folder: one owner at a time, and saves that are atomic, durable and in the background."""

import errno
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from oarlock.base.errors import CheckpointError
from oarlock.base.files import file_errors, sync, sync_folder
from oarlock.parameters.checkpoints import FILES, checkpoint_name, list_checkpoints

_LOCK = ".lock"
_LEFT_OVER = re.compile(r"\.checkpoint-\d+-step-\d+\.(unfinished|pruned)")

_held: set[int] = set()


def _drop_inherited_locks() -> None:
    """A forked child that outlived its killed parent would keep the restarted run out."""
    while _held:
        os.close(_held.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_locks)


class Folder:
    """Holds the folder's lock from construction to `close`.

    Attributes:
        damaged: Checkpoints that do not count among those to keep.
    """

    def __init__(self, path: Path, keep: int | None) -> None:
        self.path = path
        self.damaged: Collection[Path] = ()
        self._keep = keep
        self._writer: threading.Thread | None = None
        self._error: BaseException | None = None
        self._closed = False
        with file_errors("keep checkpoints in", path):
            if all((path / name).exists() for name in FILES):
                raise CheckpointError(
                    f"{path} is one checkpoint, and not a run's folder. Pass the folder that holds "
                    "it, or to resume from this very one, copy it into a new folder and pass that."
                )
            path.mkdir(parents=True, exist_ok=True)
            sync_folder(path.parent)
            self._lock = _lock(path / _LOCK)
        _held.add(self._lock)
        with suppress(OSError):
            for each in path.iterdir():
                if _LEFT_OVER.fullmatch(each.name):
                    _remove(each)

    def save(self, step: int, files: Callable[[], dict[str, bytes]]) -> None:
        """Start writing a checkpoint. `files` is called in the background for its content."""
        self.wait()
        # A daemon, so that a second Ctrl-C need not wait for it.
        self._writer = threading.Thread(
            target=self._write, args=(step, files), name="oarlock-checkpoint", daemon=True
        )
        self._writer.start()

    def raise_error(self) -> None:
        """Raise, once, what a save has failed with."""
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def wait(self) -> None:
        """Let the latest save end."""
        if self._writer is not None:
            self._writer.join()
        self.raise_error()

    def close(self) -> None:
        """Let another run have the folder. A save that is still going on is dropped."""
        self._closed = True
        if self._lock in _held:
            with suppress(OSError):
                (self.path / _LOCK).unlink()
            _held.remove(self._lock)
            os.close(self._lock)

    def _write(self, step: int, files: Callable[[], dict[str, bytes]]) -> None:
        try:
            earlier = list_checkpoints(self.path)
            target = self.path / checkpoint_name(earlier, step)
            unfinished = self.path / f".{target.name}.unfinished"
            with file_errors("write the checkpoint", target):
                try:
                    unfinished.mkdir()
                    for name, content in files().items():
                        (unfinished / name).write_bytes(content)
                        sync(unfinished / name)
                    sync_folder(unfinished)
                    if self._closed:
                        return
                    unfinished.rename(target)
                    sync_folder(self.path)
                finally:
                    _remove(unfinished)
            self._prune([*earlier, target])
        except BaseException as error:
            self._error = error

    def _prune(self, checkpoints: list[Path]) -> None:
        if self._keep is None:
            return
        oldest_kept = [each for each in checkpoints if each not in self.damaged][-self._keep :][0]
        for each in checkpoints[: checkpoints.index(oldest_kept)]:
            with file_errors("remove the old checkpoint", each):
                # One that holds a file of the user's is theirs now.
                if not each.is_symlink() and set(os.listdir(each)) <= set(FILES):
                    _remove(each.rename(each.with_name(f".{each.name}.pruned")))


def _remove(checkpoint: Path) -> None:
    """Delete our own files, and the folder if that leaves it empty."""
    with suppress(OSError):
        for name in FILES:
            (checkpoint / name).unlink(missing_ok=True)
        checkpoint.rmdir()


def _lock(path: Path) -> int:
    """The system drops this lock when its process ends, however that happens."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if not _try_lock(descriptor, path.parent):
                return descriptor
            # The last owner may have removed this file between our opening and locking it.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)


def _try_lock(descriptor: int, folder: Path) -> bool:
    """False on a file system without locks, as Lustre and NFS can be mounted."""
    try:
        _take(descriptor)
    except OSError as error:
        if isinstance(error, BlockingIOError) or error.errno == errno.EACCES:
            raise CheckpointError(
                f"Another run is using the checkpoint folder {folder}. Wait for it to end, or "
                "give this run a folder of its own."
            ) from None
        warnings.warn(
            f"Cannot lock {folder}: {error.strerror or error}. Checkpoints are saved as usual, but "
            "nothing keeps a second run out of that folder.",
            stacklevel=1,
        )
        return False
    return True


def _take(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
