"""A folder of images, or one image, as the source of a model's samples."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError, DataError, FileFormatError
from oarlock.proto.model_config_pb2 import ColumnsConfig
from oarlock.readers.sources.image_files import images_below
from oarlock.readers.sources.pixels import read_pixels, require_pillow
from oarlock.runs.flags import ABOUT_COLUMNS, Settings, spelling
from oarlock.runs.tables import Block, Rows
from oarlock.topology.inputs.cells import ClassField
from oarlock.topology.inputs.fields import Field, Unfit
from oarlock.topology.kinds.data import Data

_MODES = {1: "L", 3: "RGB"}
_WHITE = 1.0
_FILES_AT_ONCE, _FILES_LOOKED_AT = 256, 64


class ImageSource:
    """The images below a folder. Where labels are needed, each sub-folder is a class.

    It has those methods of a TableSource that give samples.

    Attributes:
        decodes_late: Whether blocks hold the files' numbers in place of their pixels.
    """

    decodes_late = False

    def __init__(self, path: Path, settings: Settings) -> None:
        for name in ABOUT_COLUMNS:
            if settings.get(name) not in (None, False, []):
                raise ArgumentError(f"{spelling(name)} is about columns, but {path} has none.")
        require_pillow()
        self._root = path if path.is_dir() else path.parent
        self._files = images_below(path) if path.is_dir() else [str(path)]
        if not self._files:
            raise FileFormatError(f"{path} is a folder with no images in it.")
        self.name, self.count = str(path), len(self._files)
        self._shape: Sequence[int] = ()

    def cells(self, columns: Sequence[str], rows: Rows | None = None) -> Iterator[list[Any]]:
        """Each image's path below the folder."""
        return ([Path(file).relative_to(self._root).as_posix()] for file in self._files)

    def labelled(self, targets: Sequence[ColumnsConfig]) -> Rows:
        """All images: one that has no class is an error."""
        return np.ones(self.count, bool)

    def classes(self) -> list[str]:
        """Each image's sub-folder."""
        return list(map(self._class_of, self._files))

    def groups(self, conf: ColumnsConfig, rows: Rows) -> NDArray[np.intp]:
        """For each of the `rows`, a number that it shares with those of its class."""
        return np.unique(self.classes(), return_inverse=True)[1][rows]

    def blocks(self, layers: Mapping[str, Data], rows: Rows | None) -> Iterator[Block]:
        """The pixels, and the classes if one of the layers takes them."""
        if any(data.conf.columns_conf.columns for data in layers.values()):
            raise DataError(f"The model was trained on columns, but {self.name} has none.")
        numbers = np.arange(self.count) if rows is None else np.flatnonzero(rows)
        for start in range(0, len(numbers), _FILES_AT_ONCE):
            part = numbers[start : start + _FILES_AT_ONCE]
            yield {name: self._values(data, part) for name, data in layers.items()}

    def ready(self, field: Field, held: Any) -> Any:
        """One batch of what `blocks` gave, as the trainer takes it."""
        return held if isinstance(held, np.ndarray) else self._pixels(held.to_pylist())

    def usual_shape(self) -> list[int]:
        """The channels and the median height and width of images from all over the folder."""
        some = self._files[:: math.ceil(self.count / _FILES_LOOKED_AT)]
        images = (read_pixels(file, None, "RGB", _WHITE) for file in some)
        shapes = [(1 if (each == each[0]).all() else 3, *each.shape[1:]) for each in images]
        return [max(shapes)[0], *map(int, np.median(shapes, axis=0)[1:])]

    def shape_for(self, data: Data) -> list[int]:
        """The channels, height and width at which a layer takes these images."""
        spec = data.output
        if len(spec.shape) == 3 and spec.shape[0] in _MODES:
            return list(spec.shape)
        extent = read_pixels(self._files[0], None, "L", _WHITE).shape[1:]
        channels, rest = divmod(spec.size, math.prod(extent))
        if len(spec.shape) > 1 or rest or channels not in _MODES:
            raise DataError(
                f"The data layer {data.conf.name!r} has the shape {spec.shape}, which is not that "
                f"of a grey or colour image such as {self._files[0]}. Give the layer a height and "
                "a width, and 1 or 3 channels."
            )
        return [channels, *extent]

    def _values(self, data: Data, numbers: NDArray[np.intp]) -> Any:
        if shape := data.conf.columns_conf.image_shape:
            self._shape = shape
            return pa.array(numbers) if self.decodes_late else self._pixels(numbers.tolist())
        folders = [self._class_of(self._files[at]) for at in numbers]
        try:
            return ClassField(data).encode([pa.array(folders)])
        except Unfit as problem:
            raise DataError(
                f"The sub-folder of {self._files[numbers[problem.row]]} {problem}"
            ) from None

    def _pixels(self, numbers: Sequence[int]) -> NDArray[np.float32]:
        channels, height, width = self._shape
        options = (height, width), _MODES[channels], _WHITE
        return np.stack([read_pixels(self._files[at], *options).reshape(-1) for at in numbers])

    def _class_of(self, file: str) -> str:
        folder, *rest = Path(file).relative_to(self._root).parts
        if not rest:
            raise DataError(
                f"{file} has no class. Put each image in a sub-folder named after its class."
            )
        return folder.encode(errors="backslashreplace").decode().strip()
