"""What the adapters share: importing a library, and holding a frozen module's statistics."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, wraps
from importlib import import_module
from typing import Any

from oarlock.base.errors import ArgumentError, MissingExtraError

UsersFunction = Callable[..., Any]

_HOLDING = {"use_running_average": True, "update_stats": False, "inference": True}
"""The libraries' switches that make a module use its stored statistics. None stops dropout."""


def library(module: str, feature: str, model: Any) -> Any:
    """Import `module`, and check that `model` is one of its modules."""
    package = module.partition(".")[0]
    try:
        imported = import_module(module)
    except ImportError as error:
        raise MissingExtraError.of(f"topology.{feature}", package, package) from error
    if not isinstance(model, imported.Module):
        raise ArgumentError(
            f"{feature} takes the loss and then a {module}.Module, but the second argument is "
            f"a {type(model).__name__}."
        )
    return imported


def held_attributes(module: Any) -> dict[str, bool]:
    """The attributes to set, so that `module` uses its stored statistics."""
    return {name: value for name, value in _HOLDING.items() if name in vars(module)}


def held_arguments(
    method: Any, args: Sequence[Any], kwargs: Mapping[str, Any], attributes: Mapping[str, bool]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a call, changed so that its module uses its stored statistics.

    Linen refuses a switch that is given twice, so one among `attributes` is passed as None.
    """
    bound = inspect.signature(method).bind(*args, **kwargs)
    for name in _HOLDING.keys() & bound.signature.parameters.keys():
        is_optional = bound.signature.parameters[name].default is None
        bound.arguments[name] = None if name in attributes and is_optional else _HOLDING[name]
    return bound.args, bound.kwargs


def hold(module: Any) -> None:
    """Make an NNX or Equinox module use its stored statistics, whatever it is called with."""
    for name, value in held_attributes(module).items():
        object.__setattr__(module, name, value)
    object.__setattr__(module, "__class__", _held_class(module.__class__))


@cache
def _held_class(base: Any) -> Any:
    call = base.__call__
    if not _HOLDING.keys() & inspect.signature(call).parameters:
        return base

    @wraps(call)
    def held_call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = held_arguments(call, args, kwargs, {})
        return call(*args, **kwargs)

    return type(base)(base.__name__, (base,), {"__call__": held_call})
