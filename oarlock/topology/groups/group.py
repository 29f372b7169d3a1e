"""The layer that runs a step many times."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.proto import LayerConfig, ParameterConfig
from oarlock.proto.shapes import parameter_shape
from oarlock.topology.compiler.running import Context
from oarlock.topology.compiler.values import Spec, Steps, Value
from oarlock.topology.groups.loop import Loop
from oarlock.topology.groups.search import Search
from oarlock.topology.groups.step import Step, check_member, check_memory, gathered_spec
from oarlock.topology.kinds.base import LayerKind, Run, Weight, layer_kind
from oarlock.topology.kinds.consumer import LengthRule


@layer_kind("recurrent_layer_group")
class Group(LayerKind):
    """Its inputs are the layers that its links and memories name, and its weights are all the
    parameters of its step. It has no output but its extras, one for each out-link.
    """

    rowwise = False
    keeps_dtypes = True
    applies_activation = False

    def __init__(
        self,
        conf: LayerConfig,
        inputs: Sequence[Spec],
        step: Step,
        declared: Mapping[str, ParameterConfig],
    ) -> None:
        self.step, self._declared = step, declared
        super().__init__(conf, inputs)

    def setup(self) -> Spec:
        step = self.step
        for vertex in [*step.vertices.values(), *(m.bias for m in step.memories if m.bias)]:
            check_member(vertex.kind)
            for name in vertex.slots.values():
                self.weights[name] = Weight(parameter_shape(self._declared[name]))
            # The feeder cannot compare sub-sequences with whole ones. A mismatch there gives NaN.
            self.length_rules += [
                rule
                for rule in vertex.kind.length_rules
                if rule.other is None or rule.other.level == rule.steps.level
            ]
        constants = [step.spec(name) for name in (*step.statics, *(m.agent for m in step.memories))]
        for memory in step.memories:
            held, layer = step.spec(memory.agent), step.vertices[memory.layer].kind
            check_memory(held, layer, constants)
            self._pair(layer.output.steps, held.steps)
        self._runner = self._loop() if step.generator is None else self._search()
        return Spec((0,))

    def _loop(self) -> Loop:
        step = self.step
        links = [self.inputs[at] for at in step.links.values()]
        if not links:
            raise self.error(
                "needs a sequence among its inputs. Check the types of the data layers; a loaded "
                "config gets them from data_types."
            )
        for link in links[1:]:
            self._pair(link.steps[:1], links[0].steps[:1])
        for name in step.outputs:
            self.extras[name] = gathered_spec(step.vertices[name].kind, links)
        return Loop(step)

    def _search(self) -> Search:
        if not self.inputs:
            raise self.error(
                "generates, so it needs a static input or a memory with a boot layer, which tell "
                "it the samples."
            )
        search = Search(self.step, self.error)
        self.extras[search.word] = replace(self.step.spec(search.word), steps=(Steps(),))
        return search

    def _pair(self, first: Sequence[Steps], second: Sequence[Steps]) -> None:
        for steps, other in zip(first, second, strict=True):
            if steps is not other and steps.field and other.field and steps.level == other.level:
                self.length_rules.append(LengthRule(self._in_a_sentence(), steps, other))

    def source_name(self, index: int) -> str:
        return ""

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        context = Context(
            weights,
            run.training,
            run.num_samples,
            run.key_if_given(),
            run.dtype,
            run.step,
            run.frozen,
        )
        outputs: dict[str, Any] = self._runner.run(inputs, context)
        return Value(jnp.zeros((run.num_samples, 0), jnp.float32), extras=outputs)
