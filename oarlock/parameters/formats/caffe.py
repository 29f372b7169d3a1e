"""Caffe's `.caffemodel`. Blob `i` of a layer is the parameter `<layer>/<i>`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError, FileFormatError, MissingExtraError, OarlockError
from oarlock.parameters.formats.common import Arrays, Weights, by_name, check_room, check_types
from oarlock.parameters.formats.sealed import text_of, write_sealed
from oarlock.proto.blobs import blob_to_array, fill_blob
from oarlock.proto.caffe_pb2 import BlobProto, NetParameter

SEAL = b"c"
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"

_BLOB_NAME = re.compile(r"(.*)/(0|[1-9][0-9]{0,2})", re.DOTALL)
# The type of a layer whose name is the whole name of its one blob.
_LONE = "OarlockArray"


def holds_weights(net: NetParameter, path: Path) -> bool:
    """With no blobs at all, only its suffix tells a model from the mere description of a net."""
    layers = [layer for layer, _ in _layers(net)]
    filled = any(blob.data or blob.double_data for layer in layers for blob in layer.blobs)
    return filled or (bool(layers) and path.suffix.lower() == ".caffemodel")


def net_weights(net: NetParameter, path: Path) -> Weights:
    """Every blob of every layer, in Caffe's shapes."""
    pairs, repeats = [], set()
    owners: dict[str, NDArray[Any]] = {}
    for layer, shared_names in _layers(net):
        for at, blob in enumerate(layer.blobs):
            # The first release left such a gap for a blob that the layer only shares.
            if not blob.ListFields():
                continue
            name = text_of(layer.name, path) + ("" if layer.type == _LONE else f"/{at}")
            array = blob_to_array(blob, f"Blob {name!r} in {path}")
            pairs.append((name, array))
            shared = shared_names[at] if at < len(shared_names) else ""
            if shared and owners.setdefault(shared, array) is not array:
                repeats.add(name)
    return Weights(by_name(_without_twins(pairs), path), frozenset(repeats))


def write_caffemodel(arrays: Arrays, path: Path) -> None:
    """Write a layer for each prefix. Caffe matches layers by name alone, so they have no type."""
    check_types(arrays, ["float32", "float64"], "a .caffemodel")
    layers: dict[tuple[str, bool], dict[int, str]] = {}
    for name in arrays:
        found = _BLOB_NAME.fullmatch(name)
        key, at = ((found[1], False), int(found[2])) if found else ((name, True), 0)
        layers.setdefault(key, {})[at] = name
    for (name, _), names in layers.items():
        if gaps := [at for at in range(max(names)) if at not in names]:
            raise ArgumentError(
                f"Caffe could not load {path}: there is {names[max(names)]!r}, but no "
                f"'{name}/{gaps[0]}'. For a net that shares that blob, use net.save. For oarlock "
                "alone, save as .safetensors."
            )

    def pieces() -> Iterator[NetParameter]:
        for (name, lone), names in layers.items():
            net = NetParameter()
            layer = net.layer.add(name=name, type=_LONE if lone else None)
            for at in range(len(names)):
                _fill(layer.blobs.add(), arrays[names[at]])
            yield net

    write_sealed(pieces(), SEAL, path)


def read_hdf5(path: Path) -> Weights:
    """A `.caffemodel.h5`, whose datasets are `data/<layer>/<i>`."""
    try:
        import h5py
    except ImportError as error:
        raise MissingExtraError.of(f"Reading {path}", "h5py", "caffe") from error
    arrays = {}

    def visit(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            outside = item.external or item.is_virtual
            if outside or item.dtype.kind != "f" or not _BLOB_NAME.fullmatch(name):
                raise FileFormatError(f"{path} is not a Caffe model: {name!r} is not a blob.")
            check_room(item.nbytes, path)
            arrays[name] = np.asarray(item[()], item.dtype.newbyteorder("="))

    try:
        with h5py.File(path, "r") as file:
            if isinstance(file.get("data", getlink=True), h5py.ExternalLink | h5py.SoftLink):
                raise FileFormatError(f"{path} is not a Caffe model: its data is only a link.")
            file["data"].visititems(visit)
    except OarlockError:
        raise
    except (OSError, KeyError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise FileFormatError(f"{path} is not a whole Caffe model in HDF5 ({error}).") from error
    return Weights(arrays)


def _fill(blob: BlobProto, array: NDArray[Any]) -> None:
    """Caffe ignores leading 1s only in the old fields.

    Old files pad a bias to (1, 1, 1, n), and a pool has a blob of no axes as (1,).
    """
    fill_blob(blob, array)
    if array.shape == (1,) or (array.ndim == 4 and array.shape[0] == 1):
        blob.num, blob.channels, blob.height, blob.width = (1, 1, 1, *array.shape)[-4:]


def _layers(net: NetParameter) -> Iterator[tuple[Any, list[str]]]:
    """Each layer, with the names under which it shares its blobs."""
    for old in net.layers:
        yield (old.layer, []) if old.HasField("layer") else (old, list(old.param))
    for layer in net.layer:
        yield layer, [spec.name for spec in layer.param]


def _without_twins(pairs: list[tuple[str, NDArray[Any]]]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Layers may repeat a name. That is harmless only where they repeat the values too."""
    first: dict[str, NDArray[Any]] = {}
    for name, array in pairs:
        if first.setdefault(name, array) is array or not np.array_equal(first[name], array):
            yield name, array
