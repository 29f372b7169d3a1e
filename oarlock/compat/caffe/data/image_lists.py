"""The ImageData layer."""

import re
from itertools import chain, islice
from pathlib import Path

from oarlock.base.errors import FileFormatError
from oarlock.base.files import read_bytes
from oarlock.compat.caffe.data.pictures import decode, resized
from oarlock.compat.caffe.data.transforms import Record, RecordSource
from oarlock.proto.shapes import Shape

_LINE = re.compile(r"(.*\S)\s+([+-]?[0-9]{1,10})\s*")


class ImageSource(RecordSource):
    """The images of a list with a path and a label on each line."""

    def open(self) -> dict[str, Shape]:
        self.open_transform()
        self._given = given = self.site.message.image_data_param
        if bool(given.new_height) != bool(given.new_width):
            raise self.site.error("needs both new_height and new_width, or neither.")
        path, text = self.source_text(given.source)
        self._lines = []
        for number, line in enumerate(re.split(r"\r+\n|\r|\n", text), 1):
            if found := _LINE.fullmatch(line):
                self._lines.append((Path(given.root_folder + found[1]).absolute(), int(found[2])))
            elif line.strip():
                raise FileFormatError(
                    f"{path}, line {number}: expected an image's path, a space and a whole number."
                )
        if not self._lines:
            raise FileFormatError(f"{path} lists no images.")
        skipped = int(self.random.integers(given.rand_skip or 1)) % len(self._lines)
        order = islice(self.rounds(len(self._lines), given.shuffle), skipped, None)
        first = next(order)
        self._order = chain([first], order)
        return self.start(given.batch_size, self._record(first))

    def records(self, count: int) -> list[Record]:
        return [self._record(at) for at in islice(self._order, count)]

    def _record(self, at: int) -> Record:
        (path, label), given = self._lines[at], self._given
        pixels = decode(read_bytes(path), path, given.is_color)
        if given.new_height:
            pixels = resized(pixels, given.new_height, given.new_width)
        return Record(pixels, label, str(path))
