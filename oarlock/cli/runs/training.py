"""Starting or resuming the run of `oarlock train`."""

import argparse
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from oarlock import distributed, parameters, topology
from oarlock.base.errors import ArgumentError, CheckpointError, ConfigError, choices
from oarlock.base.files import as_path, file_errors
from oarlock.base.runs import LOG, MODEL, WEIGHTS, list_checkpoints
from oarlock.base.urls import Location, as_location
from oarlock.cli.runs import folder as files
from oarlock.cli.runs.feeds import (
    Feeds,
    describe_feed,
    is_dense,
    layer_and_value,
    targets_of,
)
from oarlock.cli.runs.flags import (
    RULES,
    Settings,
    first_settings,
    resumed_settings,
    spelling,
    written,
)
from oarlock.cli.runs.folder import Record
from oarlock.cli.runs.samples import Samples, source_at
from oarlock.distributed.processes import WORLD
from oarlock.parameters import ParameterPool
from oarlock.parameters.pool import load_at
from oarlock.proto import ModelConfig
from oarlock.topology import data_type
from oarlock.topology import files as topology_files
from oarlock.topology.compiler.compiled import require_cost
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer import (
    BaseEvent,
    BeginTraining,
    Checkpoints,
    EndPass,
    EndTraining,
    SGDTrainer,
    TestResult,
    handlers,
    optimizer,
)
from oarlock.trainer.checkpoints.identity import quietly
from oarlock.trainer.handlers.progress_bar import figures_of, is_watched

_SGD_RATE = 0.01
_TRAINERS_OWN = ("clip_norm", "seed", "accumulate", "precision", "ema", "freeze")


def train(options: argparse.Namespace, given: Settings) -> None:
    """Check everything, and only then write in the run's folder."""
    distributed.initialize()
    data, folder = as_path(options.data, "--data"), as_path(options.out, "--out")
    test = None if options.test is None else as_path(options.test)
    for source_path in filter(None, (data, test)):
        if source_path.resolve() == (folder / LOG).resolve():
            raise ArgumentError(f"The run's log would replace {source_path}. Choose another --out.")
    stored = files.read_record(folder) if folder.is_dir() and list_checkpoints(folder) else None
    types = {**(stored.settings if stored else {}), **given}.get("type")
    graph = _typed(topology.load(options.model), types)
    require_cost(graph)
    before = files.record_to_resume(folder, graph.config)
    settings = resumed_settings(given, before.settings, folder) if before else first_settings(given)
    rule = _rule(settings)
    settings["learning_rate"] = rule.learning_rate
    arguments = {name: settings[name] for name in _TRAINERS_OWN if settings[name] is not None}
    trainer = SGDTrainer(rule, devices=_devices(options.devices), **arguments)
    pool, notes = parameters.create(graph.config, seed=settings["seed"]), []

    source = source_at(data, graph, settings)
    if before:
        samples = Samples(source, before.feeds)
        if samples.digest != before.data:
            raise CheckpointError(
                f"{data} does not hold the samples that the run in {folder} was trained on. To go "
                f"on with other data, start a new run with --weights {folder} and another --out."
            )
    else:
        earlier: Feeds = {}
        if settings["weights"] is not None:
            start = as_location(settings["weights"])
            notes, earlier = _start_from(start, pool), _feeds_behind(start, graph)
        feeds = source.learn(graph.inputs, earlier, classes=True)
        samples = Samples(source, feeds, _to_standardize(graph, feeds, settings))
    tests = None if test is None else Samples(source_at(test, graph, settings), samples.feeds)
    record = Record(settings, samples.feeds, samples.digest, tests.digest if tests else None)
    if samples.window < samples.count:
        notes.append(
            f"{data} is too large to hold, so it is shuffled {samples.window:,} samples at a time. "
            "If its rows are sorted, shuffle the file first."
        )
    if before:
        record = replace(record, finished=before.finished)
        notes += _changes(before, record)
    if distributed.world_size() > 1:
        # On a machine that cannot see the folder, a flag left out would take its default.
        facts = {spelling(name): value for name, value in settings.items()}
        WORLD.require_same("the start", {**facts, "the digest of --data": samples.digest})
    opening = [
        f"Training on {samples.count:,} samples of {data}"
        + (f", and testing on {tests.count:,} of {test}." if tests else "."),
        *(describe_feed(name, feed) for name, feed in samples.feeds.items()),
        *notes,
    ]
    with quietly():
        trainer.train(
            samples.shuffled(settings["seed"]),
            graph.config,
            pool,
            settings["passes"],
            tests,
            [
                _Reporter(folder, graph.config, record, opening, resumes=before is not None),
                handlers.CSVLog(folder / LOG, every=settings["log_every"]),
            ],
            settings["batch_size"],
            checkpoint=Checkpoints(folder, settings["checkpoint_every"]),
        )


