"""Rematerialisation: computing a block's activations again in the backward pass.

Blocks are found in the traced forward pass, by where it reads their parameters. So built layers,
functions and the modules of any library are all treated alike.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from oarlock.backend.device import is_cpu
from oarlock.backend.rewrite import opened
from oarlock.topology.compiler.freezing import matching
from oarlock.topology.compiler.graph import Graph

Blocks = tuple[tuple[str, str], ...]
"""Pairs of a parameter's name and the name of its block."""

_Reads = frozenset[str] | None
"""The blocks of the weights that a value is made of, with "" for no block. None is for data."""


def blocks_of(graph: Graph, patterns: Sequence[str]) -> Blocks:
    """A pattern makes one block for each number that it leaves open, as in "layers.*"."""
    blocks: dict[str, str] = {}
    for pattern in patterns:
        fixed = len(re.split(r"[*?[]", pattern)[0].rstrip("._"))
        for name in matching(graph, "remat", [pattern]):
            number = re.search(r"\d+", name.rpartition(".")[0][max(fixed - 1, 0) :])
            blocks.setdefault(name, f"{pattern} {number[0] if number else ''}")
    return tuple(sorted(blocks.items()))


def rematerialised(
    blocks: Blocks, function: Callable[[Any], Any], params: Any, others: Mapping[str, Any]
) -> Any:
    """`function(params)`, of which differentiation keeps only what passes between the blocks.

    Args:
        params: Arrays by parameter name.
        others: Further weights, which `function` closes over.
    """
    if not blocks:
        return function(params)
    traced, shapes = jax.make_jaxpr(partial(function), return_shape=True)(params)
    block, names = dict(blocks), {id(each): name for name, each in others.items()}
    given = [*(names.get(id(each)) for each in traced.consts), *sorted(params)]
    reads = [None if name is None else frozenset([block.get(name, "")]) for name in given]
    results = _run(opened(traced), [*traced.consts, *jax.tree.leaves(params)], reads)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run(jaxpr: Any, arguments: Sequence[Any], reads: Sequence[_Reads]) -> list[Any]:
    """`arguments` start with the constants. A block lasts until data meets a weight of another."""
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(variables, arguments, strict=True))
    made_of = dict(zip(variables, reads, strict=True))
    stretches, block, last_use = [], "", dict[Any, int]()
    for at, equation in enumerate(jaxpr.eqns):
        inputs = [made_of[each] for each in _variables(equation.invars)]
        weights = frozenset[str]().union(*filter(None, inputs))
        made_of |= dict.fromkeys(equation.outvars, None if None in inputs else weights)
        last_use |= dict.fromkeys(_variables(equation.invars), at)
        if None in inputs and weights:
            block = block if block in weights and block else max(weights)
        # A loop over stacked layers or over time is rematerialised turn by turn, and a call that
        # holds several blocks is looked into.
        name, meets = equation.primitive.name, None in inputs and any(weights)
        if meets and (name == "scan" or (name == "jit" and len(weights) > 1)):
            stretches.append((at, name))
        else:
            stretches.append((at, "" if equation.effects else f" {block}".rstrip()))
    last_use |= dict.fromkeys(_variables(jaxpr.outvars), len(jaxpr.eqns))

    def value(each: Any) -> Any:
        return each.val if hasattr(each, "val") else values[each]

    for kind, stretch in groupby(stretches, lambda each: each[1]):
        places = [at for at, _ in stretch]
        equations = [jaxpr.eqns[at] for at in places]
        if kind == "jit":
            for equation in equations:
                inner = equation.params["jaxpr"]
                inner_reads = [None if hasattr(v, "val") else made_of[v] for v in equation.invars]
                results = _run(
                    opened(inner),
                    [*inner.consts, *map(value, equation.invars)],
                    [None] * len(inner.consts) + inner_reads,
                )
                values |= zip(equation.outvars, results, strict=True)
            continue
        made = dict.fromkeys(each for equation in equations for each in equation.outvars)
        read = dict.fromkeys(v for each in equations for v in _variables(each.invars))
        needed = [each for each in read if each not in made]
        wanted = [each for each in made if last_use.get(each, -1) > places[-1]]
        equations = list(map(_turn_by_turn, equations)) if kind == "scan" else equations
        part = _function(jaxpr, needed, equations, wanted)
        if kind.startswith(" "):
            part = _checkpoint(part, [made_of[each] is None for each in needed])
        values |= zip(wanted, part(*map(value, needed)), strict=True)
    return list(map(value, jaxpr.outvars))


def _checkpoint(function: Callable[..., list[Any]], is_data: Sequence[bool]) -> Any:
    """XLA's CPU compiler drops the barriers of `jax.checkpoint`, and merges the two computations.

    So there the second one is made to depend on the block's cotangent.
    """
    if not is_cpu():
        return jax.checkpoint(function)

    def forward(*given: Any) -> Any:
        values = [each.value for each in given]
        return function(*values), (
            values,
            {at: None for at, it in enumerate(given) if it.perturbed},
        )

    def backward(kept: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        values, perturbed = kept
        live = {at: it for at, it in enumerate(cotangents) if not isinstance(it, SymbolicZero)}
        live = {at: it for at, it in live.items() if it.dtype != jax.dtypes.float0 and it.size}
        if not live:
            return (None,) * len(values)
        first = abs(max(live.values(), key=lambda each: each.size).ravel()[0])
        never = first * first == -1
        values = [
            jnp.where(never, jnp.zeros_like(each), each) if ties else each
            for each, ties in zip(values, is_data, strict=True)
        ]

        def again(changing: dict[int, Any]) -> dict[int, Any]:
            results = function(*(changing.get(at, each) for at, each in enumerate(values)))
            return {at: results[at] for at in live}

        (found,) = jax.vjp(again, {at: values[at] for at in perturbed})[1](live)
        return tuple(map(found.get, range(len(values))))

    block = jax.custom_vjp(lambda *given: function(*given))
    block.defvjp(forward, backward, symbolic_zeros=True)
    return block


def _turn_by_turn(scan: Any) -> Any:
    if scan.effects:
        return scan
    body = scan.params["jaxpr"]
    turn = jax.checkpoint(_core().jaxpr_as_fun(body), prevent_cse=False)
    return scan.replace(params={**scan.params, "jaxpr": jax.make_jaxpr(turn)(*body.in_avals)})


def _function(whole: Any, inputs: list[Any], equations: list[Any], outputs: list[Any]) -> Any:
    part = whole.replace(
        constvars=[],
        invars=inputs,
        eqns=equations,
        outvars=outputs,
        effects=set().union(*(each.effects for each in equations)),
        debug_info=whole.debug_info.with_unknown_names(),
    )
    return _core().jaxpr_as_fun(_core().ClosedJaxpr(part, ()))


def _variables(atoms: Sequence[Any]) -> list[Any]:
    """Without the literals."""
    return [each for each in atoms if not hasattr(each, "val")]


@cache
def _core() -> Any:
    return import_module("jax.extend.core")
