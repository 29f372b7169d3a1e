"""Models of Flax and Equinox as topologies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import jax

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, MissingExtraError
from oarlock.topology.functions.function import Callee, Given
from oarlock.topology.functions.models import Inputs, Model, from_model
from oarlock.topology.functions.topology import Topology

UsersFunction = Callable[..., Any]


def from_nnx(
    loss: UsersFunction, model: Any, inputs: Inputs, *, predict: UsersFunction | None = None
) -> Topology:
    """As `from_function`, with a Flax NNX module in place of `params`.

    Its `nnx.Param`s are trained, and its other variables, random streams included, are its state.
    It trains in the mode that it is in, and is tested after `eval()`. `Topology.trained` gives a
    new module, and `model` stays as it is.
    """
    nnx = _library("flax.nnx", "from_nnx", model)
    structure, params, sown, streams, rest = _split(nnx, model)
    if sown:
        raise ArgumentError(
            "The model holds values that an earlier call has sown. Remove them first, with "
            "nnx.pop(model, nnx.Intermediate)."
        )
    state = {"random": jax.tree.leaves(streams), "rest": rest}
    wrapped = _Nnx(params, state, nnx, structure, jax.tree.structure(streams))
    return from_model(wrapped, loss, predict, inputs)


def from_linen(
    loss: UsersFunction,
    model: Any,
    variables: Mapping[str, Any],
    inputs: Inputs,
    *,
    predict: UsersFunction | None = None,
) -> Topology:
    """As `from_function`, for a Flax Linen module and the `variables` that its `init` gave.

    The functions get the module, bound to its variables and to a key for all random streams.
    `variables["params"]` is trained, and the other collections are its state. `Topology.trained`
    gives new variables.
    """
    _library("flax.linen", "from_linen", model)
    if not (isinstance(variables, Mapping) and "params" in variables):
        raise ArgumentError(
            'variables must be all that model.init returned, with the collection "params", got '
            f"{describe(variables)}."
        )
    state = {name: each for name, each in variables.items() if name != "params"}
    return from_model(_Linen(variables["params"], state, model), loss, predict, inputs)


def from_equinox(
    loss: UsersFunction,
    model: Any,
    inputs: Inputs,
    *,
    predict: UsersFunction | None = None,
    state: Any = None,
) -> Topology:
    """As `from_function`, with an Equinox module in place of `params`, and its `eqx.nn.State`.

    Its floating-point arrays are trained. It trains in the mode that it is in, and is tested in
    `inference_mode`. `Topology.trained` gives a new module, or with a state `(module, state)`.
    """
    equinox = _library("equinox", "from_equinox", model)
    return from_model(_Equinox(model, state, equinox), loss, predict, inputs)


@dataclass
class _Flax(Model):
    """Flax keeps track of the state, whose paths differ from those of the parameters."""

    first_argument = "model"

    def state_name(self, path: str) -> str:
        return self.name(path)

    @property
    def passes_state(self) -> bool:
        return False


@dataclass
class _Nnx(_Flax):
    """Random streams go by number, so that freezing a part by name does not stop its dropout."""

    nnx: Any
    structure: Any
    streams: Any

    def name(self, path: str) -> str:
        return path.removesuffix(".value")

    def state_name(self, path: str) -> str:
        return self.name(path.removeprefix("rest."))

    def call(self, function: Callee, given: Given) -> tuple[Any, Any]:
        model = self.joined(given.params, given.state)
        if not given.training:
            model.eval()
        returned, _ = super().call(function, given._replace(params=model))
        *_, streams, rest = _split(self.nnx, model)
        return returned, {"random": jax.tree.leaves(streams), "rest": rest}

    def joined(self, params: Any, state: Any) -> Any:
        streams = self.streams.unflatten(state["random"])
        return self.nnx.merge(self.structure, params, streams, state["rest"])


@dataclass
class _Linen(_Flax):
    module: Any

    def call(self, function: Callee, given: Given) -> tuple[Any, Any]:
        def method(bound: Any) -> Any:
            return Model.call(self, function, given._replace(params=bound))[0]

        # Flax draws from "params" for any stream that it was not given.
        returned, changed = self.module.apply(
            self.joined(given.params, given.state),
            method=method,
            rngs={"params": given.key},
            mutable=list(given.state),
        )
        return returned, {name: _like(given.state[name], changed[name]) for name in given.state}

    def joined(self, params: Any, state: Any) -> Any:
        return {"params": params, **state}


@dataclass
class _Equinox(Model):
    equinox: Any

    first_argument = "model"

    def call(self, function: Callee, given: Given) -> tuple[Any, Any]:
        if not given.training:
            given = given._replace(params=self.equinox.nn.inference_mode(given.params))
        return super().call(function, given)


def _split(nnx: Any, model: Any) -> Any:
    return nnx.split(model, nnx.Param, nnx.Intermediate, nnx.RngState, ...)


def _like(before: Any, after: Any) -> Any:
    """Linen returns a plain dict for a frozen one."""
    return after if type(after) is type(before) else type(before)(after)


def _library(module: str, feature: str, model: Any) -> Any:
    package = module.partition(".")[0]
    try:
        library = import_module(module)
    except ImportError as error:
        raise MissingExtraError.of(f"topology.{feature}", package, package) from error
    if not isinstance(model, library.Module):
        raise ArgumentError(
            f"{feature} takes the loss and then a {module}.Module, but the second argument is "
            f"a {type(model).__name__}."
        )
    return library
