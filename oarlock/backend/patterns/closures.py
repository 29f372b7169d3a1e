"""Finding a custom gradient that closes over a value of the model.

JAX runs such a rule when it differentiates. After a rewrite, the trace that the value belongs to
has ended by then. So a model that has one is differentiated as it is.
"""

from pathlib import Path
from typing import Any

import jax

from oarlock.backend.patterns.activations import activation
from oarlock.backend.patterns.graph import origin
from oarlock.backend.rewrite import equations

_RULES = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "bwd"}
# The rules of JAX and of oarlock take all that they need as arguments.
_TRUSTED = [f" at {Path(each).parents[up]}/" for each, up in ((jax.__file__, 0), (__file__, 2))]
# The rules in this file only call the user's, for `custom_gradient` and `defjvps`.
_WRAPPERS = "custom_derivatives.py:"


def has_closed_rule(traced: Any) -> bool:
    calls = {id(it): it for it in equations(traced) if it.primitive.name in _RULES}
    return any(not _is_trusted(it) and _closes_over_a_tracer(it) for it in calls.values())


def _is_trusted(call: Any) -> bool:
    """A user's rule may be given to a function of JAX, so both are looked at."""
    rule = str(call.params[_RULES[call.primitive.name]].debug_info.func_src_info)
    if not all(any(folder in place for folder in _TRUSTED) for place in (origin(call), rule)):
        return False
    return _WRAPPERS not in rule or activation(call) is not None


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
