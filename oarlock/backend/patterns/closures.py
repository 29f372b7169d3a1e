"""Finding a custom gradient that closes over a value of the model.

JAX runs such a rule when it differentiates. After a rewrite, the trace that the value belongs to
has ended by then. So a model that has one is differentiated as it is.
"""

from pathlib import Path
from typing import Any

import jax

from oarlock.backend.patterns.graph import origin
from oarlock.backend.rewrite import equations

# The rules of JAX and of oarlock take all that they need as arguments.
_TRUSTED = [f" at {Path(each).parents[up]}/" for each, up in ((jax.__file__, 0), (__file__, 2))]


def has_closed_rule(traced: Any) -> bool:
    calls = (
        it for it in equations(traced) if it.primitive.name.startswith(("custom_jvp", "custom_vjp"))
    )
    by_origin = {origin(each): each for each in calls}
    return any(
        _closes_over_a_tracer(call)
        for place, call in by_origin.items()
        if not any(folder in place for folder in _TRUSTED)
    )


def _closes_over_a_tracer(call: Any) -> bool:
    def function(*arrays: Any) -> Any:
        return call.primitive.bind(*arrays, **call.primitive.get_bind_params(call.params))

    def gradients(*arrays: Any) -> Any:
        results, backward = jax.vjp(function, *arrays)
        return backward(results)

    try:
        constants = jax.make_jaxpr(gradients)(*(each.aval for each in call.invars)).consts
    except Exception:
        # The plain path raises the same, if it needs this gradient at all.
        return True
    return any(isinstance(each, jax.core.Tracer) for each in constants)
