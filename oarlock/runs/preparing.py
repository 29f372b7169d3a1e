"""All that a run needs of its data before it trains: the split, the whole topology, the samples."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock import topology
from oarlock.base.errors import ArgumentError, CheckpointError
from oarlock.base.urls import as_location
from oarlock.proto import ModelConfig
from oarlock.proto.model_config_pb2 import ColumnsConfig
from oarlock.runs import automatic, format_1
from oarlock.runs import folder as files
from oarlock.runs.feeds import Feeds, columns_in, listed, targets_of
from oarlock.runs.fitting import fitted, matched
from oarlock.runs.flags import AUTOMATIC, Settings, spelling
from oarlock.runs.images import ImageSource
from oarlock.runs.samples import Samples, Source, held_out, labelled_rows, source_at
from oarlock.runs.tables import Rows, TableSource
from oarlock.runs.whole import describe_feed, feeds_in, whole
from oarlock.topology import files as topology_files
from oarlock.topology.compiler.graph import Graph

AnySamples = Samples | format_1.Samples


@dataclass(frozen=True)
class Prepared:
    """`notes` are the lines that say what was chosen."""

    config: ModelConfig
    training: AnySamples
    validation: AnySamples | None
    test: AnySamples | None
    has_images: bool
    notes: list[str]


def prepared(
    graph: Graph | None,
    data: Any,
    test: Any,
    settings: Settings,
    given: Settings,
    folder: Path | None,
    before: files.Record | None,
) -> Prepared:
    """Fit a new run, or check one that goes on. A new one's `settings` get the rest chosen."""
    source, notes = source_at(data, settings, will_hold=not before), list[str]()
    if before and folder:
        graph = Graph(topology.load(folder))
        feeds = files.feeds_of_run(folder, before)
        targets = [feeds[name].conf for name in targets_of(graph)]
        rows, held = _split(source, targets, settings)
    else:
        is_automatic = graph is None or automatic.is_automatic(graph.config)
        if is_automatic and "validation" not in given:
            settings["validation"] = automatic.VALIDATION
        if graph is None:
            _refuse(("columns", "type"), given, "a topology of your own")
            settings["standardize"] = given.get("standardize", isinstance(source, TableSource))
            if isinstance(source, TableSource):
                dropped = columns_in(settings["drop"], source.names, source.name)
                source.hold([name for name in source.names if name not in dropped])
            targets = [automatic.target_of(source, settings)]
            rows, held = _split(source, targets, settings)
            config, notes = automatic.built(source, targets[0], rows, settings)
        else:
            _refuse(AUTOMATIC, given, "a model that oarlock builds")
            config, targets, rows, held = _made_whole(source, graph, settings)
        if is_automatic:
            defaults = automatic.training_defaults(source, int(rows.sum()), bool(held.any()))
            settings |= {name: value for name, value in defaults.items() if name not in given}
        if isinstance(source, TableSource):
            _keep_date_order(source, config, settings)
            _keep_decimal_mark(source, config)
        graph, feeds = Graph(config), feeds_in(config)

    def samples(source: Source, rows: Rows) -> AnySamples:
        if before and before.feeds is not None:
            return format_1.Samples(source, graph, before.feeds, feeds, rows)
        if left := source.count - int(source.labelled(targets).sum()):
            notes.append(f"Rows of {source.name} that have no label are left out: {left:,}.")
        return Samples(source, graph.inputs, rows)

    training = samples(source, rows)
    if before and training.digest not in (None, before.data):
        raise CheckpointError(
            f"{source.name} does not hold the samples that the run in {folder} was trained on. To "
            f"go on with other data, start a new run with --weights {folder} and another --out."
        )
    validation = Samples(source, graph.inputs, held) if held.any() else None
    opening, tests = f"Training on {training.count:,} samples of {source.name}", None
    if validation:
        opening += f", with {validation.count:,} more held out for validation"
    if test is not None:
        other = source_at(test, settings)
        tests = samples(other, labelled_rows(other, targets))
        opening += f", and testing on {tests.count:,} of {other.name}"
    if training.window < training.count:
        notes.append(
            f"{source.name} is too large to hold, so it is shuffled {training.window:,} samples at "
            "a time. If its rows are sorted, shuffle the file first."
        )
    notes[:0] = [f"{opening}.", *(describe_feed(name, feed) for name, feed in feeds.items())]
    return Prepared(graph.config, training, validation, tests, type(source) is ImageSource, notes)


