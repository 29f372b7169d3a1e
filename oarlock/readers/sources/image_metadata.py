"""Taking the metadata out of a PNG or JPEG file, for Pillow refuses some that viewers pass over."""

import zlib

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
# Transparency and orientation change what is shown.
_PNG_SHOWN = (b"tRNS", b"eXIf")
# APP0 and APP14 say what the channels are. The scan, which holds the pixels, ends the metadata.
_JPEG_METADATA, _JPEG_SCAN = {*range(0xE1, 0xEE), 0xEF, 0xFE}, 0xDA


def without_metadata(content: bytes) -> bytes:
    """The same picture. A file of another format is given back as it is."""
    if content.startswith(_PNG):
        kept, at = [_PNG], len(_PNG)
        while chunk := content[at : at + 12 + int.from_bytes(content[at : at + 4])]:
            is_sound = zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
            if not chunk[4:5].islower() or (chunk[4:8] in _PNG_SHOWN and is_sound):
                kept.append(chunk)
            at += len(chunk)
        return b"".join(kept)
    if content.startswith(_JPEG):
        kept, at = [_JPEG], len(_JPEG)
        while len(head := content[at : at + 4]) == 4 and head[0] == 0xFF and head[1] != _JPEG_SCAN:
            end = at + 2 + int.from_bytes(head[2:])
            if head[1] not in _JPEG_METADATA:
                kept.append(content[at:end])
            at = end
        return b"".join([*kept, content[at:]])
    return content
