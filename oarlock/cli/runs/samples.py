"""A file or folder of samples, checked in full before a run and then read once a pass."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from oarlock import readers
from oarlock.cli.runs.feeds import Feed, Feeds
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
# In standard deviations. Below it an input stays float32, as users of an exported model expect.
_HARMLESS_ROUNDING = 1e-3


def source_at(path: Path, graph: Graph, settings: Settings) -> Source:
    """The source for a folder of images, a CSV file or a JSON Lines file."""
    return (ImageFiles if path.is_dir() else TableFile)(path, graph, settings)


def standardized(samples: Iterator[Sample], feeds: Feeds) -> Iterator[Sample]:
    """The samples as the model takes them."""
    scales = {
        name: (np.array(feed.mean, feed.dtype), np.array(feed.scale, feed.dtype))
        for name, feed in feeds.items()
        if feed.mean
    }
    for sample in samples:
        # What overflows here is reported where it makes a result that is not finite.
        with np.errstate(over="ignore"):
            scaled = {
                name: ((sample[name] - mean) / by).astype(np.float32, copy=False)
                for name, (mean, by) in scales.items()
            }
        yield sample | scaled


class _Moments:
    """Welford's running mean and variance, and the most that float32 would round a value by."""

    def __init__(self) -> None:
        self.count = 0
        self.mean: Any = np.float64(0)
        self.squares: Any = 0.0
        self.rounding: Any = 0.0

    def add(self, values: Any) -> None:
        self.count += 1
        change = values - self.mean
        self.mean = self.mean + change / self.count
        self.squares = self.squares + change * (values - self.mean)
        self.rounding = np.maximum(self.rounding, _rounding(values))

    def fitted(self, feed: Feed) -> Feed:
        """`feed` with this mean and scale, and in float64 if float32 would blur a column."""
        deviation = np.sqrt(self.squares / self.count).astype(np.float32)
        scale = np.where(deviation > 0, deviation, 1)
        blurred = (self.rounding + _rounding(self.mean)) / scale > _HARMLESS_ROUNDING
        dtype = "float64" if blurred[deviation > 0].any() else "float32"
        return replace(feed, mean=self.mean.tolist(), scale=scale.tolist(), dtype=dtype)


def _rounding(values: Any) -> Any:
    return abs(values - values.astype(np.float32))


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
        held = self._read(feeds, moments)
        self.feeds = feeds | {name: each.fitted(feeds[name]) for name, each in moments.items()}
        if any(self.feeds[name].dtype != feeds[name].dtype for name in moments):
            held.clear()
            held = self._read(self.feeds, {})
        self.window = self.count if isinstance(source, ImageFiles) else len(held)
        self._held = list(standardized(iter(held), self.feeds)) if len(held) == self.count else None

    def _read(self, feeds: Feeds, moments: dict[str, _Moments]) -> list[Sample]:
        """Set `count` and `digest`, add to `moments`, and give the samples that fit in memory."""
        digest, size = hashlib.sha256(), 0
        held: list[Sample] = []
        self.count = 0
        exact = feeds | {name: replace(feeds[name], dtype="float64") for name in moments}
        for sample in self._source.samples(exact):
            self.count += 1
            for name, each in moments.items():
                each.add(sample[name])
                sample[name] = sample[name].astype(feeds[name].dtype)
            for value in sample.values():
                is_array = isinstance(value, np.ndarray)
                content = value.tobytes() if is_array else f"{value};".encode()
                digest.update(content)
                # A number in a list takes some ten times the room of its text.
                size += _BYTES_PER_FIELD + len(content) * (1 if is_array else 10)
            if size <= HELD_BYTES or not held:
                held.append(sample)
        self.digest = digest.hexdigest()
        return held

    def __call__(self) -> Iterator[Sample]:
        if self._held is not None:
            return iter(self._held)
        return standardized(self._source.samples(self.feeds), self.feeds)

    def shuffled(self, seed: int) -> Reader[Sample]:
        """A reader with an order of its own for each pass."""
        if self._held is None and isinstance(source := self._source, ImageFiles):
            return lambda: source.samples(self.feeds, seed)
        return readers.shuffle(self, self.window, seed)
