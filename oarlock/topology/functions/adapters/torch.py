"""PyTorch modules as topologies."""

import re
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, TypeVar

from oarlock.base.checks import describe, flag
from oarlock.base.errors import ArgumentError
from oarlock.topology.functions.adapters.common import UsersFunction, library
from oarlock.topology.functions.models import Inputs, Losses
from oarlock.topology.functions.topology import Topology

_F = TypeVar("_F", bound=Callable[..., Any])


def from_torch(
    loss: Losses,
    model: Any,
    inputs: Inputs,
    *,
    predict: UsersFunction | None = None,
    max_length: int | Mapping[str, int] | None = None,
) -> Topology:
    """A topology from a PyTorch module, and a loss in JAX that calls it.

    In the loss, the module takes and gives JAX arrays, and JAX computes all of it. It trains after
    `train()`, and is tested after `eval()`. The pool has the names of its `state_dict`, and the
    parameters that require a gradient are trained. `Topology.trained` gives a new module, and
    `model` stays as it is.

    Args:
        model: The `torch.nn.Module`, with its initial weights.
        loss: `loss(model, batch)` gives a cost for each sample, as for `from_function`.
        inputs: The type of each field of `batch`, by name, in the order of a tuple sample.
        predict: `predict(model, batch)` gives what `infer` returns.
        max_length: The most steps that the module takes, for all sequence fields or by field. No
            batch is padded further, and a longer sample is refused. By default it is what the
            config of a Transformers model says.

    Raises:
        ConfigError: The module needs an operator that is missing, or a result depends on padding.

    Example:
        >>> import torch
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type
        >>> def loss(net, batch):  # x is [batch, 3]; y and the result are [batch]
        ...     return (net(batch["x"])[:, 0] - batch["y"]) ** 2
        >>> inputs = {"x": data_type.array(3), "y": data_type.array(())}
        >>> model = topology.from_torch(loss, torch.nn.Linear(3, 1), inputs)
        >>> model.trained(parameters.create(model))
        Linear(in_features=3, out_features=1, bias=True)
    """
    library("torch.nn", "from_torch", model)
    adapter = import_module("oarlock.topology.functions.pytorch.model")
    made: Topology = adapter.topology_of(loss, model, inputs, predict, max_length)
    return made


def torch_operator(name: Any, *, random: bool = False) -> Callable[[_F], _F]:
    """Register the JAX function that computes one of PyTorch's operators for `from_torch`.

    The function takes the arguments of the operator's schema, with JAX arrays for tensors and
    NumPy's dtypes. JAX differentiates it. It replaces any earlier function, and torch's own
    decomposition, in the topologies that are made afterwards.

        @topology.torch_operator("mylib.cube.default")
        def cube(x):
            return x**3

    Args:
        name: An overload, such as "aten.add.Tensor" or `torch.ops.aten.add.Tensor`.
        random: The function also takes a JAX random key, as `key`.
    """
    if not re.fullmatch(r"\w+\.\w+\.\w+", str(name)):
        raise ArgumentError(
            "torch_operator takes the name of an overload, such as 'aten.add.Tensor' or "
            f"'mylib.cube.default', got {describe(name)}."
        )
    draws = flag("random", random)
    registry = import_module("oarlock.topology.functions.aten").registry

    def register(function: _F) -> _F:
        registry.OPERATORS[str(name)] = function
        registry.KEPT_WHOLE.add(str(name))
        (registry.RANDOM.add if draws else registry.RANDOM.discard)(str(name))
        return function

    return register
