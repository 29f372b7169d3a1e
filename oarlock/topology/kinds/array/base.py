"""What the layers on arrays of any number of axes share. Axis 0 is that of the rows."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, choices
from oarlock.proto import LayerConfig
from oarlock.proto.model_config_pb2 import ArrayConfig
from oarlock.topology.builder.node import Layer, finish, layers, start
from oarlock.topology.kinds.base import LayerKind

T = TypeVar("T")


def with_settings(conf: LayerConfig, **settings: Any) -> LayerConfig:
    """Record a builder's arguments, which the kind then checks. None leaves one out."""
    for field, value in settings.items():
        try:
            conf.array_conf.MergeFrom(ArrayConfig(**{field: value}))
        except (TypeError, ValueError):
            raise ArgumentError(
                f"A {conf.type} layer cannot have {describe(value)} as its {field}."
            ) from None
    return conf


def array_layer(
    type: str, name: str | None, input: Layer | Sequence[Layer], /, **settings: Any
) -> Layer:
    """A layer with no weights and no activation."""
    inputs = layers(input)
    return finish(with_settings(start(type, name, inputs), **settings), inputs, type)


class ArrayKind(LayerKind):
    """A layer whose settings are in `array_conf`."""

    applies_activation = False

    @property
    def settings(self) -> ArrayConfig:
        return self.conf.array_conf

    def output_rows(self, given: Sequence[int]) -> int:
        """How many rows it makes of inputs that have so many."""
        return given[0]

    def checked_axis(self, least: int = 1) -> int:
        """The `axis` setting as an axis of the first input's batch, counted from the front."""
        count, axis = len(self.inputs[0].shape) + 1, self.settings.axis
        if not (-count <= axis < count and axis % count >= least):
            raise self.error(
                f"has axis {axis}, but needs one from {least} to {count - 1}: the rows of its "
                f"{self.input_name(0)} are axis 0, and each has shape {self.inputs[0].shape}."
            )
        if axis % count == 0:
            self.refuse_sequences()
        return axis % count

    def chosen(self, table: Mapping[str, T]) -> T:
        """The entry that the `function` setting names."""
        if (name := self.settings.function) not in table:
            raise self.error(f"has no function {name!r}. {choices(name, table)}")
        return table[name]

    def positive(self, **counts: int) -> None:
        """Refuse any of these settings that is below 1."""
        for name, count in counts.items():
            if count < 1:
                raise self.error(f"needs a {name} of at least 1, but has {count}.")

    def labels_input(self, index: int, size: int) -> None:
        """Need `size` labels a row, as integers or as real numbers."""
        if self.inputs[index].sparse or self.inputs[index].size != size:
            raise self.error(
                f"needs {size} label(s) a row, but its {self.input_name(index)} has shape "
                f"{self.inputs[index].shape}."
            )

    def refuse_sequences(self) -> None:
        """For a layer that mixes rows, among which a sequence has padding."""
        if self.inputs[0].steps:
            raise self.error(
                f"works across rows, so its {self.input_name(0)} cannot be a sequence. Use "
                "layer.pooling or last_seq on it."
            )


def as_ids(labels: jax.Array) -> jax.Array:
    """Labels truncated to integers. A NaN becomes an id that is out of every range."""
    return jnp.where(jnp.isnan(labels), -(2**31), labels.astype(jnp.int32))
