"""What a module does in Python while it is exported, which its graph would not show."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from oarlock.base.errors import ConfigError
from oarlock.topology.functions.pytorch import hugging_face
from oarlock.topology.functions.pytorch.skeleton import Skeleton, module_name, named_tensors


class TensorCalls(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """It sees each call on a tensor, and puts right or refuses those that export gets wrong."""

    def __init__(self, skeleton: Skeleton, module: Any, inputs: Sequence[Any]) -> None:
        super().__init__()
        traced = dict(named_tensors(module))
        self._traced = {id(blank): traced[name] for name, blank in skeleton.tensors.items()}
        self._draw = self._never = None
        self._from_data = {id(each): each for each in inputs}
        self._sizes = {n for each in inputs for n in each.shape if isinstance(n, int)}

    def is_state(self, value: Any) -> bool:
        """Whether it is computed from the inputs, or is a count or a flag. A cache is not."""
        if type(value) is bool:
            return True
        if type(value) in (int, float):
            return value not in self._sizes
        return id(value) in self._from_data

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs or {})  # A branch of torch.cond.
        name = getattr(function, "__name__", "")
        args, kwargs = tree_map(self._own, (args, kwargs or {}))
        if getattr(function, "__self__", None) is torch.Tensor.data:
            function = _data
        if name == "register_hook":
            raise ConfigError(
                "The module registers a backward hook, which would never be called, since JAX "
                "computes the gradients. To change a gradient, use a torch.autograd.Function."
            )
        # Transformers runs a LayerDrop of 0 as `if torch.rand([]) < 0`.
        if name == "__bool__" and args[0] is self._never:
            return False
        result = function(*args, **kwargs)
        self._follow(name, args, kwargs, result)
        if function is torch.rand:
            self._draw = result
        elif name in ("lt", "__lt__") and args[0] is self._draw and _is_zero(args[1]):
            self._never = result
        return result

    def _follow(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if name.startswith("new_") or name.endswith("_like"):
            return
        sources = args[:1] if name == "to" or name.endswith("_as") else (args, kwargs)
        if any(id(each) in self._from_data for each in tree_leaves(sources)):
            results = tree_leaves(args[0] if name == "__setitem__" else result)
            self._from_data.update({id(each): each for each in results if torch.is_tensor(each)})

    def _own(self, value: Any) -> Any:
        """Export stands in for the module's attributes, but takes any other tensor as constant."""
        if id(value) in self._traced:
            return self._traced[id(value)]
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.requires_grad:
            raise ConfigError(
                f"The module uses a parameter of shape {tuple(value.shape)} that it reaches "
                "through a closure, a global or a plain list, so it would not be trained. Keep it "
                "in an attribute or an nn.ModuleList, and write a method in place of a lambda."
            )
        return value


def _data(tensor: Any, *assigned: Any) -> Any:
    """Export loses track of `tensor.data`, both when it is read and when it is assigned."""
    return tensor.detach().copy_(assigned[0].detach()) if assigned else tensor.detach()


def _is_zero(value: Any) -> bool:
    return isinstance(value, int | float) and value == 0


@contextmanager
def no_outside_randomness(path: str) -> Iterator[None]:
    """Refuse a draw from NumPy or Python, since the graph would keep its outcome."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
        is_same = all(map(np.array_equal, np.random.get_state(), numpy))
        if not is_same or random.getstate() != python:
            raise ConfigError(
                f"{module_name(path)} draws random numbers from NumPy or Python, which would be "
                f"the same at every step. Draw them with torch. {hugging_face.RANDOM_SETTINGS}"
            )
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
