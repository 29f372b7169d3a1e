"""A function over several devices, and the vote by which processes take a step without asking."""

import zlib
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from oarlock.backend.device import is_cpu
from oarlock.backend.rewrite import calls_python
from oarlock.distributed.buckets import in_one_bucket
from oarlock.distributed.errors import ProcessError
from oarlock.distributed.exchange import spec_of
from oarlock.distributed.group import ProcessGroup
from oarlock.distributed.mesh import Layout
from oarlock.distributed.partitioning import safely_partitioned
from oarlock.parameters.placing import placed
from oarlock.trainer.runtime.agreement import AgreedArrays
from oarlock.trainer.runtime.preflight import CheckedJit
from oarlock.trainer.runtime.sharding import WeightSharding
from oarlock.trainer.step.state import NewRows, TrainState

_BITS = 32
# From this many sharded values on, memory counts for more than the number of collectives.
_LARGE = 1 << 23
# On the CPU, XLA sums all gradients in one all-reduce, for which each must be held whole.
_ONE_BY_ONE = {"xla_disable_hlo_passes": "cpu-all-reduce-combiner"}


class Vote:
    """Each device adds a ballot to the sum of the gradients. A step counts if all are the same.

    A ballot is a checksum of the step's numbers, as signs. One of zeros is against the step.

    Attributes:
        mine: This process's vote on the next step. With None, all agree beforehand.
        is_lost: For the latest step, a boolean on the device.
        is_harmless: Whether the latest step could have been run for nothing, with no trace left.
    """

    def __init__(self, layout: Layout) -> None:
        self.mine: bool | None = None
        self.is_lost: Any = False
        self.is_harmless = False
        self._whole = layout.whole
        self._by_device = NamedSharding(layout.mesh, spec_of(layout.mesh.axis_names))
        self._latest: tuple[Hashable, Any] = None, None

    def ballot(self, numbers: Any) -> tuple[Any, Any]:
        """A step's numbers on the devices, and this process's ballot."""
        key = self.mine, numbers.dtype, numbers.tobytes()
        if key != self._latest[0]:
            bits = (zlib.crc32(key[2]) if self.mine else 0) >> np.arange(_BITS) & 1
            signs = np.float32(self.mine is not False) * (2 * bits[None] - 1).astype(np.float32)
            shape, send = (self._by_device.num_devices, _BITS), jax.make_array_from_callback
            sent = send(numbers.shape, self._whole, lambda _: numbers)
            self._latest = key, (sent, send(shape, self._by_device, lambda _: signs))
        ballot: tuple[Any, Any] = self._latest[1]
        return ballot


def _voted_on(step: Callable[..., Any]) -> Callable[..., Any]:
    def voted(state: TrainState, *arguments: Any) -> Any:
        *rest, ballots = arguments
        is_lost = (abs(ballots.sum(axis=0)) != len(ballots)).any()
        new, numbers = step(state._replace(halted=state.halted | is_lost), *rest)
        halted = jnp.where(is_lost, state.halted, new.halted)
        return new._replace(halted=halted, step=jnp.where(is_lost, state.step, new.step)), (
            numbers,
            is_lost,
        )

    return voted


