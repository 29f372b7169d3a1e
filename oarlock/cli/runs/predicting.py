"""The work of `oarlock infer`: from a model and a data file to rows of predictions."""

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.base.files import as_path, atomic_path
from oarlock.cli.runs.feeds import Feeds
from oarlock.cli.runs.flags import Settings, names_in
from oarlock.cli.runs.folder import Trained, open_model, output_path
from oarlock.cli.runs.predictions import Columns, write_csv, write_json_lines
from oarlock.cli.runs.samples import source_at, standardized
from oarlock.cli.runs.tables import TableFile
from oarlock.readers.sources.tabular.columns import Sample
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer.inference import infer, predictions

_BATCHES_AT_ONCE = 32
_OTHER_FORMATS = (".gz", ".h5", ".json", ".npy", ".npz", ".parquet", ".tsv", ".xlsx", ".zip")


def predict(options: argparse.Namespace, settings: Settings) -> None:
    """Stream the rows. A file is replaced only once all of them are written."""
    data, target = as_path(options.data), None
    if options.out is not None:
        target = output_path(options.out, options.model, options.data, options.weights)
        if target.suffix.lower() in _OTHER_FORMATS:
            raise ArgumentError(f"--out writes CSV or JSON Lines: end {target} in .csv or .jsonl.")
    trained = open_model(options.model, options.weights)
    graph = Graph(trained.config)
    outputs = list(dict.fromkeys(options.output or predictions(graph)))
    layers = [name for name in graph.needed_for(outputs) if name in graph.inputs]
    if not layers:
        raise ConfigError("No output of the topology reads any data. Name one with --output.")
    kept = list(dict.fromkeys(names_in(options.keep)))
    if data.is_dir() and kept:
        raise ArgumentError(f"--keep is about columns, but {data} is a folder.")

    if record := trained.record:
        if "columns" in settings:
            raise ArgumentError(f"--columns cannot be changed: {options.model} has its own.")
        settings = {"missing": record.settings.get("missing"), **settings}
        source, feeds = source_at(data, graph, settings), record.feeds
    else:
        source = source_at(data, graph, {**settings, "keep": kept})
        feeds = source.learn(layers, {}, classes=False)
    needed: Feeds = {name: feeds[name] for name in layers}
    columns = {name: Columns(graph, feeds, name, len(outputs) == 1) for name in outputs}
    kept = ["file"] if data.is_dir() else kept
    names = [*kept, *(name for each in columns.values() for name in each.names)]
    if (most := Counter(names).most_common(1)[0])[1] > 1:
        raise ArgumentError(f"Two columns of the result would be named {most[0]!r}. Rename one.")

    samples = standardized(source.samples(needed), needed)
    made = _rows(trained, samples, columns, options.batch_size)
    copied: Iterator[list[Any]] = source.cells(kept) if kept else repeat([])
    rows = (cells + row for row, cells in zip(made, copied, strict=False))
    # An error in the first samples then leaves no header behind.
    _write(target, names, chain([next(rows)], rows))
    if not kept and isinstance(source, TableFile) and (line := source.first_gap()):
        warnings.warn(
            f"{data} has an empty row on line {line}, which gets no prediction, so the later rows "
            "do not line up with it. Match them by a column, with --keep.",
            stacklevel=1,
        )


def _rows(
    trained: Trained, samples: Iterator[Sample], columns: dict[str, Columns], batch_size: int
) -> Iterator[list[Any]]:
    done = 0
    while group := list(islice(samples, batch_size * _BATCHES_AT_ONCE)):
        values = infer(trained.config, trained.pool, group, list(columns), batch_size=batch_size)
        for at in range(len(group)):
            done += 1
            yield [cell for n, each in columns.items() for cell in each.row(values[n][at], done)]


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
