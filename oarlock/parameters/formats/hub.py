"""A model's folder as Hugging Face's libraries save it, with one safetensors file or several."""

import json
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from oarlock.base.errors import FileFormatError
from oarlock.base.urls import Location, downloaded
from oarlock.parameters.files import read_weights
from oarlock.parameters.formats.common import Weights, by_name

INDEX = ".safetensors.index.json"

_STEMS = ("model", "adapter_model", "diffusion_pytorch_model")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin")


def weights_in(folder: Location) -> Location | None:
    """The file of weights, or the index of their shards, if `folder` is such a model's."""
    files = (folder / (stem + ending) for stem in _STEMS for ending in (".safetensors", INDEX))
    found = next((each for each in files if each.is_file()), None)
    if found is None and any((folder / each).is_file() for each in _PICKLES):
        raise FileFormatError(
            f"{folder} has its weights as a pickle, which could run code. Load the model with its "
            "own library, and save it as safetensors."
        )
    return found


def read_shards(index: Location) -> Weights:
    """All arrays of the files that an index lists."""
    return Weights(by_name(_arrays(index), index))


def _arrays(index: Location) -> Iterator[tuple[str, NDArray[Any]]]:
    for file, names in sorted(_shards(index).items()):
        if not (shard := index.parent / file).is_file():
            raise FileFormatError(f"{index} lists {file}, which is not beside it. Fetch it too.")
        with downloaded(shard) as local:
            arrays = read_weights(local)
        if lacking := names - arrays.keys():
            raise FileFormatError(
                f"{index} puts {min(lacking)!r} in {file}, which does not hold it. Are they of "
                "different saves?"
            )
        yield from arrays.items()


def _shards(index: Location) -> dict[str, set[str]]:
    shards: dict[str, set[str]] = {}
    try:
        for name, file in json.loads(index.read_bytes())["weight_map"].items():
            if {"/", "\\", ":"} & set(file) or not file.endswith(".safetensors"):
                raise ValueError(file)
            shards.setdefault(file, set()).add(name)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f" ({error})" if isinstance(error, json.JSONDecodeError) else ""
        raise FileFormatError(
            f"{index} is no index of shards{cause}. That is JSON whose 'weight_map' gives, for "
            "each array, the name of a safetensors file in the same folder."
        ) from error
    return shards
