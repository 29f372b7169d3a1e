"""The handler that writes a run's own files, and says how it goes."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from oarlock import distributed, topology
from oarlock.base.errors import CheckpointError
from oarlock.base.files import file_errors
from oarlock.base.runs import LOG, MODEL, WEIGHTS
from oarlock.parameters import ParameterPool
from oarlock.proto import ModelConfig
from oarlock.runs.folder import Record
from oarlock.trainer import BaseEvent, BeginTraining, EndPass, EndTraining, TestResult
from oarlock.trainer.handlers import EarlyStopping
from oarlock.trainer.handlers.progress_bar import figures_of, is_watched


class Reporter:
    """It writes under the trainer's lock.

    Attributes:
        weights: Those that the run gives: the best if it has a validation part, or the latest.
    """

    weights: ParameterPool

    def __init__(
        self,
        folder: Path | None,
        config: ModelConfig,
        record: Record,
        opening: list[str],
        resumes: bool,
        stopper: EarlyStopping | None,
        say: Callable[[str], object] | None,
    ) -> None:
        self._folder, self._config, self._record, self._opening = folder, config, record, opening
        self._resumes, self._stopper, self._say = resumes, stopper, say or (lambda _: None)
        self._tested, self._trained = "", False

    def __call__(self, event: BaseEvent) -> None:
        if isinstance(event, EndPass | EndTraining):
            best = self._stopper and self._stopper.state_dict()["weights"]
            # Fetching weights can need every process.
            self.weights = ParameterPool(dict(best or event.averaged_parameters))
        if not distributed.is_root():
            return
        if isinstance(event, EndPass | EndTraining) and self._folder:
            self.weights.save(self._folder / WEIGHTS)
        if isinstance(event, BeginTraining):
            self._begin(event.step)
        elif isinstance(event, TestResult):
            self._tested += f" | {event.name or 'test'} {figures_of(event)}"
        elif isinstance(event, EndPass):
            passes = self._record.settings["passes"]
            if not is_watched():
                self._say(f"pass {event.pass_id + 1}/{passes}, {figures_of(event)}{self._tested}")
            self._tested, self._trained = "", True
        elif isinstance(event, EndTraining):
            self._end()

    def _begin(self, step: int) -> None:
        if folder := self._folder:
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
        self._say("\n".join([*self._opening, *resumed]))

    def _end(self) -> None:
        settings, stopper = self._record.settings, self._stopper
        if stopper and stopper.stopped:
            advice = "" if self._trained else " Raise --patience to go on."
            self._say(f"It has stopped, after {settings['patience']} passes with no gain.{advice}")
        elif not self._trained:
            self._say(
                f"It has had its {settings['passes']} passes already. Raise --passes to go on."
            )
        if stopper and stopper.best is not None:
            self._say(
                f"The weights are those of step {stopper.best_step:,}, which had the best "
                f"validation cost, {stopper.best:.4g}."
            )
        if folder := self._folder:
            replace(self._record, finished=True).write(folder)
            self._say(f"The model is in {folder}, and its log in {folder / LOG}.")
