"""The tables that `oarlock inspect` prints."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import Message

from oarlock.base.errors import OarlockError
from oarlock.base.tables import printable, text_table
from oarlock.base.urls import Location, downloaded
from oarlock.cli.opening import Opened, model_in
from oarlock.parameters.formats.caffe2 import tensor_weights
from oarlock.parameters.listing import NUMBER_COLUMNS, listing
from oarlock.proto import ModelConfig, TrainerConfig, caffe2_pb2, caffe_pb2
from oarlock.proto.blobs import blob_to_array
from oarlock.topology import summary

_MOST_WIDTH = 80


def overview(opened: Opened, path: Location) -> str:
    """A line that says what the file is, then a table for its config and one for its weights."""
    note = opened.weights.note if opened.weights else ""
    parts = [printable(f"{path}: {opened.format}{note and ', '}{note}")]
    if opened.config is not None:
        parts += _config_tables(opened.config, path)
    if opened.weights is not None:
        parts.append(_arrays(opened.weights.arrays.items()))
    return "\n\n".join(parts)


def topology_in(config: Message | None, path: Location) -> ModelConfig | None:
    """The topology that a config holds or, for a Caffe net, becomes."""
    if isinstance(config, caffe_pb2.NetParameter):
        from oarlock.compat.caffe.net import topology_of

        with downloaded(path) as local:
            return topology_of(local)
    return model_in(config)


def _config_tables(config: Message, path: Location) -> Iterator[str]:
    try:
        model = topology_in(config, path)
    except OarlockError as error:
        assert isinstance(config, caffe_pb2.NetParameter)
        yield f"{_caffe_layers(config)}\nShapes are unknown: {printable(str(error))}"
        return
    if model is not None:
        yield str(summary(model))
        if isinstance(config, TrainerConfig):
            yield _settings(config.opt_config)
    elif isinstance(config, caffe2_pb2.NetDef):
        rows = [(op.type, ", ".join(op.input), ", ".join(op.output)) for op in config.op]
        yield text_table([("operator", "inputs", "outputs"), *rows])
    elif isinstance(config, caffe2_pb2.TensorProtos):
        yield _arrays(tensor_weights(config, Path(str(path))).arrays.items())
    elif isinstance(config, caffe_pb2.BlobProto):
        yield _arrays([("blob", blob_to_array(config, str(path)))])
    elif isinstance(config, caffe_pb2.SolverState):
        yield _settings(config, but="history")
        blobs = {f"history/{at}": blob for at, blob in enumerate(config.history)}
        yield _arrays((name, blob_to_array(blobs[name], f"{name} in {path}")) for name in blobs)
    else:
        yield _settings(config)


def _arrays(arrays: Iterable[tuple[str, Any]]) -> str:
    rows, totals = listing(arrays)
    return f"{text_table(rows, NUMBER_COLUMNS)}\n{totals}"


def _caffe_layers(net: caffe_pb2.NetParameter) -> str:
    old_type = caffe_pb2.V1LayerParameter.LayerType.Name
    layers: list[tuple[Any, str]] = [(layer, old_type(layer.type)) for layer in net.layers]
    layers += [(layer, layer.type) for layer in net.layer]
    rows: list[tuple[str, ...]] = [("layer", "type", "phase", "bottoms", "tops")]
    for layer, type in layers:
        phases = [caffe_pb2.Phase.Name(at.phase) for at in layer.include if at.HasField("phase")]
        rows.append((layer.name, type, *map(", ".join, (phases, layer.bottom, layer.top))))
    return text_table(rows)


def _settings(message: Message, but: str = "") -> str:
    rows = [("setting", "value")]
    for field, value in message.ListFields():
        if field.name != but:
            alone = type(message)(**{field.name: value})
            text = text_format.MessageToString(
                alone, as_utf8=True, as_one_line=True, use_short_repeated_primitives=True
            )
            text = text.removeprefix(field.name).lstrip(": ")
            rows.append((field.name, text[:_MOST_WIDTH] + "..." * (len(text) > _MOST_WIDTH)))
    return text_table(rows)
