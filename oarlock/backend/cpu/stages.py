"""When the CPU kernels are used, and keeping XLA from merging their loops."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from oarlock.backend.device import is_cpu
from oarlock.proto.shapes import Shape

F = TypeVar("F", bound=Callable[..., Any])

# Fewer do not fill a vector register.
FEWEST_SAMPLES = 8


class Room:
    """How many values a run of layers may still keep for the backward pass, and not compute again.

    Keeping them is quicker only while the step's memory stays in the cache.
    """

    def __init__(self) -> None:
        self._left = 1 << 21

    def take(self, count: int) -> bool:
        """Use up so many, if they are left."""
        fits = count <= self._left
        self._left -= count * fits
        return fits


def suits_cpu_kernels(batch: jax.Array) -> bool:
    """Whether an array with the samples first is better off with them last."""
    mesh = jax.typeof(batch).sharding.mesh
    return (
        is_cpu()
        and len(batch) >= FEWEST_SAMPLES
        # Where the sharding is part of the types, each reshape and gradient would have to state it.
        and not (mesh.explicit_axes or mesh.manual_axes)
    )


def is_split(*arrays: jax.Array) -> bool:
    """Whether XLA may have spread one of `arrays` over several devices."""
    return any(jax.typeof(each).sharding.mesh.auto_axes for each in arrays)


def is_on_one_cpu(*arrays: jax.Array) -> bool:
    """Whether a loop over the rows of `arrays` finds them all on one CPU device."""
    meshes = (jax.typeof(each).sharding.mesh for each in arrays)
    return is_cpu() and all(mesh.empty for mesh in meshes)


def apart(function: F) -> F:
    """On the CPU, `function` of arrays as a stage. Elsewhere, itself."""
    if not is_cpu():
        return function
    return cast(F, partial(stage(lambda _, *arrays: function(*arrays)), None))


def stage(function: F) -> F:
    """Compile `function` on its own. Its first argument is static, and the others are arrays.

    XLA would merge its loop with the loops and reshapes around it, into one that is not vectorised
    and repeats work. `optimization_barrier` does not prevent that on jax 0.10.
    """
    jitted = jax.jit(function, static_argnums=0)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        return set_xla_metadata(jitted(*arguments), inlineable="false")  # type: ignore[no-untyped-call]

    return cast(F, call)


def one_kernel(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Compile a function with loops of tiny steps as one piece of machine code.

    Otherwise XLA's runtime starts each operation of each turn, unless a turn touches under 1 KiB.
    The function may hold slices, arithmetic and loops, but no scatter, sort or large product.
    """
    jitted = jax.jit(function)
    marks = {"inlineable": "false", "xla_cpu_small_call": "true"}
    return lambda *arrays: set_xla_metadata(jitted(*arrays), **marks)  # type: ignore[no-untyped-call]


def stage_on_rows(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """A stage from and to [rows, samples], as `f(static, result's shape, *arrays of any shape)`.

    The reshapes are in a stage around it, where they have no loop to merge with.
    """
    inner = stage(function)

    @stage
    def reshaped(static: tuple[Any, Shape], *arrays: Any) -> jax.Array:
        rows = jax.tree.map(lambda each: each.reshape(-1, each.shape[-1]), arrays)
        return inner(static[0], *rows).reshape(*static[1], -1)

    return lambda static, shape, *arrays: reshaped((static, shape), *arrays)
