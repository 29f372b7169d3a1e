"""Equinox modules as topologies."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jax

from oarlock.topology.functions.adapters.common import UsersFunction, hold, library
from oarlock.topology.functions.equinox_parts import Path, equinox_parts, is_child_of
from oarlock.topology.functions.function import Callee, Given
from oarlock.topology.functions.models import Inputs, Losses, Model, from_model
from oarlock.topology.functions.parts import dotted
from oarlock.topology.functions.topology import Topology


def from_equinox(
    loss: Losses,
    model: Any,
    inputs: Inputs,
    *,
    predict: UsersFunction | None = None,
    state: Any = None,
) -> Topology:
    """A topology from an Equinox module, and a loss that calls it.

    The module's floating-point arrays are trained. It trains in the mode that it is in, and is
    tested in `inference_mode`. `Topology.trained` gives a new module, or `(module, state)`.

    Args:
        model: The module, with its initial weights.
        loss: `loss(model, batch)` gives a cost for each sample, as for `from_function`. An
            argument named `key` is filled in.
        inputs: The type of each field of `batch`, by name, in the order of a tuple sample.
        predict: `predict(model, batch)` gives what `infer` returns.
        state: The module's `eqx.nn.State`. Both functions get it as `state`, and `loss` returns
            `(result, next_state)`.

    Example:
        >>> import equinox as eqx
        >>> import jax
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type
        >>> def loss(net, batch):  # x is [batch, 3]; y and the result are [batch]
        ...     return (jax.vmap(net)(batch["x"]) - batch["y"]) ** 2
        >>> net = eqx.nn.Linear(3, "scalar", key=jax.random.key(0))
        >>> inputs = {"x": data_type.array(3), "y": data_type.array(())}
        >>> model = topology.from_equinox(loss, net, inputs)
        >>> model.trained(parameters.create(model)).weight.shape
        (1, 3)
    """
    equinox = library("equinox", "from_equinox", model)
    wrapped = _Equinox(model, state, equinox, parts=equinox_parts(model, state))
    return from_model(wrapped, loss, predict, inputs)


@dataclass
class _Equinox(Model):
    equinox: Any

    first_argument = "model"

    def call(self, function: Callee, given: Given) -> tuple[Any, Any]:
        if not given.training:
            given = given._replace(params=self.equinox.nn.inference_mode(given.params))
        if held := self.parts.modules_of(given.frozen):
            given = given._replace(params=self._holding(given.params, (), held))
        return super().call(function, given)

    def _holding(self, module: Any, path: Path, held: Collection[str]) -> Any:
        """A copy in which the modules `held` use their stored statistics."""
        is_child = is_child_of(module)

        def visit(within: Path, child: Any) -> Any:
            return self._holding(child, (*path, *within), held) if is_child(child) else child

        rebuilt = jax.tree.map_with_path(visit, module, is_leaf=is_child)
        if dotted(path) in held:
            hold(rebuilt := copy.copy(rebuilt))
        return rebuilt
