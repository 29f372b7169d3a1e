"""The samples that every image data set gives."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from oarlock.readers.protocol import Reader
from oarlock.readers.seeking import SeekingReader, array_fingerprint

Sample: TypeAlias = dict[str, Any]

SPLITS = ("train", "test")
_ROWS_AT_ONCE = 64


def labelled_images(images: NDArray[np.uint8], labels: NDArray[Any], white: int) -> Reader[Sample]:
    """A reader of flat images, scaled so that the value `white` becomes 1, with their labels."""
    rows = images.reshape(len(images), -1)
    classes = labels.tolist()

    def samples(first: int) -> Iterator[Sample]:
        # Scaling a block at a time is as quick as keeping floats and takes a quarter of the memory.
        # It also gives every pass its own arrays, which the user may edit.
        for start in range(first, len(rows), _ROWS_AT_ONCE):
            block = slice(start, start + _ROWS_AT_ONCE)
            pixels = rows[block].astype(np.float32)
            pixels /= white
            for pixel, label in zip(pixels, classes[block], strict=True):
                yield {"pixel": pixel, "label": label}

    def fingerprint() -> str:
        return f"images: {array_fingerprint(rows)} / {white}, labels: {array_fingerprint(labels)}"

    return SeekingReader(samples, fingerprint)
