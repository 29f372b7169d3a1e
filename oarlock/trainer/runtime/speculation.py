"""Several steps in one dispatch, for models so small that dispatching costs as much as a step.

A burst runs ahead from a state that it keeps, on a guess of each update's plan. The steps are then
used one by one, each with its own event. If a handler touches the weights or stops, or a plan is
not as guessed, the burst is run again up to that step. The compiled loop is the same for any
number of steps, so the length of a burst never changes a bit of the result.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, takewhile
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock.topology.compiler.graph import Graph
from oarlock.topology.inputs.columns import BLOCK_BATCHES, LARGEST_BLOCK_BATCH, aligned_array
from oarlock.topology.kinds.base import LayerKind, is_built_in
from oarlock.trainer.data.feeder import HostBatch
from oarlock.trainer.metrics import Report, Reports
from oarlock.trainer.rules.base import Arrays, Compiled, Computed
from oarlock.trainer.step.gradient import Results, Step

Guess = Callable[[int, Compiled], Compiled]

LONGEST_BURST = BLOCK_BATCHES
# Beyond these, a step is long beside its dispatch, or keeping a second state has a cost.
_MOST_WEIGHTS = 1 << 20
_MOST_PRODUCTS = 1 << 25
_LARGEST_TABLE = 1 << 16


def runs_in_bursts(graph: Graph, fed: HostBatch) -> bool:
    """Whether to use the looped step. It depends on shapes alone, so that runs are repeatable."""
    weights = sum(config.size for config in graph.parameters.values())
    layers = [vertex.kind for name, vertex in graph.vertices.items() if name not in graph.inputs]
    return (
        jax.default_backend() == "cpu"
        and weights <= min(_MOST_WEIGHTS, _MOST_PRODUCTS // fed.size)
        and all(graph.parameters[name].size <= _LARGEST_TABLE for name in graph.tables())
        and all(isinstance(array, np.ndarray) for array in fed.arrays)
        and all(metric.width is not None for metric in graph.metrics.values())
        and sum(array.nbytes for array in fed.arrays) <= LARGEST_BLOCK_BATCH
        and all(map(_is_safe_in_loop, layers))
    )


def keep_heap_warm() -> None:
    """Have glibc keep the few MiB that each burst frees, and not fault them in again for the next.

    It keeps up to twice the largest block that has been freed, so one such block is enough.
    """
    np.empty(LONGEST_BURST * LARGEST_BLOCK_BATCH, np.uint8)


def _is_safe_in_loop(kind: LayerKind) -> bool:
    """XLA's convolutions can be far slower inside a loop, and a user's kind may hold one."""
    known: bool | None = getattr(kind, "safe_in_loop", None)
    if known is not None:
        return known
    return is_built_in(type(kind)) and len(kind.output.shape) < 2 and kind.rowwise


class Burst:
    """A Dispatch that starts on construction. It is checked once, at its end, which is cheap.

    Attributes:
        length: How many steps it computes.
        used: How many of them count so far.
        successor: The next burst, if it has been started from the end of this one.
    """

    # By then the next burst is on the device, and there is still time before the 32nd batch.
    patience = LONGEST_BURST + LONGEST_BURST // 2

    def __init__(
        self,
        step: Step,
        start: tuple[Arrays, Any, Any, Arrays],
        first: int,
        plans: Sequence[Compiled],
        upcoming: Sequence[HostBatch],
    ) -> None:
        """`plans` has the plan of step number `first`, then guesses up to one step past the end."""
        batches = _alike(islice(upcoming, len(plans) - 1))
        self.first = first
        self.length = len(batches)
        self.used = 0
        self.successor: Burst | None = None
        self._step, self._frozen = step, start[3]
        self._plans = plans
        self._batches = batches
        self._loop = step.looped(plans[0].program)
        self._arguments = (
            *start,
            _by_field(batches),
            np.uint32(first),
            _stacked(np.array([plan.numbers for plan in plans[: self.length]], np.float32)),
            plans[0].arrays,
        )
        changed, state, halted, numbers, _ = self._run(self.length)
        self._end = changed, state, halted
        self._reports = Reports(numbers)

    def expects(self, plan: Compiled | Computed) -> bool:
        """Whether `plan` is what was guessed for the next step."""
        guess = self._plans[self.used]
        return isinstance(plan, Compiled) and not (plan.arrays or guess.arrays) and plan == guess

    def start_successor(self, upcoming: Sequence[HostBatch], guess: Guess) -> None:
        """Queue the next burst behind this one, so that the device need not wait for the events.

        `upcoming` starts with the batches of this burst that are not yet used.
        """
        batches = list(islice(upcoming, self.length - self.used, None))[:LONGEST_BURST]
        latest, first = self._plans[self.length], self.first + self.length
        if len(batches) == LONGEST_BURST and batches[0].size == self._batches[0].size:
            plans = [latest, *(guess(first + n, latest) for n in range(1, LONGEST_BURST + 1))]
            start = (*self._end, self._frozen)
            self.successor = Burst(self._step, start, first, plans, batches)

    def has_next(self, fed: HostBatch) -> bool:
        """Whether its next step was computed, and on this batch."""
        return self.used < self.length and self._batches[self.used] is fed

    def use_next(self) -> Report:
        """Let one more step count."""
        self.used += 1
        return Report(self._reports, self.used - 1)

    def after(self, count: int) -> Sequence[Any]:
        """The changed parameters, the update's state and the halted flag after so many steps."""
        return self._end if count == self.length else self._run(count)[:3]

    def first_bad(self) -> int | None:
        if not self._reports.fetch()[0][0, -1]:
            return None
        return next((at for at in range(self.length) if not self._run(at + 1)[-1].all()), None)

    def evidence(self, offset: int) -> tuple[HostBatch, Any]:
        changed, state, _, (sums, _), _ = self._run(offset + 1)
        return self._batches[offset], self._step.finite(sums, changed, state)

    def _run(self, count: int) -> Results:
        return self._loop(np.int32(count), *self._arguments)


def _alike(upcoming: Iterator[HostBatch]) -> list[HostBatch]:
    """The first batches of one size. They end with their blocks, so later bursts are whole ones."""
    first = next(upcoming)
    size, blocks = first.size, first.blocks
    return [first, *takewhile(lambda fed: fed.size == size and fed.blocks is blocks, upcoming)]


def _by_field(batches: Sequence[HostBatch]) -> list[NDArray[Any]]:
    """For each field, an array with a row for each batch."""
    blocks = batches[0].blocks if len(batches) == LONGEST_BURST else None
    return [
        blocks[at]
        if blocks and blocks[at] is not None and blocks[at].shape[1:] == array.shape
        else _stacked([fed.arrays[at] for fed in batches])
        for at, array in enumerate(batches[0].arrays)
    ]


def _stacked(rows: Any) -> NDArray[Any]:
    """`rows` at the start of an array of the full length."""
    stacked = aligned_array((LONGEST_BURST, *rows[0].shape), rows[0].dtype)
    for at, row in enumerate(rows):
        stacked[at] = row
    return stacked
