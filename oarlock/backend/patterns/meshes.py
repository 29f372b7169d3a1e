"""Convolution and pooling on several CPU devices, each with its own samples.

XLA cannot partition a kernel, so it is told how. These two are what its own CPU code is slow at.
"""

from dataclasses import replace
from typing import Any

import jax

from oarlock.backend.patterns.images import convolution, pooling
from oarlock.backend.patterns.match import Match, Pattern
from oarlock.backend.patterns.views import View


def patterns_for(mesh: Any) -> list[Pattern]:
    """None, unless it is clear which of its axes splits the batch, and XLA places the rest."""
    names = mesh.axis_names
    axis = names[0] if len(names) == 1 else "data"
    if axis not in names or len(mesh.auto_axes) < len(names):
        return []

    split, whole = jax.P(axis), jax.P()  # type: ignore[no-untyped-call]

    def by_sample(view: View) -> Match | None:
        match = convolution(view) or pooling(view)
        if not (match and (images := match.operands[0])) or images.lengths[0] % mesh.shape[axis]:
            return None
        specs = (split, *[whole] * (len(match.operands) - 1))
        mapped: Any = jax.shard_map(
            match.compute, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False
        )
        return replace(match, compute=mapped)

    return [by_sample]
