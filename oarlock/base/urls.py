"""Files behind fsspec's URLs, such as `s3://bucket/run`."""

import errno
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from oarlock.base.errors import ArgumentError, MissingExtraError, OarlockError
from oarlock.base.files import as_path, file_errors

_URL = re.compile(r"(?:\w+::)*([A-Za-z][\w+.-]+)://")
# A password, and the signature of a presigned URL, must not get into logs.
_SECRETS = re.compile(r"(?<=://)[^/]*:[^/]*@|(?<=\?).*")


@dataclass(frozen=True)
class Url:
    """A file or a folder of an fsspec file system, with those of a Path's methods that we use.

    Its methods see what is there now, never a cached listing, and fail with an OSError.
    """

    text: str
    fs: Any = field(compare=False, repr=False)
    path: str = field(repr=False)

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}", self.fs, f"{self.path.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2].partition("?")[0]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Url":
        above, slash, name = self.path.rpartition("/")
        return Url(self.text.rpartition("/")[0], self.fs, above or "/") if slash and name else self

    def resolve(self) -> "Url":
        return self

    absolute = resolve

    def stat(self) -> dict[str, Any]:
        return dict(self._call("info"))

    def exists(self) -> bool:
        return self._type() is not None

    def is_file(self) -> bool:
        return self._type() == "file"

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def entries(self) -> dict[str, bool]:
        """For each name in this folder, whether it is a folder. A missing folder is empty."""
        with suppress(FileNotFoundError, NotADirectoryError):
            found = {it["name"].rstrip("/"): it["type"] for it in self._call("ls", detail=True)}
            found.pop(self.path, None)
            return {name.rpartition("/")[2]: kind == "directory" for name, kind in found.items()}
        return {}

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        return bytes(self._call("cat_file", start=start, end=end))

    def write_bytes(self, content: bytes) -> None:
        self._make_parent()
        self._call("pipe_file", content)

    def write_chunks(self, chunks: Iterable[bytes | memoryview]) -> None:
        """If this fails, the file may be left with a part of its content."""
        if self.fs.protocol == "memory":
            # There a file cannot grow while another thread lists or reads it.
            self.write_bytes(b"".join(chunks))
            return
        self._make_parent()
        with _os_errors(), self.fs.open(self.path, "wb") as file:
            for chunk in chunks:
                file.write(chunk)

    def download(self, target: Path) -> None:
        # Not `get_file`: on memory://, all that have a file open share one position in it.
        target.write_bytes(self.read_bytes())

    def upload(self, source: Path) -> None:
        """An object store replaces the file at once, when all of it has arrived."""
        self._make_parent()
        with _os_errors():
            self.fs.put_file(str(source), self.path)

    def rename(self, target: "Url") -> None:
        """An object store copies, and then deletes."""
        self._call("mv", target.path)

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(*[FileNotFoundError] * missing_ok):
            self._call("rm_file")

    def rmdir(self) -> None:
        if self._has_folders():
            self._call("rmdir")

    def _make_parent(self) -> None:
        if self._has_folders():
            self.parent._call("makedirs", exist_ok=True)

    def _has_folders(self) -> bool:
        """An object store's paths start with a bucket, which is not ours to make or remove."""
        return self.path.startswith("/")

    def _type(self) -> str | None:
        with suppress(FileNotFoundError):
            return str(self.stat()["type"])
        return None

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        with _os_errors():
            self.fs.invalidate_cache()
            return getattr(self.fs, method)(self.path, *arguments, **options)


Location = Path | Url


def as_location(given: object, name: str = "path") -> Location:
    """A Url for a string such as "s3://bucket/run", and otherwise what `as_path` gives."""
    if isinstance(given, Url):
        return given
    if not isinstance(given, str) or not (found := _URL.match(given)):
        return as_path(given, name)
    text = _SECRETS.sub("", given).rstrip("/?")
    try:
        import fsspec
        from fsspec.implementations.local import LocalFileSystem
    except ImportError as error:
        raise MissingExtraError.of(f"The URL {text}", "fsspec", "fsspec") from error
    try:
        with file_errors("open", text):
            # A shared one could get a stale listing from another thread.
            fs, path = fsspec.url_to_fs(given, skip_instance_cache=True)
    except OarlockError:
        raise
    except ImportError as error:
        raise MissingExtraError(f"{text} needs fsspec's package for {found[1]}: {error}") from error
    except Exception as error:
        raise ArgumentError(f"{name} is the URL {text}, which fsspec refuses: {error}") from error
    return Path(path) if isinstance(fs, LocalFileSystem) else Url(text, fs, path.rstrip("/"))


def is_same_file(first: Location, second: Location) -> bool:
    """Whether both exist, and are one."""
    if isinstance(first, Path) and isinstance(second, Path):
        return first.exists() and second.exists() and first.samefile(second)
    return first == second and first.exists()


@contextmanager
def staging(folder: Url) -> Iterator[Path]:
    """Yield an empty local folder that stands in for `folder`, which errors then name instead."""
    with tempfile.TemporaryDirectory(prefix="oarlock-") as name:
        local = Path(name).resolve()
        try:
            yield local
        except OarlockError as error:

            def renamed(text: Any) -> Any:
                return text.replace(str(local), str(folder)) if isinstance(text, str) else text

            error.args = tuple(map(renamed, error.args))
            if isinstance(error, OSError):
                error.strerror = renamed(error.strerror)
            raise


@contextmanager
def downloaded(
    source: Location, beside: Iterable[str] = (), *, folders: bool = False
) -> Iterator[Path]:
    """Yield a local path to read `source` at, with those of the files `beside` it that exist.

    A folder may hold any amount of other things, so it comes empty unless `folders` are asked for.
    """
    if isinstance(source, Path):
        yield source
        return
    with staging(source.parent) as local:
        with file_errors("read", source):
            _download(source, local, folders)
            for name in set(beside) - {source.name}:
                _download(source.parent / name, local, False)
        yield local / source.name


@contextmanager
def uploaded(target: Location) -> Iterator[Path]:
    """Yield a local path to write `target` at. Files that are put beside it go beside `target`."""
    if isinstance(target, Path):
        yield target
        return
    with staging(target.parent) as local:
        yield local / target.name
        with file_errors("write", target):
            for each in sorted(local.iterdir()):
                (target.parent / each.name).upload(each)


def _download(source: Url, folder: Path, whole: bool) -> None:
    # An object's key may hold any text, and must not lead out of the folder.
    if Path(source.name).name != source.name or source.name in ("", ".."):
        return
    if source.is_file():
        source.download(folder / source.name)
    elif entries := source.entries():
        (folder / source.name).mkdir()
        for name in entries if whole else ():
            _download(source / name, folder / source.name, whole)


@contextmanager
def _os_errors() -> Iterator[None]:
    """Each store's client has errors of its own, as for a lost connection or missing keys."""
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, "No such file, folder or bucket") from error
    except (OSError, OarlockError, MemoryError):
        raise
    except Exception as error:
        raise OSError(errno.EIO, str(error) or type(error).__name__) from error
