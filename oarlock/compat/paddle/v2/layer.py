"""The layers: `fc` is a config's `fc_layer`, and so on. They add to one model for the process."""

from typing import Any

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError
from oarlock.compat.paddle.trainer_config_helpers import HELPERS, LayerOutput, data_layer
from oarlock.compat.paddle.trainer_config_helpers.builder import current
from oarlock.compat.paddle.v2.renaming import ending_in
from oarlock.compat.paddle.v2.topology import Layers, Topology
from oarlock.proto import ModelConfig
from oarlock.topology.data_type import InputType

_SAME_ENDINGS = ("_cost", "_projection", "_operator", "_seq", "_sim", "memory", "Input", "Level")
_SAME = "LayerOutput beam_search factorization_machine hsigmoid recurrent_group"

_named = {name: it for name, it in HELPERS.items() if name.endswith(_SAME_ENDINGS)}
_named |= {name: HELPERS[name] for name in _SAME.split()} | ending_in("_layer")
_named |= {f"{name}_cost": it for name, it in HELPERS.items() if "cross_entropy" in name}
_named["max_id"] = _named.pop("maxid")
globals().update(_named, __all__=[*_named, "get_layer", "parse_network"])


def data(name: str, type: InputType, **settings: Any) -> LayerOutput:
    """An input of the model: a field of each sample.

    Args:
        name: The layer's name, by which `feeding` refers to it.
        type: One of `paddle.data_type`'s, which gives the shape.
        **settings: An image's `height` and `width`.

    Example:
        >>> from oarlock.compat.paddle import v2 as paddle
        >>> pixels = paddle.data_type.dense_vector(784)
        >>> image = paddle.layer.data("image", pixels, height=28, width=28)
    """
    if not isinstance(type, InputType):
        raise ArgumentError(
            f"The type of data layer {name!r} must be like paddle.data_type.dense_vector(784), got "
            f"{describe(type)}."
        )
    layer = data_layer(name, type.dim, **settings)
    layer.data_type = type
    return layer


def get_layer(name: str) -> LayerOutput | None:
    """The layer of this name, if one has been made."""
    return current().outputs.get(name)


def parse_network(output_layers: Layers, extra_layers: Layers | None = None) -> ModelConfig:
    """The model of these layers, as `Topology` picks it."""
    return Topology(output_layers, extra_layers).proto()
