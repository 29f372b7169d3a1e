"""How the arrays of one pool fit those of another."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from oarlock.proto.shapes import Shape, same_layout

_MOST_SHOWN = 8


@dataclass(frozen=True)
class UpdateReport:
    """What `pool.update(other)` copied, and what it could not.

    `missing` names are the pool's alone, and `extra` ones the other's. `misshapen` gives the
    pool's shape and then the other's.
    """

    updated: list[str]
    missing: list[str]
    extra: list[str]
    misshapen: dict[str, tuple[Shape, Shape]]

    @property
    def complete(self) -> bool:
        """Whether every name of either pool was copied."""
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
    ours: Mapping[str, Shape], theirs: Mapping[str, Shape], repeats: Collection[str] = ()
) -> UpdateReport:
    """Sort all names by whether they fit. The `repeats` among theirs need no place in ours."""
    common = [name for name in ours if name in theirs]
    misshapen = {
        name: (ours[name], theirs[name])
        for name in common
        if not same_layout(ours[name], theirs[name])
    }
    return UpdateReport(
        updated=[name for name in common if name not in misshapen],
        missing=[name for name in ours if name not in theirs],
        extra=[name for name in theirs if name not in ours and name not in repeats],
        misshapen=misshapen,
    )


def _some(items: Iterable[str]) -> str:
    shown = list(items)
    return ", ".join(shown[:_MOST_SHOWN] + ["..."] * (len(shown) > _MOST_SHOWN))
