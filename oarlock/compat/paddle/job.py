"""A whole run of a config, as `paddle train` makes it."""

import shutil
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from oarlock import readers
from oarlock.base.errors import ConfigError, DataError, choices
from oarlock.base.files import PathLike, as_path, file_errors
from oarlock.base.ranks import is_root, world_size
from oarlock.compat.paddle.modules import paddle_importable
from oarlock.compat.paddle.optimizer import Optimizer
from oarlock.compat.paddle.providers import Source, open_source
from oarlock.compat.paddle.swig_paddle.inputs import Inputs
from oarlock.compat.paddle.swig_paddle.passes import Pass
from oarlock.compat.paddle.trainer_config_helpers.builder import Builder
from oarlock.compat.paddle.training import Columns, Training
from oarlock.compat.paddle.weights import first_weights, pass_folder
from oarlock.parameters import ParameterPool
from oarlock.parameters.formats.paddle_folder import write_folder
from oarlock.trainer import BeginIteration, EndIteration, EndPass

_READ_AHEAD = 32


@dataclass(frozen=True)
class Periods:
    """How often a job does things, under the names of Paddle's flags. 0 is never."""

    log_period: int
    test_period: int
    show_parameter_stats_period: int
    saving_period: int
    saving_period_by_batches: int
    save_only_one: bool


