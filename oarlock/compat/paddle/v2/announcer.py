"""From the trainer's events to those of v2."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock import trainer
from oarlock.compat.paddle.swig_paddle import GradientMachine, UnsupportError
from oarlock.compat.paddle.swig_paddle.passes import Pass
from oarlock.compat.paddle.training import Columns, Training, Weights
from oarlock.compat.paddle.updates.rules import GRADIENT
from oarlock.compat.paddle.v2 import event
from oarlock.compat.paddle.v2.parameters import Parameters


class Announcer:
    """The handler of one `train` call.

    The step gives neither gradients nor layers' values. So the weights are copied before each
    batch, and a handler that asks for those has the batch run again.

    Attributes:
        columns: The batch that was read last, which its reader sets.
    """

    columns: Columns

    def __init__(
        self, run: Training, parameters: Parameters, handler: Callable[[Any], object] | None
    ) -> None:
        self._run, self._parameters, self._handler = run, parameters, handler
        self._before: tuple[Columns, Weights, int] | None = None
        self._replay: Pass | None = None
        self._gradients: dict[str, Any] | None = None
        # The machine that the present event has handed out, and the weights that it got.
        self._lent: tuple[GradientMachine, Weights] | None = None

    def __call__(self, ours: object) -> None:
        run, gm = self._run, self._machine
        if isinstance(ours, trainer.EndPass):
            run.catch_up()
            self._send(event.EndPass(ours.pass_id, ours.metrics, _machine=gm))
        elif not (self._handler or run.printers):
            return
        elif isinstance(ours, trainer.BeginPass):
            self._send(event.BeginPass(ours.pass_id))
        elif isinstance(ours, trainer.BeginIteration):
            self._send(event.BeginIteration(ours.pass_id, ours.batch_id))
            self._before = self.columns, run.weights(), ours.step
            self._replay = self._gradients = None
            if run.printers:
                run.print(self._pass())
            self._send_gradients(event.EndForwardBackward(ours.pass_id, ours.batch_id, _machine=gm))
        elif isinstance(ours, trainer.EndIteration):
            figures = ours.cost, ours.metrics
            self._send(event.EndIteration(ours.pass_id, ours.batch_id, *figures, _machine=gm))

    def _send(self, theirs: object) -> None:
        """What a handler writes to the machine's values reaches the parameters."""
        self._lent = None
        if self._handler:
            self._handler(theirs)
        if self._lent:
            machine, before = self._lent
            for name, values in machine._pool.arrays.items():
                if not np.array_equal(values, before[name], equal_nan=True):
                    self._parameters.set(name, values)

    def _send_gradients(self, theirs: event.EndForwardBackward) -> None:
        parameters, writes = self._parameters, self._parameters._writes
        parameters._gradient = self._gradient
        try:
            self._send(theirs)
        finally:
            parameters._gradient = None
        edited = self._lent and any(
            not np.array_equal(each._buffers[GRADIENT], np.ravel(gradient), equal_nan=True)
            for each in self._lent[0].getNonStaticParameters()
            if (gradient := self._gradient(each.getName())) is not None
        )
        if edited or parameters._writes != writes:
            raise UnsupportError(
                "At EndForwardBackward, gradients and weights can be read but not changed: the "
                "update is part of one compiled step. Set weights at another event. To edit "
                "gradients, use swig_paddle's GradientMachine and the rule's create_local_updater."
            )

    def _pass(self) -> Pass:
        assert self._before is not None
        self._replay = self._replay or self._run.replay(*self._before)
        return self._replay

    def _gradient(self, name: str) -> NDArray[Any] | None:
        self._gradients = self._gradients or self._pass().gradients()
        return np.asarray(self._gradients[name]) if name in self._gradients else None

    def _machine(self) -> GradientMachine:
        if self._lent is None:
            machine = GradientMachine.createFromConfigProto(self._run.model)
            weights = self._run.weights()
            machine._fill(weights)
            machine._pass = self._pass() if self._before else None
            for each in machine.getNonStaticParameters():
                each._buffers[GRADIENT][:] = self._parameters.get_grad(each.getName())
            self._lent = machine, weights
        return self._lent[0]