class _Reporter:
    """Writes the folder's own files, under the trainer's lock, and says how the run goes."""

    def __init__(
        self, folder: Path, config: ModelConfig, record: Record, opening: list[str], resumes: bool
    ) -> None:
        self._folder, self._config, self._record, self._opening = folder, config, record, opening
        self._resumes, self._tested, self._trained = resumes, "", False

    def __call__(self, event: BaseEvent) -> None:
        # Fetching weights can need every process.
        weights = None
        if isinstance(event, EndPass | EndTraining):
            weights = ParameterPool(dict(event.averaged_parameters))
        if not distributed.is_root():
            return
        if weights is not None:
            weights.save(self._folder / WEIGHTS)
        passes = self._record.settings["passes"]
        if isinstance(event, BeginTraining):
            self._begin(event.step)
        elif isinstance(event, TestResult):
            self._tested = f" | test {figures_of(event)}"
        elif isinstance(event, EndPass):
            self._trained = True
            if not is_watched():
                line = f"pass {event.pass_id + 1}/{passes}, {figures_of(event)}{self._tested}"
                print(line, flush=True)
        elif isinstance(event, EndTraining):
            replace(self._record, finished=True).write(self._folder)
            if not self._trained:
                print(f"It has had its {passes} passes already. Raise --passes to go on.")
            print(f"The model is in {self._folder}, and its log in {self._folder / LOG}.")

    def _begin(self, step: int) -> None:
        folder = self._folder
        if bool(step) != self._resumes:
            raise CheckpointError(f"{folder} changed while the data was read. Start again.")
        if not step:
            # Those of a start that left no checkpoint would not go with the new record.
            with file_errors("remove", folder / WEIGHTS):
                (folder / WEIGHTS).unlink(missing_ok=True)
        self._record.write(folder)
        # An equal file may be the user's own, with comments.
        if not (folder / MODEL).exists() or topology.load(folder / MODEL) != self._config:
            topology.save(self._config, folder / MODEL)
        resumed = [f"Resuming the run in {folder} after step {step:,}."] if step else []
        print(*self._opening, *resumed, sep="\n", flush=True)


def _typed(config: ModelConfig, entries: list[str] | None) -> Graph:
    """The model with a type for each data layer. One that nothing gives a type is dense."""
    sizes = {each.name: each.size for each in config.layers if each.type == "data"}
    untyped = [each for each in config.layers if each.name in sizes and not each.input_type.dim]
    types = {each.name: data_type.dense_vector(each.size) for each in untyped}
    known = [name for name in data_type.__all__ if name.startswith(("dense", "integer", "sparse"))]
    for entry in entries or ():
        name, text = layer_and_value(entry, sizes, "--type")
        found = re.fullmatch(r"(\w+)(?:\((\d{1,9})\))?", text)
        if not found or found[1] not in known:
            raise ArgumentError(f"--type cannot be {text!r}. {choices(text.split('(')[0], known)}")
        types[name] = getattr(data_type, found[1])(int(found[2] or sizes[name]))
    try:
        return Graph(config, types)
    except ConfigError as error:
        if not untyped:
            raise
        raise ConfigError(
            f"{error} The config does not say what its data layers are fed: name all that are not "
            "dense, as in --type 'label=integer_value(10)'."
        ) from error


def _devices(given: str | None) -> Any:
    if given is None:
        return "all" if distributed.world_size() > 1 else None
    if given != "all" and not (given.isdecimal() and int(given)):
        raise ArgumentError(f"--devices must be 'all' or a count, got {given!r}.")
    return given if given == "all" else int(given)


def _rule(settings: Settings) -> Any:
    names = ("learning_rate", "momentum", "weight_decay")
    options = {name: settings[name] for name in names if settings[name] is not None}
    if settings["optimizer"] == "sgd":
        options.setdefault("learning_rate", _SGD_RATE)
    return getattr(optimizer, RULES[settings["optimizer"]])(**options)


def _start_from(path: Location, pool: ParameterPool) -> list[str]:
    """Copy the weights that fit, and say which do not."""
    other = load_at(path)
    report = pool.update(other, strict=False)
    if not report.updated:
        raise ConfigError(f"No weight in {path} fits the model: {report}.")
    notes = [f"Starting from {len(report.updated)} of the {len(other)} parameters in {path}."]
    if fresh := [name for name in pool if name not in report.updated]:
        notes.append(f"These are not in it, or have another shape, and start afresh: {fresh}.")
    return notes


def _feeds_behind(path: Location, graph: Graph) -> Feeds:
    """How the run that made some weights fed the data layers that it shares with this model."""
    run = files.run_behind(path)
    if run is None or (record := files.read_record(run)) is None:
        return {}
    inputs = Graph(topology_files.load_at(run / MODEL)).inputs
    return {
        name: record.feeds[name]
        for name, data in graph.inputs.items()
        if name in inputs and inputs[name].conf.input_type == data.conf.input_type
    }


def _to_standardize(graph: Graph, feeds: Feeds, settings: Settings) -> tuple[str, ...]:
    targets = targets_of(graph)
    return tuple(
        name
        for name, data in graph.inputs.items()
        if settings["standardize"] and is_dense(data) and not (name in targets or feeds[name].mean)
    )


def _changes(before: Record, now: Record) -> list[str]:
    notes = []
    if (rate := before.settings["learning_rate"]) != now.settings["learning_rate"]:
        new = written("learning_rate", now.settings["learning_rate"])
        notes.append(f"From here on it has {new}, in place of {rate}.")
    if before.test and now.test != before.test:
        notes.append(
            "The test samples differ from those behind the log's earlier figures."
            if now.test
            else "It is no longer tested, since --test is left out."
        )
    return notes
