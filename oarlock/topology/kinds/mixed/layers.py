"""Layers made of projections and operators: mixed, concat2, and embedding, which is a mixed."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError, choices
from oarlock.proto import LayerConfig
from oarlock.proto.model_config_pb2 import OperatorConfig
from oarlock.proto.shapes import Shape
from oarlock.topology.attr import Extra, Param
from oarlock.topology.builder.node import Layer, finish, refuse_act_as_name, start
from oarlock.topology.compiler.lookups import sums_by_sequence
from oarlock.topology.compiler.values import Spec, Value, as_rows
from oarlock.topology.kinds.base import BIAS, LayerKind, Run, Weight, layer_kind
from oarlock.topology.kinds.mixed.projections import table_projection
from oarlock.topology.kinds.mixed.terms import OPERATORS, PROJECTIONS, Operator, Projection, Term

__all__ = ["embedding", "mixed"]


def mixed(
    size: int | None = None,
    input: Term | Sequence[Term] = (),
    name: str | None = None,
    act: str | None = None,
    *,
    bias_attr: Param | bool | None = False,
    shared_biases: bool = False,
    layer_attr: Extra | None = None,
) -> Layer:
    """The sum of projections and operators. The size defaults to theirs.

    It has a bias only if `bias_attr` is given: one for each value, or with `shared_biases` one for
    each channel of a convolution's result.
    """
    refuse_act_as_name(name, act)
    size = 0 if size is None else whole_number("size", size, 0, 2**31 - 1)
    terms = _terms(input)
    size = size or next((term._conf.output_size for term in terms if term._conf.output_size), 0)
    conf = _start("mixed", terms, name, act, layer_attr, size)
    if size:
        conf.size = size
    return _finish(conf, terms, "mixed", bias_attr, shared_biases)


def embedding(
    input: Layer,
    size: int,
    name: str | None = None,
    *,
    param_attr: Param | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """Each integer's row of a [classes, size] table."""
    terms = [table_projection(input, whole_number("size", size, most=2**31 - 1), param_attr)]
    return _finish(_start("mixed", terms, name, None, layer_attr), terms, "embedding")


def concat_of_projections(
    input: object,
    act: str | None,
    name: str | None,
    bias_attr: Param | bool | None,
    layer_attr: Extra | None,
) -> Layer:
    """What `layer.concat` makes of projections."""
    terms = _terms(input)
    return _finish(_start("concat2", terms, name, act, layer_attr), terms, "concat", bias_attr)


def _terms(given: object) -> list[Term]:
    terms: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not terms or not all(isinstance(each, Term) for each in terms):
        raise ArgumentError(
            f"input must be projections or operators, got {describe(given)}. Wrap a layer in one, "
            "such as layer.identity_projection or layer.full_matrix_projection."
        )
    return terms


def _start(
    type: str,
    terms: Sequence[Term],
    name: str | None,
    act: str | None,
    layer_attr: Extra | None,
    size: int = 0,
) -> LayerConfig:
    conf = start(type, name, [each for term in terms for each in term._inputs], act, layer_attr)
    at = 0
    for term in terms:
        if isinstance(term._conf, OperatorConfig):
            conf.operator_confs.append(term._conf)
            conf.operator_confs[-1].input_indices.extend([at, at + 1])
            conf.operator_confs[-1].input_sizes.extend(each.size for each in term._inputs)
        else:
            conf.inputs[at].proj_conf.CopyFrom(term._conf)
            conf.inputs[at].proj_conf.output_size = term._conf.output_size or size
        at += len(term._inputs)
    return conf


def _finish(
    conf: LayerConfig,
    terms: Sequence[Term],
    prefix: str,
    bias_attr: Param | bool | None = False,
    shared_biases: bool = False,
) -> Layer:
    if shared_biases:
        conf.shared_biases = True
    inputs, attrs = zip(
        *((each, term._attr) for term in terms for each in term._inputs), strict=True
    )
    by_slot = {f"w{at}": attr for at, attr in enumerate(attrs)}
    layer = finish(conf, inputs, prefix, by_slot, False if bias_attr is None else bias_attr)
    kind = layer._kind
    assert isinstance(kind, _OfTerms)
    for projection in kind.projections:
        projection.conf.output_size = math.prod(projection.shape)
    if BIAS in kind.weights:
        conf.bias_size = kind.weights[BIAS].shape[1]
    return layer


