"""Finding a pool's parameters among names that PyTorch's libraries have written otherwise."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

_SPELLINGS = {
    # peft wraps a layer, and leaves the adapter's name out of its files.
    r"\.(base_layer|modules_to_save\.default)(?=\.)": "",
    r"(\.lora_\w+)\.default\b": r"\1",
    # The files of early BERTs, and of torch's first weight_norm.
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
    r"parametrizations\.weight\.original0$": "weight_g",
    r"parametrizations\.weight\.original1$": "weight_v",
}


def counterparts(
    ours: Mapping[str, Sequence[str]], theirs: Collection[str]
) -> dict[str, list[str]]:
    """For each of our parameters, given with all its names, those of `theirs` that mean it.

    Where the two share no name, one side may have a prefix, as a base model has under a head.
    """
    known = {name for names in ours.values() for name in names}
    unclaimed = {_usual(name): name for name in theirs if name not in known}

    def paired(our_prefix: str = "", their_prefix: str = "") -> dict[str, list[str]]:
        def counterpart(name: str) -> str | None:
            if name in theirs:
                return name
            if not (usual := _usual(name)).startswith(our_prefix):
                return None
            return unclaimed.get(their_prefix + usual.removeprefix(our_prefix))

        found = {first: list(filter(None, map(counterpart, ours[first]))) for first in ours}
        return {first: names for first, names in found.items() if names}

    if found := paired():
        return found
    usual = set(map(_usual, known))
    votes = Counter((each, "") for each in _prefixes(usual, unclaimed))
    votes.update(("", each) for each in _prefixes(unclaimed, usual))
    best = votes.most_common(2)
    # Two towers fit equally well, and a few names such as "weight" may fit by chance.
    if not best or (best[1:] and best[0][1] == best[1][1]):
        return {}
    return paired(*best[0][0]) if 2 * best[0][1] > min(len(ours), len(theirs)) else {}


def _usual(name: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def _prefixes(longer: Collection[str], shorter: Collection[str]) -> Iterator[str]:
    """Each prefix without which one of the `longer` names is one of the `shorter`."""
    for name in longer:
        for dot in re.finditer(r"\.", name):
            if name[dot.end() :] in shorter:
                yield name[: dot.end()]