def _keep_date_order(source: TableSource, config: ModelConfig, settings: Settings) -> None:
    """Write the order of day and month into the settings, and each column's into the topology."""
    dates = [each.columns_conf for each in config.layers if each.columns_conf.kind == "date"]
    if settings["day_first"] is None:
        settings["day_first"] = source.day_first([conf.columns[0] for conf in dates])
    for conf in dates:
        own = source.day_first(conf.columns[:1])
        if (order := settings["day_first"] if own is None else own) is not None:
            conf.day_first = order


def _keep_decimal_mark(source: TableSource, config: ModelConfig) -> None:
    """Dicts and frames show none, so their numbers that are text follow the training file."""
    for conf in (each.columns_conf for each in config.layers if not each.columns_conf.unit):
        if source.has_decimal_comma and (
            conf.kind == "numbers" or conf.value_type in ("int", "float")
        ):
            conf.decimal_comma = True
        elif conf.decimal_comma:
            conf.ClearField("decimal_comma")


def _refuse(names: Any, given: Settings, what: str) -> None:
    for name in names:
        if name in given:
            raise ArgumentError(f"{spelling(name)} is for {what}. Leave it out.")


def _split(source: Source, targets: list[ColumnsConfig], settings: Settings) -> tuple[Rows, Rows]:
    """The rows to train on, and those to validate on."""
    rows = labelled_rows(source, targets)
    held = held_out(source, targets, rows, settings["validation"], settings["seed"])
    return rows & ~held, held


def _made_whole(
    source: Source, graph: Graph, settings: Settings
) -> tuple[ModelConfig, list[ColumnsConfig], Rows, Rows]:
    """A user's topology, with what it lacks fitted. Also its targets, and the split."""
    earlier, own = _feeds_behind(settings["weights"], graph), feeds_in(graph.config)
    if settings["standardize"] is None:
        # Weights expect the inputs that they were trained on.
        settings["standardize"] = settings["weights"] is None and isinstance(source, TableSource)
    bare = [name for name in graph.inputs if name not in own]
    feeds = matched(source, graph, bare, settings, own | earlier) if bare else {}
    targets = [(own | feeds)[name].conf for name in targets_of(graph)]
    if isinstance(source, TableSource) and not bare:
        _require_own_columns(source, own, targets, settings)
    if isinstance(source, TableSource):
        read = [name for feed in (own | feeds).values() for name in feed.conf.columns]
        source.hold(list(dict.fromkeys(columns_in(read, source.names, source.name))))
    rows, held = _split(source, targets, settings)
    return whole(graph, fitted(source, graph, feeds, rows, settings, earlier)), targets, rows, held


def _require_own_columns(
    source: TableSource, feeds: Feeds, targets: list[ColumnsConfig], settings: Settings
) -> None:
    """A flag may repeat what a whole topology says, but not differ from it."""

    def named(names: Any) -> set[str]:
        return set(columns_in(names, source.names, source.name))

    labels = named([name for conf in targets for name in conf.columns])
    read = named([name for feed in feeds.values() for name in feed.conf.columns])
    other_label = settings["label"] is not None and named([settings["label"]]) != labels
    if other_label or settings["columns"] or named(settings["drop"]) & read:
        raise ArgumentError(
            f"The topology names its columns, {listed(sorted(read))}, and predicts "
            f"{listed(sorted(labels))}. Edit it, or leave out --label, --columns and --drop."
        )


def _feeds_behind(weights: str | None, graph: Graph) -> Feeds:
    """How the run that made some weights fed the data layers that it shares with this model."""
    run = None if weights is None else files.run_behind(as_location(weights))
    if run is None or (record := files.read_record(run)) is None:
        return {}
    feeds, inputs = files.feeds_of_run(run, record), Graph(topology_files.load_at(run)).inputs
    return {
        name: feeds[name]
        for name, data in graph.inputs.items()
        if name in inputs and inputs[name].conf.input_type == data.conf.input_type
    }
