"""The ends of a file whose model reads a table: raw cells go in, and class names come out."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock.compat.onnx.builder import FLOAT32, INT64, Builder, DType, Tensor
from oarlock.proto.model_config_pb2 import ColumnsConfig
from oarlock.topology.compiler.classes import classes_of, labels_of, values_of
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.inputs.cell_values import SECONDS_A_DAY, day_of, waves_of
from oarlock.topology.inputs.cells import value_ids
from oarlock.topology.inputs.vocabularies import (
    BETWEEN_WORDS,
    PADDING,
    SPACELESS,
    category_ids,
    word_ids,
)
from oarlock.topology.kinds.data import Data

STRING, _FLOAT64 = np.dtype(object), np.dtype("float64")


def reads_cells(data: Data) -> bool:
    """Whether the file's input differs from that of a data layer that names no columns."""
    conf = data.conf.columns_conf
    if conf.kind == "numbers":
        return not data.dtype
    return conf.kind in ("date", "text") or bool(conf.vocabulary)


def input_names(data: Data) -> list[str]:
    """Those of the file's inputs for a data layer."""
    conf = data.conf.columns_conf
    return list(conf.columns) if conf.by_column and conf.columns else [data.conf.name]


def _dtype(data: Data) -> DType:
    conf = data.conf.columns_conf
    if conf.kind in ("numbers", "date"):
        return _FLOAT64 if conf.offsets or conf.kind == "date" else FLOAT32
    return {"int": INT64, "float": _FLOAT64, "date": _FLOAT64}.get(conf.value_type, STRING)


def declared(b: Builder, data: Data) -> Tensor:
    """Add the inputs for a data layer that `reads_cells`, and give its values."""
    conf, spec, dtype = data.conf.columns_conf, data.output, _dtype(data)
    is_whole = conf.kind == "numbers" and not conf.by_column
    shape = ("batch", *spec.shape) if is_whole else ("batch",)
    b.main.inputs += [Tensor(name, dtype, shape) for name in input_names(data)]
    b.scope, cells = data.conf.name, [Tensor(name, dtype) for name in input_names(data)]
    if spec.classes:
        return _category(b, cells[0], conf)
    if conf.kind == "text":
        return _bags(b, cells[0], conf.vocabulary, spec.size)
    if not is_whole:
        cells = [b.op("Unsqueeze", each, [1]) for each in cells]
    x = cells[0] if len(cells) == 1 else b.op("Concat", *cells, axis=1)
    if conf.kind == "date":
        x = b.op("Div", x, SECONDS_A_DAY)
        if conf.periods:
            frequencies, phases = map(b.constant, waves_of(conf.periods))
            waves = b.op("Sin", b.op("Add", b.op("Mul", x, frequencies), phases))
            x = b.op("Concat", x, waves, axis=1)
    if conf.offsets:
        x = b.op("Sub", x, b.constant(_offsets(data).reshape(spec.shape)))
    return b.cast(x, FLOAT32)


def _offsets(data: Data) -> NDArray[np.float64]:
    given = data.conf.columns_conf.offsets
    return np.pad(np.array(given, np.float64), (0, data.output.size - len(given)))


def _looked_up(b: Builder, x: Tensor, ids: Mapping[Any, int]) -> Tensor:
    keys = "keys_int64s" if x.dtype == INT64 else "keys_strings"
    settings = {keys: list(ids), "values_int64s": list(ids.values()), "default_int64": -1}
    return b.node("LabelEncoder", [x], [INT64], settings)[0]


def _category(b: Builder, x: Tensor, conf: ColumnsConfig) -> Tensor:
    if x.dtype == STRING:
        end = "[^" + "".join(rf"\x{{{ord(each):x}}}" for each in PADDING) + "]"
        return b.op("Squeeze", _token_ids(b, x, f"(?s){end}(.*{end})?", category_ids(conf)), [1])
    ids = value_ids(conf)
    empty = ids.pop("", -1)
    if x.dtype == INT64:
        return _looked_up(b, x, {int(value): at for value, at in ids.items()})
    if conf.value_type == "date":
        x = b.op("Round", b.op("Mul", x, 1000))
    # LabelEncoder takes no float64 before opset 20.
    is_key = b.op("Equal", b.op("Unsqueeze", x, [1]), b.constant([np.nan, *ids], _FLOAT64))
    place = b.op("ArgMax", b.cast(is_key, FLOAT32), axis=1, keepdims=0)
    found = b.op("Gather", b.constant([-1, *ids.values()], INT64), place)
    return b.op("Where", b.op("IsNaN", x), empty, found)


