"""From samples to Arguments."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, DataError
from oarlock.compat.paddle.swig_paddle.arguments import Arguments, Slot, slots_of
from oarlock.compat.paddle.swig_paddle.arrays import Matrix
from oarlock.compat.paddle.swig_paddle.outputs import set_starts, slot_for
from oarlock.proto import LayerConfig
from oarlock.topology.data_type import DENSE, SPARSE_BINARY, SPARSE_FLOAT, InputType, dense_vector
from oarlock.topology.inputs.batching import stack_fields
from oarlock.topology.inputs.factory import field_for
from oarlock.topology.inputs.fields import Field, Unfit
from oarlock.topology.kinds.data import Data, set_input_type


class DataProviderConverter:
    """Makes Arguments of samples whose fields are in the order of `input_types`."""

    def __init__(self, input_types: Sequence[InputType]) -> None:
        if not isinstance(input_types, list | tuple):
            raise ArgumentError(
                f"input_types must be a list of a type for each slot, got {describe(input_types)}."
            )
        self.input_types = list(input_types)
        self._fields = [_field(at, each) for at, each in enumerate(input_types)]

    def convert(self, dat: Iterable[Any], argument: Arguments | None = None) -> Arguments:
        """Check and copy a batch into new Arguments, or into `argument`."""
        samples, slots = list(dat), []
        if not samples:
            raise DataError("The batch to convert has no samples.")
        for row, sample in enumerate(samples):
            if not isinstance(sample, list | tuple) or len(sample) != len(self._fields):
                raise DataError(
                    f"Sample {row} must be a tuple of {len(self._fields)} field(s), one for each "
                    f"of input_types, got {describe(sample)}."
                )
        for at, (input_type, field) in enumerate(zip(self.input_types, self._fields, strict=True)):
            column = [sample[at] for sample in samples]
            try:
                is_plain = (input_type.type, input_type.seq_type) == (DENSE, 0)
                frame = _frame(column) if is_plain else (None, None)
                if all(frame):
                    # An image has a size of its own, which a machine then checks.
                    field = _field(at, dense_vector(np.size(column[0]) or input_type.dim))
                (batch,) = stack_fields([field], [field.take_all(column)], short=False)
                slots.append(_slot(input_type, batch))
                if is_plain:
                    slots[-1].height, slots[-1].width = frame
            except Unfit as problem:
                raise DataError(f"Field {at} of sample {problem.row} {problem}") from None
        argument = Arguments() if argument is None else argument
        slots_of(argument, "argument")[:] = slots
        return argument

    def __call__(self, dat: Iterable[Any], argument: Arguments | None = None) -> Arguments:
        return self.convert(dat, argument)


def _field(at: int, input_type: InputType) -> Field:
    conf = LayerConfig(name=f"slot {at}", type="data")
    set_input_type(conf, input_type)
    conf.size = input_type.dim
    return field_for(Data(conf, []))


def _slot(input_type: InputType, batch: Any) -> Slot:
    if input_type.type not in (SPARSE_BINARY, SPARSE_FLOAT):
        return slot_for(batch)
    slot, entries = Slot(), batch.data if input_type.seq_type else batch
    count = set_starts(slot, batch.levels) if input_type.seq_type else len(entries)
    real, binary = entries.columns < entries.width, input_type.type == SPARSE_BINARY
    starts = np.searchsorted(entries.rows[real], np.arange(count + 1))
    slot.value = Matrix.createSparse(count, input_type.dim, real.sum(), binary)
    slot.value.sparseCopyFrom(starts, entries.columns[real], () if binary else entries.values[real])
    return slot


def _frame(column: Sequence[Any]) -> tuple[int | None, int | None]:
    """The last two axes of an array of two or three are an image's height and width."""
    try:
        frames = [shape[-2:] if len(shape) in (2, 3) else None for shape in map(np.shape, column)]
    except ValueError:
        return None, None  # A ragged list, which its field will refuse.
    for row, frame in enumerate(frames):
        if frame != frames[0]:
            shapes = np.shape(column[row]), np.shape(column[0])
            raise Unfit("has shape {}, but the batch's first has {}.".format(*shapes), row)
    return (frames[0][0], frames[0][1]) if frames and frames[0] else (None, None)
