"""MNIST, as samples of 784 pixels from -1 to 1 and a label. It is downloaded once."""

from typing import Any

from oarlock import readers
from oarlock.readers import Reader

__all__ = ["test", "train"]


def train() -> Reader[Any]:
    """The 60,000 digits for training."""
    return _scaled("train")


def test() -> Reader[Any]:
    """The 10,000 digits for testing."""
    return _scaled("test")


def _scaled(split: str) -> Reader[Any]:
    digits = readers.datasets.mnist(split)
    return readers.map_readers(lambda each: (2 * each["pixel"] - 1, each["label"]), digits)
