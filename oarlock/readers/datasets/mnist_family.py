"""MNIST and Fashion-MNIST, which share their format and their file names."""

import errno
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from oarlock.base.checks import one_of
from oarlock.base.errors import FileFormatError, MissingFileError
from oarlock.base.files import PathLike, as_path
from oarlock.readers.datasets.download import RemoteFile, cache_folder, fetch
from oarlock.readers.datasets.images import SPLITS, Sample, labelled_images
from oarlock.readers.protocol import Reader
from oarlock.readers.sources.idx_format import read_idx

_NAMES = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}


@dataclass(frozen=True)
class Origin:
    """Where a data set's files come from.

    `contents` gives, for each split, the size and SHA-256 of the gzipped images and labels.
    """

    name: str
    mirrors: tuple[str, ...]
    contents: Mapping[str, tuple[tuple[int, str], tuple[int, str]]]
    installed: Path | None = None


MNIST = Origin(
    "mnist",
    mirrors=(
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
    ),
    contents={
        "train": (
            (9_912_422, "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"),
            (28_881, "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"),
        ),
        "test": (
            (1_648_877, "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"),
            (4_542, "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"),
        ),
    },
)

# These are the authors' files. Debian packs the same data anew, so its checksums differ.
FASHION_MNIST = Origin(
    "fashion-mnist",
    mirrors=(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    ),
    contents={
        "train": (
            (26_421_880, "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"),
            (29_515, "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"),
        ),
        "test": (
            (4_422_102, "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"),
            (5_148, "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"),
        ),
    },
    installed=Path("/usr/share/datasets/fashion-mnist"),
)


def mnist(split: str = "train", folder: PathLike | None = None) -> Reader[Sample]:
    """Handwritten digits of 28 x 28 pixels: 60,000 in "train" and 10,000 in "test".

    By Yann LeCun, Corinna Cortes and Christopher Burges. The files are read from `folder`, gzipped
    or not. Without one they are downloaded, once, into the cache.
    """
    return _load(MNIST, split, folder)


def fashion_mnist(split: str = "train", folder: PathLike | None = None) -> Reader[Sample]:
    """Clothes of ten kinds in 28 x 28 pixels: 60,000 in "train" and 10,000 in "test".

    By Han Xiao, Kashif Rasul and Roland Vollgraf. The files are read from `folder`, gzipped or not.
    Without one they come from Debian's dataset-fashion-mnist, or are downloaded into the cache.
    """
    return _load(FASHION_MNIST, split, folder)


def _load(origin: Origin, split: str, folder: PathLike | None) -> Reader[Sample]:
    image_file, label_file = _locate(origin, one_of("split", split, SPLITS), folder)
    images, labels = read_idx(image_file), read_idx(label_file)
    if images.dtype != np.uint8 or images.ndim != 3 or not len(images):
        raise FileFormatError(
            f"{image_file} holds {images.dtype} of shape {images.shape}, but images are uint8 of "
            "shape (count, height, width), with a count of at least 1. Is it the right file?"
        )
    if labels.dtype.kind == "f" or labels.shape != (len(images),):
        raise FileFormatError(
            f"{label_file} holds {labels.dtype} of shape {labels.shape}, but {image_file} needs "
            f"one whole number for each of its {len(images)} images. Is it the right file?"
        )
    return labelled_images(images, labels, white=255)


def _locate(origin: Origin, split: str, folder: PathLike | None) -> list[Path]:
    names = _NAMES[split]
    if folder is not None:
        given = as_path(folder, "folder")
        return [_find(given, name) or _refuse(given, name) for name in names]
    if origin.installed is not None:
        found = [path for name in names if (path := _find(origin.installed, name))]
        if len(found) == len(names):
            return found
    return [
        fetch(RemoteFile(f"{name}.gz", size, sha256), origin.mirrors, cache_folder() / origin.name)
        for name, (size, sha256) in zip(names, origin.contents[split], strict=True)
    ]


def _find(folder: Path, name: str) -> Path | None:
    # Many unpacked copies of MNIST have a dot before "idx".
    spellings = (name, f"{name}.gz", name.replace("-idx", ".idx"))
    return next((folder / each for each in spellings if os.path.isfile(folder / each)), None)


def _refuse(folder: Path, name: str) -> NoReturn:
    problem = f"has neither {name} nor {name}.gz" if os.path.isdir(folder) else "is not a folder"
    raise MissingFileError(
        errno.ENOENT,
        f"{folder} {problem}. Pass the folder that holds the data set's files, or leave out "
        "`folder` to have them downloaded.",
    )