class MeshProgram:
    """Before a call that is not voted on, processes check that they have the same arguments.

    A TrainState, among its arguments or as the first result of a step, is sharded as the weights
    are. Other arrays are whole on every device, unless they come sharded.

    A step does not donate the `kept` weights or their averages, since a slower process may still
    ask for their shards. It returns only once all have joined it. Any `NewRows` that it gives for
    one of them are then put in by a second program, in place and with no collective.
    """

    def __init__(
        self,
        layout: Layout,
        weights: WeightSharding,
        group: ProcessGroup,
        agreed: AgreedArrays,
        vote: Vote,
        function: Callable[..., Any],
        batch: int,
        donates: bool,
        kept: Collection[str],
    ) -> None:
        self._layout, self._weights, self._group = layout, weights, group
        self._agreed, self._batch, self._donates = agreed, batch, donates
        self._vote = vote if donates and group.size > 1 else None
        self._by_types: dict[Hashable, tuple[list[Any], CheckedJit]] = {}
        self._by_batch: dict[Hashable, CheckedJit] = {}
        self._facts: dict[CheckedJit, tuple[int, bool]] = {}
        self._kept = kept
        function = _voted_on(function) if self._vote else function
        suits_bucket = self._vote and layout.parts == layout.mesh.size and is_cpu()

        @jax.jit
        def sharded(*arguments: Any) -> Any:
            given = list(arguments)
            if self._vote:
                given[0] = given[0].joined(given.pop(-2))
            given[batch] = jax.tree.map(layout.by_sample, given[batch])

            def with_rows(rows: Any) -> Any:
                given[batch], given[-1] = rows
                return safely_partitioned(layout, lambda: function(*given))

            rows = given[batch], given[-1]
            has_bucket = suits_bucket and weights.sharded_size(given[0]) < _LARGE
            results = in_one_bucket(layout, with_rows, rows) if has_bucket else with_rows(rows)
            if not self._vote:
                return results
            params = dict(results[0].params)
            new_rows = {n: params.pop(n) for n in kept if isinstance(params.get(n), NewRows)}
            # JAX gives each donated array to the first result of its shape.
            return *results[0]._replace(params=params).split(kept), (*results[1], new_rows)

        self._function: Any = sharded

    def __call__(self, *arguments: Any) -> Any:
        vote, given = self._vote, list(arguments)
        given[self._batch] = batch = self._layout.sent(given[self._batch])
        if vote is None:
            return self._run(arguments, given)
        hyper = given.pop()
        numbers, ballot = vote.ballot(hyper.numbers)
        given[0], old = given[0].split(self._kept)
        given += [hyper._replace(numbers=numbers), old, ballot]
        # A state that comes straight from a step lies as it should, and all processes have it.
        is_quick = vote.mine is not None and self._agreed.has(given[0].step)
        leaves, structure = jax.tree.flatten(batch)
        shapes = structure, *[leaf.shape for leaf in leaves]
        if is_quick and (checked := self._by_batch.get(shapes)):
            function = checked.ready(*given, checks=bool(vote.mine))
            state, kept, (report, vote.is_lost, new_rows) = self._layout.run(function, *given)
        else:
            state, kept, (report, vote.is_lost, new_rows) = self._run(arguments, given, shapes)
        if self._kept:
            is_lost = bool(vote.is_lost)
            for name, rows in new_rows.items():
                table = old.params[name]
                kept.params[name] = table if is_lost else _putting_in(table.sharding)(rows, table)
        self._agreed.add([state.step])
        vote.is_harmless = self._facts[self._by_batch[shapes]][1]
        return state.joined(kept), report

    def _run(self, arguments: Any, given: Sequence[Any], shapes: Hashable = None) -> Any:
        checked, given = self._prepared(given)
        mine, self._by_batch[shapes] = self._vote and self._vote.mine, checked
        function = checked.ready(*given, checks=mine is not False)
        if self._group.size == 1:
            return function(*given)
        if mine is None:
            self._require_same(checked, arguments, given)
        return self._layout.run(function, *given)

    def _prepared(self, given: Sequence[Any]) -> tuple[CheckedJit, Sequence[Any]]:
        """The function for these arguments, and what to call it with."""
        leaves, structure = jax.tree.flatten(tuple(given))
        key = structure, *[leaf.shape for leaf in leaves]
        if key not in self._by_types:
            self._by_types[key] = self._made_for(given)
        shardings, checked = self._by_types[key]
        pairs = zip(leaves, shardings, strict=True)
        return checked, jax.tree.unflatten(structure, [_placed(*each) for each in pairs])

    def _made_for(self, given: Sequence[Any]) -> tuple[list[Any], CheckedJit]:
        layout = self._layout

        def sharding(node: Any) -> Any:
            if isinstance(node, TrainState):
                return self._weights.of_state(node)
            own = getattr(node, "sharding", None)
            return own if getattr(own, "mesh", None) == layout.mesh else layout.whole

        inputs = jax.tree.map(sharding, tuple(given), is_leaf=lambda it: isinstance(it, TrainState))
        outputs: Any = layout.whole
        if self._donates:
            *states, _ = self._function.eval_shape(*jax.tree.map(_like, given, list(inputs)))
            outputs = *map(sharding, states), layout.whole
        sharded = sum(self._weights.sharded_size(it) for it in given if isinstance(it, TrainState))
        return jax.tree.leaves(inputs), CheckedJit(
            self._function,
            batch=self._batch,
            donates=self._donates,
            group=self._group,
            devices=len(layout.mesh.local_devices),
            in_shardings=inputs,
            out_shardings=outputs,
            compiler_options=_ONE_BY_ONE if is_cpu() and sharded >= _LARGE else None,
        )

    def _require_same(self, checked: CheckedJit, arguments: Any, given: Any) -> None:
        if checked not in self._facts:
            traced = checked.jitted.trace(*given)
            text = traced.lower().as_text()
            self._facts[checked] = zlib.crc32(text.encode()), not calls_python(traced.jaxpr)
        self._agreed.add_results(arguments[0])
        # The feeder has seen to the batch.
        others = jax.tree.leaves([each for at, each in enumerate(arguments) if at != self._batch])
        if different := self._agreed.differing("a step", [self._facts[checked][0], *others]):
            raise ProcessError(
                "The processes would run different programs. Give each the same topology, and the "
                "same update equation with the same settings."
                if different[0] == 0
                else "The processes would go on with different numbers, and so drift apart. A "
                "learning rate must change in every process at the same event, and an update "
                "equation's random numbers need a seed. Weights can be written in one process "
                "alone only by a handler, during its event."
            )


@cache
def _putting_in(sharding: Any) -> Any:
    return jax.jit(NewRows.put_in, donate_argnums=1, out_shardings=sharding)


def _like(leaf: Any, sharding: Any) -> Any:
    stand_in: Any = jax.ShapeDtypeStruct
    return stand_in(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype, True), sharding=sharding)


def _placed(leaf: Any, sharding: Any) -> Any:
    # jit sends whole arrays faster itself. A state's single numbers, though, are device arrays
    # after a step, which must not cost a second compile.
    is_plain = isinstance(leaf, np.ndarray) and leaf.ndim == 1 and leaf.size < 256
    return leaf if is_plain and sharding.is_fully_replicated else placed(leaf, sharding)
