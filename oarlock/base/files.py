"""Reading files with clear errors, and writing them atomically."""

import errno
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, FileAccessError, MissingFileError, OarlockError

PathLike = str | os.PathLike[str]

# A Path keeps one slash of the two. One letter is a drive, and fsspec chains schemes with "::".
_URL = re.compile(r"(?:\w+::)*([A-Za-z][\w+.-]+):[/\\]")
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


def as_path(path: object, name: str = "path") -> Path:
    """Return `path` as a Path with `~` expanded, or refuse it by `name`."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"{name} must be a string or a Path, got {describe(path)}.")
    if "\0" in str(os.fspath(path)):
        raise ArgumentError(f"{name} cannot hold a zero byte, got {describe(path)}.")
    refuse_url(str(os.fspath(path)), name)
    local = Path(os.path.expanduser(path))
    # Path drops the "./" that tells a folder named "s3:" from a URL.
    return local.absolute() if _URL.match(str(local)) else local


def refuse_url(path: str, name: str) -> None:
    """The system would take `s3://bucket` for a local folder named `s3:`."""
    if found := _URL.match(path):
        raise ArgumentError(
            f"{name} must be a local path, but {path!r} is a URL ({found[1]}://). Only "
            "weights, topologies and the checkpoint folder of train() can be at a URL, given as a "
            "string. For other files, mount that storage or copy them. For a local folder that has "
            "this name, put ./ in front, in a string."
        )


@contextmanager
def file_errors(action: str, path: object) -> Iterator[None]:
    """Raise an OSError from the block again as "Cannot <action> <path>: <reason>", errno kept."""
    try:
        yield
    except OarlockError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
        raise kind(error.errno, f"Cannot {action} {path}: {error.strerror or error}.") from error


def read_bytes(path: Path) -> bytes:
    """The whole content of a file."""
    with file_errors("read", path):
        return path.read_bytes()


def refuse_stream(action: str, path: Path) -> None:
    """A pipe or a device cannot be read twice, and a file must never take its place."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise FileAccessError(
            errno.ESPIPE, f"Cannot {action} {path}: it is a pipe or a device. Name a file."
        )


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path to fill, then flush it to disk and move it over `path`.

    If the block fails, or the process dies, an earlier file at `path` stays whole. The temporary
    name starts with a dot. Missing folders are made, and a symbolic link is written through.
    """
    target = Path(os.path.realpath(path))
    temporary = _beside(target, "tmp")
    with file_errors("write", path):
        refuse_stream("write", path)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            earlier = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
            # A private file stays private even if its mode cannot be set afterwards.
            temporary.touch(0o666 if earlier is None else earlier | 0o600, exist_ok=False)
            mode = temporary.stat().st_mode if earlier is None else earlier
            yield temporary
            sync(temporary)
            _set_mode(temporary, mode)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
        sync_folder(target.parent)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder to fill with files, then flush it and put it in the place of `path`.

    If the block fails, an earlier folder stays whole. No system call swaps two folders everywhere,
    so a process that dies between the two moves leaves it beside `path`, with the suffix `.old`.
    """
    target = Path(os.path.realpath(path))
    temporary, earlier = _beside(target, "tmp"), _beside(target, "old")
    with file_errors("write", path):
        temporary.mkdir(parents=True)
        try:
            yield temporary
            for each in temporary.iterdir():
                sync(each, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
            sync_folder(temporary)
            if target.exists():
                _set_mode(temporary, target.stat().st_mode)
                target.rename(earlier)
            temporary.rename(target)
        finally:
            if earlier.exists() and not target.exists():
                earlier.rename(target)
            shutil.rmtree(temporary, ignore_errors=True)
        sync_folder(target.parent)
        shutil.rmtree(earlier, ignore_errors=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Replace the file at `path` atomically."""
    with atomic_path(path) as temporary:
        temporary.write_bytes(content)


def copy_file(source: Path, target: Path) -> None:
    """Copy a file, with its mode and times on the file systems that can set them."""
    shutil.copyfile(source, target)
    with suppress(OSError):
        shutil.copystat(source, target)


def sync_folder(path: Path) -> None:
    """Flush a folder's list of names to disk, on the systems that can."""
    with suppress(OSError):
        sync(path, os.O_RDONLY)


def sync(path: Path, flags: int = os.O_RDWR) -> None:
    """Flush a file to disk, on the file systems that have a call for it."""
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def _set_mode(path: Path, mode: int) -> None:
    """FAT, SMB and mounted buckets have one mode for all files, and refuse in many ways."""
    with suppress(OSError):
        path.chmod(stat.S_IMODE(mode))


def _beside(target: Path, suffix: str) -> Path:
    return target.parent / f".{target.name[:48]}.{secrets.token_hex(6)}.{suffix}"
