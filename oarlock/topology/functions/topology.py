"""A config together with the functions that it names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, ConfigError, UnknownNameError, choices
from oarlock.proto import ModelConfig
from oarlock.proto.dtypes import unpacked
from oarlock.proto.shapes import same_layout
from oarlock.topology.compiler.vertex import bound_slots
from oarlock.topology.functions.kinds import Code
from oarlock.topology.functions.trees import Initial

T = TypeVar("T")


class Topology:
    """A model with functions of your own. It goes wherever a ModelConfig does.

    `from_function` and the adapters make one, and so does `parse_network` if there is a
    `layer.custom`.

    Attributes:
        config: Its ModelConfig, which has names and shapes, but no code and no initial values.
        initial_values: The arrays that `parameters.create` starts from, by name.
    """

    def __init__(self, config: ModelConfig, code: Mapping[str, Code], initial: Initial) -> None:
        self.config = config
        self.initial_values = initial
        self._code = code

    def trained(self, pool: Mapping[str, Any], layer: str | None = None) -> Any:
        """The pool's weights, copied into the form in which the model was given.

        That is `params`, or `(params, state)` if it has a state; an adapter says what it gives. Of
        several `layer.custom`, name one with `layer`.

        Args:
            pool: The weights, by name.
            layer: The name of a `layer.custom`, if there are several.

        Example:
            >>> import numpy as np
            >>> from oarlock import parameters, topology
            >>> from oarlock.topology import data_type
            >>> def loss(params, batch):
            ...     return (batch["x"] @ params["w"]) ** 2
            >>> model = topology.from_function(loss, {"w": np.zeros(2)}, {"x": data_type.array(2)})
            >>> pool = parameters.create(model)
            >>> pool["w"] = [1.0, 2.0]
            >>> model.trained(pool)["w"].tolist()
            [1.0, 2.0]
        """
        if not isinstance(pool, Mapping):
            raise ArgumentError(f"pool must be a ParameterPool or a dict, got {describe(pool)}.")
        layer = self._only_layer() if layer is None else layer
        if layer not in self._code:
            raise UnknownNameError(
                f"No layer {layer!r} runs a function of yours. {choices(layer, self._code)}"
            )
        function = self._code[layer].function
        slots = bound_slots(next(conf for conf in self.config.layers if conf.name == layer))
        dtypes = {**function.params.dtypes, **function.state.dtypes}
        shapes = {**function.params.shapes, **function.state.shapes}
        # A ParameterPool gives copies, but can also show its own memory.
        look_at = getattr(pool, "_view", pool.__getitem__)

        def view(slot: str) -> NDArray[Any]:
            name, shape = slots[slot], shapes[slot]
            array = None
            if name in pool:
                array = unpacked(np.asarray(look_at(name)), shape, dtypes[slot])
            if array is None or not same_layout(array.shape, shape):
                found = "is missing" if array is None else f"has shape {array.shape}"
                raise ConfigError(
                    f"Parameter {name!r} {found} in the pool, but the model needs it with shape "
                    f"{shape}. Was the pool made for another topology?"
                )
            return np.reshape(array, shape)

        def shared(slot: str) -> NDArray[Any]:
            """The initial array if it is still equal, so that a frozen weight is not held twice."""
            array, initial = view(slot), self.initial_values[slots[slot]]
            if isinstance(initial, np.ndarray) and _same_bits(array, initial):
                return initial
            return np.array(array)

        if function.filled:
            return function.filled(shared)
        arrays = {slot: np.array(view(slot)) for slot in shapes}
        return function.give_back(function.params.build(arrays), function.state.build(arrays))

    def __repr__(self) -> str:
        return f"<Topology of {len(self.config.layers)} layers, with code for {list(self._code)}>"

    def _ties(self) -> dict[str, list[str]]:
        """The further names that the model has for each of its tied parameters."""
        return {
            name: sorted(parts.names(name) - self.initial_values.keys())
            for parts in {code.function.parts for code in self._code.values()}
            if parts.ties
            for name in self.initial_values
        }

    def _only_layer(self) -> str:
        losses = [each.name for each in self.config.layers if each.type.endswith("function_cost")]
        # The losses of one model have the same parameters and state.
        if len(found := losses[:1] or list(self._code)) > 1:
            raise ArgumentError(f"The layers {found} all run functions. Choose one with layer=.")
        return found[0]


def _same_bits(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """In pieces, since comparing makes an array of its own."""
    if first.dtype != second.dtype or first.size != second.size:
        return False
    bits = [each.reshape(-1).view(f"u{min(first.itemsize, 8)}") for each in (first, second)]
    pieces = [np.array_split(each, 1 + (first.size >> 20)) for each in bits]
    return all(map(np.array_equal, *pieces))


def refresh_code(topology: object) -> None:
    """Have a topology's functions see the values that they close over as those are now.

    A function whose trace has changed gets a new Code, and so compiled steps of its own. The
    earlier Code stays as it is for whoever holds it. Call this before `code_of`.
    """
    if isinstance(topology, Topology) and not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        topology._code = {name: code.refreshed() for name, code in topology._code.items()}


def unpinned(topology: T) -> T | Topology:
    """The same model, whose functions see the values of the moment at each call."""
    if not isinstance(topology, Topology):
        return topology
    code = {name: replace(each, pin=None) for name, each in topology._code.items()}
    return Topology(topology.config, code, topology.initial_values)


def code_of(topology: object) -> Mapping[str, Code]:
    """The functions of a topology, by layer. A ModelConfig has none."""
    return topology._code if isinstance(topology, Topology) else {}
