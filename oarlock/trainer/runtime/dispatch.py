"""Compiling a session's programs, and sending them to the devices."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from oarlock.backend.cpu.loops import compiler_options, spares_a_core
from oarlock.trainer.data.feeder import HostBatch
from oarlock.trainer.metrics import HALTED, Transfer
from oarlock.trainer.rules.base import Arrays, Hyper
from oarlock.trainer.runtime.preflight import CheckedJit
from oarlock.trainer.session import Session
from oarlock.trainer.step.guard import Shards, guard
from oarlock.trainer.step.program import Plan, Program
from oarlock.trainer.step.repeat import repeat
from oarlock.trainer.step.state import Batch, TrainState


class Dispatch(Protocol):
    """Steps that were sent to the device together, and are not yet known to be finite."""

    @property
    def first(self) -> int:
        """The number of the first."""

    @property
    def updates_before(self) -> int:
        """How many updates had been made before it."""

    @property
    def pending_before(self) -> int:
        """How many batches were in the window before it."""

    @property
    def transfer(self) -> Transfer:
        """Their reports."""

    @property
    def used(self) -> int:
        """How many of them count."""

    @property
    def patience(self) -> int:
        """How many steps may be taken after the first before they are checked."""

    def first_bad(self) -> int | None:
        """How many steps come before one that is not finite. This waits for the device."""

    def inputs(self, offset: int) -> tuple[Plan, Batch]:
        """What one of the steps ran."""


class SingleStep(NamedTuple):
    """A step that changes nothing if it is not finite, since it may have donated `before`."""

    first: int
    updates_before: int
    pending_before: int
    plan: Plan
    batch: HostBatch | None
    before: TrainState
    transfer: Transfer
    used: int = 1
    # Enough to keep the device busy. Each unchecked step holds on to its batch.
    patience: int = 4

    def first_bad(self) -> int | None:
        return 0 if self.transfer.fetch()[0][HALTED] else None

    def inputs(self, offset: int) -> tuple[Plan, Batch]:
        return self.plan, self.batch.arrays if self.batch else []


class _Call(NamedTuple):
    """A plan, ready to run.

    Attributes:
        idle: The rules that ignore their state, each with what it gets instead. NumPy's zeros take
            no memory, as long as they stay off the device.
    """

    plan: Plan
    jitted: Callable[..., Any]
    hyper: Hyper
    idle: Sequence[tuple[int, dict[str, list[Any]]]]
    norms: Sequence[str] | None


class Dispatcher:
    """The compiled functions of one `train()` call.

    Attributes:
        real: The dtype of a step's numbers.
    """

    def __init__(self, session: Session) -> None:
        self.real = jax.dtypes.canonicalize_dtype(np.float64)
        self._session = session
        self._placement = session.options.placement
        self._has_peers = self._placement.group.size > 1
        # By identity, since hashing a program takes as long as a small step.
        self._functions: dict[tuple[int, object], tuple[Program, Any]] = {}
        self._latest: _Call | None = None

    def step(
        self, plan: Plan, state: TrainState, frozen: Arrays, batch: Batch, offers: bool = True
    ) -> tuple[TrainState, Transfer]:
        """Start one guarded step, which may donate `state`. It `offers` its results to peers."""
        if (call := self._latest) is None or call.plan is not plan:
            call = self._latest = self._prepared(plan)
        elif self._placement.is_one_device and isinstance(call.hyper.numbers, np.ndarray):
            # A plan that comes twice is likely to stay, so its numbers are sent only once more.
            call = self._latest = call._replace(hyper=jax.device_put(call.hyper))
        given = state
        for at, empty in call.idle:
            given = given.with_opt_state(at, empty)
        new, numbers = call.jitted(given, frozen, batch, call.hyper)
        for at, _ in call.idle:
            new = new.with_opt_state(at, state.opt_states[at])
        if self._has_peers and offers:
            self._session.offer(new, replaced=state)
        return new, Transfer(numbers, call.norms)

    @cached_property
    def spares_a_core(self) -> bool:
        """Whether a burst leaves one to this thread."""
        graph = self._session.graph
        weights = sum(each.size for each in graph.parameters.values())
        layers = (it.kind for name, it in graph.vertices.items() if name not in graph.inputs)
        return spares_a_core(weights, any(len(it.output.shape) > 1 for it in layers))

    def repeated(self, program: Program) -> Callable[..., tuple[TrainState, Any]]:
        """`repeat` for this program, compiled."""
        options = compiler_options(self.spares_a_core)
        jit = partial(CheckedJit, donates=False, compiler_options=options)
        return self._function(program, repeat, jit, batch=3)

    def call(
        self,
        function: Callable[..., Any],
        plan: Plan,
        state: TrainState,
        frozen: Arrays,
        batch: Batch,
    ) -> Any:
        """`function(program, state, frozen, batch, hyper)`, compiled. It donates nothing."""
        jitted = self._function(plan.program, function, self._placement.jit, batch=2)
        return jitted(state, frozen, batch, self._hyper(plan))

    def norms(self, program: Program) -> Sequence[str] | None:
        """The parameters whose gradient norms it reports, or None if none were asked for."""
        return program.norms if program.stages[0].reports_norms else None

    def _prepared(self, plan: Plan) -> _Call:
        program, latest = plan.program, self._latest
        if latest and latest.plan.program is program:
            return _Call(plan, latest.jitted, self._hyper(plan), latest.idle, latest.norms)
        jitted = self._function(program, guard, self._jit_step)
        idle: list[tuple[int, dict[str, list[Any]]]] = [
            (each.loss.index, {name: [] for name in each.loss.trained})
            for each in program.stages
            if each.update and each.update.ignores_state and self._placement.is_one_device
        ]
        return _Call(plan, jitted, self._hyper(plan), idle, self.norms(program))

    def _jit_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        session, placement = self._session, self._placement
        spread = set(placement.spread_names(session.graph)).difference(session.frozen)
        if (weights := placement.weights) and not weights.are_whole:
            step = partial(step, shards=Shards(spread, weights.are_finite))
        return placement.jit(step, batch=2, donates=True, kept=spread)

    def _hyper(self, plan: Plan) -> Hyper:
        return Hyper(np.array(plan.numbers, self.real), plan.arrays)

    def _function(
        self, program: Program, way: Callable[..., Any], jit: Callable[..., Any], **options: Any
    ) -> Callable[..., Any]:
        if (known := self._functions.get((id(program), way))) is None:
            made = self._session.compiled(
                program, way, lambda: jit(partial(way, program), **options)
            )
            known = self._functions[id(program), way] = program, made
        function: Callable[..., Any] = known[1]
        return function
