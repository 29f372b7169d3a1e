"""Matching a net's blobs with those of a weight file or of another net, and saving them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from oarlock.base.errors import ConfigError
from oarlock.base.files import write_bytes
from oarlock.compat.caffe.data.hdf5 import writing_hdf5
from oarlock.compat.caffe.translation import Stage, Use
from oarlock.compat.caffe.weights import Weights
from oarlock.proto.blobs import fill_blob
from oarlock.proto.caffe_pb2 import NetParameter
from oarlock.proto.io import MOST_BYTES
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


def check_writable(path: Path, stages: Sequence[Stage], *, hdf5: bool, with_diffs: bool) -> None:
    """Refuse a model that Caffe would load in part, or not at all."""
    seen = set()
    for stage in stages:
        name = stage.message.name
        if name in seen and any(use.owns for use in stage.uses):
            raise ConfigError(
                f"Cannot write {path}: two layers are named {name!r}, and Caffe would give the "
                "later one's weights to the first. Rename one."
            )
        if hdf5 and stage.uses and not _is_group_name(name):
            raise ConfigError(
                f"Cannot write {path}: Caffe would not find layer {name!r} in HDF5, where such a "
                "name is a path. Write a binary .caffemodel, or rename the layer."
            )
        seen.add(name)
    size = sum(4 * math.prod(use.shape) for stage in stages for use in stage.uses) * (
        1 + with_diffs
    )
    if not hdf5 and size > MOST_BYTES - 1024 * len(stages):
        raise ConfigError(f"{path} would pass 2 GiB, which Caffe cannot read. Write HDF5.")


def _is_group_name(name: str) -> bool:
    return name not in ("", ".") and "/" not in name


def write_model(
    path: Path, name: str, stages: Sequence[Stage], weights: Weights, with_diffs: bool = False
) -> None:
    """Write every layer with its blobs, as a `.caffemodel`."""
    check_writable(path, stages, hdf5=False, with_diffs=with_diffs)
    net, seen = NetParameter(name=name), set()
    for stage in stages:
        layer = net.layer.add()
        layer.CopyFrom(stage.message)
        if layer.name in seen:
            # Caffe would hold it against the first layer of the name, and fail on its blobs.
            layer.name += f"#{len(net.layer) - 1}"
        seen.add(layer.name)
        layer.ClearField("blobs")
        for use in stage.uses:
            diff = weights.diffs[use.name].get() if with_diffs else None
            fill_blob(layer.blobs.add(), weights.read(use.name).reshape(use.shape), diff)
    write_bytes(path, net.SerializeToString())


def write_hdf5_model(
    path: Path, stages: Sequence[Stage], weights: Weights, with_diffs: bool = False
) -> None:
    """The same in HDF5, where a shared blob is under its owner alone."""
    check_writable(path, stages, hdf5=True, with_diffs=with_diffs)
    with writing_hdf5(path) as file:
        groups = file.create_group("data")
        for stage in stages:
            name = stage.message.name
            if not _is_group_name(name) or name in groups:
                continue
            groups.create_group(name)
            for at, use in enumerate(stage.uses):
                if use.owns:
                    file[f"data/{name}/{at}"] = weights.read(use.name)
                if with_diffs:
                    file[f"diff/{name}/{at}"] = weights.diffs[use.name].get().reshape(use.shape)
