"""The update by a Python function: compiled if it can be, and on the host if not."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any

import jax
import numpy as np

from oarlock.proto import ParameterConfig
from oarlock.proto.shapes import Shape
from oarlock.trainer.rules.base import (
    Arrays,
    ByParameter,
    Fetch,
    Hyper,
    RowRule,
    Rule,
    Update,
    UpdateFn,
    zero_slots,
)
from oarlock.trainer.rules.equations import function
from oarlock.trainer.rules.equations.function import CustomizeUpdateEquation
from oarlock.trainer.rules.equations.host import HostArguments, HostArray, host_copy, result_slots
from oarlock.trainer.rules.equations.jax_names import with_recorded_jax
from oarlock.trainer.rules.equations.lowering import run_tape, stand_in_dtype
from oarlock.trainer.rules.equations.purity import discards_new_value, outside_values
from oarlock.trainer.rules.equations.real_arrays import Need, need_of_real_arrays
from oarlock.trainer.rules.equations.recording import Recording
from oarlock.trainer.rules.equations.sparsity import row_rule
from oarlock.trainer.rules.equations.step_numbers import Formula, StepRecording, with_followed_math
from oarlock.trainer.rules.equations.tape import Info, Node, Tape, real_dtype
from oarlock.trainer.rules.host import HostInputs, computed, fetch_inputs, is_computed

MOST_PROGRAMS = 16
_RECENT_STEPS = 64


Inputs = Callable[[], HostInputs]


@dataclass(frozen=True)
class TapeFn(ByParameter):
    """One tape for each parameter, on `arrays` arguments and then the first `shared` numbers.

    Any further arrays of a parameter's state stay as they are, and need not be passed.
    """

    tapes: tuple[Tape, ...]
    arrays: int
    shared: int = 0

    is_shareable = True

    @property
    def ignores_state(self) -> bool:
        return self.arrays == 2

    def updater(self, hyper: Hyper) -> Callable[..., Sequence[jax.Array]]:
        numbers, outside = iter(hyper.numbers), iter(hyper.arrays)
        common = list(islice(numbers, self.shared))

        def update(at: int, *arrays: jax.Array) -> list[jax.Array]:
            results = run_tape(self.tapes[at], [*arrays[: self.arrays], *common], numbers, outside)
            return [results[0], *results[2 : self.arrays], *arrays[self.arrays :]]

        return update

    def row_rule(self, name: str) -> RowRule:
        return row_rule(self.tapes[self.names.index(name)], self.arrays + self.shared, self.arrays)


def empty_tape(shapes: Sequence[Shape], dtype: Any = np.float32, numbers: int = 0) -> Node:
    """The start of all tapes on arguments of these shapes and this dtype, and then real numbers."""
    dtype = np.dtype(dtype)
    arguments = [*((shape, dtype) for shape in shapes), *[((), real_dtype(dtype))] * numbers]
    return Node(tuple(Info(*each, slot) for slot, each in enumerate(arguments)))


def compiled(names: tuple[str, ...], recordings: Sequence[Recording], shared: int = 0) -> Update:
    """The plan that runs the recordings' tapes, on what they brought from outside."""
    tapes = tuple([each.node.tape() for each in recordings])
    arguments = len(recordings[0].node.infos) - len(tapes[0].steps) if tapes else shared
    function = TapeFn(names, tapes, arguments - shared, shared)
    numbers = [float(number) for each in recordings for number in each.numbers]
    arrays = [
        array.astype(stand_in_dtype(array.dtype.kind, each.precision), copy=False)
        for each in recordings
        for array in each.arrays
    ]
    return Update(function, tuple(numbers), tuple(arrays))


@dataclass
class Experience:
    """What a trainer has learned of its equation, across all the models that it trains."""

    starts: dict[tuple[Shape, np.dtype[Any]], Node] = field(default_factory=dict)
    needs_host: bool = False


