"""An ONNX graph while it is put together, as plain Python values."""

import ast
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike, NDArray

Dim = Any
"""The length of an axis: an int, or one of JAX's symbolic dimensions."""

Dims = Sequence[Dim]
DType = np.dtype[Any]

BOOL, INT32, INT64, FLOAT32 = map(np.dtype, ("bool", "int32", "int64", "float32"))
_TESTS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}
_RESULTS = dict.fromkeys(_TESTS, BOOL) | dict.fromkeys(("ArgMax", "ArgMin", "Shape"), INT64)
_SMALL = 16


class Refusal(Exception):
    """An operation has no translation. Any message says in which form, as in "on integers"."""


@dataclass(eq=False)
class Tensor:
    """A value of the graph.

    Attributes:
        shape: None where no rule has needed it.
        node: What computes it. An input and a constant have none.
        value: A constant's numbers.
        is_fixed: It depends on constants alone, so a runtime computes it once.
        depth: How many bodies of loops and branches it is inside.
        stands_for: The one operation that its nodes spell out, where they add to it or replace it.
    """

    name: str
    dtype: DType
    shape: Any = None
    node: "Node | None" = None
    value: NDArray[Any] | None = None
    is_fixed: bool = False
    depth: int = 0
    stands_for: "Node | None" = None


@dataclass(eq=False)
class Node:
    """One ONNX operation. An input that is None is left out."""

    type: str
    inputs: Sequence[Tensor | None]
    attributes: dict[str, Any]
    outputs: list[Tensor] = field(default_factory=list)


@dataclass(eq=False)
class Body:
    """The whole graph, or that of a loop or a branch."""

    inputs: list[Tensor] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    known: dict[Hashable, list[Tensor]] = field(default_factory=dict)
    is_branch: bool = False


