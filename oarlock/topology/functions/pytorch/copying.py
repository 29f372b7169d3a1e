"""A copy of a module that has other tensors, and in which nothing refers to the original."""

import copy
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

import torch


def copied(module: Any, tensors: dict[int, Any]) -> Any:
    """A deep copy with other tensors, by the `id` of those that they replace."""
    attributes = [value for each in module.modules() for value in vars(each).values()]
    attributes += [v for each in attributes if isinstance(each, dict) for v in each.values()]
    attributes += [v for each in attributes if isinstance(each, list) for v in each]
    # Torch does not copy a result of autograd, such as the `weight` that `weight_norm` leaves.
    results = [each for each in attributes if torch.is_tensor(each) and not each.is_leaf]
    # Python copies no function, so a hook that closes over `self` would write to the original.
    functions = [
        each
        for each in attributes
        if isinstance(each, FunctionType)
        and (each.__closure__ or each.__defaults__ or each.__kwdefaults__)
        # Pickle finds a function of the top level by its name, and would not know a copy.
        and "<locals>" in each.__code__.co_qualname
    ]
    cells = {id(cell): CellType() for each in functions for cell in each.__closure__ or ()}
    memo = {id(each): each.detach().clone().requires_grad_() for each in results} | tensors
    for each in functions:
        closure = tuple(cells[id(cell)] for cell in each.__closure__ or ())
        memo[id(each)] = FunctionType(each.__code__, each.__globals__, closure=closure)
    result = copy.deepcopy(module, memo)
    for each in functions:
        _rebind(each, memo)
    return result


def _rebind(function: FunctionType, copies: dict[int, Any]) -> None:
    """Give the copy of a function the copies of what it holds. All else stays shared."""

    def own(value: Any) -> Any:
        return copies.get(id(value), value)

    new = own(function)
    new.__name__ = function.__name__
    vars(new).update({name: own(value) for name, value in vars(function).items()})
    new.__defaults__ = tuple(map(own, function.__defaults__ or ()))
    new.__kwdefaults__ = {k: own(v) for k, v in (function.__kwdefaults__ or {}).items()}
    for cell, old in zip(new.__closure__ or (), function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            cell.cell_contents = own(old.cell_contents)
