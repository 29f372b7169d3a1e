"""Telling a parameter that topologies share on purpose from one whose name they got by chance."""

import re
from collections.abc import Sequence

from oarlock.base.errors import ConfigError
from oarlock.proto import ModelConfig

_NUMBERED = r"__[^@]+?_\d+__"
# An unnamed layer in a named recurrent group is told apart by the group's name.
_OF_UNNAMED_LAYER = re.compile(rf"_({_NUMBERED}(?:@{_NUMBERED})*)\.[^@]+")


def refuse_chance_sharing(models: Sequence[ModelConfig]) -> None:
    """An unnamed layer may be in several models only if one is the whole, and the others its parts.

    Every model numbers its unnamed layers from 0, so otherwise an equal name proves nothing.
    """
    declared = [dict.fromkeys(each.name for each in model.parameters) for model in models]
    for name in dict.fromkeys(name for names in declared for name in names):
        users = [at for at, names in enumerate(declared) if name in names]
        if len(users) < 2 or not (found := _OF_UNNAMED_LAYER.fullmatch(name)):
            continue
        layer = found[1]
        # A model that has the parameter and not its layer was given that name on purpose.
        users = [at for at in users if any(each.name == layer for each in models[at].layers)]
        if users and not any(
            all(
                declared[part].keys() <= declared[whole].keys()
                and _computed_alike(layer, models[part], models[whole])
                for part in users
            )
            for whole in users
        ):
            numbers = " and ".join(str(at + 1) for at in users)
            raise ConfigError(
                f"Topologies {numbers} each have an unnamed layer {layer!r}, and none holds the "
                f"others as its parts, so they may share {name!r} by accident. Name the layers "
                "that have weights: alike to share them, and otherwise differently."
            )


def _computed_alike(layer: str, first: ModelConfig, second: ModelConfig) -> bool:
    """Whether the models agree on it, and on the unnamed layers between it and named ones."""
    # A step's inputs are wired differently in a group and in its generator.
    if "@" in layer:
        return True
    ours, theirs = ({each.name: each for each in model.layers} for model in (first, second))
    pending, seen = [layer], set()
    while pending:
        name = pending.pop()
        if name in seen or name not in ours or not re.fullmatch(_NUMBERED, name):
            continue
        seen.add(name)
        if ours[name] != theirs.get(name):
            return False
        pending.extend(each.input_layer_name for each in ours[name].inputs)
    return True
