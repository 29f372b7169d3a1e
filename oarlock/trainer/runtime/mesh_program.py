"""A function over several devices, which takes and gives arrays as a process holds them."""

import zlib
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from oarlock.distributed.errors import ProcessError
from oarlock.distributed.group import ProcessGroup
from oarlock.distributed.mesh import LEAST_TO_SHARD, Layout
from oarlock.trainer.runtime.agreement import AgreedArrays
from oarlock.trainer.runtime.preflight import CheckedJit
from oarlock.trainer.step.state import TrainState


class MeshProgram:
    """Several processes check before each call that they have the same program and arguments."""

    def __init__(
        self,
        layout: Layout,
        group: ProcessGroup,
        agreed: AgreedArrays,
        function: Callable[..., Any],
        batch: int,
        donates: bool,
    ) -> None:
        self._layout = layout
        self._group = group
        self._agreed = agreed
        self._batch = batch
        self._donates = donates
        self._by_types: dict[Hashable, CheckedJit] = {}
        self._checksums: dict[object, int] = {}

        @jax.jit
        def sharded(*arguments: Any) -> Any:
            given = list(arguments)
            given[batch] = jax.tree.map(layout.by_sample, given[batch])
            return function(*given)

        self._function: Any = sharded

    def __call__(self, *arguments: Any) -> Any:
        layout = self._layout
        joined = [
            jax.tree.map(layout.batch, list(each)) if at == self._batch else _map(self._join, each)
            for at, each in enumerate(arguments)
        ]
        checked = self._jitted(joined)
        function = checked.ready(*joined)
        if layout.processes == 1:
            return function(*joined)
        self._require_same(checked.jitted, arguments, joined)
        results = _map(layout.parted, layout.run(function, *joined))
        self._agreed.add(jax.tree.leaves(results))
        return results

    def _jitted(self, joined: Sequence[Any]) -> CheckedJit:
        leaves, structure = jax.tree.flatten(joined)
        key = structure, *[leaf.shape for leaf in leaves]
        if key not in self._by_types:
            layout = self._layout
            self._by_types[key] = CheckedJit(
                self._function,
                batch=self._batch,
                donates=self._donates,
                group=self._group,
                devices=len(layout.whole.addressable_devices),
                in_shardings=jax.tree.map(
                    lambda leaf: getattr(leaf, "sharding", layout.whole), tuple(joined)
                ),
                out_shardings=_map(layout.sharding, self._function.eval_shape(*joined)),
            )
        return self._by_types[key]

    def _join(self, leaf: Any, *, across: bool) -> Any:
        # jit sends numbers faster itself. A state's single numbers, though, are device arrays after
        # a step, which must not cost a second compile.
        if isinstance(leaf, np.ndarray) and leaf.ndim == 1 and leaf.size < LEAST_TO_SHARD:
            return leaf
        return self._layout.joined(leaf, across=across)

    def _require_same(self, jitted: Any, arguments: Sequence[Any], joined: Sequence[Any]) -> None:
        if jitted not in self._checksums:
            self._checksums[jitted] = zlib.crc32(jitted.lower(*joined).as_text().encode())
        # The feeder has seen to the batch.
        others = jax.tree.leaves([each for at, each in enumerate(arguments) if at != self._batch])
        if different := self._agreed.differing("a step", [self._checksums[jitted], *others]):
            raise ProcessError(
                "The processes would run different programs. Give each the same topology, and the "
                "same update equation with the same settings."
                if different[0] == 0
                else "The processes would go on with different numbers, and so drift apart. A "
                "learning rate must change in every process at the same event, and an update "
                "equation's random numbers need a seed. Weights can be written in one process "
                "alone only by a handler, during its event."
            )


def _map(change: Callable[..., Any], tree: Any) -> Any:
    """`change(leaf, across=)`. Only the state of a rule may be sharded across processes."""

    def changed(node: Any) -> Any:
        if not isinstance(node, TrainState):
            return change(node, across=False)
        opt_states = jax.tree.map(partial(change, across=True), node.opt_states)
        rest = jax.tree.map(partial(change, across=False), node._replace(opt_states=()))
        return rest._replace(opt_states=opt_states)

    return jax.tree.map(changed, tree, is_leaf=lambda node: isinstance(node, TrainState))