class Job:
    """Trains on the config's data. After each pass it tests and saves the averaged weights."""

    _test: Source | None = None
    _replay: Pass | None = None

    def __init__(
        self, parsed: Builder, path: Path, seed: int, periods: Periods, missing: str
    ) -> None:
        """`missing` says what a parameter gets that the weights to start from lack."""
        self._config = config = parsed.config
        if not (config.HasField("data_config") and config.model_config.output_layer_names):
            raise ConfigError(
                f"To be trained, {path} must name its data with define_py_data_sources2(...), and "
                "its cost with outputs(...)."
            )
        self._args, self._folder = parsed.provider_args, path.parent
        self._seed, self._periods = seed, periods
        self._inputs, self._size = Inputs(config.model_config), config.opt_config.batch_size
        self._pool = ParameterPool(first_weights(config, seed, missing))
        # The latest batches that were read, each with its number in the pass.
        self._read: deque[tuple[int, Any]] = deque(maxlen=2 * _READ_AHEAD)

    def run(self, end_pass: int, checkpoint: PathLike | None) -> None:
        """Train up to the pass before `end_pass`."""
        config, self._end_pass = self._config, end_pass
        if is_root():
            with file_errors("save the model in", folder := as_path(config.save_dir)):
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
        with paddle_importable(self._folder):
            self._reader, types = self._source(for_test=False)
            if config.HasField("test_data_config"):
                self._test = self._source(for_test=True)
            rule, devices = Optimizer(config.opt_config), "all" if world_size() > 1 else None
            self._run = run = Training(self._inputs, types, rule, self._pool, self._seed, devices)
            run.session.clock.passes = config.start_pass
            run.prune()
            for sentence in run.ignored():
                _say(f"Note: {sentence}")
            replays = run.printers or self._periods.show_parameter_stats_period
            run.trainer.train(
                self._noted_batches if replays else self._reader,
                run.model,
                self._pool,
                end_pass - config.start_pass,
                event_handler=self._handle,
                batch_size=self._size,
                data_types=types,
                checkpoint=checkpoint,
                progress=False,
                read_ahead=_READ_AHEAD,
            )

    def _source(self, *, for_test: bool) -> Source:
        conf = self._config.test_data_config if for_test else self._config.data_config
        return open_source(conf, self._args[for_test], self._inputs.names, self._folder, self._seed)

    def _noted_batches(self) -> Iterator[Any]:
        self._read.clear()
        for batch_id, batch in enumerate(readers.batch(self._reader, self._size)()):
            self._read.append((batch_id, batch))
            yield batch

    def _handle(self, event: object) -> None:
        if isinstance(event, BeginIteration):
            self._begin_batch(event)
        elif isinstance(event, EndIteration):
            self._end_batch(event, self._config.start_pass + event.pass_id)
        elif isinstance(event, EndPass):
            self._end_of_pass(event, self._config.start_pass + event.pass_id)

    def _begin_batch(self, event: BeginIteration) -> None:
        run, self._replay = self._run, None
        if run.printers or _is_due(event.batch_id + 1, self._periods.show_parameter_stats_period):
            weights, samples = run.weights(), dict(self._read).get(event.batch_id)
            if samples and is_root():
                columns = columns_of(samples, self._inputs.names)
                self._replay = run.replay(columns, weights, event.step)

    def _end_batch(self, event: EndIteration, pass_id: int) -> None:
        periods, count = self._periods, event.batch_id + 1
        where = f"pass {pass_id} batch {event.batch_id}"
        if self._replay:
            self._run.print(self._replay)
            if _is_due(count, periods.show_parameter_stats_period):
                _show_parameters(where, self._replay)
        if _is_due(count, periods.log_period):
            report(where, event.cost, event.metrics)
        saves = _is_due(count, periods.saving_period_by_batches)
        if saves or (self._test and _is_due(count, periods.test_period)):
            averaged = self._run.averaged()
            if saves:
                part = count // periods.saving_period_by_batches
                self._save(where, averaged, pass_folder(self._config, pass_id, part))
            self._measure(where, averaged)

    def _end_of_pass(self, event: EndPass, pass_id: int) -> None:
        where, period = f"pass {pass_id}", self._periods.saving_period
        report(where, event.cost, event.metrics)
        averaged = self._run.averaged()
        if _is_due(pass_id, period) or pass_id + 1 == self._end_pass:
            self._save(where, averaged, pass_folder(self._config, pass_id))
            earlier = pass_folder(self._config, (pass_id - 1) // period * period)
            if self._periods.save_only_one and is_root() and (earlier / "done").is_file():
                with file_errors("remove", earlier):
                    shutil.rmtree(earlier)
        self._measure(where, averaged)

    def _save(self, where: str, weights: ParameterPool, folder: Path) -> None:
        if is_root():
            write_folder(dict(weights), folder)
        _say(f"{where} saved in {folder}")

    def _measure(self, where: str, weights: ParameterPool) -> None:
        if self._test is None:
            return
        run, (reader, types) = self._run, self._test
        result = run.trainer.test(reader, run.model, weights, self._size, types)
        if run.printers and is_root():
            arrays = dict(weights)
            for samples in readers.batch(reader, self._size)():
                run.print(run.replay(columns_of(samples, self._inputs.names), arrays, None))
        report(f"{where} test", result.cost, result.metrics)


def columns_of(samples: Sequence[Mapping[str, Any]], names: Sequence[str]) -> Columns:
    """A provider's samples, by data layer."""
    for sample in samples:
        for name in set(names) - sample.keys():
            raise DataError(f"A sample has no field {name!r}. {choices(name, sample)}")
    return {name: [sample[name] for sample in samples] for name in names}


def report(what: str, cost: float | None, metrics: Mapping[str, float]) -> None:
    """Print one line of the log."""
    figures = [*([] if cost is None else [("cost", cost)]), *metrics.items()]
    _say(what + "".join(f" {name} {value:.6g}" for name, value in figures))


def _is_due(count: int, period: int) -> bool:
    return period > 0 and count % period == 0


def _show_parameters(where: str, replay: Pass) -> None:
    for name, gradient in replay.gradients().items():
        values, gradients = np.abs(replay.weights[name]), np.abs(gradient)
        figures = {"avg_abs_val": values.mean(), "max_val": values.max()}
        figures |= {"avg_abs_grad": gradients.mean(), "max_grad": gradients.max()}
        report(f"{where} {name}", None, figures)


def _say(line: str) -> None:
    if is_root():
        print(line, flush=True)