@dataclass
class _Known:
    """The plans of a pure equation, while the values that it reads from outside are these."""

    outside: list[Any] | None
    recordings: int = 0
    constant: Update | None = None
    formulas: list[Formula] = field(default_factory=list)
    # A step is predicted before it is planned, and should be worked out once.
    recent: dict[int, Update] = field(default_factory=dict)

    def plan(self, step: int) -> Update | None:
        if known := self.constant or self.recent.get(step):
            return known
        for formula in self.formulas:
            if (plan := formula.at(step)) is not None:
                self.recent[step] = plan
                if len(self.recent) > _RECENT_STEPS:
                    del self.recent[next(iter(self.recent))]
                return plan
        return None


class EquationRule(Rule):
    """Calls the equation exactly once per parameter and batch, unless no call could show."""

    def __init__(
        self,
        configs: Sequence[ParameterConfig],
        equation: CustomizeUpdateEquation,
        experience: Experience,
    ) -> None:
        # The equation may be handed these, and must not change the model's own.
        super().__init__([ParameterConfig.FromString(each.SerializeToString()) for each in configs])
        self.reads_config = function.takes(equation, "config")
        self._equation = equation
        self._experience = experience
        self._host = HostArguments()
        self._functions: set[UpdateFn] = set()
        self._known = _Known(None)

    def init(self, params: Arrays) -> Any:
        """Later plans are for the shapes and dtypes of `params`."""
        count, starts = self._equation.local_params_count, self._experience.starts
        self._starts = [
            starts.setdefault((it.shape, it.dtype), empty_tape([it.shape] * (2 + count), it.dtype))
            for it in (params[name] for name in self.names)
        ]
        return {name: zero_slots(value, count) for name, value in params.items()}

    @property
    def plans_purely(self) -> bool:
        return self._known.outside is not None

    @cached_property
    def _need(self) -> Need | None:
        return need_of_real_arrays(self._equation.callback)

    def state_dict(self) -> dict[str, Any]:
        # The host rounds differently, so an exact resume must run where the run did.
        return {"needs_host": self._experience.needs_host}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._experience.needs_host = state.get("needs_host", False)

    def plan(self, number: int, fetch: Fetch) -> Update:
        self._latest = self._plan(number, fetch)
        return self._latest

    def predict(self, number: int) -> Update:
        return self._known.plan(number) or self._latest

    def _plan(self, step: int, fetch: Fetch) -> Update:
        equation = self._equation
        if self._need or (self._experience.needs_host and step > 1):
            return self._on_host(step, cache(partial(fetch_inputs, fetch)))

        outside = outside_values(equation.callback)
        if outside is None or outside != self._known.outside:
            self._known = _Known(outside)
        elif (known := self._known.plan(step)) is not None:
            return known

        inputs = cache(partial(fetch_inputs, fetch))
        recordings = [
            Recording(start, partial(self._host_arguments, inputs, at))
            for at, start in enumerate(self._starts)
        ]
        try:
            plan = self._record(recordings, step, inputs)
        finally:
            for recording in recordings:
                recording.fetch = None
        if outside is not None and not is_computed(plan.arrays):
            self._learn(plan, step)
        return plan

    def _learn(self, plan: Update, step: int) -> None:
        """Keep what spares the next calls of a pure equation, whose plan at this step is given."""
        known = self._known
        known.recordings += 1
        if not function.takes(self._equation, "step"):
            known.constant = plan
        # Not at the first recording: a handler may be changing a rate at every batch.
        elif 1 < known.recordings <= MOST_PROGRAMS and not plan.arrays:
            formula, recordings = Formula(step), list(map(StepRecording, self._starts))
            try:
                self._call(with_followed_math(self._equation.callback), recordings, formula.step)
                same = compiled(self.names, recordings) == plan
            except Exception:
                same = False
            if same and formula.accept(recordings, plan):
                known.formulas.append(formula)

    def _call(self, callback: Any, recordings: Sequence[Recording], step: Any) -> None:
        callback = with_recorded_jax(callback)
        for recording, config in zip(recordings, self.configs, strict=True):
            results = function.call(self._equation, callback, recording.arguments(), config, step)
            recording.finish(results)

    def _record(self, recordings: Sequence[Recording], step: int, inputs: Inputs) -> Update:
        self._call(self._equation.callback, recordings, step)
        if step == 1 and recordings:
            self._require_a_write(recordings, inputs)

        reason = next((each.reason for each in recordings if each.reason), None)
        if reason is None:
            plan = compiled(self.names, recordings)
            self._functions.add(plan.function)
            if len(self._functions) <= MOST_PROGRAMS:
                return plan
            reason = f"has taken more than {MOST_PROGRAMS} different courses, each a new compile"
        outcomes = [each.outcome(reason) for each in recordings]
        for at, arrays in enumerate(outcomes):
            self._host.replace(at, arrays)
        self._stay_on_host(reason)
        return self._computed(outcomes)

    def _stay_on_host(self, reason: str) -> None:
        if not self._experience.needs_host:
            self._experience.needs_host = True
            warnings.warn(
                f"The update equation {self._equation._name} runs on the host, because it "
                f"{reason}. The results are the same, but each batch takes longer.",
                stacklevel=_level_of_caller(),
            )

    def _on_host(self, step: int, inputs: Inputs) -> Update:
        """Call the equation on real arrays."""
        equation, need, returned = self._equation, self._need, False
        arguments = [self._host_arguments(inputs, at) for at in range(len(self.configs))]
        for arrays, config in zip(arguments, self.configs, strict=True):
            results = function.call(equation, equation.callback, arrays, config, step)
            returned = returned or bool(results)
            # One result may be a view of the target of another.
            copies = [host_copy(each, arrays[0].dtype) for each in results]
            for slot, result, copy in zip(result_slots(len(results)), results, copies, strict=True):
                if result is arrays[slot] or (need and need.identity):
                    arrays[slot][...] = copy
                else:
                    # The equation may have kept the old array, to compare the next one with.
                    arrays[slot] = copy
        if need:
            # A write that changed nothing cannot be seen here, so only a sure mistake is refused.
            if step == 1 and arguments and not returned and self._discards_new_value():
                pairs = zip([inputs().params[name] for name in self.names], arguments, strict=True)
                if all(np.array_equal(before, after[0]) for before, after in pairs):
                    raise function.does_nothing(equation)
            self._stay_on_host(need.reason)
        return self._computed(arguments)

    def _host_arguments(self, inputs: Inputs, at: int) -> list[Any]:
        kind = np.ndarray if self._need and self._need.exact_type else HostArray
        return self._host.load(at, self._fetched(inputs, at), kind)

    def _require_a_write(self, recordings: Sequence[Recording], inputs: Inputs) -> None:
        written: set[int] = set()
        slots = result_slots(1 + self._equation.local_params_count)
        for at, recording in enumerate(recordings):
            written |= recording.node.tape().written | recording.written_on_host
            if recording.real is not None:
                before = [np.asarray(each) for each in self._fetched(inputs, at)]
                written |= {n for n in slots if before[n].tobytes() != recording.real[n].tobytes()}
        # Writing state alone is fine, as when gradients are gathered over several batches.
        if 0 not in written and (written.isdisjoint(slots) or self._discards_new_value()):
            raise function.does_nothing(self._equation)

    def _discards_new_value(self) -> bool:
        return discards_new_value(self._equation.callback, self._equation._value_name)

    def _fetched(self, inputs: Inputs, at: int) -> list[Any]:
        (params, gradients, state), name = inputs(), self.names[at]
        return [params[name], gradients[name], *state[name]]

    def _computed(self, arguments: Sequence[Sequence[Any]]) -> Update:
        # The equation may have kept its arrays, and the device may share their memory.
        own = dict(zip(self.names, arguments, strict=True))
        params = {name: np.array(arrays[0]) for name, arrays in own.items()}
        return computed(params, {name: list(map(np.array, it[2:])) for name, it in own.items()})


def _level_of_caller() -> int:
    frame, level = inspect.currentframe(), 0
    while frame is not None and frame.f_globals.get("__name__", "").startswith("oarlock."):
        frame, level = frame.f_back, level + 1
    return level
