"""Backward passes over a run of a net's layers.

As in Caffe, each layer is differentiated alone, at what the blobs hold. So a program may edit any
blob between two calls, and the gradients follow the edit.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.compat.caffe.passes import Arrays, Inputs, Span, key_of, parameters_of, run_stages
from oarlock.compat.caffe.translation import Translation
from oarlock.compat.caffe.wiring import Flow
from oarlock.proto.caffe_pb2 import EltwiseParameter, LayerParameter
from oarlock.proto.shapes import Shape
from oarlock.topology.compiler.running import Context

_DRAWS = ("Dropout", "Pooling")
# These keep what they need from their forward pass, for so many of their first bottoms.
_REMEMBERED = {
    **dict.fromkeys(("BatchNorm", "Exp", "Pooling", "ROIPooling", "SPP"), 1),
    **dict.fromkeys(("HingeLoss", "InfogainLoss", "SigmoidCrossEntropyLoss", "SoftmaxWithLoss"), 1),
    **dict.fromkeys(("ContrastiveLoss", "EuclideanLoss"), 2),
}


def _of_softmax(message: LayerParameter, y: jax.Array, g: jax.Array) -> jax.Array:
    return y * (g - (g * y).sum(message.softmax_param.axis, keepdims=True))


# These find their derivative from their top.
_FROM_TOP: dict[str, Callable[[LayerParameter, jax.Array, jax.Array], jax.Array]] = {
    "Sigmoid": lambda _, y, g: g * y * (1 - y),
    "TanH": lambda _, y, g: g * (1 - y * y),
    "Softmax": _of_softmax,
}


class Tape:
    """What each layer's latest forward pass depended on.

    Attributes:
        reads: For each value that was kept, its shape, and what gives it as its reader saw it.
        draws: By layer, the seed and the number of that pass.
        state: The layers' own state before it.
    """

    def __init__(self) -> None:
        self.reads: dict[str, tuple[Shape, Callable[[], Any]]] = {}
        self.draws: dict[int, tuple[Any, Any]] = {}
        self.state: dict[str, Any] = {}

    def record(
        self, span: Span, inputs: Inputs, kept: Iterable[str], values: Callable[[], Arrays]
    ) -> None:
        """Note a pass. `values()` has those that are `kept`, and `inputs` the state before it."""
        names, shapes = {*kept}, span.translation.shapes
        for at, stage in enumerate(span.stages, span.start):
            self.draws[at] = inputs.seed, inputs.number
            for name in stage.reads:
                self.reads.pop(name, None)
                if name in inputs.known:
                    self.reads[name] = shapes[name], partial(inputs.known.__getitem__, name)
                elif name in names:
                    self.reads[name] = shapes[name], partial(lambda name: values()[name], name)
        self.state.update(inputs.parameters)


class _Given(NamedTuple):
    parameters: Arrays
    blobs: Arrays
    reads: Arrays
    draws: dict[int, tuple[Any, Any]]
    seeds: Arrays


class Backward:
    """The backward pass of consecutive layers.

    Attributes:
        seeds: The values whose gradient none of these layers sets, so that it comes from outside.
        written: For each blob whose diff it sets, the value whose gradient that is in the end.
    """

    def __init__(
        self, translation: Translation, start: int, stop: int, flow: Flow, training: bool
    ) -> None:
        self.translation, self._flow, self._training = translation, flow, training
        stages = translation.stages
        self._order = [
            at for at in reversed(range(start, stop)) if flow[at] is not None and stages[at].reads
        ]
        self._makers = {value: at for at, stage in enumerate(stages) for value in stage.writes}
        self.seeds: list[str] = []
        self.written: dict[str, str] = {}
        reached: set[str] = set()
        for at in self._order:
            self.seeds += [value for value in stages[at].writes if value not in reached]
            for blob, value in self._passed_to(at):
                self.written[blob] = value
                reached.add(value)
        self._sources = {at: self._sources_of(at) for at in self._order}
        self._compiled = jax.jit(self._gradients)

    def __call__(
        self,
        seeds: Arrays,
        tape: Tape,
        blob: Callable[[str], Any],
        parameters: Callable[[list[str]], Arrays],
    ) -> tuple[Arrays, Arrays]:
        """The gradients by parameter and by value. Those that no seed reaches are left out.

        `blob(name)` gives a blob's content, and `parameters(names)` their values.
        """
        made = self.translation
        blobs: dict[str, Any] = {}
        reads: dict[str, Any] = {}
        used, pending = set(self._order), []
        for at in self._order:
            for value, name in zip(made.stages[at].reads, self._sources[at], strict=True):
                if name is None:
                    pending.append(value)
                elif name not in blobs:
                    blobs[name] = blob(name)
        while pending:
            at = self._makers[value := pending.pop()]
            maker = made.stages[at]
            if value in tape.reads and tape.reads[value][0] == made.shapes[value]:
                reads[value] = tape.reads[value][1]()
            elif at in tape.draws and maker.layers:
                used.add(at)
                pending += maker.reads
            else:
                reads[value] = blob(made.holders[value])
        now = parameters(parameters_of(made, [made.stages[at] for at in sorted(used)]))
        draws = {
            at: tape.draws.get(at, (np.uint32(0), np.uint32(0)))
            for at in used
            if made.stages[at].message.type in _DRAWS
        }
        before = {name: each for name, each in tape.state.items() if name in now}
        arrays = {**now, **{n: each for n, each in before.items() if each.shape == now[n].shape}}
        found: tuple[Arrays, Arrays] = self._compiled(_Given(arrays, blobs, reads, draws, seeds))
        return found

    def _passed_to(self, at: int) -> list[tuple[str, str]]:
        stage = self.translation.stages[at]
        bottoms = zip(stage.message.bottom, stage.reads, self._flow[at] or (), strict=True)
        return [(blob, value) for blob, value, passes in bottoms if passes]

    def _sources_of(self, at: int) -> list[str | None]:
        """For each bottom, the blob that its gradient looks at, or None for what it read then."""
        made = self.translation
        stage, message = made.stages[at], made.stages[at].message
        if message.type in _FROM_TOP:
            return [message.top[0] if made.blobs[message.top[0]] == stage.writes[0] else None]
        if message.type == "ReLU" and message.relu_param.negative_slope >= 0:
            later = (each.message for each in made.stages[at + 1 :])
            if all(each.type == "Dropout" for each in later if message.bottom[0] in each.top):
                # These leave the signs that matter as they were.
                return [message.bottom[0]]
        count = _REMEMBERED.get(message.type, 0)
        if message.type == "Eltwise" and message.eltwise_param.operation == EltwiseParameter.MAX:
            count = len(stage.reads)
        return [
            blob if place >= count and made.blobs[blob] == value else None
            for place, (blob, value) in enumerate(zip(message.bottom, stage.reads, strict=True))
        ]

    def _gradients(self, given: _Given) -> tuple[Arrays, Arrays]:
        made = self.translation

        def run(at: int, trained: Arrays, bottoms: Arrays) -> Arrays:
            key = key_of(*given.draws[at]) if at in given.draws else None
            context = Context({**given.parameters, **trained}, self._training, 1, key)
            return run_stages(made, [made.stages[at]], bottoms, context)[0]

        def seeded(at: int, tops: Arrays, fixed: Arrays, trained: Arrays, free: Arrays) -> Any:
            values = run(at, trained, {**fixed, **free})
            return sum((values[name] * each).sum() for name, each in tops.items())

        @cache
        def as_read(value: str) -> Any:
            """A value that was overwritten in place is computed again."""
            if value in given.reads:
                return given.reads[value]
            at = self._makers[value]
            return run(at, {}, {name: as_read(name) for name in made.stages[at].reads})[value]

        of_values, of_parameters = dict(given.seeds), dict[str, Any]()
        for at in self._order:
            stage, sources = made.stages[at], self._sources[at]
            if not (tops := {name: of_values[name] for name in stage.writes if name in of_values}):
                continue
            bottoms = {
                value: (given.blobs[blob] if blob else as_read(value)).reshape(made.shapes[value])
                for value, blob in zip(stage.reads, sources, strict=True)
            }
            if stage.message.type in _FROM_TOP and sources[0]:
                ((value, y),), (g,) = bottoms.items(), tops.values()
                if self._passed_to(at):
                    of_values[value] = _FROM_TOP[stage.message.type](stage.message, y, g)
                continue
            names = [name for name in parameters_of(made, [stage]) if name in made.graph.trainable]
            own, passed = jax.grad(partial(seeded, at, tops, bottoms), (0, 1))(
                {name: given.parameters[name] for name in names},
                {value: bottoms[value] for _, value in self._passed_to(at)},
            )
            of_values.update(passed)
            for name, each in own.items():
                of_parameters[name] = jnp.add(of_parameters.get(name, 0), each)
        return of_parameters, {
            value: of_values[value] for value in self.written.values() if value in of_values
        }
