"""Timing a net: each layer compiled alone, and then all of them together."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.compat.caffe.net import Net
from oarlock.compat.caffe.passes import Arrays, Inputs, Span

_wait_for: Callable[[Any], Any] = jax.block_until_ready
_pulled_back = jax.jit(lambda pull_back, seeds: pull_back(seeds))


def _seconds(function: Callable[[], Any], count: int) -> float:
    """For one call, after a first one that compiles."""
    _wait_for(function())
    start = time.perf_counter()
    for _ in range(count):
        _wait_for(function())
    return (time.perf_counter() - start) / count


def _linearized(span: Span, results: tuple[str, ...], inputs: Inputs) -> Any:
    """`results`, and the function for the gradients that training would need."""
    made = span.translation

    def function(parameters: Arrays, known: Arrays) -> Arrays:
        given = inputs._replace(
            parameters={**inputs.parameters, **parameters}, known={**inputs.known, **known}
        )
        values, _ = span.values(given)
        return {name: values[name] for name in results}

    return jax.vjp(
        function,
        {name: each for name, each in inputs.parameters.items() if name in made.graph.trainable},
        {name: each for name, each in inputs.known.items() if name not in made.without_gradient},
    )


class Timer:
    """Measures passes over one batch. Times are mean seconds, and leave out compiling.

    Attributes:
        loss: That of the batch.
    """

    def __init__(self, net: Net) -> None:
        self._machine = machine = net._machine
        if not machine.is_one_function:
            self.loss = machine.forward(0, len(net.layers))
            return
        span = machine.advance(0, len(net.layers))
        everything = tuple(machine.translation.shapes)
        self._values, loss, self._inputs = machine.run(span, everything)
        self.loss = float(loss)

    def layers(self, count: int) -> Iterator[tuple[str, float, float]]:
        """Each layer's name, and its time forward and backward."""
        machine = self._machine
        for at, stage in enumerate(machine.translation.stages):
            if at in machine.sources:
                yield stage.message.name, _seconds(machine.sources[at].take, count), 0
                continue
            if not machine.is_one_function:
                yield stage.message.name, *self._through_blobs(at, at + 1, count)
                continue
            span, results = machine.span(at, at + 1), tuple(stage.writes)
            forward = partial(jax.jit(partial(_linearized, span, results)), self._inputs_of(span))
            values, pull_back = forward()
            backward = partial(_pulled_back, pull_back, jax.tree.map(jnp.ones_like, values))
            yield stage.message.name, _seconds(forward, count), _seconds(backward, count)

    def whole(self, count: int) -> tuple[float, float]:
        """The time of a forward pass, and of one with its backward pass, without reading data."""
        machine = self._machine
        if not machine.is_one_function:
            forth, back = self._through_blobs(0, len(machine.layers), count)
            return forth, forth + back
        span = machine.whole
        outputs = (span.last[name] for name in span.translation.outputs)
        inputs, results = self._inputs_of(span), tuple(span.weights or outputs)

        @jax.jit
        def both(inputs: Inputs) -> Any:
            values, pull_back = _linearized(span, results, inputs)
            return values, pull_back(jax.tree.map(jnp.ones_like, values))

        forward = partial(span.forward, inputs, {}, results)
        return _seconds(forward, count), _seconds(partial(both, inputs), count)

    def _through_blobs(self, start: int, stop: int, count: int) -> tuple[float, float]:
        """Forward and backward as `Net` runs them, which a net with layers on the host needs."""
        machine = self._machine
        layers = machine.layers[start:stop]
        blobs = [machine.blobs[name] for each in layers for name in (*each.bottom, *each.top)]
        uses = [use for each in machine.translation.stages[start:stop] for use in each.uses]

        def forward() -> Any:
            machine.forward(start, stop)
            return [each._memory().snapshot() for each in blobs]

        def backward() -> Any:
            machine.backward(start, stop)
            diffs = [machine.weights.diffs[use.name] for use in uses]
            return [each.snapshot() for each in (*diffs, *(b._memory(diff=True) for b in blobs))]

        return _seconds(forward, count), _seconds(backward, count)

    def _inputs_of(self, span: Span) -> Inputs:
        return self._inputs._replace(
            parameters={name: self._inputs.parameters[name] for name in span.parameters},
            known={name: self._values[name] for name in span.known},
        )
