"""Images that are given to `infer` as they are."""

import os
from collections.abc import Sequence
from typing import Any

from oarlock import readers
from oarlock.readers.sources.image_files import is_image
from oarlock.topology.kinds.data import Data


def fitted_images(given: Any, inputs: Sequence[Data]) -> readers.Reader[Any] | None:
    """An image, a folder or a list of images in the shape of the only input. None if it is not."""
    first = given[0] if isinstance(given, list) and given else given
    is_folder = isinstance(first, str | os.PathLike) and os.path.isdir(first)
    if len(inputs) != 1 or not (is_folder or is_image(first)):
        return None
    columns, spec = inputs[0].conf.columns_conf, inputs[0].output
    if columns.kind not in ("", "image") or spec.classes is not None or inputs[0].dtype:
        return None
    if len(shape := tuple(columns.image_shape) or spec.shape) == 3:
        size, is_grey = (shape[1], shape[2]), shape[0] == 1
    else:
        size, is_grey = None, next(readers.images(first, mode="L")())["pixel"].size == spec.size
    found = readers.images(given, size=size, mode="L" if is_grey else "RGB")
    return lambda: (sample["pixel"] for sample in found())
