"""Reading and writing messages as text and as binary."""

import codecs
import os
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf import text_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from oarlock.base.errors import ArgumentError, ConfigError, FileFormatError
from oarlock.base.files import PathLike, file_errors, write_bytes
from oarlock.base.tables import printable
from oarlock.base.text import decode_text

M = TypeVar("M", bound=Message)

TEXT_SUFFIXES = (".pbtxt", ".txtpb", ".textproto", ".prototxt", ".protostr", ".txt")
BINARY_SUFFIXES = (".pb", ".binpb", ".bin")

_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19]")
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# Caffe2's earlier name for a field, outside strings and comments.
_OLD_DEVICE_ID = re.compile(r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|#.*)|\bcuda_gpu_id\b""")
_HEAD = 32
_FIXED32 = 5
_FIRST_OWN_FIELD = 1000
# protobuf's own limit for a message.
MOST_BYTES = 2**31 - 1


def read_message(path: Path, candidates: Sequence[type[M]]) -> M:
    """Read a text or binary file, told apart by content, as the first message type that fits."""
    content = read_content(path)
    if not content.strip():
        raise FileFormatError(f"{path} is empty; a {type_names(candidates)} was expected.")
    if looks_like_text(content):
        return parse_text(content, path, candidates)
    if (message := parse_binary(content, path, candidates)) is not None:
        return message
    # A binary message shows its tags at once, so this is text with a stray byte, and has lines.
    if not _CONTROL_BYTE.search(content[:_HEAD]):
        return parse_text(content, path, candidates)
    raise FileFormatError(
        f"{path} is not a {type_names(candidates)} in text or binary form. It may be cut short, or "
        "be another kind of file."
    )


def write_message(message: Message, path: Path) -> None:
    """Write `message` atomically, as text or binary by the suffix of `path`."""
    if not message.IsInitialized():
        raise ConfigError(f"Cannot save {path}: it lacks {_missing_fields(message)}.")
    suffix = path.suffix.lower()
    if suffix in TEXT_SUFFIXES:
        write_bytes(path, text_format.MessageToString(message, as_utf8=True).encode())
    elif suffix in BINARY_SUFFIXES:
        write_bytes(path, message.SerializeToString(deterministic=True))
    else:
        raise ArgumentError(
            f"The suffix of {path} names no format. Use one of {', '.join(TEXT_SUFFIXES)} for "
            f"text, or one of {', '.join(BINARY_SUFFIXES)} for binary."
        )


def read_content(path: Path) -> bytes:
    """The bytes of a file, unless they are more than a message can have."""
    with file_errors("read", path), path.open("rb") as file:
        # A pipe or a device states no size, so it is counted as it comes.
        size, held = os.fstat(file.fileno()).st_size, 0
        chunks: list[bytes] = []
        while max(size, held) <= MOST_BYTES:
            if not (chunk := file.read(max(size - held, 1 << 20))):
                return b"".join(chunks)
            chunks.append(chunk)
            held += len(chunk)
    raise FileFormatError(
        f"{path} holds more than {MOST_BYTES:,} bytes, which no protobuf message can. Is it the "
        "right file?"
    )


def looks_like_text(content: bytes) -> bool:
    """Whether `content` has none of the control bytes that nearly every binary message has."""
    return content.startswith(_WIDE_MARKS) or not _CONTROL_BYTE.search(content)


def parse_text(content: bytes, path: PathLike, candidates: Sequence[type[M]]) -> M:
    """`content` in text format, as the first type that fits. Errors name `path` and the line."""
    # The parser ends a comment at a line feed alone, so it would skip what follows a bare return.
    text = re.sub(r"\r+\n|\r", "\n", decode_text(content, path))
    errors = []
    for candidate in candidates:
        try:
            message = text_format.Parse(_with_todays_names(text, candidate), candidate())
        except text_format.ParseError as error:
            errors.append(error)
            continue
        except RecursionError:
            raise FileFormatError(f"{path} nests its messages too deeply to be read.") from None
        if not message.IsInitialized():
            raise FileFormatError(f"{path} lacks {_missing_fields(message)}.")
        return message
    # The type that was read furthest is the one that the author meant.
    furthest = max(errors, key=lambda error: (error.GetLine() or 0, error.GetColumn() or 0))
    reason = printable(re.sub(r"^\d+(:\d+)? : ", "", str(furthest)))
    if len(reason) > 300:
        reason = f"{reason[:80]} ... {reason[-200:]}"
    place = f", line {furthest.GetLine()}" if furthest.GetLine() else ""
    raise FileFormatError(f"{path}{place}: {reason}")


def _with_todays_names(text: str, kind: type[Message]) -> str:
    if kind.DESCRIPTOR.file.package != "oarlock.caffe2" or "cuda_gpu_id" not in text:
        return text
    return _OLD_DEVICE_ID.sub(lambda found: found[1] or "device_id", text)


def parse_binary(content: bytes, path: Path, candidates: Sequence[type[M]]) -> M | None:
    """`content` as the first type that has all its required fields, if any. Errors name `path`."""
    for candidate in candidates:
        if (message := parsed(candidate, content)) is None:
            continue
        widen_floats(message)
        if message.IsInitialized():
            _refuse_newer_fields(message, path)
            _refuse_damaged_text(message, path)
            return message
    return None


def parsed(kind: type[M], content: bytes) -> M | None:
    """`content` as a binary message, with no check but that it parses."""
    try:
        return kind.FromString(content)
    except (DecodeError, UnicodeDecodeError, RecursionError):
        return None


def widen_floats(root: Message) -> None:
    """Recover the fields that Paddle 0.9 wrote as float and that are doubles since.

    The parser sets them aside as unknown, which would silently leave their defaults in force.
    """
    found = False
    for message in walk(root):
        for unknown in unknown_fields(message):
            field = message.DESCRIPTOR.fields_by_number.get(unknown.field_number)
            if (
                field
                and field.type == FieldDescriptor.TYPE_DOUBLE
                and unknown.wire_type == _FIXED32
            ):
                found = True
                (value,) = struct.unpack("<f", struct.pack("<I", unknown.data))
                if isinstance(getattr(message, field.name), float):
                    setattr(message, field.name, value)
                else:
                    getattr(message, field.name).append(value)
    if not found:
        return
    root.DiscardUnknownFields()
    for message in walk(root):
        for field, values in message.ListFields():
            if field.type == FieldDescriptor.TYPE_DOUBLE and field.GetOptions().packed:
                packed = struct.pack(f"<{len(values)}d", *values)
                values[:] = struct.unpack(f"<{2 * len(values)}f", packed)


def _refuse_newer_fields(root: Message, path: Path) -> None:
    for message in walk(root):
        for unknown in unknown_fields(message):
            if unknown.field_number >= _FIRST_OWN_FIELD:
                raise FileFormatError(
                    f"{path} sets field {unknown.field_number} of {message.DESCRIPTOR.name}, which "
                    "this version of oarlock does not know. Upgrade oarlock to read it."
                )


def _refuse_damaged_text(root: Message, path: Path) -> None:
    """proto2 lets any bytes through in a string field, and then returns them undecoded."""
    for message in walk(root):
        for field, value in message.ListFields():
            if field.type != FieldDescriptor.TYPE_STRING:
                continue
            values = [value] if isinstance(value, str | bytes) else value
            if any(isinstance(each, bytes) for each in values):
                raise FileFormatError(
                    f"{path} is damaged: the {field.name} of a {message.DESCRIPTOR.name} is not "
                    "UTF-8 text."
                )


def walk(root: Message) -> Iterator[Any]:
    """`root` and every message inside it."""
    pending = [root]
    while pending:
        message = pending.pop()
        yield message
        for field, value in message.ListFields():
            if field.type == FieldDescriptor.TYPE_MESSAGE:
                pending.extend([value] if isinstance(value, Message) else value)


def unknown_fields(message: Message) -> list[Any]:
    """The fields that the parser set aside, as not in the schema or not of its type."""
    fields = UnknownFieldSet(message)
    return [fields[at] for at in range(len(fields))]


def _missing_fields(message: Any) -> str:
    return "the required field " + ", ".join(message.FindInitializationErrors()[:5])


def type_names(candidates: Sequence[type[Message]]) -> str:
    """The types in words, for an error."""
    return " or ".join(candidate.DESCRIPTOR.name for candidate in candidates)
