"""The small set of handwritten digits that ships inside the package."""

import gzip
from importlib import resources

import numpy as np

from oarlock.base.checks import one_of
from oarlock.readers.datasets.images import SPLITS, Sample, labelled_images
from oarlock.readers.protocol import Reader


def digits(split: str = "train") -> Reader[Sample]:
    """Handwritten digits of 8 x 8 pixels: every fifth of 1,797 is "test", the rest are "train".

    From Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak (CC BY 4.0).

    Args:
        split: "train" or "test".

    Returns:
        A reader of dicts. "pixel" has shape [64], from 0 to 1, and "label" is the digit.

    Example:
        >>> from oarlock import readers
        >>> sample = next(readers.datasets.digits("test")())
        >>> sample["pixel"].shape, sample["label"]
        ((64,), 4)
    """
    testing = one_of("split", split, SPLITS) == "test"
    packed = resources.files("oarlock.readers.datasets").joinpath("digits.csv.gz").read_bytes()
    table = np.loadtxt(gzip.decompress(packed).decode().splitlines(), np.uint8, delimiter=",")
    table = table[(np.arange(len(table)) % 5 == 4) == testing]
    return labelled_images(table[:, :-1], table[:, -1], white=16)
