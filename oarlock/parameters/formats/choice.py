"""Which format a file is in, by its content, and which one to write, by its name."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from oarlock.base.checks import describe, one_of
from oarlock.base.errors import ArgumentError, FileFormatError
from oarlock.base.files import PathLike, file_errors, refuse_stream
from oarlock.base.runs import MODEL, WEIGHTS, holds_checkpoint, is_the_commands
from oarlock.base.urls import Location, Url, as_location, downloaded, uploaded
from oarlock.parameters.checkpoints import read_newest
from oarlock.parameters.files import read_weights, write_weights
from oarlock.parameters.formats import (
    caffe,
    caffe2,
    hub,
    npz,
    paddle,
    paddle_folder,
    paddle_tar,
    singa,
)
from oarlock.parameters.formats.common import Arrays, NotWeightsError, Weights, check_text
from oarlock.parameters.formats.sealed import SEAL_FIELD, read_sealed
from oarlock.parameters.formats.strays import caffe_messages, check_no_strays
from oarlock.proto import ModelConfig
from oarlock.proto.caffe2_pb2 import NetDef, TensorProtos
from oarlock.proto.caffe_pb2 import NetParameter
from oarlock.proto.io import parsed, unknown_fields

# For each format: its writer, and the endings of a name that choose it.
FORMATS: dict[str, tuple[Callable[[Arrays, Path], None], tuple[str, ...]]] = {
    "safetensors": (write_weights, (".safetensors",)),
    "npz": (npz.write_npz, (".npz",)),
    "paddle_tar": (paddle_tar.write_tar, (".tar", ".tar.gz", ".tgz")),
    "paddle_folder": (paddle_folder.write_folder, ()),
    "paddle_merged": (paddle.write_merged, (".paddle",)),
    "caffemodel": (caffe.write_caffemodel, (".caffemodel",)),
    "caffe2_tensors": (caffe2.write_tensors, (".tensors.pb",)),
    "caffe2_init_net": (caffe2.write_init_net, (".pb",)),
    "singa": (singa.write_snapshot, singa.SUFFIXES),
}

_HEAD = 512
_AVERAGE = "average."


def read_any(path: Location, *, averaged: bool = False) -> tuple[str, Weights]:
    """The name of the format, and the content, of a file, a folder or a SINGA snapshot's prefix."""
    try:
        with file_errors("read", path):
            if path.is_dir() and holds_checkpoint(path):
                return "checkpoint", _read_checkpoint(path, averaged)
            if is_model_folder(path):
                path = path / WEIGHTS
            elif path.is_dir():
                path = hub.weights_in(path) or path
            if path.name.endswith(hub.INDEX) and not averaged:
                return "safetensors", hub.read_shards(path)
            is_pass = bool(paddle_folder.PASS_NAME.fullmatch(path.name))
            with downloaded(path, _snapshot_files(path), folders=is_pass) as local:
                return _read_local(local, averaged)
    except MemoryError as error:
        raise FileFormatError(f"{path} is too large for this process's memory.") from error


def is_model_folder(path: Location) -> bool:
    """As the demo leaves, and a run of `oarlock train` whose checkpoints were deleted."""
    with file_errors("read", path):
        both = path.is_dir() and (path / MODEL).is_file() and (path / WEIGHTS).is_file()
        return both and not holds_checkpoint(path)


def write_any(
    arrays: Arrays, target: PathLike, format: str | None, topology: ModelConfig | None = None
) -> str:
    """Write atomically, in `format` or else the one that `target` names, and return its name."""
    location = as_location(target)
    format = format_for(target) if format is None else one_of("format", format, FORMATS)
    check_text(arrays)
    if format == "paddle_folder" and isinstance(location, Url):
        raise ArgumentError(
            f"A Paddle folder cannot be written to the URL {location}: if that were cut short, the "
            "rest would pass for the whole. Save one file, such as a .tar or a .safetensors."
        )
    with uploaded(location) as path:
        _write_local(arrays, path, format, topology)
    return format


def _write_local(arrays: Arrays, path: Path, format: str, topology: ModelConfig | None) -> None:
    if topology is None:
        if format == "singa" and path.suffix.lower() not in singa.SUFFIXES:
            path = Path(f"{path}{singa.SUFFIXES[0]}")
        FORMATS[format][0](arrays, path)
    elif format == "paddle_merged" and isinstance(topology, ModelConfig):
        paddle.write_merged(arrays, path, topology)
    else:
        raise ArgumentError(
            "topology is the ModelConfig to store in a merged Paddle model (.paddle), but got "
            f"{describe(topology)} for the format {format!r}."
        )


def format_for(target: PathLike) -> str:
    """The format that a name asks for."""
    path = as_location(target)
    if os.fspath(target).endswith(("/", os.sep)) or paddle_folder.PASS_NAME.fullmatch(path.name):
        return "paddle_folder"
    for format, (_, endings) in FORMATS.items():
        if path.name.lower().endswith(endings):
            return format
    if isinstance(path, Path) and os.path.isdir(path):
        return "paddle_folder"
    known = ", ".join(ending for _, endings in FORMATS.values() for ending in endings)
    raise ArgumentError(
        f"The suffix of {path} names no weight format. Use {known}, or a folder such as "
        "pass-00000; or name the format."
    )


def _snapshot_files(path: Location) -> list[str]:
    """The files that go with `path`, if that is one of a SINGA snapshot's, or its prefix."""
    endings = (*singa.SUFFIXES, ".desc")
    if path.suffix not in endings and path.exists():
        return []
    stem = path.name.removesuffix(path.suffix) if path.suffix in endings else path.name
    return [stem + each for each in ([".desc"] if path.suffix in singa.SUFFIXES else endings)]


