"""A recurrent group while a model is being built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from oarlock.proto import LayerConfig
from oarlock.proto.model_config_pb2 import GeneratorConfig, MemoryConfig
from oarlock.topology.builder.node import Layer
from oarlock.topology.compiler.values import Spec
from oarlock.topology.groups.step import Agent
from oarlock.topology.kinds.base import LayerKind


class Port(Agent):
    """An agent whose other end is not written yet.

    It shows the activation and weights of the layer `behind` it, from which the builders of costs
    tell probabilities from raw scores.
    """

    def __init__(self, type: str, name: str, spec: Spec, behind: LayerKind | None = None) -> None:
        super().__init__(LayerConfig(name=name, type=type, size=spec.classes or spec.size), [spec])
        if behind:
            self.conf.active_type, self.weights = behind.conf.active_type, behind.weights

    def source_name(self, index: int) -> str:
        return ""


@dataclass(eq=False, repr=False)
class MemoryLayer(Layer):
    """A memory of the layer whose name is `_target`."""

    _target: str = field(kw_only=True)
    _boot: MemoryConfig = field(kw_only=True)
    _boot_layer: Layer | None = field(kw_only=True)


@dataclass(frozen=True)
class Body:
    """What a step function made.

    Attributes:
        step: That function.
        layers: Those inside the group, each after its inputs.
        links: For each that stands for one step of an outer layer, that layer.
        statics: The outer layers that every step sees whole.
        memories: For each memory, the layer that it remembers.
        generator: For a group that generates, its settings and its eos layer.
    """

    step: Callable[..., object]
    layers: Sequence[Layer]
    links: Mapping[Layer, Layer]
    statics: Sequence[Layer]
    memories: Mapping[MemoryLayer, Layer]
    outputs: Sequence[Layer]
    reverse: bool = False
    generator: tuple[GeneratorConfig, Layer] | None = None


@dataclass(eq=False, repr=False)
class GroupLayer(Layer):
    """A group, whose value is its first output. Its inputs are the outer layers that it reads."""

    _body: Body = field(kw_only=True)


@dataclass(eq=False, repr=False)
class Outlet(Layer):
    """A further output of a group."""

    _group: GroupLayer = field(kw_only=True)
    _number: int = field(kw_only=True)
