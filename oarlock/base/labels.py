"""Labels that know their class's name."""

from collections.abc import Sequence


class NamedLabel(int):
    """A class's number among those of one folder, where another folder may number it otherwise.

    Attributes:
        classes: The folder's, in the order of their numbers.
        is_chosen: Whether the user gave that order, and not the folder's content.
    """

    classes: Sequence[str]
    is_chosen: bool

    @property
    def class_name(self) -> str:
        """That of its sub-folder."""
        return self.classes[self]


def named_labels(classes: Sequence[str], *, is_chosen: bool) -> list[NamedLabel]:
    """One for each class."""
    labels, names = list(map(NamedLabel, range(len(classes)))), tuple(classes)
    for each in labels:
        each.classes, each.is_chosen = names, is_chosen
    return labels