def _read_local(path: Path, averaged: bool) -> tuple[str, Weights]:
    with file_errors("read", path):
        refuse_stream("read", path)
        passed = paddle_folder.find_pass(path) if path.is_dir() else None
        if path.is_dir() and not (passed or singa.records_of(path)):
            return "checkpoint", _read_checkpoint(path, averaged)
        if averaged:
            raise ArgumentError(f"Only a checkpoint has averaged weights, and {path} is none.")
        if passed:
            note = "" if passed == path else passed.name
            return "paddle_folder", replace(paddle_folder.read_folder(passed), note=note)
        if not path.is_file() or path.suffix == ".desc":
            prefix = path.with_suffix("") if path.suffix == ".desc" else path
            path = singa.find_records(prefix) or path
        with path.open("rb") as file:
            return _read_file(path, file.read(_HEAD))


def _read_checkpoint(folder: Location, averaged: bool) -> Weights:
    """One checkpoint is asked for its own weights, and a run for those that it ends with."""
    saved = read_newest(folder)
    averages = {
        name: saved.arrays[_AVERAGE + name]
        for name in saved.weights
        if _AVERAGE + name in saved.arrays
    }
    if averaged and not averages:
        raise ArgumentError(f"{saved.path} has no averaged weights: it was trained without ema=.")
    is_run = saved.path != folder
    best = saved.run.get("best", {}) if is_run and not averaged else {}
    # The averages are what `oarlock train --ema` is asked for. Before an update there are none.
    averaged = averaged or (is_run and not best and is_the_commands(folder))
    averages = averages if saved.run.get("updates", 1) else {}
    notes = [saved.path.name] if is_run else []
    notes.append(f"step {saved.run.get('step')} in pass {saved.run.get('pass_id')}")
    if averages:
        notes.append("averaged weights" if averaged else "which also has averaged weights")
    if best:
        notes.append("the best weights until then")
    weights = saved.weights | {name: saved.arrays[stored] for name, stored in best.items()}
    return Weights(
        {
            name: averages[name].reshape(array.shape) if averaged and name in averages else array
            for name, array in weights.items()
        },
        topology=parsed(ModelConfig, saved.topology),
        note=", ".join(notes),
    )


def _read_file(path: Path, head: bytes) -> tuple[str, Weights]:
    # These two start with a length, which can spell any of the short marks below.
    after_length = head[8:9] if head[4:8] == bytes(4) else None
    if after_length == b"{":
        return "safetensors", Weights(read_weights(path))
    if after_length == b"\n":
        return "paddle_merged", paddle.read_merged(path)
    if paddle_tar.is_tar(head) or head.startswith(paddle_tar.GZIP_MAGIC):
        return "paddle_tar", paddle_tar.read_tar(path)
    if head.startswith(npz.MAGIC):
        return "npz", npz.read_npz(path)
    if head.startswith(caffe.HDF5_MAGIC):
        return "caffemodel", caffe.read_hdf5(path)
    if head.startswith(singa.MAGIC) or (not head and singa.description_of(path).is_file()):
        return "singa", singa.read_snapshot(path)
    if paddle.is_parameter(head):
        return "paddle_parameter", Weights({path.name: paddle.read_parameter(path)})
    try:
        return _read_message(path)
    except NotWeightsError:
        # The library can say what is wrong with a safetensors file whose length is damaged.
        if path.suffix.lower() != ".safetensors" and head[8:10] != b'{"':
            raise
    return "safetensors", Weights(read_weights(path))


def _read_message(path: Path) -> tuple[str, Weights]:
    """A message does not say its type, and most parse as any other, so weights must show in it."""
    content, seal = read_sealed(path)
    if (
        seal in (None, caffe2.INIT_NET_SEAL)
        and (net := parsed(NetDef, content)) is not None
        and (seal or _is_caffe2_net(net))
    ):
        check_no_strays([] if seal else [net], path)
        return "caffe2_init_net", caffe2.init_net_weights(net, path)
    if (
        seal in (None, caffe.SEAL)
        and (model := parsed(NetParameter, content)) is not None
        and (seal or caffe.holds_weights(model, path))
    ):
        check_no_strays([] if seal else caffe_messages(model), path)
        return "caffemodel", caffe.net_weights(model, path)
    if (
        seal in (None, caffe2.TENSORS_SEAL)
        and (bundle := parsed(TensorProtos, content)) is not None
        and (seal or _is_bundle(bundle))
    ):
        return "caffe2_tensors", caffe2.tensor_weights(bundle, path)
    raise NotWeightsError(
        f"{path} is {'cut short, damaged, or not a weight file' if content else 'empty'}. oarlock "
        "reads safetensors, .npz, and the weights of Paddle, Caffe, Caffe2 and SINGA."
    )


def _is_caffe2_net(net: NetDef) -> bool:
    """An old Caffe layer has its name where an operator has its type, and then a number."""
    return bool(net.op) and all(op.type and op.output and not unknown_fields(op) for op in net.op)


def _is_bundle(bundle: TensorProtos) -> bool:
    """A seal that has moved to the end is the one unknown field that a bundle may have."""
    if any(each.field_number != SEAL_FIELD for each in unknown_fields(bundle)):
        return False
    return any(tensor.dims or tensor.HasField("data_type") for tensor in bundle.protos)
