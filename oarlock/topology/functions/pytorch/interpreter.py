"""Computing a graph of ATen operators with JAX."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from oarlock.base.errors import ConfigError, OarlockError
from oarlock.topology.functions.aten import registry
from oarlock.topology.functions.pytorch import gradients, overflow
from oarlock.topology.functions.pytorch.skeleton import module_name
from oarlock.topology.functions.pytorch.tensors import jax_dtype, numpy_dtype

aten, higher_order = torch.ops.aten, torch.ops.higher_order


def _on_numbers(plain: Callable[..., Any], traced: Callable[..., Any]) -> Callable[..., Any]:
    """Sizes are Python's numbers, but `item()` gives a traced one."""

    def function(*numbers: Any) -> Any:
        return (plain if all(isinstance(n, int | float) for n in numbers) else traced)(*numbers)

    return function


def _extreme(of_sizes: Callable[..., Any], traced: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *both: (traced if any(isinstance(n, jax.Array) for n in both) else of_sizes)(
        *both
    )


def _to_int(rounded: Callable[..., Any]) -> Callable[..., Any]:
    return lambda number: rounded(jnp.asarray(number)).astype(int)


@jax.custom_jvp
def _pass_gradient(value: jax.Array, receiver: jax.Array) -> jax.Array:
    return value


_pass_gradient.defjvp(lambda primals, tangents: (primals[0], tangents[1]))

_BUILT_IN: dict[Any, Callable[..., Any]] = {
    aten.sym_size.int: lambda array, axis: array.shape[axis],
    aten.sym_numel.default: lambda array: math.prod(array.shape),
    aten._local_scalar_dense.default: lambda array: jax.lax.stop_gradient(array.reshape(())),
    aten._assert_tensor_metadata.default: lambda *_, **__: None,
    aten.sym_constrain_range.default: lambda *_, **__: None,
    aten.sym_constrain_range_for_size.default: lambda *_, **__: None,
    torch.sym_float: _on_numbers(float, lambda number: jnp.asarray(number).astype(float)),
    torch.sym_int: _on_numbers(int, _to_int(jnp.trunc)),
    torch.sym_not: _on_numbers(operator.not_, jnp.logical_not),
    torch.sym_ite: _on_numbers(lambda which, yes, no: yes if which else no, jnp.where),
    torch.sym_max: _extreme(_on_numbers(max, jax.core.max_dim), jnp.maximum),
    torch.sym_min: _extreme(_on_numbers(min, jax.core.min_dim), jnp.minimum),
    torch.sym_sum: lambda *terms: sum(jax.tree.leaves(terms)),
    torch._sym_sqrt: _on_numbers(math.sqrt, jnp.sqrt),
    math.trunc: _on_numbers(math.trunc, _to_int(jnp.trunc)),
    math.floor: _on_numbers(math.floor, _to_int(jnp.floor)),
    math.ceil: _on_numbers(math.ceil, _to_int(jnp.ceil)),
    math.pow: operator.pow,
    round: _on_numbers(round, _to_int(jnp.round)),
    gradients.STOP_GRADIENT: jax.lax.stop_gradient,
    gradients.PASS_GRADIENT: _pass_gradient,
    gradients.COTANGENT: jnp.zeros_like,
}
_ASSERTIONS = (aten._assert_scalar.default, aten._assert_async.msg, aten._assert_async.default)
_CONTROL = (higher_order.cond, gradients.WITH_GRADIENT, *_ASSERTIONS)


def check_operators(graph: Any) -> None:
    """Refuse a graph that needs what JAX cannot compute, and name all of that."""
    problems: dict[str, str] = {}
    for node in (node for each in graph.modules() for node in each.graph.nodes):
        if node.op != "call_function":
            continue
        name, value = str(node.target), node.meta.get("val")
        if name in registry.REFUSED and not _function(node.target):
            problem = f"{name}, but {registry.REFUSED[name]}."
        elif not (node.target in _CONTROL or _function(node.target)):
            problem = (
                f"{name}, which has no JAX function. Write one, and register it with "
                f"topology.torch_operator({name!r})."
            )
        elif torch.is_tensor(value) and free_unbacked_symbols(value.shape) and not problems:
            problem = (
                f"{name} for a result whose shape depends on a tensor's values, which a compiled "
                "step cannot have. Keep the shape, and mask with torch.where."
            )
        else:
            continue
        problems.setdefault(name, f"{_subject(node)} uses {problem}")
    if problems:
        raise ConfigError(" ".join(problems.values()))


class Interpreter:
    """One run of a graph."""

    def __init__(self, graph: Any, key: jax.Array) -> None:
        self._assertions: list[jax.Array] = []
        self._integers = overflow.Integers()
        self._graph, self._key = graph, key
        drawing = (node for node in graph.graph.nodes if _draws(node))
        self._drawing = {node: at for at, node in enumerate(drawing)}
        self._values: dict[Any, Any] = {}

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The graph's outputs. They are NaN if an assertion fails or an integer overflows."""
        graph = self._graph.graph
        self._values.update(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        self._compute(node for node in graph.nodes if node.op in ("call_function", "get_attr"))
        outputs = list(self._given(graph.output_node().args[0]))
        if not self._assertions:
            return outputs
        holds = jnp.stack(self._assertions).all()
        return [jnp.where(holds, each, jnp.nan) if _is_float(each) else each for each in outputs]

    def _compute(self, nodes: Iterable[Any]) -> None:
        for node in nodes:
            if node.op == "get_attr":
                self._values[node] = getattr(self._graph, node.target)
            elif not _only_checks_sizes(node):
                try:
                    with jax.named_scope(_path(node) or "module"):
                        self._values[node] = _as_recorded(self._call(node), node.meta.get("val"))
                except OarlockError as error:
                    raise ConfigError(f"{_subject(node)} uses {node.target}. {error}") from error
                except Exception as error:
                    error.add_note(f"{_subject(node)} was computing {node.target} with JAX.")
                    raise

    def _call(self, node: Any) -> Any:
        args, kwargs = self._given(node.args), dict(self._given(node.kwargs))
        if node.target in _ASSERTIONS:
            return self._assertions.append(jnp.all(args[0]))
        if node.target is gradients.WITH_GRADIENT:
            return self._with_gradient(node)
        if node.target is higher_order.cond:
            which, yes, no, operands = args
            key = self._key_of(node)
            branches = [partial(Interpreter(each, key).run, operands) for each in (yes, no)]
            return jax.lax.cond(jnp.reshape(which, ()), *branches)
        if str(node.target) in registry.RANDOM:
            kwargs["key"] = self._key_of(node)
        if str(node.target).startswith("aten.as_strided"):
            stored = node.args[0].meta["val"]
            kwargs["strides"] = (
                [*map(self._size, stored.stride())],
                self._size(stored.storage_offset()),
            )
        function = _function(node.target)
        assert function is not None
        result = function(*args, **kwargs)
        self._assertions += self._integers.fit(node, function, args, kwargs, result)
        return result

    def _size(self, size: Any) -> Any:
        """The value of one of torch's symbolic sizes."""
        if not isinstance(size, torch.SymInt):
            return size
        known = {
            recorded.node.expr: actual
            for node in self._graph.graph.find_nodes(op="placeholder")
            for recorded, actual in zip(
                node.meta["val"].shape, self._values[node].shape, strict=True
            )
            if isinstance(recorded, torch.SymInt)
        }
        return sympy_interp(PythonReferenceAnalysis, known, size.node.expr)

    def _key_of(self, node: Any) -> jax.Array:
        """By its place among the random operators, which is the same for any shape's graph."""
        return jax.random.fold_in(self._key, self._drawing[node])

    def _given(self, argument: Any) -> Any:
        if isinstance(argument, torch.fx.Node):
            return self._values[argument]
        if isinstance(argument, list | tuple):
            return [self._given(each) for each in argument]
        if isinstance(argument, dict):
            return {name: self._given(each) for name, each in argument.items()}
        return numpy_dtype(argument) if isinstance(argument, torch.dtype) else argument

    def _with_gradient(self, node: Any) -> Any:
        """The results of a `torch.autograd.Function`, whose `backward` is part of the graph."""
        results, cotangents, inputs, outputs = node.args
        backward = dict.fromkeys(cotangents)
        for each in self._values:
            if backward.keys() & each.all_input_nodes:
                backward[each] = None
        steps = list(backward)[len(cotangents) :]
        read = [*outputs, *(source for each in steps for source in each.all_input_nodes)]
        saved = [n for n in read if n not in backward and isinstance(self._values[n], jax.Array)]

        def pull_back(residuals: Any, given: Any) -> Any:
            again = Interpreter(self._graph, residuals[0])
            again._values = self._values | dict(
                zip([*saved, *cotangents], [*residuals[1], *given], strict=True)
            )
            again._compute(steps)
            pairs = zip(again._given(outputs), inputs, strict=True)
            return None, [_as_recorded(each, like.meta["val"]) for each, like in pairs], None

        function = jax.custom_vjp(lambda results, inputs, residuals: results)
        function.defvjp(lambda results, _, residuals: (results, residuals), pull_back)
        return function(self._given(results), self._given(inputs), (self._key, self._given(saved)))


def _function(target: Any) -> Callable[..., Any] | None:
    if getattr(target, "__module__", None) == "_operator":
        return target  # type: ignore[no-any-return]
    return _BUILT_IN.get(target) or registry.OPERATORS.get(str(target))


def _draws(node: Any) -> bool:
    return str(node.target) in registry.RANDOM or node.target is higher_order.cond


def _only_checks_sizes(node: Any) -> bool:
    """The guards have decided such a check, which JAX's symbolic dimensions may not be able to."""
    value = node.args[0] if node.target is aten._assert_scalar.default else node
    value = value.meta.get("val") if isinstance(value, torch.fx.Node) else value
    return (
        isinstance(value, bool | torch.SymBool)
        and not free_unbacked_symbols(value)
        and all(map(_only_checks_sizes, node.users))
    )


def _as_recorded(result: Any, recorded: Any) -> Any:
    """Torch and JAX promote differently, so each result gets the dtype that torch gave it."""
    if isinstance(recorded, list | tuple) and isinstance(result, list | tuple):
        return [_as_recorded(*pair) for pair in zip(result, recorded, strict=False)]
    if result is None or not torch.is_tensor(recorded):
        return result
    return jnp.asarray(result, jax_dtype(recorded.dtype))


def _is_float(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.inexact)


def _owner(node: Any) -> tuple[str, str]:
    """The path and the class of the module whose code made a node."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    path, kind = stack[-1] if stack[1:] else ("", "")
    return path.removeprefix("module").removeprefix("."), str(kind).rpartition(".")[2]


def _path(node: Any) -> str:
    return _owner(node)[0]


def _subject(node: Any) -> str:
    path, kind = _owner(node)
    return module_name(path) + (f" ({kind})" if kind else "")
