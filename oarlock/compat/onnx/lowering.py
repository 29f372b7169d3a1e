"""A jaxpr as ONNX nodes, one primitive at a time.

A broadcast stays undone for as long as only elementwise operations read it, since ONNX broadcasts
their operands itself. So a tensor may have length 1, or no axes at all, where its jaxpr says more.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from oarlock.backend.rewrite import opened
from oarlock.compat.onnx.builder import FLOAT32, Builder, Dims, Refusal, Tensor, held_as
from oarlock.compat.onnx.fusion import fused

REFUSED = "Refused"
"""The type of a node that stands for what has no translation. It matters if an output reads it."""

PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


class Lowering(Builder):
    """A builder that also takes jaxprs.

    Attributes:
        results: The types and shapes that the primitive at hand gives.
        has_halves: Whether some result so far was in half precision.
    """

    results: Sequence[Any] = ()
    has_halves = False
    _source = ""

    def __init__(self, reserved: Iterable[str]) -> None:
        super().__init__(reserved)
        self._closed_over: dict[int, tuple[Any, Tensor]] = {}

    @property
    def shape(self) -> Dims:
        """That of the primitive's first result."""
        shape: Dims = self.results[0].shape
        return shape

    def stored(self, array: Any, name: str = "") -> Tensor:
        """An initializer, in the type that the graph computes in. Halves are stored as they are."""
        try:
            dtype = held_as(array.dtype)
        except Refusal as refusal:
            return self._refused(f"{name or 'a constant'} {refusal}", [array])[0]
        is_kept = name and array.dtype.name in ("float16", "bfloat16", "int8", "uint8")
        return self.cast(self.constant(array, None if is_kept else dtype, name), dtype)

    def call(self, function: Callable[..., Any], *arguments: Tensor) -> list[Tensor]:
        """The results of a JAX function."""
        shapes = [jax.ShapeDtypeStruct(e.shape, e.dtype) for e in arguments]  # type: ignore[no-untyped-call]
        return self.run(jax.make_jaxpr(function)(*shapes), arguments)

    def run(self, traced: Any, arguments: Sequence[Tensor], *, whole: bool = True) -> list[Tensor]:
        """The results of a jaxpr. Unless `whole`, their broadcasts may still be undone."""
        jaxpr, outer = opened(traced), (self.scope, self._source, self.results)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        consts = map(self._closure, getattr(traced, "consts", ()))
        values.update(zip(jaxpr.constvars, consts, strict=True))

        def read(each: Any) -> Tensor:
            aval = each.aval
            if isinstance(each, Literal):
                return self.stored(np.asarray(each.val, aval.dtype))
            return values[each]

        for equation in jaxpr.eqns:
            scopes = [outer[0], *str(equation.source_info.name_stack).split("/")]
            self.scope = "/".join(each for each in scopes if each and not each.endswith("()"))
            source = source_info_util.summarize(equation.source_info)
            self._source = outer[1] if source.startswith(PACKAGE) or not source else source
            results = self._lowered(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        self.scope, self._source, self.results = outer
        return [self.expand(read(e), e.aval.shape) if whole else read(e) for e in jaxpr.outvars]

    def _closure(self, array: Any) -> Tensor:
        if id(array) not in self._closed_over:
            self._closed_over[id(array)] = array, self.stored(array)
        return self._closed_over[id(array)][1]

    def _lowered(self, equation: Any, inputs: list[Tensor]) -> Sequence[Tensor]:
        name = equation.primitive.name
        operands = [each.aval for each in equation.invars]
        self.results = results = [each.aval for each in equation.outvars]
        try:
            if (rule := RULES.get(name)) is None:
                raise Refusal
            if not rule.is_call:
                for each in (*operands, *results):
                    held_as(each.dtype)
            if not rule.broadcasts:
                inputs = [self.expand(x, a.shape) for x, a in zip(inputs, operands, strict=True)]
            made = rule.translate(self, *inputs, **equation.params)
        except Refusal as refusal:
            # A call with no results, such as a print, leaves nothing.
            return self._refused(f"{name} {refusal}".strip(), results, inputs)
        if rule.is_call:
            return list(made)
        made = [made] if isinstance(made, Tensor) else made
        shapes = [_broadcast(inputs)] if rule.broadcasts else [each.shape for each in results]
        return [
            self._finished(y, aval.dtype, shape, wraps=rule.overflows)
            for y, aval, shape in zip(made, results, shapes, strict=True)
        ]

    def _finished(self, y: Tensor, dtype: Any, shape: Dims, *, wraps: bool) -> Tensor:
        self.has_halves |= dtype in (jnp.float16, jnp.bfloat16)
        y.shape = shape = tuple(shape) if y.shape is None else y.shape
        if wraps and jnp.issubdtype(dtype, jnp.integer) and dtype != held_as(dtype):
            low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max  # type: ignore[no-untyped-call]
            y = self.op("Sub", self.cast(y, np.int64), low)
            y = self.op("Add", self.op("Mod", y, high - low + 1), low, shape=shape)
        return fused(self, self.cast(y, held_as(dtype)))

    def _refused(
        self, what: str, results: Sequence[Any], inputs: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        notes = {"what": what, "scope": self.scope, "source": self._source}
        made = self.node(REFUSED, inputs, [FLOAT32] * len(results), notes, here=True)
        for tensor, result in zip(made, results, strict=True):
            tensor.shape = getattr(result, "shape", ())
        return made


def _broadcast(inputs: Sequence[Tensor]) -> Dims:
    axes = zip(*(each.shape for each in inputs if each.shape), strict=True)
    return [next((n for n in lengths if n != 1), 1) for lengths in axes]


@dataclass(frozen=True)
class Rule:
    """How a primitive is translated.

    Attributes:
        translate: Takes the Lowering, the operands and the primitive's settings.
        broadcasts: It takes operands whose broadcasts are undone.
        overflows: A result may leave the range of an integer type that is held in a wider one.
        is_call: It runs other jaxprs, which see to types and shapes themselves.
    """

    translate: Callable[..., Any]
    broadcasts: bool = False
    overflows: bool = False
    is_call: bool = False


RULES: dict[str, Rule] = {}

F = TypeVar("F", bound=Callable[..., Any])


def lowers(*primitives: str, **traits: bool) -> Callable[[F], F]:
    """Register the translation of these primitives. `traits` are those of a Rule."""

    def register(translate: F) -> F:
        RULES.update(dict.fromkeys(primitives, Rule(translate, **traits)))
        return translate

    return register