def _token_ids(b: Builder, texts: Tensor, pattern: str, ids: Mapping[str, int]) -> Tensor:
    """[batch, tokens], for what `pattern` finds in each text. The padding has the id of ""."""
    settings = {"mark": 0, "mincharnum": 1, "pad_value": "", "tokenexp": pattern}
    # The Tokenizer fails on a batch with no tokens at all, so a row of one is added for it.
    padded = b.op("Concat", texts, b.constant(["a"], STRING), axis=0)
    (tokens,) = b.node("Tokenizer", [padded], [STRING], settings)
    return b.op("Slice", _looked_up(b, tokens, ids), [0], [-1], [0])


@cache
def _spelled_out(characters: str) -> str:
    """A class of RE2's as ranges, since a runtime and Arrow may differ in their Unicode version."""
    every = np.r_[:0xD800, 0xE000:0x110000].astype("<u4").tobytes().decode("utf-32-le")
    members = pc.replace_substring_regex(pa.scalar(every), f"[^{characters}]+", "").as_py()
    codes = np.frombuffer(members.encode("utf-32-le"), "<u4")
    runs = np.split(codes, np.flatnonzero(np.diff(codes) > 1) + 1)
    return "".join(rf"\x{{{run[0]:x}}}-\x{{{run[-1]:x}}}" for run in runs)


def _bags(b: Builder, texts: Tensor, vocabulary: Sequence[str], size: int) -> Tensor:
    between, spaceless = map(_spelled_out, (BETWEEN_WORDS, SPACELESS))
    ids = _token_ids(b, texts, f"[^{between}{spaceless}]+|[{spaceless}]", word_ids(vocabulary))
    zero, one = (b.constant(each, FLOAT32) for each in (0, 1))
    # An unknown word's -1 marks a last, spare column.
    zeros = b.op("Expand", zero, b.op("Concat", b.op("Shape", texts), [size + 1], axis=0))
    marked = b.op("ScatterElements", zeros, ids, b.op("Expand", one, b.op("Shape", ids)), axis=1)
    return b.op("Slice", marked, [0], [size], [1])


def add_class_names(b: Builder, graph: Graph, layer: str, scores: Tensor) -> None:
    """Add the output `prediction`, the best class, if the layer's label asks for it."""
    confs = [each.conf.columns_conf for each in labels_of(graph, layer) if each.output.classes]
    if not (confs and confs[0].by_column and (classes := classes_of(graph, layer))):
        return
    b.scope, is_text = layer, any(isinstance(each, str) for each in classes)
    names = b.constant(np.array([*map(str, classes)], STRING) if is_text else classes)
    best = b.copy(b.op("Gather", names, b.op("ArgMax", scores, axis=1, keepdims=0)))
    best.name, best.shape = b.fresh("prediction"), ("batch",)
    b.main.outputs.append(best)


def metadata_of(graph: Graph, inputs: Mapping[str, Data], outputs: Sequence[str]) -> dict[str, str]:
    """The columns and classes of a model that has them, as JSON lists."""
    confs = {name: data.conf.columns_conf for name, data in inputs.items()}
    if not any(conf.kind for conf in confs.values()):
        return {}
    notes = {
        **{f"columns/{name}": list(conf.columns) for name, conf in confs.items()},
        **{f"classes/{n}": values_of(conf) for n, conf in confs.items() if conf.kind != "text"},
        **{f"classes/{name}": classes_of(graph, name) for name in outputs},
    }
    return {key: json.dumps(value) for key, value in notes.items() if value}


def made_up(
    random: np.random.Generator, data: Data, count: int
) -> tuple[list[Any], dict[str, NDArray[Any]]]:
    """Some rows' cells for the export's check: as `infer` takes them, and as the file does."""
    conf, names = data.conf.columns_conf, input_names(data)
    if conf.kind == "date":
        seconds = ((_offsets(data)[0] + random.standard_normal(count)) * SECONDS_A_DAY).round()
        return [datetime.fromtimestamp(each, UTC) for each in seconds], {names[0]: seconds}
    if conf.kind == "numbers":
        values = _offsets(data) + random.standard_normal((count, data.output.size))
        values[1:2, 0] = np.nan if conf.takes_empty else values[0, 0]
        parts = values.T if conf.by_column else [values.reshape(count, *data.output.shape)]
        return list(values), dict(zip(names, parts, strict=True))
    known = values_of(conf) if _dtype(data) == INT64 else list(conf.vocabulary)
    cells = [known[at] for at in random.integers(len(known), size=count)]
    if conf.kind == "text":
        cells = [f"{each.upper()}, {known[0]}!" for each in cells]
    fed = cells
    if conf.value_type == "date":
        fed = [day_of(each) * SECONDS_A_DAY for each in cells]
    elif conf.value_type == "float":
        fed = [float(each or "nan") for each in cells]
    return cells, {names[0]: np.array(fed, _dtype(data))}
