"""Several steps in one dispatch, for models so small that dispatching costs as much as a step.

A burst runs ahead from a state that it keeps, on a prediction of each step's plan. The steps are
then used one by one, each with its own event. If a handler touches the weights or stops, or a plan
is not as predicted, the burst is run again up to that step. The compiled loop is the same for any
number of steps, so the length of a burst never changes a bit of the result.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.backend.cpu.loops import help_with, keep_heap_warm
from oarlock.backend.device import is_cpu
from oarlock.backend.native.library import PLAIN, in_use
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.inputs.columns import BLOCK_BATCHES, LARGEST_BLOCK_BATCH, aligned_array
from oarlock.topology.kinds.base import LayerKind, is_built_in
from oarlock.topology.kinds.image.convolution import Convolution
from oarlock.topology.kinds.image.normalization import BatchNorm
from oarlock.topology.kinds.image.pooling import Pool
from oarlock.trainer.data.feeder import HostBatch
from oarlock.trainer.metrics import HALTED, Numbers, Report, Transfer
from oarlock.trainer.rules.base import Arrays, Hyper
from oarlock.trainer.runtime.dispatch import Dispatcher
from oarlock.trainer.step.program import Plan
from oarlock.trainer.step.state import TrainState

Predict = Callable[[int], Plan | None]

LONGEST_BURST = BLOCK_BATCHES
# Beyond these, a step is long beside its dispatch, or keeping a second state has a cost.
_MOST_WEIGHTS = 1 << 20
_MOST_PRODUCTS = 1 << 25
_LARGEST_TABLE = 1 << 16
_MOST_IMAGE_PRODUCTS = 1 << 28


def suits_bursts(graph: Graph, batch: HostBatch) -> bool:
    """Whether to use the looped step. It depends on shapes alone, so that runs are repeatable."""
    weights = sum(config.size for config in graph.parameters.values())
    layers = [vertex.kind for name, vertex in graph.vertices.items() if name not in graph.inputs]
    suits = (
        is_cpu()
        and weights <= min(_MOST_WEIGHTS, _MOST_PRODUCTS // batch.size)
        and all(graph.parameters[name].size <= _LARGEST_TABLE for name in graph.tables())
        and all(isinstance(array, np.ndarray) for array in batch.arrays)
        and all(metric.width is not None for metric in graph.metrics.values())
        and sum(array.nbytes for array in batch.arrays) <= LARGEST_BLOCK_BATCH
        and all(map(_is_safe_in_loop, layers))
        and sum(map(_image_work, layers)) * batch.size <= _MOST_IMAGE_PRODUCTS
    )
    if suits:
        keep_heap_warm(LONGEST_BURST * LARGEST_BLOCK_BATCH)
    return suits


def _is_safe_in_loop(kind: LayerKind) -> bool:
    """XLA's convolutions can be far slower inside a loop, and a user's kind may hold one."""
    known: bool | None = getattr(kind, "safe_in_loop", None)
    if known is not None:
        return known
    if type(kind) in (Convolution, Pool, BatchNorm) and len(kind.output.shape) > 1:
        return in_use() != PLAIN
    return is_built_in(type(kind)) and len(kind.output.shape) < 2 and kind.rowwise


def _image_work(kind: LayerKind) -> int:
    """For one sample, in multiplications. Moving a value takes as long as about 64 of those."""
    if len(shape := kind.output.shape) < 2:
        return 0
    weights = sum(math.prod(each.shape) for each in kind.weights.values())
    return weights * math.prod(shape[1:]) + 64 * kind.output.size


def plans_from(plan: Plan, first: int, length: int, predict: Predict) -> list[Plan | None]:
    """`plan`, which is that of update `first`, and then predictions up to one step past the end.

    A burst runs one program, so it ends early where another is predicted.
    """
    plans: list[Plan | None] = [plan]
    for number in range(first + 1, first + 1 + (1 if plan.arrays else length)):
        plans.append(later := predict(number))
        if later is None or later.program is not plan.program:
            break
    return plans


class _HelpedTransfer(Transfer):
    """The thread that would wait for it computes too."""

    def fetch(self) -> Numbers:
        if not isinstance(self._numbers[0], np.ndarray):
            help_with(self._numbers[0])
        return super().fetch()


class Burst:
    """A Dispatch that starts on construction. It is checked once, at its end, which is cheap.

    Attributes:
        length: How many steps it computes.
        used: How many of them count so far.
        successor: The next burst, if it has been started from the end of this one.
    """

    # By then the next burst is on the device, and there is still time before the 32nd batch.
    patience = LONGEST_BURST + LONGEST_BURST // 2
    pending_before = 0

    def __init__(
        self,
        dispatcher: Dispatcher,
        state: TrainState,
        frozen: Arrays,
        first: int,
        updates_before: int,
        plans: Sequence[Any],
        upcoming: Sequence[HostBatch],
    ) -> None:
        """`plans` is what `plans_from` gives."""
        batches = _alike(islice(upcoming, len(plans) - 1))
        self.first = first
        self.updates_before = updates_before
        self.length = len(batches)
        self.used = 0
        self.successor: Burst | None = None
        self._dispatcher, self._frozen = dispatcher, frozen
        self._plans = plans
        self._batches = batches
        program, numbers = plans[0].program, [plan.numbers for plan in plans[: self.length]]
        self._loop = dispatcher.repeated(program)
        hyper = Hyper(_stacked(np.array(numbers, dispatcher.real)), plans[0].arrays)
        self._arguments = state, frozen, _by_field(batches), hyper
        self._end, reports = self._run(self.length)
        transfer = _HelpedTransfer if dispatcher.spares_a_core else Transfer
        self.transfer = transfer((reports, []), dispatcher.norms(program))

    def expects(self, plan: Plan) -> bool:
        """Whether `plan` is what was predicted for the next step, or nothing was."""
        if (predicted := self._plans[self.used]) is None:
            return True
        is_same = plan.program is predicted.program and plan.numbers == predicted.numbers
        return is_same and not (plan.arrays or predicted.arrays)

    def start_successor(self, upcoming: Sequence[HostBatch], predict: Predict) -> None:
        """Queue the next burst behind this one, so that the device need not wait for the events.

        `upcoming` starts with the batches of this burst that are not yet used.
        """
        batches = list(islice(upcoming, self.length - self.used, None))[:LONGEST_BURST]
        plan, updates = self._plans[self.length], self.updates_before + self.length
        if plan and len(batches) == LONGEST_BURST and batches[0].size == self._batches[0].size:
            plans = plans_from(plan, updates + 1, LONGEST_BURST, predict)
            start = self._end, self._frozen, self.first + self.length, updates
            self.successor = Burst(self._dispatcher, *start, plans, batches)

    def has_next(self, batch: HostBatch) -> bool:
        """Whether its next step was computed, and on this batch."""
        return self.used < self.length and self._batches[self.used] is batch

    def use_next(self) -> Report:
        """Let one more step count."""
        self.used += 1
        return Report(self.transfer, self.used - 1)

    def after(self, count: int) -> TrainState:
        """The state after so many of its steps."""
        if not count:
            return self._arguments[0]
        return self._end if count == self.length else self._run(count)[0]

    def first_bad(self) -> int | None:
        return self._first_halted if self.transfer.fetch()[0][0, HALTED] else None

    @cached_property
    def _first_halted(self) -> int | None:
        return next((at for at in range(self.length) if self._run(at + 1)[0].halted), None)

    def inputs(self, offset: int) -> tuple[Plan, Sequence[Any]]:
        return self._plans[offset], self._batches[offset].arrays

    def _run(self, count: int) -> tuple[TrainState, Any]:
        return self._loop(np.int32(count), *self._arguments)


def _alike(upcoming: Iterator[HostBatch]) -> list[HostBatch]:
    """The first batches of one size. They end with their blocks, so later bursts are whole ones."""
    first = next(upcoming)
    size, blocks = first.size, first.blocks
    return [first, *takewhile(lambda each: each.size == size and each.blocks is blocks, upcoming)]


def _by_field(batches: Sequence[HostBatch]) -> list[NDArray[Any]]:
    """For each field, an array with a row for each batch."""
    blocks = batches[0].blocks if len(batches) == LONGEST_BURST else None
    return [
        blocks[at]
        if blocks and blocks[at] is not None and blocks[at].shape[1:] == array.shape
        else _stacked([each.arrays[at] for each in batches])
        for at, array in enumerate(batches[0].arrays)
    ]


def _stacked(rows: Any) -> NDArray[Any]:
    """`rows` at the start of an array of the full length."""
    stacked = aligned_array((LONGEST_BURST, *rows[0].shape), rows[0].dtype)
    for at, row in enumerate(rows):
        stacked[at] = row
    return stacked
