"""`oarlock convert`: weights to another format, or a config between text and binary."""

import argparse
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from oarlock.base.errors import ArgumentError, ConfigError, FileFormatError, choices
from oarlock.base.files import file_errors
from oarlock.base.urls import Location, as_location, downloaded, is_same_file, uploaded

if TYPE_CHECKING:
    from google.protobuf.message import Message

    from oarlock.cli.opening import Opened

_WEIGHT_OPTIONS = ("format", "skip", "dtype", "topology", "averaged")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a weight file, a checkpoint, a run's folder or a config")
    parser.add_argument(
        "target",
        help="weights: .safetensors, .npz, .tar, .tar.gz, pass-00000, .paddle, .caffemodel, .pb, "
        ".tensors.pb, .bin or .model; a config: .pbtxt or .prototxt for text, .pb for binary",
    )
    parser.add_argument("--format", help="the weight format to write, if the suffix does not say")
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave out the parameters that match, such as 'fc8/*'; may be repeated",
    )
    parser.add_argument(
        "--dtype",
        choices=["float16", "bfloat16", "float32", "float64"],
        help="convert floating-point parameters to this type",
    )
    parser.add_argument(
        "--topology",
        metavar="FILE",
        help="check the weights against this model and give them its shapes; a merged model "
        "stores it",
    )
    add_source_arguments(parser)


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    """The options that `open_any` reads."""
    parser.add_argument(
        "--averaged", action="store_true", help="take a checkpoint's averaged weights"
    )
    parser.add_argument(
        "--run", action="store_true", help="run a Paddle config (.py or .conf), which is code"
    )
    parser.add_argument(
        "--config-args", default="", metavar="A=1,B=2", help="arguments for a Paddle config.py"
    )


def run(options: argparse.Namespace) -> None:
    from oarlock.cli.opening import open_any
    from oarlock.proto.io import TEXT_SUFFIXES

    source, target = as_location(options.source), as_location(options.target)
    opened = open_any(source, options)
    with file_errors("write", target):
        if is_same_file(source, target):
            raise ArgumentError(f"Writing {target} would destroy the source. Name another target.")
    if opened.weights is not None and target.suffix.lower() not in TEXT_SUFFIXES:
        _convert_weights(opened, options)
        return
    for name in _WEIGHT_OPTIONS:
        if getattr(options, name):
            raise ArgumentError(f"--{name} is for weights, and this would convert a config.")
    _convert_config(opened.config or _message_of(opened, source), source, target)


def _convert_weights(opened: "Opened", options: argparse.Namespace) -> None:
    from oarlock.cli.opening import model_in, open_any
    from oarlock.parameters.formats.choice import format_for, write_any

    assert opened.weights is not None
    format = options.format or format_for(options.target)
    arrays, model = _without(opened.weights.arrays, options.skip), opened.weights.topology
    if options.topology:
        plain = argparse.Namespace(**{**vars(options), "averaged": False})
        model = model_in(open_any(as_location(options.topology), plain).config)
        if model is None:
            raise ArgumentError(f"--topology needs a ModelConfig, and {options.topology} has none.")
        arrays = _shaped_for(model, arrays, options)
    if options.dtype:
        arrays = {name: _as_type(name, array, options.dtype) for name, array in arrays.items()}
    write_any(arrays, options.target, format, model if format == "paddle_merged" else None)
    count = f"{len(arrays):,} array{'s' * (len(arrays) != 1)}"
    print(f"Wrote {count} to {options.target} ({opened.format} to {format}).")


def _convert_config(config: "Message", source: Location, target: Location) -> None:
    from oarlock.parameters.formats.sealed import SEAL_FIELD
    from oarlock.proto.io import TEXT_SUFFIXES, unknown_fields, walk, write_message

    as_text = target.suffix.lower() in TEXT_SUFFIXES
    for message in walk(config) if as_text else ():
        for number in {each.field_number for each in unknown_fields(message)} - {SEAL_FIELD}:
            raise FileFormatError(
                f"{source} sets field {number} of {message.DESCRIPTOR.name}, which oarlock does "
                "not know. Text would lose it."
            )
    try:
        with uploaded(target) as local:
            write_message(config, local)
    except ArgumentError as error:
        raise ArgumentError(f"{source} is a config, and not weights. {error}") from None
    print(f"Wrote a {config.DESCRIPTOR.name} to {target} as {'text' if as_text else 'binary'}.")


def _message_of(opened: "Opened", source: Location) -> "Message":
    """Weights that are a protobuf message have a text form too."""
    from oarlock.proto import caffe2_pb2, caffe_pb2
    from oarlock.proto.io import parsed, read_content

    kinds: dict[str, type[Message]] = {
        "caffemodel": caffe_pb2.NetParameter,
        "caffe2_init_net": caffe2_pb2.NetDef,
        "caffe2_tensors": caffe2_pb2.TensorProtos,
    }
    message = None
    if kind := kinds.get(opened.format):
        with downloaded(source) as local:
            message = parsed(kind, read_content(local))
    if message is None:
        raise ArgumentError(
            f"{source} holds weights and no config, so it has no text form. To see them, run: "
            f"oarlock inspect {source}"
        )
    return message


def _without(arrays: dict[str, Any], patterns: list[str]) -> dict[str, Any]:
    skipped: set[str] = set()
    for pattern in patterns:
        found = [name for name in arrays if name == pattern or fnmatchcase(name, pattern)]
        if not found:
            raise ArgumentError(
                f"--skip {pattern} matches no parameter. {choices(pattern, arrays)}"
            )
        skipped.update(found)
    return {name: array for name, array in arrays.items() if name not in skipped}


def _shaped_for(model: Any, arrays: dict[str, Any], options: argparse.Namespace) -> dict[str, Any]:
    from oarlock.parameters.matching import match
    from oarlock.proto.shapes import parameter_shape

    shapes = {config.name: parameter_shape(config) for config in model.parameters}
    report = match(shapes, {name: array.shape for name, array in arrays.items()})
    if not report.complete:
        raise ConfigError(f"{options.source} does not fit {options.topology}: {report}.")
    return {name: arrays[report.renamed.get(name, name)].reshape(shapes[name]) for name in shapes}


def _as_type(name: str, array: Any, dtype: str) -> Any:
    import jax.numpy as jnp
    import numpy as np

    if array.dtype.kind in "OS" or not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    with np.errstate(all="ignore"):
        result = array.astype(jnp.dtype(dtype))
        if (np.isinf(result) & np.isfinite(array)).any():
            raise ArgumentError(f"Parameter {name!r} has values that are too large for {dtype}.")
    return result
