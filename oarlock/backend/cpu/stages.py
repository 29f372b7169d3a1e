"""Whether arrays are on one CPU device, and keeping XLA from merging loops there."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from oarlock.backend.device import is_cpu

F = TypeVar("F", bound=Callable[..., Any])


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
