"""Refusing a module that draws random numbers inside JAX's own loops and maps.

JAX traces such a body once, so every row or step would silently get the same dropout.
"""

import inspect
from collections.abc import Callable, Sequence
from pathlib import PurePath
from types import FrameType
from typing import Any

import jax

from oarlock.backend.rewrite import used_inputs
from oarlock.base.errors import ConfigError


def stack_depth() -> int:
    """How many calls lead to the one that called the caller."""
    return len(_frames()) - 2


def refuse_repeated_draws(
    run: Callable[..., Any], key: jax.Array, inputs: Sequence[Any], depth: int
) -> None:
    """`run(key, inputs)` is about to be called, by a loss that was called at this `depth`."""
    if any(map(_repeats, _frames()[depth:])):
        traced = jax.make_jaxpr(run)(key, inputs)
        if used_inputs(traced, [True] * len(traced.out_avals))[0]:
            raise ConfigError(
                "The module draws random numbers, as dropout does, inside jax.vmap or a loop of "
                "jax.lax, where every row or step would get the same ones. Call it on the whole "
                "batch, loop in Python, or call its eval() first."
            )


def _frames() -> list[FrameType]:
    """The outermost first."""
    frames, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        frames.append(frame)
    return frames[::-1]


def _repeats(frame: FrameType) -> bool:
    """JAX has no public way to ask which transformations are being traced."""
    code = frame.f_code
    return code.co_name == "vmap_f" or PurePath(code.co_filename).match("control_flow/loops.py")
