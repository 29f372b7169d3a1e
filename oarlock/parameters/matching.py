"""How the arrays of one pool fit those of another."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from oarlock.base.errors import ArgumentError, choices
from oarlock.parameters.renaming import counterparts
from oarlock.proto.shapes import Shape, same_layout

_MOST_SHOWN = 8


@dataclass(frozen=True)
class UpdateReport:
    """What `pool.update(other)` copied, and what it could not.

    `missing` names are the pool's alone, and `extra` ones the other's. `misshapen` gives the
    pool's shape and then the other's. `renamed` gives the other's name where that differs.
    """

    updated: list[str]
    missing: list[str]
    extra: list[str]
    misshapen: dict[str, tuple[Shape, Shape]]
    renamed: dict[str, str] = field(default_factory=dict)

    @property
    def complete(self) -> bool:
        """Whether every name of either pool was copied, or skipped on request."""
        return not (self.missing or self.extra or self.misshapen)

    def __str__(self) -> str:
        shapes = [
            f"{name!r} is {theirs}, not {ours}" for name, (ours, theirs) in self.misshapen.items()
        ]
        lists = {
            "missing": [*map(repr, self.missing)],
            "extra": [*map(repr, self.extra)],
            "misshapen": shapes,
        }
        problems = [f"{len(each)} {word} ({_some(each)})" for word, each in lists.items() if each]
        return "; ".join([f"{len(self.updated)} fit", *problems])


def match(
    shapes: Mapping[str, Shape],
    given: Mapping[str, Shape],
    *,
    repeats: Collection[str] = (),
    skip: Sequence[str] = (),
    ties: Mapping[str, Sequence[str]] | None = None,
    are_equal: Callable[[str, str], bool] = str.__eq__,
) -> UpdateReport:
    """Sort our names, and those `given`, by whether they fit.

    Args:
        repeats: The given names that need no place in ours.
        skip: Patterns of the names to leave out, on either side.
        ties: The further names of our tied parameters.
        are_equal: Whether two given arrays have the same values.
    """
    found = counterparts({name: [name, *(ties or {}).get(name, ())] for name in shapes}, given)
    skipped = _matching(skip, [*shapes, *given])
    used = {each for name in skipped for each in found.get(name, ())} | skipped | {*repeats}
    sources = {}
    for name in shapes:
        if name not in skipped and (names := [n for n in found.get(name, ()) if n not in skipped]):
            sources[name] = first = names[0]
            # What is tied here may have been trained apart there.
            used.update([first, *(other for other in names[1:] if are_equal(first, other))])
    misshapen = {
        name: (shapes[name], given[source])
        for name, source in sources.items()
        if not same_layout(shapes[name], given[source])
    }
    return UpdateReport(
        updated=[name for name in sources if name not in misshapen],
        missing=[name for name in shapes if name not in sources and name not in skipped],
        extra=[name for name in given if name not in used],
        misshapen=misshapen,
        renamed={name: source for name, source in sources.items() if source != name},
    )


def _matching(patterns: Sequence[str], names: Sequence[str]) -> set[str]:
    matched: set[str] = set()
    for pattern in patterns:
        if not (found := [n for n in names if n == pattern or fnmatchcase(n, pattern)]):
            raise ArgumentError(
                f"skip has {pattern!r}, which matches no name of the pool or of the weights given. "
                f"{choices(pattern, dict.fromkeys(names))}"
            )
        matched.update(found)
    return matched


def _some(items: Iterable[str]) -> str:
    shown = list(items)
    return ", ".join(shown[:_MOST_SHOWN] + ["..."] * (len(shown) > _MOST_SHOWN))
