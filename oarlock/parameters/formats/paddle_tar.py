"""Paddle v2's tar: for each parameter, its file and then its config. It is never unpacked."""

import gzip
import io
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any, cast

from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError, FileFormatError, OarlockError
from oarlock.base.files import PathLike, atomic_path, file_errors
from oarlock.parameters.formats.common import (
    Arrays,
    Weights,
    by_name,
    check_member_names,
    check_room,
    check_types,
)
from oarlock.parameters.formats.paddle import config_of, parameter_file, take_parameter
from oarlock.proto import ParameterConfig
from oarlock.proto.io import parse_binary

GZIP_MAGIC = b"\x1f\x8b\x08"

_CONFIG = ".protobuf"
# Paddle writes no end-of-archive blocks. The owner's name says that this tar must have them.
_OWNER = "oarlock"
_MOST_PADDING = 1 << 24


def is_tar(head: bytes) -> bool:
    """Whether a file starts with a member's header."""
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace")
    except tarfile.TarError:
        return False
    return True


def read_tar(path: Path) -> Weights:
    """The parameters of a tar, plain or gzipped, in the order of their configs."""
    with file_errors("read", path), path.open("rb") as raw:
        pairs = take_tar(raw, path)
    return Weights(by_name(((config.name, array) for config, array in pairs), path))


def take_tar(raw: IO[bytes], what: PathLike) -> Iterator[tuple[ParameterConfig, NDArray[Any]]]:
    """Read all of an open tar, and give each parameter with its config. `what` names the file."""
    zipped, path = raw.read(len(GZIP_MAGIC)) == GZIP_MAGIC, Path(what)
    raw.seek(0)
    try:
        with gzip.GzipFile(fileobj=raw) if zipped else nullcontext(raw) as file:
            return _parameters(_read_members(cast(IO[bytes], file), path), path)
    except OarlockError:
        raise
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        raise FileFormatError(f"{path} is not a whole tar file ({error}).") from error


def write_tar(arrays: Arrays, path: Path) -> None:
    """Write a tar that Paddle's `Parameters.from_tar` reads, gzipped if the suffix says so."""
    zipped = path.suffix.lower() in (".gz", ".tgz")
    with (
        atomic_path(path) as temporary,
        temporary.open("wb") as raw,
        gzip.GzipFile("", "wb", 6, raw, mtime=0) if zipped else nullcontext(raw) as file,
    ):
        put_tar(cast(IO[bytes], file), arrays, {})


def put_tar(file: IO[bytes], arrays: Arrays, configs: Mapping[str, ParameterConfig]) -> None:
    """Write to an open file. A parameter that `configs` lacks gets the least that describes it."""
    check_types(arrays, ["float32"], "a Paddle tar")
    check_member_names(arrays, "a Paddle tar")
    if not arrays:
        raise ArgumentError("The pool is empty, so its tar would look like a wiped file.")
    for name in arrays:
        if name.endswith(_CONFIG):
            raise ArgumentError(
                f"Paddle would take {name!r} for a config, by its ending. Rename that parameter."
            )
        if not name.isascii():
            raise ArgumentError(
                f"In a tar Paddle finds only names in ASCII, and not {name!r}. Rename that "
                "parameter, or save as .safetensors."
            )
    with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT, encoding="utf-8") as tar:
        for name, array in arrays.items():
            config = io.BytesIO(configs.get(name, config_of(name, array)).SerializeToString())
            for member_name, content in ((name, parameter_file(array)), (name + _CONFIG, config)):
                member = tarfile.TarInfo(member_name)
                member.size, member.uname = content.getbuffer().nbytes, _OWNER
                tar.addfile(member, content)


def _read_members(file: IO[bytes], path: Path) -> dict[str, bytes]:
    members: dict[str, bytes] = {}
    end, ours = 0, False
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
        for member in tar:
            end, ours = member.offset_data, ours or member.uname == _OWNER
            if member.isdir():
                continue
            plain = member.isfile() and not member.issparse() and member.size >= 0
            if not plain or member.name in members:
                raise FileFormatError(f"{path} holds {member.name!r} twice, or not as a file.")
            check_room(2 * member.size, path)
            members[member.name] = cast(IO[bytes], tar.extractfile(member)).read()
            end += member.size + -member.size % tarfile.BLOCKSIZE
    # tarfile takes a damaged or cut header for the end. Reading on also checks gzip's checksum.
    file.seek(end)
    rest = file.read(_MOST_PADDING)
    unit = tarfile.RECORDSIZE if ours else tarfile.BLOCKSIZE
    closed = (end + len(rest)) % unit == 0 and (not ours or len(rest) >= 2 * tarfile.BLOCKSIZE)
    if not (members and closed) or rest.strip(b"\0") or file.read(1):
        raise FileFormatError(f"{path} is cut short or damaged after {len(members)} tar members.")
    return members


def _parameters(
    members: dict[str, bytes], path: Path
) -> Iterator[tuple[ParameterConfig, NDArray[Any]]]:
    for member in [name for name in members if name.endswith(_CONFIG)]:
        stem = member.removesuffix(_CONFIG)
        config = parse_binary(members.pop(member, b""), path, [ParameterConfig])
        # A tar that was packed again by hand has a folder in front of each name.
        if config is None or not f"/{stem}".endswith(f"/{config.name}"):
            raise FileFormatError(f"{member!r} in {path} is not the config of {stem!r}.")
        content, what = members.pop(stem, b""), f"Parameter {config.name!r} in {path}"
        yield config, take_parameter(io.BytesIO(content), len(content), what, config)
    for name in members:
        raise FileFormatError(
            f"{path} has no {name + _CONFIG!r} for {name!r}. It is cut short, or is not a tar of "
            "Paddle parameters."
        )
