"""Any file of weights or of configuration, as `convert` and `inspect` open it."""

import argparse
import os
from dataclasses import dataclass, replace
from pathlib import Path

from google.protobuf.message import Message

from oarlock.base.errors import ArgumentError, FileFormatError
from oarlock.base.runs import MODEL
from oarlock.base.urls import Location, downloaded
from oarlock.parameters.formats.choice import is_model_folder, read_any
from oarlock.parameters.formats.common import NotWeightsError, Weights
from oarlock.proto import ModelConfig, TrainerConfig, caffe2_pb2, caffe_pb2
from oarlock.proto.guessing import identify
from oarlock.proto.io import TEXT_SUFFIXES, looks_like_text, parse_text, read_content
from oarlock.topology.files import load_at

_CONFIGS: list[type[Message]] = [
    ModelConfig,
    TrainerConfig,
    caffe_pb2.NetParameter,
    caffe_pb2.SolverParameter,
    caffe2_pb2.NetDef,
    caffe2_pb2.TensorProtos,
    caffe_pb2.SolverState,
    caffe_pb2.BlobProto,
]
_SCRIPTS = (".py", ".conf")


@dataclass(frozen=True)
class Opened:
    """What a file holds. A checkpoint and a merged model have both weights and a config."""

    format: str
    weights: Weights | None = None
    config: Message | None = None


def open_any(path: Location, options: argparse.Namespace) -> Opened:
    """Read weights or a config, told apart by content. A Paddle script needs `options.run`."""
    is_script = isinstance(path, Path) and path.suffix in _SCRIPTS and os.path.isfile(path)
    if is_script and options.run:
        from oarlock.compat.paddle import parse_config

        return Opened("TrainerConfig", config=parse_config(str(path), options.config_args))
    try:
        return _open_data(path, options)
    except FileFormatError as error:
        if not is_script:
            raise
        raise ArgumentError(
            f"{path} is not weights or a protobuf config. If it is a Paddle config, it is Python "
            "code and can do anything. To run it, add --run."
        ) from error


def _open_data(path: Location, options: argparse.Namespace) -> Opened:
    try:
        format, weights = read_any(path, averaged=options.averaged)
    except NotWeightsError as error:
        with downloaded(path) as local:
            config = _read_config(local, error)
        return Opened(config.DESCRIPTOR.name, config=config)
    if is_model_folder(path):
        weights = replace(weights, topology=load_at(path / MODEL))
    return Opened(format, weights, weights.topology)


def model_in(config: Message | None) -> ModelConfig | None:
    """The topology, if `config` is one or holds one."""
    if isinstance(config, TrainerConfig):
        return config.model_config
    return config if isinstance(config, ModelConfig) else None


def _read_config(path: Path, not_weights: NotWeightsError) -> Message:
    content = read_content(path)
    if not content.strip() or path.suffix.lower() == ".caffemodel":
        raise not_weights
    try:
        config = identify(content, _CONFIGS, path)
    except FileFormatError:
        # An error in text has a line to show. Binary that fits nothing is likelier to be weights.
        if looks_like_text(content):
            raise
        if path.suffix.lower() in TEXT_SUFFIXES:
            return parse_text(content, path, _CONFIGS)
        raise not_weights from None
    model = model_in(config)
    if not config.ListFields() or (model is not None and not model.layers):
        raise not_weights
    return config
