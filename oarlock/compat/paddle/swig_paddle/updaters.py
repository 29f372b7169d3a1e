"""Paddle's rules on the host, where they edit parameters' buffers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.compat.paddle.optimizer import Optimizer
from oarlock.compat.paddle.swig_paddle.arrays import UnsupportError, Vector
from oarlock.compat.paddle.swig_paddle.configs import OptimizationConfig, ParameterConfig
from oarlock.compat.paddle.swig_paddle.machine import PASS_TRAIN, GradientMachine
from oarlock.compat.paddle.swig_paddle.parameter import Parameter
from oarlock.compat.paddle.updates.clock import Clock
from oarlock.compat.paddle.updates.rules import (
    FOLD_EVERY,
    GRADIENT,
    MASK,
    VALUE,
    Buffers,
    Rule,
    Traits,
    pruning_mask,
)

NO_SPARSE_ID = 2**64 - 1


@contextmanager
def _editing(arrays: Mapping[int, NDArray[Any]], rows: Any = ...) -> Iterator[Buffers]:
    """Yield some rows of each buffer, and write back the entries that the block replaced."""
    before = {type: array[rows] for type, array in arrays.items()}
    after = dict(before)
    with np.errstate(all="ignore"):
        yield after
    for type, array in arrays.items():
        if after[type] is not before[type]:
            array[rows] = after[type]


class ParameterOptimizer(Optimizer):
    """Updates one parameter, whose buffers hold the state, and keeps no average.

    It is also an update equation, which stands for its config's whole rule.
    """

    def __init__(self, config: OptimizationConfig) -> None:
        super().__init__(OptimizationConfig._unwrapped(config))
        self._clock = Clock.start(self._rule.config)._replace(step=1)

    @staticmethod
    def create(config: OptimizationConfig) -> "ParameterOptimizer":
        """For the rule of `config`."""
        return ParameterOptimizer(config)

    def getParameterTypes(self) -> list[int]:
        """The buffers to create the machine with."""
        return self.enable_types()

    def init(self, numRows: int, config: ParameterConfig) -> None:
        """Check that the rule can update this parameter."""
        self._rule.traits(ParameterConfig._unwrapped(config), alone=True)

    def startPass(self) -> None:
        """Begin a pass."""

    def finishPass(self) -> None:
        """End a pass, which the schedule `pass_manual` counts."""
        self._clock = self._clock._replace(pass_id=self._clock.pass_id + 1)

    def startBatch(self, numSamplesProcessed: int) -> None:
        """Begin a batch. The schedule takes the number as it is, so give the total so far."""
        samples = whole_number("numSamplesProcessed", numSamplesProcessed, least=0)
        self._clock = self._clock._replace(samples=samples)

    def finishBatch(self) -> None:
        """End a batch, which advances the step."""
        self._clock = self._clock._replace(step=self._clock.step + 1)

    def update(
        self, vecs: Iterable[Vector | None], config: ParameterConfig, sparseId: int = NO_SPARSE_ID
    ) -> None:
        """Update the buffers of `parameter.getBufs()` in place, and clear the gradient."""
        message = ParameterConfig._unwrapped(config)
        if message.is_static:
            return
        arrays, rule = self._arrays(vecs, message.name), self._rule
        with _editing(arrays) as buffers:
            rule.descend(np, buffers, rule.traits(message, alone=True), rule.numbers(self._clock))
        arrays[GRADIENT].fill(0)

    def needSpecialTraversal(self, config: ParameterConfig) -> Callable[..., None] | None:
        """None, or now and then a function to call as `update` is, which tidies AdaGrad's sums."""
        if self._rule.method != "adagrad" or self._clock.step % FOLD_EVERY:
            return None

        def fold(vecs: Iterable[Vector | None], config: ParameterConfig, sparseId: int = 0) -> None:
            with _editing(self._arrays(vecs, ParameterConfig._unwrapped(config).name)) as buffers:
                self._rule.fold(buffers)

        return fold

    def _arrays(self, vecs: Iterable[Vector | None], name: str) -> dict[int, NDArray[Any]]:
        given = dict(enumerate(vecs)) if isinstance(vecs, Iterable) else {}
        arrays = {}
        for type in self._rule.types:
            if not isinstance(vector := given.get(type), Vector):
                raise ArgumentError(
                    f"Parameter {name!r} has no buffer of type {type}, which {self._rule.method} "
                    "needs. Create the machine with the optimizer's getParameterTypes(), and pass "
                    "list(parameter.getBufs())."
                )
            arrays[type] = vector.toNumpyArrayInplace()
        if len(sizes := {len(each) for each in arrays.values()}) > 1:
            raise ArgumentError(f"The buffers for {name!r} differ in size: {sorted(sizes)}.")
        return arrays


