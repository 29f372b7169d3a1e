"""Which leaves of Equinox's modules and states go together, in any pytree that holds some.

A `State` numbers its leaves, and a module has a `StateIndex` for those that it owns.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import jax

from oarlock.backend.rewrite import used_inputs
from oarlock.topology.functions.parts import Parts, dotted, leaves_by_path
from oarlock.topology.functions.trees import state_name

Path = tuple[Any, ...]


def equinox_parts(params: Any, state: Any) -> Parts:
    """What is shared, and the module of each leaf of the state. Equinox is not imported."""
    parts = Parts()
    if "equinox" not in sys.modules:
        return parts
    nn = sys.modules["equinox"].nn
    slots = jax.tree.map_with_path(lambda path, _: state_name(dotted(path)), state)
    nodes = jax.tree.leaves_with_path(slots, is_leaf=lambda node: isinstance(node, nn.State))
    states = {dotted(path): node for path, node in nodes if isinstance(node, nn.State)}
    for path, module, owner in _modules(params, ()):
        if isinstance(module, nn.Shared):
            parts.ties.update(_ties(dotted((*path, "pytree")), module))
        elif isinstance(module, nn.StateIndex):
            for within, slot in leaves_by_path(_entry(states, module, path)).items():
                alias = dotted((*path, within) if within else path)
                parts.aliases.setdefault(slot, set()).add(alias)
                parts.modules.setdefault(slot, set()).add(dotted(owner))
    return parts


def is_child_of(module: Any) -> Callable[[Any], bool]:
    """Tells the modules inside `module` from its other nodes."""
    return lambda node: node is not module and isinstance(node, sys.modules["equinox"].Module)


def _modules(module: Any, path: Path) -> Iterator[tuple[Path, Any, Path]]:
    """Each module from this one down, between its path and that of the module that has it."""
    if not path:
        yield path, module, path
    is_child = is_child_of(module)
    for within, child in jax.tree.leaves_with_path(module, is_leaf=is_child):
        if is_child(child):
            yield (*path, *within), child, path
            yield from _modules(child, (*path, *within))


def _ties(prefix: str, shared: Any) -> Iterator[tuple[str, str]]:
    """`Shared` computes some leaves from others, so trace it to see from which."""
    equinox = sys.modules["equinox"]
    arrays, rest = equinox.partition(shared, equinox.is_array)

    def filled(arrays: Any) -> Any:
        return equinox.filter(equinox.combine(arrays, rest)(), equinox.is_array)

    traced, result = jax.make_jaxpr(filled, return_shape=True)(arrays)
    sources = [path.removeprefix("pytree.") for path in leaves_by_path(arrays)]
    targets = list(leaves_by_path(result))
    for target in set(targets) - set(sources):
        used = used_inputs(traced, [each == target for each in targets])
        for source in (each for each, it in zip(sources, used, strict=True) if it):
            yield f"{prefix}.{source}", f"{prefix}.{target}"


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
