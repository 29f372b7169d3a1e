"""Equinox modules as topologies."""

import copy
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax

from oarlock.backend.rewrite import used_inputs
from oarlock.topology.functions.adapters.common import (
    UsersFunction,
    dotted,
    hold,
    leaves_by_path,
    library,
)
from oarlock.topology.functions.function import Callee, Given
from oarlock.topology.functions.models import Inputs, Losses, Model, from_model
from oarlock.topology.functions.topology import Topology

Path = tuple[Any, ...]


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

        net = eqx.nn.Linear(3, "scalar", key=jax.random.key(0))
        inputs = {"x": data_type.array(3), "y": data_type.array(())}
        loss = lambda net, b: (jax.vmap(net)(b["x"]) - b["y"]) ** 2
        model = topology.from_equinox(loss, net, inputs)

    Args:
        loss: `loss(model, batch)` gives a cost for each sample, as for `from_function`. An
            argument named `key` is filled in.
        inputs: The type of each field of `batch`, by name, in the order of a tuple sample.
        predict: `predict(model, batch)` gives what `infer` returns.
        state: The module's `eqx.nn.State`. Both functions get it as `state`, and `loss` returns
            `(result, next_state)`.
    """
    wrapped = _Equinox(model, state, library("equinox", "from_equinox", model))
    wrapped.find_parts()
    return from_model(wrapped, loss, predict, inputs)


@dataclass
class _Equinox(Model):
    """A `State` numbers its leaves, and a module has a `StateIndex` for those that it owns."""

    equinox: Any

    first_argument = "model"

    def find_parts(self) -> None:
        """Note what is shared, and the module of each leaf of the state."""
        nn = self.equinox.nn
        slots = jax.tree.map_with_path(lambda path, _: self.state_name(dotted(path)), self.state)
        nodes = jax.tree.leaves_with_path(slots, is_leaf=lambda node: isinstance(node, nn.State))
        states = {dotted(path): node for path, node in nodes if isinstance(node, nn.State)}
        for path, module, owner in self._modules(self.params, ()):
            if isinstance(module, nn.Shared):
                self._note_ties(dotted((*path, "pytree")), module)
            elif isinstance(module, nn.StateIndex):
                for within, slot in leaves_by_path(_entry(states, module, path)).items():
                    alias = dotted((*path, within) if within else path)
                    self.parts.aliases.setdefault(slot, set()).add(alias)
                    self.parts.modules.setdefault(slot, set()).add(dotted(owner))

    def call(self, function: Callee, given: Given) -> tuple[Any, Any]:
        if not given.training:
            given = given._replace(params=self.equinox.nn.inference_mode(given.params))
        if held := self.parts.modules_of(given.frozen):
            given = given._replace(params=self._holding(given.params, (), held))
        return super().call(function, given)

    def _is_child_of(self, module: Any) -> Any:
        return lambda node: node is not module and isinstance(node, self.equinox.Module)

    def _modules(self, module: Any, path: Path) -> Iterator[tuple[Path, Any, Path]]:
        """Each module from this one down, between its path and that of the module that has it."""
        if not path:
            yield path, module, path
        is_child = self._is_child_of(module)
        for within, child in jax.tree.leaves_with_path(module, is_leaf=is_child):
            if is_child(child):
                yield (*path, *within), child, path
                yield from self._modules(child, (*path, *within))

    def _holding(self, module: Any, path: Path, held: Collection[str]) -> Any:
        """A copy in which the modules `held` use their stored statistics."""
        is_child = self._is_child_of(module)

        def visit(within: Path, child: Any) -> Any:
            return self._holding(child, (*path, *within), held) if is_child(child) else child

        rebuilt = jax.tree.map_with_path(visit, module, is_leaf=is_child)
        if dotted(path) in held:
            hold(rebuilt := copy.copy(rebuilt))
        return rebuilt

    def _note_ties(self, prefix: str, shared: Any) -> None:
        """`Shared` computes some leaves from others, so trace it to see from which."""
        equinox = self.equinox
        arrays, rest = equinox.partition(shared, equinox.is_array)

        def filled(arrays: Any) -> Any:
            return equinox.filter(equinox.combine(arrays, rest)(), equinox.is_array)

        traced, result = jax.make_jaxpr(filled, return_shape=True)(arrays)
        sources = [path.removeprefix("pytree.") for path in leaves_by_path(arrays)]
        targets = list(leaves_by_path(result))
        for target in set(targets) - set(sources):
            used = used_inputs(traced, [each == target for each in targets])
            for source in (each for each, it in zip(sources, used, strict=True) if it):
                self.parts.ties.add((f"{prefix}.{source}", f"{prefix}.{target}"))


def _entry(states: dict[str, Any], index: Any, path: Path) -> Any:
    """What `index` picks. States that were made apart may share it, and then go by their names."""
    found = {}
    for name, state in states.items():
        with suppress(KeyError):
            found[name] = state.get(index)
    if len(found) > 1:
        words = set(dotted(path).split("."))
        found = {name: each for name, each in found.items() if words >= set(name.split("."))}
    return next(iter(found.values())) if len(found) == 1 else None
