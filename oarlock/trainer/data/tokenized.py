"""Taking a tokenizer's padding off the samples, where the model does not read its mask."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.readers.foreign import samples_first
from oarlock.topology.inputs.fields import Field, Unfit
from oarlock.trainer.data.collation import length_of

_MASK, _IDS = "attention_mask", "input_ids"
_PADDED_ALIKE = (
    *(_IDS, "token_type_ids", "position_ids", "special_tokens_mask", "offset_mapping"),
    *("input_values", "input_features"),
)
_IGNORED = -100
"""The label that Hugging Face's collators pad with."""


class Tokenized:
    """Pairs `attention_mask` with `input_ids`, and a mask that has a prefix with its own ids.

    Attributes:
        masks: The keys of the masks that would count. A sample with none of them stays as it is.
    """

    def __init__(self, keys: Sequence[str], fields: Sequence[Field], fed: Collection[str]) -> None:
        """`keys` are those of `fields` in a sample. A mask among `fed` is left to the model."""
        self._keys, self._fields = keys, fields
        self._groups: dict[str, list[int]] = {}
        prefixes = {"", *(key.removesuffix(_IDS) for key in keys if key.endswith(_IDS))}
        for at, key in enumerate(keys):
            if fields[at].depth == 1 or key.endswith(_IDS):
                prefix = max(filter(key.startswith, prefixes), key=len)
                prefix = "decoder_" if key == "labels" and "decoder_" in prefixes else prefix
                if prefix + _MASK not in fed:
                    self._groups.setdefault(prefix + _MASK, []).append(at)
        self.masks = frozenset(self._groups)

    def of_sample(self, sample: Mapping[str, Any], values: Sequence[Any]) -> list[Any]:
        """The `values` of a sample's fields, less the steps that its masks leave out."""
        values = list(values)
        for name, group in self._groups.items():
            if (mask := _array(sample.get(name))).ndim == 1 and not mask.all():
                self._cut(name, mask != 0, group, values)
        return values

    def of_batch(
        self, batch: Mapping[str, Any], given: Sequence[Any], columns: Sequence[Any]
    ) -> list[Any]:
        """The same for `columns`, which are the fields `given` with their samples first."""
        masks = {name: batch[name] for name in self._groups if name in batch}
        for name in masks:
            if any(given[at] is not columns[at] for at in self._groups[name]):
                masks[name] = samples_first(masks[name])
            if length_of(masks[name]) != len(columns[0]):
                raise Unfit(f"needs one row a sample in its {name!r}, as in every other field.")
        rows = [
            self.of_sample({name: mask[row] for name, mask in masks.items()}, values)
            for row, values in enumerate(zip(*columns, strict=True))
        ]
        cut = {at for name in masks for at in self._groups[name] if self._fields[at].depth}
        return [[row[at] for row in rows] if at in cut else it for at, it in enumerate(columns)]

    def _cut(self, name: str, real: NDArray[Any], group: list[int], values: list[Any]) -> None:
        arrays = {at: _array(values[at]) for at in group}
        fitting = [at for at in group if arrays[at].shape[:1] == real.shape]
        # A model may have its own name for the ids.
        alike = [at for at in fitting if self._keys[at].endswith(_PADDED_ALIKE)] or fitting[:1]
        if not alike:
            return
        ids = arrays[next((at for at in alike if self._keys[at].endswith(_IDS)), alike[0])]
        fillers = [_IGNORED, ids[~real].flat[0]]
        for at, array in arrays.items():
            key = self._keys[at]
            if not self._fields[at].depth:
                raise _refusal(name, f"field {key!r} has a fixed size", "declare it as a sequence")
            if at in alike or np.array_equal(array, ids):
                values[at] = array[real]
                continue
            # Tags go with the tokens, but a translation may be as long as its source by chance.
            if at in fitting:
                if not np.isin(array[~real], fillers).all():
                    raise _refusal(name, f"field {key!r} has other values there")
                values[at] = array = array[real]
            if key == "labels" and array.size and array.flat[-1] == fillers[1]:
                raise _refusal(name, f"field {key!r} seems to have padding of another length")


def _array(value: Any) -> NDArray[Any]:
    """What is no array of numbers has no axes, and is left for its field to refuse."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return np.empty(())
    return np.empty(()) if array.dtype.kind in "OSU" else array


def _refusal(mask: str, reason: str, way_out: str = "tokenize without padding") -> Unfit:
    return Unfit(
        f"has padding that its {mask!r} marks, which cannot be taken off: {reason}. So that it "
        f"does not count as real tokens, {way_out}, or make {mask!r} an input and use it."
    )
