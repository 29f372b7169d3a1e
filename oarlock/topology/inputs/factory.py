"""Which field feeds a data layer."""

from oarlock.topology.data_type import SPARSE_BINARY
from oarlock.topology.inputs.fields import (
    ArrayField,
    DenseField,
    Field,
    IntegerField,
    ItemField,
    SparseField,
)
from oarlock.topology.inputs.sequence_fields import (
    ArraySequenceField,
    IdSequenceField,
    SequenceField,
)
from oarlock.topology.kinds.data import Data


def field_for(data: Data) -> Field:
    """The field that feeds a data layer."""
    field = _field_for(data)
    field.name = data.conf.name
    return field


def _field_for(data: Data) -> Field:
    if data.conf.columns_conf.kind not in ("", "list", "image"):
        # Only such a model waits for Arrow's import.
        from oarlock.topology.inputs.cells import FIELDS

        return FIELDS[data.conf.columns_conf.kind](data)
    spec = data.output
    item: ItemField
    if data.dtype:
        item = ArrayField(spec.shape, data.dtype)
        if spec.steps:
            return ArraySequenceField(item, 1)
    elif spec.sparse:
        item = SparseField(spec.size, binary=data.conf.input_type.type == SPARSE_BINARY)
    elif spec.classes is not None:
        item = IntegerField(spec.classes)
        if len(spec.steps) == 1:
            return IdSequenceField(item, 1)
    else:
        item = DenseField(spec.shape, spec.size)
    return SequenceField(item, len(spec.steps)) if spec.steps else item
