"""From Arguments to a batch. Paddle's configs have no data types, so the slots supply them."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from oarlock.base.errors import ConfigError, DataError
from oarlock.compat.paddle.swig_paddle.arguments import Arguments, Slot, slots_of
from oarlock.compat.paddle.swig_paddle.arrays import SparseMatrix, are_offsets
from oarlock.compat.paddle.trainer_config_helpers.evaluators import PRINTERS
from oarlock.proto import LayerConfig, ModelConfig
from oarlock.topology import data_type
from oarlock.topology.data_type import InputType
from oarlock.topology.kinds.data import set_input_type
from oarlock.trainer.data.feeder import Feeder, HostBatch
from oarlock.trainer.runtime.model import Model, model_for

_ANY_ID = 2**31 - 1

# A data layer's type, and the height and width that it was fed.
_Kind = tuple[InputType, int | None, int | None]


class Batch(NamedTuple):
    """The model with the types that were fed, and the data as a reader and as a step take it."""

    model: Model
    columns: dict[str, Any]
    fed: HostBatch


class Inputs:
    """The data layers of a config.

    Attributes:
        config: The config without its printers, and the data layers that nothing feeds or reads.
        printers, print_layers: The evaluators and the layers that print.
        names: The layer of each slot.
    """

    def __init__(self, config: ModelConfig) -> None:
        self.config = ModelConfig()
        self.config.CopyFrom(config)
        generated = {link.link_name for sub in config.sub_models for link in sub.out_links}
        self.names = [name for name in config.input_layer_names if name not in generated]
        self._layers = {conf.name: conf for conf in config.layers if conf.type == "data"}
        if strangers := set(self.names) - self._layers.keys():
            raise ConfigError(f"input_layer_names has {min(strangers)!r}, which is no data layer.")
        self._drop(self._layers.keys() - generated - set(self.names))
        self._models: dict[tuple[Any, ...], tuple[Model, Feeder]] = {}
        inner = {name for sub in config.sub_models[1:] for name in sub.layer_names}
        prints = [each for each in config.layers if each.type == "print"]
        printers = [each for each in config.evaluators if each.type in PRINTERS]
        reads = {each.name: each.input_layers for each in printers}
        for name in (*(each.name for each in prints), *reads):
            if inner.intersection([name, *reads.get(name, ())]):
                raise ConfigError(
                    f"{name!r} prints inside a recurrent group, which oarlock does not run. "
                    "Return the layer from the step, and print the group's output."
                )
        self.printers, self.print_layers = printers, prints
        for conf in prints:
            self.config.layers.remove(conf)
        for evaluator in printers:
            self.config.evaluators.remove(evaluator)

    def _drop(self, unfed: set[str]) -> None:
        config = self.config
        read = {each.input_layer_name for conf in config.layers for each in conf.inputs}
        read.update(config.output_layer_names, *(each.input_layers for each in config.evaluators))
        for sub in config.sub_models:
            read.update(link.layer_name for link in sub.in_links)
            read.update(memory.boot_layer_name for memory in sub.memories)
        if needed := unfed & read:
            raise ConfigError(
                f"Data layer {min(needed)!r} is read, but is not among the inputs {self.names}. "
                "List it in inputs(...), or pass the layer that reads it to outputs(...)."
            )
        for conf in [conf for conf in config.layers if conf.name in unfed]:
            config.layers.remove(conf)

    def batch(self, arguments: Arguments) -> Batch:
        """Check and copy one batch."""
        slots = slots_of(arguments, "inArgs")
        if len(slots) != len(self.names):
            raise DataError(
                f"The Arguments have {len(slots)} slot(s), but the model's inputs are {self.names}."
            )
        columns, kinds = {}, []
        for at, (name, slot) in enumerate(zip(self.names, slots, strict=True)):
            where = f"Slot {at} of the Arguments, for data layer {name!r},"
            columns[name] = _samples(slot, where)
            kinds.append((self._type(self._layers[name], slot, where), slot.height, slot.width))
        counts = {name: len(column) for name, column in columns.items()}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            raise DataError(f"All slots need the same number of samples, but have {counts}.")
        return self._batch(columns, kinds)

    def batch_of(self, columns: Mapping[str, Any], types: Mapping[str, InputType]) -> Batch:
        """Check and copy one batch, of a list of fields for each data layer."""
        return self._batch(dict(columns), [(types[name], None, None) for name in self.names])

    def frames(self) -> dict[str, tuple[int, int]]:
        """The height and width that image layers take each data layer for, which they read."""
        frames = {}
        for conf in self.config.layers:
            for read in (each for each in conf.inputs if each.input_layer_name in self._layers):
                conv = read.proj_conf.conv_conf if read.HasField("proj_conf") else read.conv_conf
                if "convt" in conf.type + read.proj_conf.type:
                    frames[read.input_layer_name] = conv.output_y or conv.output_x, conv.output_x
                    continue
                for image in (conv, read.pool_conf, read.norm_conf):
                    if width := image.img_size:
                        frames[read.input_layer_name] = image.img_size_y or width, width
        return frames

    def _batch(self, columns: dict[str, Any], kinds: list[_Kind]) -> Batch:
        if tuple(kinds) not in self._models:
            model = model_for(self._typed(kinds), None)
            self._models[tuple(kinds)] = (
                model,
                Feeder(model.graph, model.graph.vertices, None, None),
            )
        model, feeder = self._models[tuple(kinds)]
        return Batch(model, columns, next(feeder.batches([columns], "the Arguments")))

    def _typed(self, kinds: list[_Kind]) -> ModelConfig:
        typed = ModelConfig()
        typed.CopyFrom(self.config)
        confs = {conf.name: conf for conf in typed.layers}
        for name, (input_type, height, width) in zip(self.names, kinds, strict=True):
            set_input_type(confs[name], input_type)
            if height and width:
                confs[name].height, confs[name].width = height, width
        return typed

    def _type(self, conf: LayerConfig, slot: Slot, where: str) -> InputType:
        nesting = (slot.starts is not None) + (slot.sub_starts is not None)
        if slot.value is None:
            return data_type.integer_value(self._classes(conf), nesting)
        if slot.value.getWidth() != conf.size:
            raise DataError(f"{where} has {slot.value.getWidth()} columns, but needs {conf.size}.")
        if not isinstance(slot.value, SparseMatrix):
            return data_type.dense_vector(conf.size, nesting)
        if slot.value.binary:
            return data_type.sparse_binary_vector(conf.size, nesting)
        return data_type.sparse_float_vector(conf.size, nesting)

    def _classes(self, label: LayerConfig) -> int:
        """A label often has the size 1, and then the layer that reads it knows better."""
        if label.size > 1 or label.HasField("input_type"):
            return label.input_type.dim or label.size
        sizes = {conf.name: conf.size for conf in self.config.layers}
        for conf in self.config.layers:
            sources = [each.input_layer_name for each in conf.inputs]
            if label.name in sources:
                known = {"huber_classification": 2, "huber": 2, "multiplex": len(sources) - 1}
                return conf.num_classes or known.get(conf.type) or sizes.get(sources[0], 1)
        for evaluator in self.config.evaluators:
            if label.name in evaluator.input_layers[1:]:
                return max(sizes.get(evaluator.input_layers[0], 2), 2)
        return _ANY_ID


def _samples(slot: Slot, where: str) -> Any:
    rows: Any
    if isinstance(slot.value, SparseMatrix):
        rows = slot.value.rows()
    elif slot.value is not None:
        rows = slot.value.toNumpyMatInplace()
    elif slot.ids is not None:
        rows = slot.ids.toNumpyArrayInplace()
    else:
        raise DataError(f"{where} is empty. Call setSlotValue or setSlotIds.")
    if slot.starts is None:
        if slot.sub_starts is not None:
            raise DataError(f"{where} has sub-sequence start positions, but no sequences.")
        return rows
    levels = [
        each.copyToNumpyArray() for each in (slot.sub_starts, slot.starts) if each is not None
    ]
    for starts in levels:
        if not are_offsets(starts, len(rows)):
            raise DataError(
                f"{where} needs start positions that rise from 0 to its {len(rows)} rows."
            )
    if len(levels) == 2:
        if not (np.diff(levels[0]).all() and np.isin(levels[1], levels[0]).all()):
            raise DataError(f"{where} needs sequences that consist of whole, non-empty parts.")
        levels[1] = np.searchsorted(levels[0], levels[1])
    for starts in levels:
        rows = [rows[start:end] for start, end in pairwise(starts.tolist())]
    return rows