def held_as(dtype: Any) -> DType:
    """The type that a graph computes such values in. Runtimes lack kernels for the narrow ones."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype("float64") if dtype.itemsize > 4 else FLOAT32
    if dtype in (BOOL, INT32, INT64):
        return np.dtype(str(dtype))
    if jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < 8:
        return INT32 if dtype.itemsize < 4 else INT64
    raise Refusal(f"on values of type {dtype}")


def is_static(*dims: Dim) -> bool:
    """Whether all are plain numbers."""
    return all(isinstance(each, int | np.integer) for each in dims)


class Builder:
    """Adds nodes, each once, and outside the loops whose values it does not read.

    Attributes:
        main: The whole graph.
        scope: What the names of new values start with.
        symbols: The value of each symbolic dimension, as an int64 vector of one.
    """

    def __init__(self, reserved: Iterable[str]) -> None:
        self.main = Body()
        self.scope = ""
        self.symbols: dict[str, Tensor] = {}
        self._bodies = [self.main]
        self._taken = set(reserved)
        self._counts: Counter[str] = Counter()
        self._constants: dict[Hashable, Tensor] = {}

    def fresh(self, wanted: str) -> str:
        """`wanted`, with a number if it is taken."""
        name = wanted
        while name in self._taken:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name

    def constant(self, value: Any, dtype: DTypeLike | None = None, name: str = "") -> Tensor:
        """An initializer. Small ones with no name are shared."""
        array = np.asarray(value, dtype)
        key = (
            object() if name or array.size > _SMALL else (array.dtype, array.shape, array.tobytes())
        )
        if key not in self._constants:
            name = self.fresh(name or "constant")
            self._constants[key] = Tensor(name, array.dtype, array.shape, None, array, True)
        return self._constants[key]

    def op(self, type: str, *inputs: Any, shape: Dims | None = None, **attributes: Any) -> Tensor:
        """Add a node with one output, which has the type of its first operand.

        Among the inputs, a number becomes a constant of that type, and a list an int64 vector.
        """
        operands = inputs[1:] if type == "Where" else inputs
        like = next((each.dtype for each in operands if isinstance(each, Tensor)), INT64)
        dtype = attributes.get("to", _RESULTS.get(type, like))
        (made,) = self.node(type, [self._input(each, like) for each in inputs], [dtype], attributes)
        if shape is not None:
            made.shape = tuple(shape)
        return made

    def _input(self, given: Any, like: DType) -> Tensor | None:
        if given is None or isinstance(given, Tensor):
            return given
        if isinstance(given, list | tuple):
            return self.vector(given)
        if is_static(given) or isinstance(given, float | np.floating):
            return self.constant(given, like)
        return self.cast(self.scalar(given), like)

    def node(
        self,
        type: str,
        inputs: Sequence[Tensor | None],
        dtypes: Sequence[DType],
        attributes: dict[str, Any],
        *,
        here: bool = False,
    ) -> list[Tensor]:
        """Add a node with outputs of these types. With `here` it is new, and in this body."""
        given = [each for each in inputs if each]
        is_fixed = not here and all(each.is_fixed for each in given)
        # What only one branch needs must not run for both.
        floor = max(at for at, body in enumerate(self._bodies) if body.is_branch or not at)
        depth = max([0 if is_fixed else floor, *(each.depth for each in given)])
        depth = len(self._bodies) - 1 if here else depth
        body, key = self._bodies[depth], object() if here else (type, *inputs, repr(attributes))
        if key not in body.known:
            node = Node(type, inputs, attributes)
            name = f"{self.scope}/{type}".lstrip("/")
            node.outputs = [
                Tensor(self.fresh(name), each, None, node, None, is_fixed, depth) for each in dtypes
            ]
            body.nodes.append(node)
            body.known[key] = node.outputs
        return list(body.known[key])

    def body(
        self,
        inputs: Sequence[tuple[DType, Dims]],
        make: Callable[..., Sequence[Tensor]],
        *,
        is_branch: bool = False,
    ) -> Body:
        """The graph of a loop or a branch, whose outputs `make` gives from its inputs."""
        body, depth = Body(is_branch=is_branch), len(self._bodies)
        name = f"{self.scope}/carried"
        body.inputs = [Tensor(self.fresh(name), t, tuple(s), depth=depth) for t, s in inputs]
        self._bodies.append(body)
        try:
            body.outputs = [self.copy(each) for each in make(*body.inputs)]
        finally:
            self._bodies.pop()
        return body

    def copy(self, x: Tensor) -> Tensor:
        """The same value under a new name, as the output of a graph needs."""
        (made,) = self.node("Identity", [x], [x.dtype], {}, here=True)
        made.shape = x.shape
        return made

    def scalar(self, dim: Dim) -> Tensor:
        """A length as an int64."""
        if is_static(dim):
            return self.constant(dim, INT64)
        return self.op("Squeeze", self.vector([dim]), [0], shape=())

    def vector(self, dims: Dims) -> Tensor:
        """Lengths, or vectors of one, as an int64 vector."""
        if is_static(*dims):
            return self.constant(dims, INT64)
        # The text of a symbolic dimension is the one form of it that JAX makes public.
        parts = [
            each if isinstance(each, Tensor) else self._evaluated(_parsed(each)) for each in dims
        ]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def _evaluated(self, term: ast.expr) -> Tensor:
        match term:
            case ast.Constant(value):
                return self.constant([value], INT64)
            case ast.Name(name):
                return self.symbols[name]
            case ast.UnaryOp(ast.USub(), operand):
                return self.op("Neg", self._evaluated(operand))
            case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))):
                return reduce(lambda a, b: self.op("Mul", a, b), [self._evaluated(left)] * power)
            case ast.BinOp(left, operator, right):
                name = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul"}[type(operator)]
                return self.op(name, self._evaluated(left), self._evaluated(right))
            case ast.Call(ast.Name("floordiv"), arguments):
                a, b = map(self._evaluated, arguments)
                return self.op("Div", self.op("Sub", a, self.op("Mod", a, b)), b)
            case ast.Call(ast.Name("mod" | "max" | "min" as name), arguments):
                return self.op(name.title(), *map(self._evaluated, arguments))
        raise Refusal(f"with the length {ast.unparse(term)}")

    def cast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        """`x` in another type."""
        to = np.dtype(dtype)
        return x if x.dtype == to else self.op("Cast", x, to=to, shape=x.shape)

    def reshape(self, x: Tensor, shape: Dims) -> Tensor:
        """`x` in another shape."""
        shape = tuple(shape)
        if x.node and x.node.type == "Reshape" and x.shape != shape:
            x = x.node.inputs[0] or x
        if x.shape == shape:
            return x
        if 0 in shape or sum(not is_static(each) for each in shape) > 1:
            return self.op("Reshape", x, shape, allowzero=1, shape=shape)
        return self.op("Reshape", x, [e if is_static(e) else -1 for e in shape], shape=shape)

    def transpose(self, x: Tensor, order: Iterable[int]) -> Tensor:
        """`x` with its axes in this order."""
        axes = [int(each) for each in order]
        shape = [x.shape[each] for each in axes]
        if x.node and x.node.type == "Transpose":
            axes = [x.node.attributes["perm"][each] for each in axes]
            x = x.node.inputs[0] or x
        return x if axes == sorted(axes) else self.op("Transpose", x, perm=axes, shape=shape)

    def expand(self, x: Tensor, shape: Dims) -> Tensor:
        """`x`, broadcast."""
        # ONNX Runtime drops an Expand that only turns lengths of 1 into 0.
        x = self.constant(0, x.dtype) if 0 in shape else x
        return x if x.shape == tuple(shape) else self.op("Expand", x, tuple(shape), shape=shape)

    def iota(self, shape: Dims, axis: int) -> Tensor:
        """The int64 positions along one axis of `shape`, with 1 for the other lengths."""
        places = self.op("Range", 0, self.scalar(shape[axis]), 1, shape=[shape[axis]])
        return self.reshape(places, [n if at == axis else 1 for at, n in enumerate(shape)])

    def where(self, condition: Tensor, a: Any, b: Any) -> Tensor:
        """`a` where the condition holds, and `b` elsewhere. Runtimes cannot pick booleans."""
        if all(each.dtype != BOOL for each in (a, b) if isinstance(each, Tensor)):
            return self.op("Where", condition, a, b)
        otherwise = self.op("And", self.op("Not", condition), b)
        return self.op("Or", self.op("And", condition, a), otherwise)


def _parsed(dim: Dim) -> ast.expr:
    return ast.parse(str(dim).replace("^", "**"), mode="eval").body
