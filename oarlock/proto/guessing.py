"""Which message some bytes hold, and whether as text or as binary.

A message does not say its type, and most binary ones parse as any other. Only the right type
leaves nothing odd behind.
"""

import re
from collections.abc import Sequence

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from oarlock.base.errors import FileFormatError
from oarlock.base.files import PathLike
from oarlock.proto.io import (
    M,
    looks_like_text,
    parse_text,
    parsed,
    type_names,
    unknown_fields,
    walk,
    widen_floats,
)

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")


def identify(
    content: bytes, candidates: Sequence[type[M]], source: PathLike, *, lenient: bool = False
) -> M:
    """`content` as the candidate that fits best, or the first of those that fit equally.

    With `lenient` the caller vouches for the type, so any binary that parses will do.
    """
    as_text, blank, error = looks_like_text(content), None, None
    if as_text:
        try:
            blank = parse_text(content, source, candidates)
        except FileFormatError as caught:
            error = caught
        # A binary message whose first field has 35 bytes starts with a line end and a comment.
        if blank is not None and (blank.ListFields() or not content.strip()):
            return blank
    fits = []
    for candidate in candidates:
        if (message := parsed(candidate, content)) is not None:
            if lenient and not as_text:
                return message
            doubts = _doubts(message, len(content))
            if doubts == 0 or (doubts is not None and not as_text):
                fits.append((doubts, message))
    if fits:
        return min(fits, key=lambda fit: fit[0])[1]
    if blank is not None:
        return blank
    raise error or FileFormatError(
        f"{source} is not a {type_names(candidates)} in text or binary form. It may be cut short."
    )


def _doubts(root: Message, size: int) -> int | None:
    """How many things are odd about a parsed message, or None if it cannot be the right type."""
    if not root.IsInitialized():
        return None
    # A repeated field that was read as a single one has lost all but its last value.
    odd, known, unknown = int(root.ByteSize() != size), 0, 0
    widen_floats(root)
    for message in walk(root):
        strangers = {each.field_number for each in unknown_fields(message)}
        if any(number in message.DESCRIPTOR.fields_by_number for number in strangers):
            return None
        unknown += len(strangers)
        for field, value in message.ListFields():
            known += 1
            if field.type == FieldDescriptor.TYPE_STRING:
                for text in [value] if isinstance(value, str | bytes) else value:
                    if isinstance(text, bytes):
                        return None
                    odd += bool(_CONTROL.search(text))
    return odd + unknown if unknown < known else None
