"""Flax NNX modules as topologies."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.base.errors import ArgumentError
from oarlock.topology.functions.adapters.common import UsersFunction, hold, library
from oarlock.topology.functions.function import Callee, Given, Written
from oarlock.topology.functions.models import Inputs, Losses, Model, from_model
from oarlock.topology.functions.parts import dotted, enclosing, leaves_by_path
from oarlock.topology.functions.topology import Topology


def from_nnx(
    loss: Losses, model: Any, inputs: Inputs, *, predict: UsersFunction | None = None
) -> Topology:
    """A topology from a Flax NNX module, and a loss that calls it.

    The module's `nnx.Param`s are trained, and its other variables, random streams included, are
    its state. It trains in the mode that it is in, and is tested after `eval()`.
    `Topology.trained` gives a new module, and `model` stays as it is.

    Args:
        model: The module, with its initial weights.
        loss: `loss(model, batch)` gives a cost for each sample, as for `from_function`.
        inputs: The type of each field of `batch`, by name, in the order of a tuple sample.
        predict: `predict(model, batch)` gives what `infer` returns.

    Example:
        >>> from flax import nnx
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type
        >>> def loss(net, batch):  # x is [batch, 3]; y and the result are [batch]
        ...     return (net(batch["x"])[:, 0] - batch["y"]) ** 2
        >>> inputs = {"x": data_type.array(3), "y": data_type.array(())}
        >>> model = topology.from_nnx(loss, nnx.Linear(3, 1, rngs=nnx.Rngs(0)), inputs)
        >>> model.trained(parameters.create(model)).kernel.shape
        (3, 1)
    """
    nnx = library("flax.nnx", "from_nnx", model)
    structure, params, sown, streams, rest = _split(nnx, model)
    if sown:
        raise ArgumentError(
            "The model holds values that an earlier call has sown. Remove them first, with "
            "nnx.pop(model, nnx.Intermediate)."
        )
    state = {"random": jax.tree.leaves(streams), "rest": rest}
    wrapped = _Nnx(params, state, nnx, structure, jax.tree.structure(streams))
    wrapped.find_parts(model)
    return from_model(wrapped, loss, predict, inputs)


@dataclass
class _Nnx(Model):
    """Random streams go by number in the pool, and every other variable by its path."""

    nnx: Any
    structure: Any
    streams: Any

    first_argument = "model"

    def name(self, path: str) -> str:
        return path.removesuffix(".value")

    def state_name(self, path: str) -> str:
        return self.name(path.removeprefix("rest."))

    @property
    def passes_state(self) -> bool:
        return False

    def find_parts(self, model: Any) -> None:
        """Note what is shared, and the module of each variable of the state."""
        parts = self.parts
        for first, *others in self.nnx.find_duplicates(model):
            parts.ties.update((dotted(first), dotted(other)) for other in others)
        parts.streams.update(f"random.{at}" for at in range(len(self.state["random"])))
        modules = {name for path in self._modules(model) for name in parts.names(path)}
        for slot in map(self.name, leaves_by_path(self.state["rest"])):
            parts.modules[slot] = {
                next(each for each in enclosing(name) if each in modules)
                for name in parts.names(slot)
            }

    def call(self, function: Callee, given: Given) -> tuple[Any, Any]:
        before = leaves_by_path(given.params)
        model = self.joined(given.params, given.state)
        if not given.training:
            model.eval()
            self._reseed(model, given.key)
        if held := self.parts.modules_of(given.frozen):
            for path, module in self._modules(model).items():
                if path in held:
                    hold(module)
        returned, _ = super().call(function, given._replace(params=model))
        _, params, _, streams, rest = _split(self.nnx, model)
        state = {"random": jax.tree.leaves(streams), "rest": rest}
        after = leaves_by_path(params)
        assigned = [self.name(path) for path in before if after.get(path) is not before[path]]
        return returned, Written(state, params, assigned) if assigned and given.training else state

    def joined(self, params: Any, state: Any) -> Any:
        streams = self.streams.unflatten(state["random"])
        return self.nnx.merge(self.structure, params, streams, state["rest"])

    def _modules(self, model: Any) -> dict[str, Any]:
        """By path. A list or dict of variables is part of the module that has it."""
        nnx = self.nnx
        return {
            dotted(path): node
            for path, node in nnx.iter_graph(model)
            if isinstance(node, nnx.Module) and not (path and isinstance(node, nnx.List | nnx.Dict))
        }

    def _reseed(self, model: Any, key: jax.Array) -> None:
        """Only training keeps the streams' counts, so each other batch would repeat the noise."""
        for _, stream in self.nnx.iter_graph(model):
            if isinstance(stream, self.nnx.RngStream):
                keys, number = stream.key[...], jax.random.bits(key, dtype=jnp.uint32)
                folded = jax.vmap(jax.random.fold_in, (0, None))(keys.reshape(-1), number)
                stream.key[...] = folded.reshape(keys.shape)
                stream.count[...] = jnp.zeros_like(stream.count[...])


def _split(nnx: Any, model: Any) -> Any:
    return nnx.split(model, nnx.Param, nnx.Intermediate, nnx.RngState, ...)
