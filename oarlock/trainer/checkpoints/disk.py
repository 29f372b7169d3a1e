"""A run's folder on a file system: a lock for one owner, and a rename to mark a whole save."""

import errno
import os
import re
import secrets
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from oarlock.base.errors import CheckpointError
from oarlock.base.files import sync, sync_folder
from oarlock.base.runs import (
    BASE,
    CHECKPOINT,
    RESCUED,
    checkpoint_name,
    is_checkpoint_file,
    list_checkpoints,
)
from oarlock.base.urls import Location
from oarlock.parameters.files import Chunks

_LOCK = ".lock"
_LEFT_OVER = re.compile(
    rf"\.({CHECKPOINT.pattern}|{BASE.pattern}|{RESCUED.pattern}|probe-\w+)\.(unfinished|pruned)"
)

_held: set[int] = set()


def _drop_inherited_locks() -> None:
    """A forked child that outlived its killed parent would keep the restarted run out."""
    while _held:
        os.close(_held.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_locks)


class Disk:
    """A `Storage` that holds the folder's lock from construction to `close`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._closed = False
        path.mkdir(parents=True, exist_ok=True)
        sync_folder(path.parent)
        self._lock = _lock(path / _LOCK)
        _held.add(self._lock)
        with suppress(OSError):
            for each in path.iterdir():
                if _LEFT_OVER.fullmatch(each.name):
                    _remove(each)

    def checkpoints(self) -> list[Location]:
        return list_checkpoints(self._path)

    def claim(self) -> None:
        """The lock has seen to that."""

    def next_name(self, step: int) -> str:
        return checkpoint_name(self.checkpoints(), step)

    def add_file(self, name: str, chunks: Chunks) -> None:
        unfinished = self._path / f".{name}.unfinished"
        try:
            _write(unfinished, chunks)
            unfinished.replace(self._path / name)
            sync_folder(self._path)
        finally:
            _remove(unfinished)

    def stage(self, name: str) -> str:
        (unfinished := self._path / f".{name}.unfinished").mkdir(exist_ok=True)
        return unfinished.name

    @contextmanager
    def probe(self) -> Iterator[str]:
        (path := self._path / f".probe-{secrets.token_hex(8)}.unfinished").touch()
        try:
            yield path.name
        finally:
            _remove(path)

    def add_checkpoint(self, name: str, files: Iterable[tuple[str, Chunks]]) -> bool:
        unfinished = self._path / f".{name}.unfinished"
        try:
            unfinished.mkdir(exist_ok=True)
            for file, chunks in files:
                _write(unfinished / file, chunks)
            sync_folder(unfinished)
            if self._closed:
                return False
            unfinished.rename(self._path / name)
            sync_folder(self._path)
        finally:
            _remove(unfinished)
        return True

    def remove_checkpoint(self, name: str) -> None:
        checkpoint = self._path / name
        if not checkpoint.is_symlink() and all(map(is_checkpoint_file, os.listdir(checkpoint))):
            _remove(checkpoint.rename(self._path / f".{name}.pruned"))

    def close(self) -> None:
        self._closed = True
        if self._lock in _held:
            with suppress(OSError):
                (self._path / _LOCK).unlink()
            _held.remove(self._lock)
            os.close(self._lock)


def _write(path: Path, chunks: Chunks) -> None:
    with path.open("wb") as file:
        file.writelines(chunks)
    sync(path)


def _remove(path: Path) -> None:
    """Delete a file, or our own files in a folder, and the folder if that leaves it empty."""
    with suppress(OSError):
        if not path.is_dir():
            path.unlink()
            return
        for name in filter(is_checkpoint_file, os.listdir(path)):
            (path / name).unlink(missing_ok=True)
        path.rmdir()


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
