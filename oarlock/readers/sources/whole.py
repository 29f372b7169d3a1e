"""Frames, files, folders and images, where a reader is wanted."""

import os
from pathlib import Path
from typing import Any, cast

from oarlock.readers.blocks import BlockReader
from oarlock.readers.foreign import is_frame
from oarlock.readers.protocol import Reader
from oarlock.readers.sources.image_files import image_folder, images, is_image
from oarlock.readers.sources.tables import table


def reader_of(source: Any) -> Reader[Any] | None:
    """Its reader with the default options, or None if it is none of those."""
    if is_frame(source):
        return _table_of(source)
    if is_image(source):
        return images(source)
    if not isinstance(source, str | os.PathLike):
        return None
    if os.path.isdir(source):
        return image_folder(source)
    from oarlock.readers.sources.tabular.opening import is_table_file

    return _table_of(source) if is_table_file(Path(source)) else None


def _table_of(source: Any) -> Reader[Any]:
    reader = cast(BlockReader, table(source))
    reader.source = source
    return reader
