"""Paddle's Trainer: one batch a call, through the one training step."""

from typing import Any

import numpy as np

from oarlock import proto
from oarlock.base.checks import whole_number
from oarlock.compat.paddle.optimizer import Optimizer
from oarlock.compat.paddle.swig_paddle.arguments import Arguments
from oarlock.compat.paddle.swig_paddle.configs import OptimizationConfig, TrainerConfig
from oarlock.compat.paddle.swig_paddle.flags import FLAGS
from oarlock.compat.paddle.swig_paddle.machine import PASS_TEST, PASS_TRAIN, GradientMachine
from oarlock.compat.paddle.swig_paddle.updaters import ParameterUpdater
from oarlock.compat.paddle.updates.compiled import CompiledRule
from oarlock.compat.paddle.weights import first_weights, pass_folder
from oarlock.parameters.formats.paddle_folder import write_folder
from oarlock.trainer.sgd import SGDTrainer, session_of


class Trainer:
    """Trains a machine. Between calls, its buffers hold the weights and the rule's state."""

    def __init__(self, config: proto.TrainerConfig, machine: GradientMachine | None) -> None:
        self._config = config
        for name in ("save_dir", "init_model_path", "start_pass"):
            if (value := getattr(FLAGS, name)) is not None:
                setattr(config, name, value)
        if machine is None:
            machine = GradientMachine.createFromConfigProto(config.model_config)
        self._machine = machine
        # It has the clock, and does on the host what is rare: averaging and catching up.
        self._updater = updater = ParameterUpdater(OptimizationConfig(config.opt_config))
        updater._clock = updater._clock._replace(pass_id=config.start_pass)
        config.model_config.CopyFrom(machine._config)
        machine._fill(first_weights(config, machine._seed, FLAGS.missing))
        updater.init(machine)
        self._sgd = SGDTrainer(Optimizer(config.opt_config), seed=machine._seed)

    @staticmethod
    def create(
        config: TrainerConfig | proto.TrainerConfig, model: GradientMachine | None = None
    ) -> "Trainer":
        """It replaces the machine's weights: with random ones, unless the config has an
        `init_model_path` or a `start_pass` to load them from.
        """
        return Trainer(TrainerConfig(TrainerConfig._unwrapped(config))._message, model)

    def startTrain(self) -> None:
        """Begin training."""

    def finishTrain(self) -> None:
        """End training."""

    def startTrainPass(self) -> None:
        """Begin a pass."""

    def finishTrainPass(self) -> None:
        """End a pass. If it had a batch, save the averaged weights as `save_dir/pass-00000`."""
        updater, clock = self._updater, self._updater._clock
        updater._in_training()
        updater.catchUpWith()
        if clock.in_pass and self._config.save_dir:
            updater.apply()
            try:
                write_folder(self._machine._pool.arrays, pass_folder(self._config, clock.pass_id))
            finally:
                updater.restore()
        updater.finishPass()

    def trainOneDataBatch(self, size: int, args: Arguments) -> None:
        """Forward, backward and update. The schedule counts `size` samples.

        If the batch diverges, it raises DivergenceError and changes nothing.
        """
        machine, updater, size = self._machine, self._updater, whole_number("size", size)
        trained = {each.getName(): each for each, _ in updater._in_training()}
        begun, clock = machine._begin(args, PASS_TRAIN), updater._clock
        begun.step, config = clock.step + 1, begun.batch.model.graph.config

        # Batches of other types have another session, so each starts from the buffers.
        session = session_of(self._sgd, config, machine._pool)
        rule = session.rules[0].unwrapped
        assert isinstance(rule, CompiledRule)
        buffers = {name: trained[name]._shaped() for name in rule.names}
        rule.set_buffers(session, buffers)
        session.rewind(clock.step)
        session.clock.passes = clock.pass_id
        rule.clocks = {clock.step: clock.with_batch(size - begun.batch.fed.size)}
        batches = [begun.batch.columns]
        self._sgd.train(batches, config, machine._pool, batch_size=None, progress=False)

        for name, results in rule.get_buffers(session).items():
            for type, result in results.items():
                buffers[name][type][...] = np.asarray(result)
        for parameter in trained.values():
            parameter._clear_gradient()
        updater._clock, machine._pass = rule.clocks[begun.step], begun
        machine._printers.print_layers(begun)
        machine._printers.evaluate(begun)

    def startTestPeriod(self) -> None:
        """Put the averaged weights in the machine, if the config keeps an average."""
        self._updater.apply()

    def testOneDataBatch(self, size: int, args: Arguments) -> None:
        """A forward pass in test mode."""
        machine = self._machine
        machine._printers.evaluate(machine._finish(machine._begin(args, PASS_TEST)))

    def finishTestPeriod(self) -> None:
        """Put the latest weights back."""
        self._updater.restore()

    def getForwardOutput(self) -> list[dict[str, Any]]:
        """The outputs of the latest batch, from before its update, as `forwardTest` gives them."""
        return [each.as_dict() for each in self._machine._latest("getForwardOutput").slots()]

    def getLayerOutput(self, layerName: str) -> Arguments:
        """One layer's value in the latest batch, from before its update."""
        return self._machine.getLayerOutput(layerName)
