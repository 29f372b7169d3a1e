"""A user's pytree as the named arrays that a pool holds, and back."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.base.shards import held_here, is_spread
from oarlock.proto.dtypes import is_inexact
from oarlock.proto.shapes import Shape

Naming = Callable[[str], str]
"""From a leaf's path, such as "layers.0.kernel", to its name."""

Initial = dict[str, NDArray[Any]]

_ARRAYS = (np.ndarray, np.generic, jax.Array)


@dataclass(frozen=True)
class _Leaf:
    """An array that the pool holds.

    Attributes:
        shape, dtype: For a random key, those of its data.
        generator: For a random key, its implementation.
    """

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    is_state: bool
    generator: Any = None

    @property
    def stored_shape(self) -> Shape:
        return self.shape or (1,)

    def takes(self, dtype: np.dtype[Any]) -> bool:
        """Whether casting from `dtype` does no more than round."""
        if dtype.kind == "c":
            return self.dtype.kind == "c"
        return is_inexact(self.dtype) or bool(np.can_cast(dtype, self.dtype))

    def restored(self, stored: Any) -> jax.Array:
        if jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype:
            raise ConfigError(
                f"Parameter {self.name!r} is {self.dtype}, as the model was made under JAX's x64, "
                'which is now off. Call jax.config.update("jax_enable_x64", True) first.'
            )
        array = jnp.asarray(stored)
        # The first release kept booleans and small integers of the state as float32.
        if not (self.takes(array.dtype) or (self.is_state and array.dtype == np.float32)):
            raise ConfigError(
                f"Parameter {self.name!r} is {array.dtype} in the weights given, but {self.dtype} "
                "in the model. Were they made for another topology?"
            )
        array = array.astype(self.dtype).reshape(self.shape)
        if self.generator is None:
            return array
        key: jax.Array = jax.random.wrap_key_data(array, impl=self.generator)
        return key


class Tree:
    """The structure of a pytree, with its leaves that are no numbers."""

    def __init__(self, structure: Any, leaves: list[Any]) -> None:
        self._structure = structure
        self._leaves = leaves
        self.shapes = {each.name: each.stored_shape for each in leaves if isinstance(each, _Leaf)}
        self.leaf_shapes = {each.name: each.shape for each in leaves if isinstance(each, _Leaf)}
        self.dtypes = {each.name: each.dtype for each in leaves if isinstance(each, _Leaf)}

    @property
    def keys(self) -> set[str]:
        """The names of the leaves that are random keys."""
        leaves = [each for each in self._leaves if isinstance(each, _Leaf)]
        return {each.name for each in leaves if each.generator is not None}

    def build(self, arrays: Mapping[str, Any]) -> Any:
        """The pytree, in the shapes and dtypes in which it was given."""
        return self._structure.unflatten(
            each.restored(arrays[each.name]) if isinstance(each, _Leaf) else each
            for each in self._leaves
        )

    def stored(self, tree: Any, owner: str) -> dict[str, jax.Array]:
        """The reverse of `build`, for the next state that the function `owner` has returned."""
        values, structure = jax.tree.flatten(tree)
        if structure != self._structure:
            raise ConfigError(
                f"{owner} must return its state in the structure in which it got it, "
                f"{self._structure}, but returned {structure}."
            )
        arrays = {}
        for leaf, value in zip(self._leaves, values, strict=True):
            if isinstance(leaf, _Leaf):
                array = jnp.asarray(jax.random.key_data(value) if _is_key(value) else value)
                fits = is_inexact(leaf.dtype) and leaf.takes(array.dtype)
                if array.shape != leaf.shape or not (fits or array.dtype == leaf.dtype):
                    raise ConfigError(
                        f"{owner} returned {leaf.name!r} as {array.dtype} of shape {array.shape}, "
                        f"but it began as {leaf.dtype} of shape {leaf.shape}. State must keep both."
                    )
                arrays[leaf.name] = array.astype(leaf.dtype).reshape(leaf.stored_shape)
        return arrays

    def arranged(self, arrays: Mapping[str, jax.Array | None]) -> Any:
        """The pytree of these arrays, with None for every other leaf."""
        return self._structure.unflatten(
            array.reshape(each.shape)
            if isinstance(each, _Leaf) and (array := arrays.get(each.name)) is not None
            else None
            for each in self._leaves
        )

    def named(self, tree: Any) -> dict[str, Any]:
        """The entries of a pytree like that of `arranged`, by name."""
        pairs = zip(self._leaves, self._structure.flatten_up_to(tree), strict=True)
        return {leaf.name: value for leaf, value in pairs if isinstance(leaf, _Leaf)}


