"""Starting or resuming a run: of a user's topology, or of one that is built for the data."""

import re
from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from oarlock import distributed, parameters
from oarlock.base.errors import ArgumentError, ConfigError, choices
from oarlock.base.files import as_path
from oarlock.base.runs import LOG, list_checkpoints
from oarlock.base.urls import Location, as_location
from oarlock.distributed.processes import WORLD
from oarlock.parameters import ParameterPool
from oarlock.parameters.pool import load_at
from oarlock.proto import ModelConfig
from oarlock.runs import automatic
from oarlock.runs import folder as files
from oarlock.runs.feeds import layer_and_value
from oarlock.runs.flags import RULES, Settings, first_settings, resumed_settings, spelling, written
from oarlock.runs.folder import Record, Trained
from oarlock.runs.preparing import Prepared, prepared
from oarlock.runs.reporter import Reporter
from oarlock.runs.resizing import resized
from oarlock.runs.whole import statistics_in
from oarlock.topology import data_type
from oarlock.topology import files as topology_files
from oarlock.topology.compiler.compiled import require_cost
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer import Checkpoints, SGDTrainer, handlers, optimizer
from oarlock.trainer.checkpoints.identity import quietly

_SGD_RATE = 0.01
_TRAINERS_OWN = ("clip_norm", "seed", "accumulate", "precision", "ema", "freeze")
_LEAST_GAIN = 1e-4


def train(
    model: ModelConfig | None,
    data: Any,
    test: Any,
    folder: Path | None,
    given: Settings,
    devices: str | None = None,
    say: Callable[[str], object] | None = print,
) -> Trained:
    """Check everything, and only then write in the run's folder, if there is one.

    Args:
        model: None for an automatic one.
        data, test: Each a path or a frame. `test` may be None.
        given: Those of the remembered flags that the user has given.
        say: Takes each line about the run. None also hides the progress bar.
    """
    graph, before = _opened(model, folder, given, [data, test])
    settings = resumed_settings(given, before.settings, folder) if before else first_settings(given)
    _rule(settings)
    job = prepared(graph, data, test, settings, given, folder, before)
    rule, notes = _rule(settings), job.notes
    settings["learning_rate"] = rule.learning_rate
    arguments = {name: settings[name] for name in _TRAINERS_OWN if settings[name] is not None}
    trainer = SGDTrainer(rule, devices=_devices(devices), **arguments)
    pool = parameters.create(job.config, seed=settings["seed"])
    digest = job.training.digest or (before.data if before else "")
    record = Record(settings, digest, job.test.digest if job.test else None)
    if before:
        record = replace(record, finished=before.finished, feeds=before.feeds)
        notes += _changes(before, record)
    elif settings["weights"] is not None:
        notes += _start_from(as_location(settings["weights"]), job.config, pool)
    if distributed.world_size() > 1:
        # On a machine that cannot see the folder, a flag left out would take its default.
        facts = {spelling(name): value for name, value in settings.items()}
        WORLD.require_same("the start", {**facts, "the digest of --data": digest})

    stopper = None
    if job.validation:
        stopper = handlers.EarlyStopping(
            patience=settings["patience"], min_delta=_LEAST_GAIN, restore_best=True
        )
    reporter = Reporter(folder, job.config, record, notes, before is not None, stopper, say)
    log = folder and handlers.CSVLog(folder / LOG, every=settings["log_every"])
    size = settings["batch_size"]
    least = automatic.LEAST_BATCHES * automatic.is_automatic(job.config)
    with quietly():
        trainer.train(
            job.training.shuffled(size, settings["seed"], least),
            job.config,
            pool,
            settings["passes"],
            _test_readers(job, size),
            [each for each in (reporter, log, stopper) if each],
            None if record.feeds is None else size,
            checkpoint=Checkpoints(folder, settings["checkpoint_every"]) if folder else None,
            progress=None if say else False,
        )
    return Trained(job.config, reporter.weights, record)


def _opened(
    model: ModelConfig | None, folder: Path | None, given: Settings, sources: list[Any]
) -> tuple[Graph | None, Record | None]:
    """The user's topology, and the record of the run to go on with."""
    stored = None
    if folder is not None:
        for path in (as_path(each) for each in sources if isinstance(each, str | PathLike)):
            if path.resolve() == (folder / LOG).resolve():
                raise ArgumentError(f"The run's log would replace {path}. Choose another --out.")
        stored = files.read_record(folder) if folder.is_dir() and list_checkpoints(folder) else None
    if model is None and "weights" in given and not stored:
        if (run := files.run_behind(as_location(given["weights"]))) is None:
            raise ArgumentError("With no topology, --weights must be the folder of a run.")
        model = topology_files.load_at(run)
    graph = None
    if model is not None:
        model = resized(model) if automatic.is_automatic(model) and not model.sub_models else model
        graph = _typed(model, {**(stored.settings if stored else {}), **given}.get("type"))
        require_cost(graph)
    return graph, None if folder is None else files.record_to_resume(folder, graph)


def _test_readers(job: Prepared, batch_size: int) -> Any:
    """A table's automatic model is small, so few and large batches test it soonest."""
    is_small = automatic.is_automatic(job.config) and not job.has_images
    parts = {"validation": job.validation, "test": job.test}
    size = max(batch_size, 512 * is_small)
    readers = {name: each.in_order(size) for name, each in parts.items() if each}
    return readers if job.validation else readers.get("test")


def _typed(config: ModelConfig, entries: list[str] | None) -> Graph:
    """The model with a type for each data layer. One that nothing gives a type is dense."""
    sizes = {each.name: each.size for each in config.layers if each.type == "data"}
    untyped = [each for each in config.layers if each.name in sizes and not each.input_type.dim]
    types = {each.name: data_type.dense_vector(each.size) for each in untyped}
    known = [name for name in data_type.__all__ if name.startswith(("dense", "integer", "sparse"))]
    named = set()
    for entry in entries or ():
        name, text = layer_and_value(entry, sizes, "--type")
        named.add(name)
        found = re.fullmatch(r"(\w+)(?:\((\d{1,9})\))?", text)
        if not found or found[1] not in known:
            raise ArgumentError(f"--type cannot be {text!r}. {choices(text.split('(')[0], known)}")
        types[name] = getattr(data_type, found[1])(int(found[2] or sizes[name]))
    # Dense would pass as soft labels, but nearly always these are ids.
    entropies = [it for it in config.layers if it.type == "multi-class-cross-entropy"]
    labels = {each.input_layer_name for it in entropies for each in it.inputs[1:2]}
    try:
        if doubtful := [it.name for it in untyped if it.name in labels - named]:
            raise ConfigError(f"The label {doubtful[0]!r} may be an id or a vector.")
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


def _start_from(path: Location, config: ModelConfig, pool: ParameterPool) -> list[str]:
    """Copy the weights that fit, and say which do not. The topology has the statistics."""
    fitted = statistics_in(config)
    other = {name: each for name, each in load_at(path).items() if name not in fitted}
    report = pool.update(other, strict=False)
    if not report.updated:
        raise ConfigError(f"No weight in {path} fits the model: {report}.")
    notes = [f"Starting from {len(report.updated)} of the {len(other)} parameters in {path}."]
    if fresh := [name for name in pool if name not in (*report.updated, *fitted)]:
        notes.append(f"These are not in it, or have another shape, and start afresh: {fresh}.")
    return notes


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
