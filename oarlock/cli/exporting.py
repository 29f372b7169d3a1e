"""The work of `oarlock export`."""

import argparse
import re

import numpy as np

from oarlock.base.errors import ArgumentError, ConfigError, MissingFileError
from oarlock.base.files import write_bytes
from oarlock.base.tables import printable
from oarlock.cli.dispatch import is_caffe_net
from oarlock.compat.onnx.exporter import Export
from oarlock.compat.onnx.message import require
from oarlock.compat.onnx.outputs import outputs_of
from oarlock.runs.folder import Trained, open_model, output_path
from oarlock.topology.compiler.graph import Graph

_ADVICE = re.compile(r"To feed the net yourself.*input_shapes=\{'(.*)': \((.*)\)\}")


def export(options: argparse.Namespace) -> None:
    """Write the file, and say what it takes and gives."""
    target = output_path(options.target, options.model, options.weights)
    # This also catches `oarlock export net.prototxt net.caffemodel`, before it costs the weights.
    if target.suffix.lower() != ".onnx":
        raise ArgumentError(
            f"The file to write must end in .onnx, got {target}. Weights go after --weights."
        )
    require("onnx")
    is_caffe = is_caffe_net(options.model)
    if (options.shape or options.stage) and not is_caffe:
        raise ArgumentError(
            f"--shape and --stage are for a Caffe net, which {options.model} is not."
        )
    trained = _caffe_net(options) if is_caffe else open_model(options.model, options.weights)
    job = Export(trained.config, trained.pool, options.output)
    file = job.file(check=not options.no_check)
    write_bytes(target, file.content)
    print(f"Wrote {target}.")
    for role, tensors in (("input", file.body.inputs), ("output", file.body.outputs)):
        for each in tensors:
            shape = " x ".join("any" if length is None else str(length) for length in each.shape)
            is_usual = each.dtype in (np.float32, np.int64)
            dtype = "string" if each.dtype.hasobject else each.dtype
            print(f"  {role} {printable(each.name)}: {shape}{'' if is_usual else f', {dtype}'}")
    if is_caffe and _transforms(options.model, list(job.inputs)):
        print("The data layer's transform_param is not in it: crop and scale the inputs first.")


def _caffe_net(options: argparse.Namespace) -> Trained:
    """The TEST phase, with a stored value for every weight that is exported."""
    from oarlock.compat.caffe import TEST
    from oarlock.compat.caffe.net import TopologyNet

    if options.weights is None:
        raise ArgumentError(f"{options.model} holds no weights. Name a .caffemodel with --weights.")
    shapes = dict(map(_shape, options.shape or ()))
    try:
        net = TopologyNet(options.model, TEST, stages=options.stage, input_shapes=shapes)
    except MissingFileError as error:
        raise MissingFileError(error.errno, _ADVICE.sub(_as_flag, str(error))) from error
    absent = net.copy_from(options.weights)
    graph = Graph(net.topology)
    for name in graph.needed_for(outputs_of(graph, options.output)):
        for parameter in graph.vertices[name].slots.values():
            if (owner := parameter.rpartition("/")[0]) in absent:
                raise ConfigError(
                    f"{options.weights} has no weights for layer {owner!r}, which would be "
                    "exported untrained. Check the layer's name, or choose an earlier --output."
                )
    return Trained(graph.config, net.parameters, None)


def _as_flag(advice: re.Match[str]) -> str:
    return f"Give the shape of a batch, as in --shape {advice[1]}={advice[2].replace(' ', '')}"


def _shape(entry: str) -> tuple[str, list[int]]:
    found = re.fullmatch(r"(.+)=([1-9][0-9]{0,8}(?:,[1-9][0-9]{0,8})*)", entry)
    if not found:
        raise ArgumentError(f"--shape must be like data=1,3,224,224, got {entry!r}.")
    return found[1], [int(each) for each in found[2].split(",")]


def _transforms(net: str, inputs: list[str]) -> bool:
    from oarlock.compat.caffe.definitions import definition_of

    layers = definition_of(net).message.layer
    return any(each.HasField("transform_param") and {*each.top} & {*inputs} for each in layers)
