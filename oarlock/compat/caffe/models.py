"""Matching a net's blobs with those of a weight file or of another net, and saving them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from oarlock.base.errors import ConfigError
from oarlock.base.files import atomic_path, write_bytes
from oarlock.compat.caffe.data.hdf5 import hdf5_library
from oarlock.compat.caffe.translation import Stage, Use
from oarlock.compat.caffe.weights import Weights
from oarlock.proto.blobs import fill_blob
from oarlock.proto.caffe_pb2 import NetParameter
from oarlock.proto.shapes import Shape


def fits(stored: Shape, needed: Shape) -> bool:
    """Whether the shapes are equal but for leading 1s, as those of old files have."""
    count = max(len(stored), len(needed))
    return (*[1] * count, *stored)[-count:] == (*[1] * count, *needed)[-count:]


def matches(
    stages: Sequence[Stage], shapes: Mapping[str, Shape], origin: str
) -> Iterator[tuple[Use, str]]:
    """Each blob with its key among `shapes`, which go by "<layer>/<blob index>"."""
    counts: dict[str, int] = {}
    for key in shapes:
        layer, _, index = key.rpartition("/")
        if index.isdecimal():
            counts[layer] = max(counts.get(layer, 0), int(index) + 1)
    for stage in stages:
        name = stage.message.name
        if not (count := counts.pop(name, 0)):
            continue
        keys = [f"{name}/{at}" for at in range(len(stage.uses))]
        pairs = list(zip(stage.uses, keys, strict=True))
        if count > len(keys) or any(use.owns and key not in shapes for use, key in pairs):
            raise ConfigError(
                f"Layer {name!r} has {len(keys)} blob(s), but {count} in {origin}. Check its "
                "bias_term, or rename the layer to start it from its fillers."
            )
        for at, (use, key) in enumerate(pairs):
            if key not in shapes:
                continue
            if not fits(shapes[key], use.shape):
                raise ConfigError(
                    f"Blob {at} of layer {name!r} has shape {use.shape}, but {shapes[key]} in "
                    f"{origin}. To start the layer from its fillers, rename it."
                )
            yield use, key


def is_hdf5(path: Path) -> bool:
    """Caffe goes by the suffix."""
    return path.suffix == ".h5"


@contextmanager
def writing_hdf5(path: Path) -> Iterator[Any]:
    """A new file, which replaces `path` once it is whole."""
    h5py = hdf5_library(path)
    with atomic_path(path) as temporary, h5py.File(temporary, "w", locking=False) as file:
        yield file


def write_model(
    path: Path, name: str, stages: Sequence[Stage], weights: Weights, with_diffs: bool = False
) -> None:
    """Write every layer with its blobs, as a `.caffemodel`."""
    net = NetParameter(name=name)
    for stage in stages:
        layer = net.layer.add()
        layer.CopyFrom(stage.message)
        layer.ClearField("blobs")
        for use in stage.uses:
            diff = weights.diffs[use.name].get() if with_diffs else None
            fill_blob(layer.blobs.add(), weights.read(use.name).reshape(use.shape), diff)
    write_bytes(path, net.SerializeToString())


def write_hdf5_model(
    path: Path, stages: Sequence[Stage], weights: Weights, with_diffs: bool = False
) -> None:
    """The same in HDF5, where a shared blob is under its owner alone."""
    with writing_hdf5(path) as file:
        for stage in stages:
            name = stage.message.name
            file.require_group(f"data/{name}")
            for at, use in enumerate(stage.uses):
                if f"data/{name}/{at}" in file:
                    raise ConfigError(f"Cannot write {path}: two layers with blobs are {name!r}.")
                if use.owns:
                    file[f"data/{name}/{at}"] = weights.read(use.name)
                if with_diffs:
                    file[f"diff/{name}/{at}"] = weights.diffs[use.name].get().reshape(use.shape)
