"""Folders of images as sources of a model's samples."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from oarlock import readers
from oarlock.base.errors import ArgumentError, DataError, FileFormatError
from oarlock.cli.runs.feeds import Feed, Feeds, is_class, is_dense, learn_classes, listed
from oarlock.cli.runs.flags import COLUMNS, Settings, spelling
from oarlock.readers.sources.image_files import images_below
from oarlock.readers.sources.pixels import read_pixels, require_pillow
from oarlock.readers.sources.tabular.columns import Sample
from oarlock.topology.compiler.graph import Graph

_MODES = {1: "L", 3: "RGB"}
_WHITE = 1.0


class ImageFiles:
    """The images below a folder. Where labels are needed, each sub-folder is a class."""

    def __init__(self, path: Path, graph: Graph, settings: Settings) -> None:
        self.path, self._graph = path, graph
        for name in (*COLUMNS, "label", "standardize"):
            if settings.get(name) is not None:
                raise ArgumentError(f"{spelling(name)} is about columns, but {path} is a folder.")
        require_pillow()

    @cached_property
    def _files(self) -> list[str]:
        if not (files := images_below(self.path)):
            raise FileFormatError(f"{self.path} is a folder with no images in it.")
        return files

    def learn(self, layers: Collection[str], earlier: Feeds, *, classes: bool) -> Feeds:
        """The size to read images at, and the classes as `earlier` has them, or afresh."""
        inputs = self._graph.inputs
        pixels = [name for name in layers if is_dense(inputs[name])]
        labels = [name for name in layers if is_class(inputs[name])]
        if len(pixels) != 1 or len(labels) > classes or len(layers) > 1 + len(labels):
            raise DataError(
                f"The folder {self.path} gives an image{' and a class' * classes}, which cannot "
                f"feed the data layers {listed(list(layers))}. Use a CSV or JSON Lines file."
            )
        feeds = {pixels[0]: Feed(image=self._shape(pixels[0]))}
        for name in labels:
            folders = set(map(self._class_of, self._files))
            where = f"The list of sub-folders of {self.path}"
            found = learn_classes(folders, inputs[name], earlier.get(name, Feed()), where)
            feeds[name] = Feed(classes=found)
        return feeds

    def cells(self, columns: Sequence[str]) -> Iterator[list[str]]:
        """Each image's path below the folder."""
        return ([Path(file).relative_to(self.path).as_posix()] for file in self._files)

    def samples(self, feeds: Feeds, seed: int | None = None) -> Iterator[Sample]:
        """Each image, with its class if `feeds` asks for it. A `seed` shuffles each pass."""
        if any(feed.columns for feed in feeds.values()):
            raise DataError(f"The model was trained on columns, but {self.path} is a folder.")
        (pixel,) = (name for name, feed in feeds.items() if feed.image)
        channels, height, width = feeds[pixel].image
        size, mode = (height, width), _MODES[channels]
        label = next((name for name in feeds if name != pixel), None)
        ids = {} if label is None else self._ids(label, feeds[label])
        order: Sequence[int] = range(len(self._files))
        if seed is not None:
            order = list(readers.shuffle(order, len(order), seed)())
        for file in map(self._files.__getitem__, order):
            sample: Sample = {pixel: read_pixels(file, size, mode, _WHITE).reshape(-1)}
            if label is not None:
                sample[label] = ids[self._class_of(file)]
            yield sample

    def _class_of(self, file: str) -> str:
        folder, *rest = Path(file).relative_to(self.path).parts
        if not rest:
            raise DataError(
                f"{file} has no class. Put each image in a sub-folder named after its class."
            )
        return folder

    def _ids(self, label: str, feed: Feed) -> dict[str, int]:
        known = feed.classes or range(self._graph.inputs[label].output.classes or 0)
        ids = {str(each): at for at, each in enumerate(known)}
        for folder in dict.fromkeys(map(self._class_of, self._files)):
            if folder not in ids:
                raise DataError(
                    f"{self.path / folder} is not one of the classes that the model was trained "
                    f"on, which are {listed(list(ids), 12)}."
                )
        return ids

    def _shape(self, name: str) -> list[int]:
        spec = self._graph.inputs[name].output
        if len(spec.shape) == 3 and spec.shape[0] in _MODES:
            return list(spec.shape)
        extent = read_pixels(self._files[0], None, "L", _WHITE).shape[1:]
        channels, rest = divmod(spec.size, math.prod(extent))
        if len(spec.shape) > 1 or rest or channels not in _MODES:
            raise DataError(
                f"The data layer {name!r} has the shape {spec.shape}, which is not that of a grey "
                f"or colour image such as {self._files[0]}. Give the layer a height and a width, "
                "and 1 or 3 channels."
            )
        return [channels, *extent]
