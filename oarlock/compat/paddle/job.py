"""A whole run of a config, as `paddle train` makes it."""

import tempfile
from pathlib import Path

import jax
import numpy as np

from oarlock.base.errors import ConfigError
from oarlock.base.files import PathLike, as_path, file_errors
from oarlock.base.ranks import is_root, world_size
from oarlock.compat.paddle.modules import paddle_importable
from oarlock.compat.paddle.optimizer import Optimizer, averaged_parameters
from oarlock.compat.paddle.providers import Source, open_source
from oarlock.compat.paddle.swig_paddle.inputs import Inputs
from oarlock.compat.paddle.trainer_config_helpers.builder import Builder
from oarlock.compat.paddle.updates.compiled import CompiledRule
from oarlock.compat.paddle.updates.rules import VALUE
from oarlock.compat.paddle.weights import first_weights, pass_folder
from oarlock.parameters import ParameterPool
from oarlock.parameters.formats.paddle_folder import write_folder
from oarlock.trainer import CompleteTrainOneBatch, EndPass, SGDTrainer, TestResult
from oarlock.trainer.sgd import session_of


class Job:
    """Trains on the config's data. After each pass it tests and saves the averaged weights."""

    _test: Source | None = None

    def __init__(self, parsed: Builder, path: Path, seed: int, log_period: int) -> None:
        self._config = config = parsed.config
        if not (config.HasField("data_config") and config.model_config.output_layer_names):
            raise ConfigError(
                f"To be trained, {path} must name its data with define_py_data_sources2(...), and "
                "its cost with outputs(...)."
            )
        self._args, self._folder = parsed.provider_args, path.parent
        self._seed, self._log_period = seed, log_period
        self._inputs = Inputs(config.model_config)
        self._model = self._inputs.config
        rule, devices = Optimizer(config.opt_config), "all" if world_size() > 1 else None
        self._trainer = SGDTrainer(rule, reduction="sum", devices=devices, seed=seed)
        self._pool = ParameterPool(first_weights(config, seed))

    def run(self, end_pass: int, checkpoint: PathLike | None) -> None:
        """Train up to the pass before `end_pass`."""
        config = self._config
        if is_root():
            with file_errors("save the model in", folder := as_path(config.save_dir)):
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
        with paddle_importable(self._folder):
            reader, self._types = self._source(for_test=False)
            if config.HasField("test_data_config"):
                self._test = self._source(for_test=True)
            self._session = session_of(self._trainer, self._model, self._pool, self._types)
            self._session.clock.passes = config.start_pass
            rule, traits = self._rule().method, self._rule().traits.values()
            for setting in sorted({name for each in traits for name in rule.ignores(each)}):
                _say(f"Note: as in Paddle, {rule.method} ignores {setting}.")
            self._trainer.train(
                reader,
                self._model,
                self._pool,
                end_pass - config.start_pass,
                event_handler=self._handle,
                batch_size=config.opt_config.batch_size,
                data_types=self._types,
                checkpoint=checkpoint,
                progress=False,
            )

    def _source(self, *, for_test: bool) -> Source:
        conf = self._config.test_data_config if for_test else self._config.data_config
        return open_source(conf, self._args[for_test], self._inputs.names, self._folder, self._seed)

    def _rule(self) -> CompiledRule:
        rule = self._session.rules[0].unwrapped
        assert isinstance(rule, CompiledRule)
        return rule

    def _handle(self, event: object) -> None:
        config = self._config
        if isinstance(event, CompleteTrainOneBatch) and not (event.batch_id + 1) % self._log_period:
            _report(f"pass {config.start_pass + event.pass_id} batch {event.batch_id}", event)
        elif isinstance(event, EndPass):
            pass_id = config.start_pass + event.pass_id
            _report(f"pass {pass_id}", event)
            self._catch_up()
            averaged = averaged_parameters(self._trainer, self._model, self._pool, self._types)
            if is_root():
                write_folder(dict(averaged), pass_folder(config, pass_id))
            _say(f"pass {pass_id} saved in {pass_folder(config, pass_id)}")
            if self._test is not None:
                size, (reader, types) = config.opt_config.batch_size, self._test
                result = self._trainer.test(reader, self._model, averaged, size, types)
                _report(f"pass {pass_id} test", result)

    def _catch_up(self) -> None:
        """Apply the decay that the pass has put off."""
        rule, session = self._rule(), self._session
        if not (lazy := {name: each for name, each in rule.traits.items() if each.lazy}):
            return
        buffers = rule.get_buffers(session)
        numbers = rule.method.numbers(rule.clocks[session.clock.steps])
        for name, traits in lazy.items():
            buffers[name][VALUE] = self._pool[name]
            rule.method.catch_up(jax.numpy, buffers[name], traits, numbers)
            self._pool[name] = np.asarray(buffers[name][VALUE])
        rule.set_buffers(session, buffers)


def _report(what: str, figures: CompleteTrainOneBatch | EndPass | TestResult) -> None:
    metrics = "".join(f" {name} {value:.6g}" for name, value in figures.metrics.items())
    _say(f"{what} cost {figures.cost:.6g}{metrics}")


def _say(line: str) -> None:
    if is_root():
        print(line, flush=True)
