"""The work of `oarlock infer`: from a model and a data file to rows of predictions."""

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.base.files import atomic_path
from oarlock.base.names import find_name
from oarlock.base.tables import printable
from oarlock.runs.feeds import columns_in, listed, targets_of
from oarlock.runs.fitting import matched
from oarlock.runs.flags import Settings
from oarlock.runs.folder import Trained, open_model, output_path
from oarlock.runs.images import ImageSource
from oarlock.runs.predictions import Columns, write_csv, write_json_lines
from oarlock.runs.samples import Source, batches_of, regrouped, source_at
from oarlock.runs.tables import Block, Rows, TableSource
from oarlock.runs.whole import whole
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.kinds.data import Data
from oarlock.trainer.inference import infer, predictions

_BATCHES_AT_ONCE = 32
_OTHER_FORMATS = (".gz", ".h5", ".json", ".npy", ".npz", ".parquet", ".tsv", ".xlsx", ".zip")


def with_source(
    trained: Trained, data: Any, outputs: Sequence[str], settings: Settings
) -> tuple[Trained, Source, dict[str, Data]]:
    """The model with columns for all that `outputs` need, the source, and those data layers."""
    if trained.record:
        settings = {"day_first": trained.record.settings.get("day_first"), **settings}
    graph, source = Graph(trained.config), source_at(data, settings)
    layers = [name for name in graph.needed_for(outputs) if name in graph.inputs]
    if not layers:
        raise ConfigError("No output of the topology reads any data. Name one with --output.")
    if bare := [name for name in layers if not graph.inputs[name].conf.HasField("columns_conf")]:
        graph = Graph(whole(graph, matched(source, graph, bare, settings, {})))
    elif "columns" in settings:
        raise ArgumentError("--columns cannot be changed: the model has its own.")
    elif "label" in settings:
        own = [
            it for name in targets_of(graph) for it in graph.inputs[name].conf.columns_conf.columns
        ]
        if find_name(settings["label"], own) is None:
            raise ArgumentError(f"--label cannot be changed: the model predicts {listed(own)}.")
    inputs = {name: graph.inputs[name] for name in layers}
    return replace(trained, config=graph.config), source, inputs


def inferred(
    trained: Trained,
    source: Source,
    layers: Mapping[str, Data],
    blocks: Iterable[Block],
    outputs: Sequence[str],
    batch_size: int,
) -> Iterator[dict[str, Any]]:
    """The outputs' values by name, for some batches at a time."""
    batches = batches_of(source, layers, regrouped(blocks, batch_size))
    while group := list(islice(batches, _BATCHES_AT_ONCE)):
        yield infer(trained.config, trained.pool, group, list(outputs), batch_size=None)


def predict(options: argparse.Namespace, settings: Settings) -> None:
    """Stream the rows. A file is replaced only once all of them are written."""
    target = None
    if options.out is not None:
        target = output_path(options.out, options.model, options.data, options.weights)
        if target.suffix.lower() in _OTHER_FORMATS:
            raise ArgumentError(f"--out writes CSV or JSON Lines: end {target} in .csv or .jsonl.")
    trained = open_model(options.model, options.weights)
    outputs = list(dict.fromkeys(options.output or predictions(Graph(trained.config))))
    settings = {**settings, "keep": options.keep}
    trained, source, layers = with_source(trained, options.data, outputs, settings)
    if isinstance(source, ImageSource):
        if options.keep:
            raise ArgumentError(f"--keep is about columns, but {source.name} has none.")
        kept, rows = ["file"], None
    else:
        kept = list(dict.fromkeys(columns_in(options.keep, source.names, source.name)))
        rows = _rows_to_predict(source, layers, settings)
    graph = Graph(trained.config)
    columns = {name: Columns(graph, name, len(outputs) == 1) for name in outputs}
    names = [*kept, *(name for each in columns.values() for name in each.names)]
    if (most := Counter(names).most_common(1)[0])[1] > 1:
        raise ArgumentError(f"Two columns of the result would be named {most[0]!r}. Rename one.")

    blocks = source.blocks(layers, rows)
    made = _rows(inferred(trained, source, layers, blocks, outputs, options.batch_size), columns)
    copied: Iterator[list[Any]] = source.cells(kept, rows) if kept else repeat([])
    result = (cells + row for row, cells in zip(made, copied, strict=False))
    # An error in the first samples then leaves no header behind.
    _write(target, names, chain([next(result)], result))
    tell_unseen(source)
    if not kept and isinstance(source, TableSource) and rows is not None:
        warnings.warn(
            f"{source.where(int(rows.argmin()))} is an empty row, which gets no prediction, so the "
            "later rows do not line up with it. Match them by a column, with --keep.",
            stacklevel=1,
        )


def tell_unseen(source: Source) -> None:
    """A misspelt category looks like a new one, so the commands show the first of each column."""
    for note in source.notes() if isinstance(source, TableSource) else ():
        print(f"oarlock: note: {printable(note)}", file=sys.stderr)


def _rows_to_predict(
    source: TableSource, layers: Mapping[str, Data], settings: Settings
) -> Rows | None:
    """None for all. A model that fills no empty cell gets no empty row."""
    confs = [data.conf.columns_conf for data in layers.values()]
    if all(
        conf.takes_empty
        or conf.kind in ("category", "text")
        or (conf.kind == "numbers" and "missing" in settings)
        for conf in confs
    ):
        return None
    rows = source.not_empty()
    return None if rows.all() or not rows.any() else rows


def _rows(groups: Iterator[dict[str, Any]], columns: dict[str, Columns]) -> Iterator[list[Any]]:
    done = 0
    for values in groups:
        for parts in zip(*map(values.get, columns), strict=True):
            done += 1
            pairs = zip(columns.values(), parts, strict=True)
            yield [cell for each, value in pairs for cell in each.row(value, done)]


def _write(target: Path | None, names: Sequence[str], rows: Iterator[list[Any]]) -> None:
    if target is None:
        write_csv(sys.stdout, names, rows)
        return
    write = write_json_lines if target.suffix.lower() in (".jsonl", ".ndjson") else write_csv
    with (
        atomic_path(target) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        write(stream, names, rows)
    print(f"Wrote the predictions to {target}.")
