"""Layers that give ids: the best classes, and whether an id is the end token."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from oarlock.base.checks import whole_number
from oarlock.topology.builder.node import Layer, finish, one_layer, start
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.inputs.ragged import poisoned
from oarlock.topology.kinds.base import LayerKind, Run, layer_kind

__all__ = ["eos", "max_id"]


def max_id(input: Layer, name: str | None = None, *, beam_size: int = 1) -> Layer:
    """The number of each row's largest value, or of its `beam_size` largest, best first."""
    inputs = [one_layer(input)]
    conf = start("maxid", name, inputs)
    conf.size = input.size
    if whole_number("beam_size", beam_size, most=input.size) > 1:
        conf.beam_size = int(beam_size)
    return finish(conf, inputs, "maxid_layer")


@layer_kind("maxid")
class MaxId(LayerKind):
    """The first of equal values wins. A row with a NaN gives ids that are out of range."""

    applies_activation = False

    def setup(self) -> Spec:
        self.expect_inputs(1)
        classes, count = self.real_input(0).size, self.conf.beam_size or 1
        if count > classes:
            raise self.error(f"has beam_size {count}, but its input has only {classes} values.")
        return Spec((count,) if count > 1 else (), classes=classes)

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        rows = jax.lax.stop_gradient(inputs[0].rows)
        many = bool(self.output.shape)
        ids = jax.lax.top_k(rows, self.output.size)[1] if many else jnp.argmax(rows, axis=1)
        return poisoned(ids.astype(jnp.int32), ~jnp.isnan(rows).any(axis=1))


def eos(input: Layer, eos_id: int, name: str | None = None) -> Layer:
    """The id 1 where the id of `input` is `eos_id`, and else 0."""
    inputs = [one_layer(input)]
    conf = start("eos_id", name, inputs)
    conf.size, conf.eos_id = 2, whole_number("eos_id", eos_id, 0, 2**31 - 1)
    return finish(conf, inputs, "eos_layer")


@layer_kind("eos_id")
class EndOfSequence(LayerKind):
    """An id that is out of range stays so."""

    applies_activation = False

    def setup(self) -> Spec:
        self.expect_inputs(1)
        self.classes = self.id_input(0)
        if self.conf.eos_id >= self.classes:
            raise self.error(
                f"has eos_id {self.conf.eos_id}, but its input has only {self.classes} classes."
            )
        return Spec((), classes=2)

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        ids = inputs[0].data.reshape(-1)
        ends = (ids == self.conf.eos_id).astype(jnp.int32)
        return poisoned(ends, (ids >= -1) & (ids < self.classes))
