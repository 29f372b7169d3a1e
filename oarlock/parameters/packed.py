"""Copying from a pool of the first release, which kept wide integers in parts. See proto.dtypes."""

from contextlib import suppress

from oarlock.parameters.store import DeviceStore, FreedError, Store
from oarlock.proto.dtypes import unpacked
from oarlock.proto.shapes import same_layout


def with_integers_unpacked(source: Store, target: Store) -> Store:
    """`source`, or if it has the parts of some of `target`'s integers, a copy with those whole."""
    shapes, whole = target.shapes(), {}
    for name, shape in source.shapes().items():
        if name in shapes and shape[-1:] in ((2,), (4,)) and same_layout(shape[:-1], shapes[name]):
            with suppress(FreedError):
                array = unpacked(source.read(name), shapes[name], target.read(name).dtype)
                if array.shape != shape:
                    whole[name] = array
    if not whole:
        return source
    return DeviceStore(
        {name: whole[name] if name in whole else source.read(name) for name in source.names()}
    )