class _OfTerms(LayerKind):
    """Combines the results of its projections and operators, and adds a bias."""

    def setup(self) -> Spec:
        self.expect_inputs(1, math.inf)
        self.operators = [self._operator(conf) for conf in self.conf.operator_confs]
        picked = {at for operator in self.operators for at in operator.indices}
        self.projections = [
            self._projection(at)
            for at, entry in enumerate(self.conf.inputs)
            if entry.HasField("proj_conf") or at not in picked
        ]
        terms: list[Projection | Operator] = [*self.projections, *self.operators]
        for term in terms:
            if term.conf.output_size not in (0, size := math.prod(term.shape)):
                raise term.error(f"gives {size} values, but has size {term.conf.output_size}.")
        shape = self.combined_shape(terms)
        if self.conf.bias_parameter_name:
            self.weights[BIAS] = Weight((1, self._bias_size(shape)))
        if not all(projection.rowwise for projection in self.projections):
            # The inputs are paired row by row all the same, which has been arranged by now.
            self.rowwise = False  # type: ignore[misc]
        return Spec(shape, steps=self.inputs[0].steps)

    @abstractmethod
    def combined_shape(self, terms: Sequence[Projection | Operator]) -> Shape:
        """The shape of one row of the output."""

    @abstractmethod
    def combine(self, results: Sequence[jax.Array]) -> jax.Array:
        """The output before its bias. All are [rows, size] matrices."""

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        results = [
            *(each.apply(inputs[each.index], weights.get(each.slot)) for each in self.projections),
            *(each.apply(*(inputs[at].rows for at in each.indices)) for each in self.operators),
        ]
        y = self.combine([as_rows(each) for each in results])
        if BIAS in weights:
            y += jnp.repeat(weights[BIAS], self.output.size // weights[BIAS].size, axis=1)
        return Value(y.reshape(len(y), *self.output.shape), levels=inputs[0].levels)

    def _projection(self, index: int) -> Projection:
        type = self.conf.inputs[index].proj_conf.type
        if not type:
            raise self.error(f"has no projection and no operator for its {self.input_name(index)}.")
        if type not in PROJECTIONS:
            raise self.error(
                f"has a projection of type {type!r}, which oarlock cannot run. "
                f"{choices(type, sorted(PROJECTIONS))}"
            )
        return PROJECTIONS[type](self, index)

    def _operator(self, conf: OperatorConfig) -> Operator:
        if conf.type not in OPERATORS:
            raise self.error(
                f"has an operator of type {conf.type!r}, which oarlock cannot run. "
                f"{choices(conf.type, sorted(OPERATORS))}"
            )
        return OPERATORS[conf.type](self, conf)

    def _bias_size(self, shape: Shape) -> int:
        size, shared = math.prod(shape), self.conf.shared_biases
        count = self.conf.bias_size or (shape[0] if shared else size)
        if size % count if shared else count != size:
            raise self.error(
                f"has bias_size {count}, which must equal its size {size}, or with shared_biases "
                "divide it."
            )
        return count


@layer_kind("mixed")
class Mixed(_OfTerms):
    """The sum of its terms. That is an image if its convolutions agree on one."""

    def combined_shape(self, terms: Sequence[Projection | Operator]) -> Shape:
        size = self.conf.size or math.prod(terms[0].shape)
        for term in terms:
            if math.prod(term.shape) != size:
                raise term.error(
                    f"gives {math.prod(term.shape)} values, but the layer adds terms of {size}."
                )
        images = {term.shape for term in terms if len(term.shape) > 1}
        return images.pop() if len(images) == 1 else (size,)

    def combine(self, results: Sequence[jax.Array]) -> jax.Array:
        return sum(results[1:], results[0])

    @property
    def is_embedding(self) -> bool:
        """Whether its output is a table's rows, and nothing is done to them."""
        conf = self.conf
        return (
            [each.proj_conf.type for each in conf.inputs] == ["table"]
            and conf.active_type in ("", "linear")
            and not (conf.bias_parameter_name or conf.drop_rate or conf.error_clipping_threshold)
        )

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        value = super().forward(weights, inputs, run)
        return replace(value, sums=sums_by_sequence(weights["w0"])) if self.is_embedding else value


@layer_kind("concat2")
class ConcatOfProjections(_OfTerms):
    """Its projections side by side. Images of one height and width join their channels."""

    def combined_shape(self, terms: Sequence[Projection | Operator]) -> Shape:
        if self.operators:
            raise self.error("takes projections only. Put an operator in a layer.mixed first.")
        if len({term.shape[1:] for term in terms}) == 1:
            return (sum(term.shape[0] for term in terms), *terms[0].shape[1:])
        return (sum(math.prod(term.shape) for term in terms),)

    def combine(self, results: Sequence[jax.Array]) -> jax.Array:
        return jnp.concatenate(results, axis=1)