def parameter_name(path: str) -> str:
    """The usual Naming of parameters. A bare array has no path."""
    return path or "params"


def state_name(path: str) -> str:
    """The usual Naming of state."""
    return f"state.{path}" if path else "state"


def joined(params: Any, state: Any) -> Any:
    """What a user gets back for `params` and an optional `state`."""
    return params if state is None else (params, state)


def take_apart(
    params: Any, state: Any, name: Naming, state_name: Naming
) -> tuple[Tree, Tree, Initial]:
    """The structures of the parameters and of the state, and the numbers of both."""
    initial: Initial = {}
    trained = _tree(params, name, initial, trained=True)
    return trained, _tree(state, state_name, initial, trained=False), initial


def _tree(tree: Any, naming: Naming, initial: Initial, *, trained: bool) -> Tree:
    pairs, structure = jax.tree.flatten_with_path(tree)
    leaves = []
    for (path, value), in_module in zip(pairs, _in_equinox_module(tree), strict=True):
        name = naming(jax.tree_util.keystr(path, simple=True, separator="."))
        if not _is_held(value, by_equinox=in_module and trained):
            leaves.append(value)
            continue
        leaf, array = _checked_leaf(name, value, trained)
        if name in initial:
            raise ArgumentError(f"Two leaves would both be named {name!r}. Rename one.")
        initial[name] = array.reshape(leaf.stored_shape)
        leaves.append(leaf)
    return Tree(structure, leaves)


def _is_held(value: Any, *, by_equinox: bool) -> bool:
    """In a module, Equinox trains the inexact arrays alone: a plain float is a rate or the like."""
    if isinstance(value, _ARRAYS):
        return value.size > 0 and (not by_equinox or jnp.issubdtype(value.dtype, jnp.inexact))
    if hasattr(value, "shape") and not callable(value):
        raise ArgumentError(
            f"A leaf is a {type(value).__name__}, {describe(value)}, but must be an array of JAX "
            "or NumPy. Convert it with jnp.asarray."
        )
    return isinstance(value, int | float | complex) and not by_equinox


def _checked_leaf(name: str, value: Any, trained: bool) -> tuple[_Leaf, NDArray[Any]]:
    """The leaf, and its values in an array that nothing can change."""
    if trained and type(value) is int:
        raise ArgumentError(
            f"Parameter {name!r} is int, which has no gradient. Make it a float to train it, or "
            f"np.int32({value}) to keep it as it is."
        )
    if is_spread(value) and not _is_key(value):
        return _Leaf(name, value.shape, value.dtype, not trained), value
    generator = jax.random.key_impl(value) if _is_key(value) else None
    value = held_here(value)
    given = np.asarray(value if generator is None else jax.random.key_data(value))
    if not (given.dtype == bool or jnp.issubdtype(given.dtype, jnp.number)):
        raise ArgumentError(f"Leaf {name!r} is {given.dtype}, but must hold numbers or booleans.")
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(given.dtype))
    with np.errstate(over="ignore"):
        array = given.astype(dtype, order="C", copy=not isinstance(value, jax.Array))
    if dtype != given.dtype:
        if not is_inexact(dtype) and (array != given).any():
            raise ArgumentError(f"Leaf {name!r} has values that JAX's {dtype} cannot hold.")
        if (np.isfinite(given) & ~np.isfinite(array)).any():
            raise ArgumentError(f"Leaf {name!r} is not finite in {dtype}, to which JAX narrows it.")
    return _Leaf(name, array.shape, dtype, not trained, generator), array


def _in_equinox_module(tree: Any) -> list[bool]:
    """For each leaf, whether it is part of one."""
    module = getattr(sys.modules.get("equinox"), "Module", ())
    parts = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, module))
    return [isinstance(part, module) for part in parts for _ in jax.tree.leaves(part)]


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
