"""What the projections and operators of a mixed layer share, while built and while run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import jax

from oarlock.base.checks import whole_number
from oarlock.base.errors import ConfigError
from oarlock.proto.model_config_pb2 import OperatorConfig, ProjectionConfig
from oarlock.proto.shapes import Shape
from oarlock.topology.attr import Param
from oarlock.topology.builder.node import Layer
from oarlock.topology.compiler.values import Value
from oarlock.topology.kinds.base import LayerKind, Weight


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """A projection or an operator, to pass to `layer.mixed`. An output size of 0 is left open."""

    _conf: ProjectionConfig | OperatorConfig
    _inputs: Sequence[Layer]
    _attr: Param | None = None

    def __repr__(self) -> str:
        what = "operator" if isinstance(self._conf, OperatorConfig) else "projection"
        return f"<{self._conf.type} {what}>"


def projection_term(
    type: str, input: Layer, size: int | None, attr: Param | None = None, **fields: Any
) -> Term:
    """What a projection's builder returns."""
    conf = ProjectionConfig(type=type, name=type, **fields)
    conf.input_size = input._kind.output.classes or input.size
    conf.output_size = 0 if size is None else whole_number("size", size, 0, 2**31 - 1)
    return Term(conf, [input], attr)


class Projection(ABC):
    """A function of one input of `layer`, with at most one weight.

    Attributes:
        shape: The shape of one row of the result.
    """

    rowwise: ClassVar[bool] = True

    def __init__(self, layer: LayerKind, index: int) -> None:
        self.layer, self.index, self.slot = layer, index, f"w{index}"
        self.conf = layer.conf.inputs[index].proj_conf
        self.shape = self.setup()

    @abstractmethod
    def setup(self) -> Shape:
        """Check the input, declare the weight, and return the shape of the result."""

    @abstractmethod
    def apply(self, x: Value, w: Any) -> jax.Array:
        """The result. `w` is None where no weight was declared."""

    def error(self, complaint: str) -> ConfigError:
        """An error that names the layer and this projection."""
        return self.layer.error(f"has {self.title}, which {complaint}")

    @property
    def title(self) -> str:
        """As an error message calls it."""
        return f"the {self.conf.type} projection of its {self.layer.input_name(self.index)}"

    def width(self, *, sparse: bool = False) -> int:
        """The size of the input, which must hold real numbers."""
        size = self.layer.real_input(self.index, sparse=sparse).size
        if size != self.conf.input_size:
            raise self.error(f"has input_size {self.conf.input_size}, but is given {size} values.")
        return size

    def stated_size(self) -> int:
        """The size of the result, where the input does not settle it."""
        if self.conf.output_size < 1:
            raise self.error("needs a size. Give one to the projection, or to a mixed layer.")
        return self.conf.output_size

    def declare(self, weight: Weight, *, by_rows: bool = False) -> None:
        """Ask for the weight. With `by_rows`, the input picks all the rows that are read."""
        self.layer.weights[self.slot] = weight
        if by_rows:
            self.layer.lookups[self.slot] = self.index


class Operator(ABC):
    """A function of two inputs of `layer`, with no weight.

    Attributes:
        shape: The shape of one row of the result.
    """

    def __init__(self, layer: LayerKind, conf: OperatorConfig) -> None:
        self.layer, self.conf = layer, conf
        self.indices = tuple(conf.input_indices)
        if len(self.indices) != 2 or not all(0 <= at < len(layer.inputs) for at in self.indices):
            raise self.error(
                f"must pick two of the {len(layer.inputs)} input(s), but picks {self.indices}."
            )
        self.shape = self.setup(*self.indices)

    @abstractmethod
    def setup(self, first: int, second: int) -> Shape:
        """Check the inputs of these numbers, and return the shape of the result."""

    @abstractmethod
    def apply(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """The result, from two [rows, size] matrices."""

    def error(self, complaint: str) -> ConfigError:
        """An error that names the layer and this operator."""
        return self.layer.error(f"has {self.title}, which {complaint}")

    @property
    def title(self) -> str:
        """As an error message calls it."""
        return f"a {self.conf.type} operator"


PROJECTIONS: dict[str, type[Projection]] = {}
OPERATORS: dict[str, type[Operator]] = {}

T = TypeVar("T", bound=type[Projection] | type[Operator])


def term_kind(*types: str) -> Callable[[T], T]:
    """Register a projection or an operator under the types that it runs."""

    def register(kind: T) -> T:
        registry: dict[str, Any] = PROJECTIONS if issubclass(kind, Projection) else OPERATORS
        registry.update(dict.fromkeys(types, kind))
        return kind

    return register
