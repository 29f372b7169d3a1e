"""What a group runs at each step, and the rules that any step must keep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from oarlock.proto.model_config_pb2 import GeneratorConfig
from oarlock.topology.compiler.running import Context, run_vertices
from oarlock.topology.compiler.values import Spec, Steps, Value
from oarlock.topology.compiler.vertex import Vertex
from oarlock.topology.inputs.ragged import Packed
from oarlock.topology.kinds.base import CostKind, LayerKind, Run, layer_kind


@layer_kind("agent", "gather_agent", "scatter_agent")
@layer_kind("sequence_agent", "sequence_gather_agent", "sequence_scatter_agent")
class Agent(LayerKind):
    """Stands for a value from the other side of a group's border, or from the step before."""

    applies_activation = False

    def setup(self) -> Spec:
        self.expect_inputs(1)
        if self.inputs[0].sparse:
            raise self.error(
                "would bring sparse values into a recurrent group. Put a layer.fc before the group."
            )
        return self.inputs[0]

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        return inputs[0]


@dataclass(frozen=True)
class Memory:
    """`agent` holds the value that `layer` had at the step before.

    At first it holds the group's input number `boot`, or `first_id`, or what `bias` makes of
    zeros, or zeros.
    """

    agent: str
    layer: str
    boot: int | None = None
    first_id: int | None = None
    bias: Vertex | None = None


@dataclass(frozen=True)
class Step:
    """The inside of a group.

    Attributes:
        vertices: Its layers, agents included, in running order.
        links: For each agent that gets one step of a sequence, the number of that input.
        statics: For each agent that gets the whole of an input at every step, its number.
        outputs: The layers whose values are gathered.
    """

    vertices: Mapping[str, Vertex]
    links: Mapping[str, int]
    statics: Mapping[str, int]
    memories: tuple[Memory, ...]
    outputs: tuple[str, ...]
    reverse: bool
    generator: GeneratorConfig | None

    def spec(self, name: str) -> Spec:
        """What one of its layers outputs."""
        return self.vertices[name].kind.output

    def first_memories(self, inputs: Sequence[Value], context: Context) -> dict[str, Packed]:
        """What the memories hold at the first step, by agent."""
        first = {}
        for memory in self.memories:
            shape = (context.num_samples, *self.spec(memory.agent).shape)
            if memory.boot is not None:
                value = inputs[memory.boot]
            elif memory.first_id is not None:
                value = Value(jnp.full(shape, memory.first_id, jnp.int32))
            else:
                value = Value(jnp.zeros(shape, jnp.float32))
            if memory.bias:
                outcome = run_vertices({memory.agent: memory.bias}, {"": value}, context)
                value = outcome.values[memory.agent]
            first[memory.agent] = Packed(value.data, value.levels)
        return first


def remembered(value: Value, before: Packed) -> Packed:
    """A layer's value, in the layout of the memory that is to hold it."""
    data = value.laid_out_as(before.levels).data
    return Packed(data.reshape(before.data.shape).astype(before.data.dtype), before.levels)


def as_values(held: Mapping[str, Packed]) -> dict[str, Value]:
    """What a loop holds as pytrees, as layers take it."""
    return {name: Value(each.data, levels=each.levels) for name, each in held.items()}


def step_spec(spec: Spec) -> Spec:
    """One step of a sequence, which for a nested one is a sub-sequence."""
    return replace(spec, steps=spec.steps[1:])


def gathered_spec(layer: LayerKind, links: Sequence[Spec]) -> Spec:
    """What the steps of an inner layer make together, in a group that reads `links`."""
    spec = layer.output
    if len(spec.steps) > 1 or spec.batch_axis:
        raise layer.error(
            "cannot be an output of a recurrent group: a step must give one row or one plain "
            "sequence for each sample."
        )
    for link in links:
        if spec.steps and link.steps[1:] == spec.steps:
            return replace(spec, steps=link.steps)
    return replace(spec, steps=(links[0].steps[0], *(Steps() for _ in spec.steps)))


def check_member(kind: LayerKind) -> None:
    """Refuse a layer that cannot run once a step."""
    if isinstance(kind, CostKind):
        raise kind.error(
            "is a cost inside a recurrent group. Return its input from the step, and put the cost "
            "after the group."
        )
    if any(weight.is_state for weight in kind.weights.values()):
        raise kind.error(
            "keeps statistics of its batches, which it cannot do inside a recurrent group. Move it "
            "before or after the group."
        )
    if kind.conf.type == "data" and not isinstance(kind, Agent):
        raise kind.error("is inside a recurrent group, where nothing can feed it.")


def check_memory(held: Spec, layer: LayerKind, constants: Sequence[Spec]) -> None:
    """Refuse a layer that does not fit its memory. `constants` keep their lengths at every step."""
    given = layer.output
    fits = (given.size, given.classes, len(given.steps)) == (
        held.size,
        held.classes,
        len(held.steps),
    )
    if not fits or given.batch_axis:
        raise layer.error(
            f"gives {_described(given)}, but its memory holds {_described(held)}. Change the "
            "memory's size, or what it starts from."
        )
    if given.steps and all(given.steps != spec.steps for spec in constants):
        raise layer.error(
            "has a memory, and gives sequences whose lengths may change from step to step. "
            "Remember one row of them, made by layer.last_seq or layer.pooling."
        )


def _described(spec: Spec) -> str:
    row = f"ids of {spec.classes} classes" if spec.classes else f"rows of {spec.size} values"
    return ("", "sequences of ", "nested sequences of ")[len(spec.steps)] + row
