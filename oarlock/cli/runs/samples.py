"""A file or folder of samples, checked in full before a run and then read once a pass."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from oarlock import readers
from oarlock.cli.runs.feeds import Feeds
from oarlock.cli.runs.flags import Settings
from oarlock.cli.runs.images import ImageFiles
from oarlock.cli.runs.tables import TableFile
from oarlock.readers import Reader
from oarlock.readers.sources.tabular.columns import Sample
from oarlock.topology.compiler.graph import Graph

Source = TableFile | ImageFiles

# Fixed, since the order of a larger file's samples depends on it, and must on no machine differ.
HELD_BYTES = 2**29
_BYTES_PER_FIELD = 300


def source_at(path: Path, graph: Graph, settings: Settings) -> Source:
    """The source for a folder of images, a CSV file or a JSON Lines file."""
    return (ImageFiles if path.is_dir() else TableFile)(path, graph, settings)


def standardized(samples: Iterator[Sample], feeds: Feeds) -> Iterator[Sample]:
    """The samples as the model takes them."""
    scales = {
        name: (np.array(feed.mean, np.float32), np.array(feed.scale, np.float32))
        for name, feed in feeds.items()
        if feed.mean
    }
    for sample in samples:
        # What overflows here is reported where it makes a result that is not finite.
        with np.errstate(over="ignore"):
            scaled = {name: (sample[name] - mean) / by for name, (mean, by) in scales.items()}
        yield sample | scaled


class _Moments:
    """Welford's running mean and variance."""

    def __init__(self) -> None:
        self.count = 0
        self.mean: Any = np.float64(0)
        self.squares: Any = 0.0

    def add(self, values: Any) -> None:
        self.count += 1
        change = values - self.mean
        self.mean = self.mean + change / self.count
        self.squares = self.squares + change * (values - self.mean)

    def scale(self) -> Any:
        deviation = np.sqrt(self.squares / self.count).astype(np.float32)
        return np.where(deviation > 0, deviation, 1)


class Samples:
    """All samples of a source. They stay in memory if they are few enough.

    Attributes:
        feeds: Those given, with a mean and a scale for each of the layers to `standardize`.
        digest: Changes with any value, and with the order, but not with how the file is written.
        window: How many samples a pass shuffles among.
    """

    def __init__(self, source: Source, feeds: Feeds, standardize: tuple[str, ...] = ()) -> None:
        self._source = source
        moments = {name: _Moments() for name in standardize}
        digest, size = hashlib.sha256(), 0
        held: list[Sample] = []
        self.count = 0
        for sample in source.samples(feeds):
            self.count += 1
            for value in sample.values():
                is_array = isinstance(value, np.ndarray)
                content = value.tobytes() if is_array else f"{value};".encode()
                digest.update(content)
                # A number in a list takes some ten times the room of its text.
                size += _BYTES_PER_FIELD + len(content) * (1 if is_array else 10)
            for name, each in moments.items():
                each.add(sample[name])
            if size <= HELD_BYTES or not held:
                held.append(sample)
        self.digest = digest.hexdigest()
        self.window = self.count if isinstance(source, ImageFiles) else len(held)
        self.feeds = feeds | {
            name: replace(feeds[name], mean=each.mean.tolist(), scale=each.scale().tolist())
            for name, each in moments.items()
        }
        self._held = list(standardized(iter(held), self.feeds)) if len(held) == self.count else None

    def __call__(self) -> Iterator[Sample]:
        if self._held is not None:
            return iter(self._held)
        return standardized(self._source.samples(self.feeds), self.feeds)

    def shuffled(self, seed: int) -> Reader[Sample]:
        """A reader with an order of its own for each pass."""
        if self._held is None and isinstance(source := self._source, ImageFiles):
            return lambda: source.samples(self.feeds, seed)
        return readers.shuffle(self, self.window, seed)
