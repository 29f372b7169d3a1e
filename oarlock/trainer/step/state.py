"""The one pytree that training changes, and what a part of the step may propose for it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from oarlock.backend.kernels.update import unknown_ranges
from oarlock.topology.compiler.lookups import Picked
from oarlock.trainer.rules.base import Arrays

Batch = Sequence[Any]
"""An array, or a pytree of them, for each data layer."""

Table = tuple[Any, Sequence[jax.Array]]
"""A parameter, or some of its rows, with its rule's slots."""


class Window(NamedTuple):
    """What the batches since the last update add up to.

    Attributes:
        gradients, totals, normalisers: Those of each group of costs that share a normaliser.
        used: For each table with `sparse_update`, which rows were read.
    """

    gradients: list[Arrays]
    totals: jax.Array
    normalisers: jax.Array
    used: Arrays


class TrainState(NamedTuple):
    """All that a step reads and writes on the device, except the frozen weights.

    Attributes:
        params: The trained parameters.
        buffers: What layers keep themselves, such as batch statistics.
        opt_states: The state of each objective's rule.
        window: With `accumulate`, the sums for the next update.
        averages: With `ema`, those of the parameters and of the floating-point buffers.
        step: The number of batches trained on.
        seed: With the step, it picks the random numbers.
        halted: A step was not finite. From then on, steps change nothing.
        ranges: For some tables, bounds on their values and on those of each of their slots.
    """

    params: Arrays
    buffers: Arrays
    opt_states: tuple[Any, ...]
    window: Window | None
    averages: Arrays
    step: Any
    seed: Any
    halted: Any
    ranges: Arrays

    def with_ranges_unknown(self) -> "TrainState":
        """As after any change of the tables."""
        ranges = {name: unknown_ranges(len(each)) for name, each in self.ranges.items()}
        return self._replace(ranges=ranges)

    def split(self, names: Collection[str]) -> tuple["TrainState", "TrainState | None"]:
        """It without those weights and their averages, and a state with nothing but them."""
        if not names:
            return self, None
        own = self.params, self.buffers, self.averages
        rest = [{name: it for name, it in each.items() if name not in names} for each in own]
        params, buffers, averages = ({n: it for n, it in e.items() if n in names} for e in own)
        return (
            self._replace(params=rest[0], buffers=rest[1], averages=rest[2]),
            TrainState(params, buffers, (), None, averages, None, None, None, {}),
        )

    def joined(self, part: "TrainState | None") -> "TrainState":
        """Undo `split`."""
        if part is None:
            return self
        return self._replace(
            params=dict(sorted((self.params | part.params).items())),
            buffers=dict(sorted((self.buffers | part.buffers).items())),
            averages=dict(sorted((self.averages | part.averages).items())),
        )

    def with_opt_state(self, index: int, opt_state: Any) -> "TrainState":
        """With another state for the rule of one objective."""
        states = self.opt_states
        return self._replace(opt_states=(*states[:index], opt_state, *states[index + 1 :]))


class Statistics(NamedTuple):
    """What a batch reports, by name.

    Attributes:
        costs: The sum of each cost, and its normaliser.
        metrics: The statistics of each evaluator.
        norms: On request, the norm of each gradient.
    """

    costs: dict[str, tuple[Any, Any]]
    metrics: Arrays
    norms: Arrays


class RowPatch(NamedTuple):
    """An update of those rows of a table that a batch used.

    Attributes:
        old, new: The `rows`, from before and from after.
        rest: The update of the whole table with no gradient, if that moves it, as momentum does.
    """

    rows: Picked
    old: Table
    new: Table
    rest: Callable[[Table], Table] | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NewRows:
    """Rows for a table, or changes to add to them. Those with numbers beyond it are padding."""

    numbers: jax.Array
    values: jax.Array
    are_changes: bool = field(metadata={"static": True})

    def put_in(self, table: jax.Array) -> jax.Array:
        """The table with them."""
        place = table.at[self.numbers]
        return (place.add if self.are_changes else place.set)(self.values, mode="drop")


class Proposal(NamedTuple):
    """The results of a step, which are not yet known to be finite.

    Attributes:
        state: In it, the tables that have `patches` are still as they were.
        gradients: Read only to skip a batch, and to explain a divergence.
        skipped: A rule that skips such updates itself got a gradient that is not finite.
        failed: Another rule got one, and the program checks for that.
    """

    state: TrainState
    statistics: Statistics
    patches: Mapping[str, RowPatch]
    gradients: Arrays
    skipped: Any = False
    failed: Any = False
