"""Flax Linen modules as topologies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError
from oarlock.topology.functions.adapters.common import UsersFunction, library
from oarlock.topology.functions.adapters.linen_apply import Needs, applied
from oarlock.topology.functions.function import Callee, Given, TraceAgain
from oarlock.topology.functions.models import Inputs, Losses, Model, from_model
from oarlock.topology.functions.parts import leaves_by_path
from oarlock.topology.functions.topology import Topology

_SET_BY_GRADIENT = "_overwrite_with_gradient"


def from_linen(
    loss: Losses,
    model: Any,
    variables: Mapping[str, Any],
    inputs: Inputs,
    *,
    predict: UsersFunction | None = None,
) -> Topology:
    """A topology from a Flax Linen module, its variables, and a loss that calls it.

    The functions get the module, bound to its variables and to a key for each random stream that
    it draws from. `Topology.trained` gives new variables.

    Args:
        model: The module.
        loss: `loss(model, batch)` gives a cost for each sample, as for `from_function`. An
            argument named `training` is filled in.
        variables: All that `model.init` returned. `variables["params"]` is trained, and the other
            collections are the state.
        inputs: The type of each field of `batch`, by name, in the order of a tuple sample.
        predict: `predict(model, batch)` gives what `infer` returns.

    Example:
        >>> import jax
        >>> import numpy as np
        >>> from flax import linen
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type
        >>> def loss(net, batch):  # x is [batch, 3]; y and the result are [batch]
        ...     return (net(batch["x"])[:, 0] - batch["y"]) ** 2
        >>> net = linen.Dense(1)
        >>> variables = net.init(jax.random.key(0), np.zeros((1, 3)))
        >>> inputs = {"x": data_type.array(3), "y": data_type.array(())}
        >>> model = topology.from_linen(loss, net, variables, inputs)
        >>> model.trained(parameters.create(model))["params"]["kernel"].shape
        (3, 1)
    """
    library("flax.linen", "from_linen", model)
    if not (isinstance(variables, Mapping) and "params" in variables):
        raise ArgumentError(
            'variables must be all that model.init returned, with the collection "params", got '
            f"{describe(variables)}."
        )
    if _SET_BY_GRADIENT in variables:
        raise ArgumentError(
            f"variables has the collection {_SET_BY_GRADIENT!r}, in which Flax's FP8 layers set "
            "their scales in the backward pass, but only a forward pass can set state here. Build "
            'the model without FP8 operations, and train it with precision="bfloat16".'
        )
    state = {name: each for name, each in variables.items() if name != "params"}
    wrapped = _Linen(variables["params"], state, model)
    for collection, tree in state.items():
        wrapped.find_parts(collection, tree, ())
    return from_model(wrapped, loss, predict, inputs)


@dataclass
class _Linen(Model):
    """A variable of the state is named by its collection and then its path."""

    module: Any
    needs: dict[tuple[Callee, bool], Needs] = field(default_factory=dict)

    first_argument = "model"

    def state_name(self, path: str) -> str:
        return self.name(path)

    @property
    def passes_state(self) -> bool:
        return False

    def find_parts(self, collection: str, tree: Any, path: tuple[str, ...]) -> None:
        """Note the module of each variable, and its name without the collection."""
        if isinstance(tree, Mapping):
            for name, each in tree.items():
                self.find_parts(collection, each, (*path, str(name)))
            return
        for within in leaves_by_path(tree):
            name = ".".join([*path, within] if within else path)
            slot = f"{collection}.{name}"
            self.parts.aliases[slot] = {name}
            self.parts.modules[slot] = {".".join(path[:-1])}

    def call(self, function: Callee, given: Given) -> tuple[Any, Any]:
        def method(bound: Any) -> Any:
            return Model.call(self, function, given._replace(params=bound))[0]

        def apply() -> tuple[Any, Any]:
            return applied(self.module, method, given, needs, self.parts)

        def learn() -> None:
            apply()

        needs = self.needs.get((function, given.training), Needs())
        if (function, given.training) in self.needs:
            return apply()
        # The caller's trace would keep the effects of the failed attempts.
        result = apply() if given.is_probe else jax.eval_shape(learn)
        self.needs[function, given.training] = needs
        if given.is_probe and needs != Needs():
            raise TraceAgain
        return result if given.is_probe else apply()

    def joined(self, params: Any, state: Any) -> Any:
        return {"params": params, **state}
