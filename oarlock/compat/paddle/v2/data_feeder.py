"""Picking each data layer's field out of the samples."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, DataError, choices
from oarlock.compat.paddle.swig_paddle import Arguments, DataProviderConverter
from oarlock.topology.data_type import InputType

Feeding = Mapping[str, Any] | Sequence[str] | None


class DataFeeder(DataProviderConverter):
    """Makes Arguments of a list of samples.

    Args:
        data_types: The name and the type of each slot.
        feeding: Each name's place in a sample, or the names of a sample's fields in order. By
            default the fields are in the order of `data_types`. Others are ignored.
    """

    def __init__(self, data_types: Sequence[tuple[str, InputType]], feeding: Feeding = None):
        super().__init__([type for _, type in data_types])
        self.input_names = [name for name, _ in data_types]
        given = self.input_names if feeding is None else feeding
        if isinstance(given, str) or not isinstance(given, Mapping | Sequence):
            raise ArgumentError(
                f"feeding must be a dict or a list of names, got {describe(given)}."
            )
        places = given if isinstance(given, Mapping) else {it: at for at, it in enumerate(given)}
        self.feeding = dict(places)
        for name in self.input_names:
            if name not in places:
                raise ArgumentError(f"feeding lacks data layer {name!r}. {choices(name, places)}")

    def __len__(self) -> int:
        return len(self.input_names)

    def columns(self, batch: Iterable[Any]) -> dict[str, list[Any]]:
        """Each data layer's field of each sample."""
        columns: dict[str, list[Any]] = {name: [] for name in self.input_names}
        for sample in batch if isinstance(batch, Iterable) else [batch]:
            for name, column in columns.items():
                try:
                    column.append(sample[self.feeding[name]])
                except (LookupError, TypeError):
                    raise DataError(
                        f"Data layer {name!r} takes field {self.feeding[name]!r} of each sample, "
                        f"but a sample is {describe(sample)}. A sample is a tuple, even of one "
                        "field, and a reader must yield lists of them, as paddle.batch makes it."
                    ) from None
        return columns

    def convert(self, dat: Iterable[Any], argument: Arguments | None = None) -> Arguments:
        """Check and copy a batch into new Arguments, or into `argument`."""
        return super().convert(zip(*self.columns(dat).values(), strict=True), argument)