class ParameterUpdater:
    """Updates all of a machine's parameters, and keeps their average."""

    def __init__(self, config: OptimizationConfig) -> None:
        self._rule = Rule(OptimizationConfig._unwrapped(config))
        self._clock = Clock.start(self._rule.config)
        self._parameters: list[tuple[Parameter, Traits]] | None = None
        self._raw: list[NDArray[Any]] | None = None

    @staticmethod
    def createLocalUpdater(config: OptimizationConfig) -> "ParameterUpdater":
        """For the rule of `config`."""
        return ParameterUpdater(config)

    def init(self, gm: GradientMachine) -> None:
        """Take charge of a machine: add the buffers that it lacks, and prune as its hooks say."""
        if not isinstance(gm, GradientMachine):
            raise ArgumentError(f"This needs a GradientMachine, got {describe(gm)}.")
        rule = self._rule
        found = [(each, rule.traits(each._config)) for each in gm.getNonStaticParameters()]
        for parameter, traits in found:
            parameter._allocate((GRADIENT, *rule.state_types(traits)))
            if traits.pruned:
                buffers = parameter._buffers
                buffers[MASK][:] = pruning_mask(np, buffers[VALUE], traits.pruned)
                buffers[VALUE] *= buffers[MASK]
        self._parameters = found

    def startPass(self) -> None:
        """Begin a pass."""

    def finishPass(self) -> None:
        """End a pass."""
        self.catchUpWith()
        self._clock = self._clock.in_pass_number(self._clock.pass_id + 1, self._rule.config)

    def startBatch(self, batchSize: int) -> int:
        """Count so many more samples, and return PASS_TRAIN."""
        self._clock = self._clock.with_batch(whole_number("batchSize", batchSize))
        return PASS_TRAIN

    def update(self, param: Parameter) -> None:
        """Take note of a complete gradient. The weights change in `finishBatch`."""

    def finishBatch(self, cost: float = 0.0) -> None:
        """Update every parameter that is not static, and clear its gradient."""
        trained, rule = self._in_training(), self._rule
        clock = self._clock.with_update(rule.config)
        numbers = rule.numbers(clock)
        parts = [self._rows(each) if traits.sparse else ... for each, traits in trained]
        for (parameter, traits), rows in zip(trained, parts, strict=True):
            with _editing(parameter._shaped(), rows) as buffers:
                rule.update(np, buffers, traits, numbers)
            parameter._clear_gradient()
        self._clock = clock

    def catchUpWith(self) -> None:
        """Apply the decay that was put off, for sparse rows or by `num_batches_regularization`."""
        for parameter, traits in self._all():
            if traits.lazy and self._raw is None:
                with _editing(parameter._buffers) as buffers:
                    self._rule.catch_up(np, buffers, traits, self._rule.numbers(self._clock))

    def getParametersRemote(self, fullSize: bool = False, apply: bool = False) -> None:
        """Nothing need be fetched: there is no parameter server."""

    def apply(self) -> None:
        """Put the averaged values in the parameters, until `restore`."""
        if self._raw is None and self._rule.averages:
            self.catchUpWith()
            self._raw = [each._buffers[VALUE].copy() for each, _ in self._all()]
            for parameter, _ in self._all():
                parameter._buffers[VALUE][:] = self._rule.average(parameter._buffers, self._clock)

    def restore(self) -> None:
        """Put back the values from before `apply`."""
        for (parameter, _), raw in zip(self._all(), self._raw or (), strict=False):
            parameter._buffers[VALUE][:] = raw
        self._raw = None

    def _all(self) -> list[tuple[Parameter, Traits]]:
        if self._parameters is None:
            raise UnsupportError("This updater has no machine. Call its init(machine) first.")
        return self._parameters

    def _in_training(self) -> list[tuple[Parameter, Traits]]:
        if self._raw is not None:
            raise UnsupportError(
                "The parameters hold their averages. Call restore() or finishTestPeriod() first."
            )
        return self._all()

    @staticmethod
    def _rows(parameter: Parameter) -> NDArray[np.bool]:
        if parameter._rows_read is None:
            raise ConfigError(
                f"Parameter {parameter.getName()!r} has sparse_update, but no backward pass has "
                "read it as a table, by rows that data layers pick. Remove sparse_update."
            )
        return parameter._rows_read
