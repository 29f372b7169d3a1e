"""Which leaves of a user's model go together, beyond what their names in the pool say."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax


@dataclass(eq=False)
class Parts:
    """What an adapter knows, for `freeze=` and `only=`. A name is a dotted path in the model.

    Attributes:
        aliases: By slot, the names in the model of a leaf that the pool names otherwise.
        ties: For each shared leaf or module, its first name and a further one.
        modules: By slot, the modules that own a leaf of the state. The whole model is "".
        streams: The slots of random streams, which belong to no module.
        predicted_from: The slots that `predict` reads, or None if there is no `predict`.
    """

    aliases: dict[str, set[str]] = field(default_factory=dict)
    ties: set[tuple[str, str]] = field(default_factory=set)
    modules: dict[str, set[str]] = field(default_factory=dict)
    streams: set[str] = field(default_factory=set)
    predicted_from: set[str] | None = None

    def names(self, slot: str) -> set[str]:
        """Every name of a leaf or a module."""
        names = {slot, *self.aliases.get(slot, ())}
        # A module may refer back to one that contains it, so each tie is followed once on a way.
        ways = [(name, frozenset(self.ties)) for name in names]
        while ways:
            name, left = ways.pop()
            for tie in left:
                first, other = tie
                found = other + name.removeprefix(first)
                if _is_in(name, first) and not _is_in(other, first) and found not in names:
                    names.add(found)
                    ways.append((found, left - {tie}))
        return names

    def modules_of(self, slots: Iterable[str]) -> set[str]:
        """The modules that own any of these leaves of the state."""
        return {module for slot in slots for module in self.modules.get(slot, ())}

    def completed(self, params: Collection[str], state: Iterable[str]) -> "Parts":
        """With a module for each leaf of the state that has none yet, found from the paths.

        `state.body.norm.mean` and `state.stats.body.norm.mean` belong to `body.norm`, or else to
        `body`, if some parameter does. A leaf with a parameter's own path is a copy of that
        parameter, such as a teacher's, and no statistic.
        """
        aliases, modules = dict(self.aliases), dict(self.modules)
        known = {module for name in params for module in enclosing(name) if module}
        for slot in state:
            if slot in modules:
                continue
            modules[slot] = {""}
            words = slot.split(".")
            for name in (".".join(words[1:]), ".".join(words[2:])):
                if name not in params and (found := [m for m in enclosing(name) if m in known]):
                    aliases[slot], modules[slot] = {name}, {found[0]}
                    break
        return replace(self, aliases=aliases, modules=modules)


def dotted(path: Sequence[Any]) -> str:
    """A path of JAX's keys, or of names and numbers, as it is written in the pool."""
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".")


def leaves_by_path(tree: Any) -> dict[str, Any]:
    """The leaves of a pytree, by their dotted paths."""
    return {dotted(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def enclosing(name: str) -> list[str]:
    """The paths that contain `name`, from the nearest to "": "a.b.c" gives "a.b", "a" and ""."""
    words = name.split(".")
    return [".".join(words[:count]) for count in reversed(range(len(words)))]


def _is_in(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(f"{module}.")
