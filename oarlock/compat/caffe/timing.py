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
            span, results = machine.span(at, at + 1), tuple(stage.writes)
            forward = partial(jax.jit(partial(_linearized, span, results)), self._inputs_of(span))
            values, pull_back = forward()
            backward = partial(_pulled_back, pull_back, jax.tree.map(jnp.ones_like, values))
            yield stage.message.name, _seconds(forward, count), _seconds(backward, count)

    def whole(self, count: int) -> tuple[float, float]:
        """The time of a forward pass, and of one with its backward pass, without reading data."""
        span = self._machine.whole
        inputs, results = self._inputs_of(span), tuple(span.weights or span.ends)

        @jax.jit
        def both(inputs: Inputs) -> Any:
            values, pull_back = _linearized(span, results, inputs)
            return values, pull_back(jax.tree.map(jnp.ones_like, values))

        forward = partial(span.forward, inputs, results)
        return _seconds(forward, count), _seconds(partial(both, inputs), count)

    def _inputs_of(self, span: Span) -> Inputs:
        return self._inputs._replace(
            parameters={name: self._inputs.parameters[name] for name in span.parameters},
            known={name: self._values[name] for name in span.known},
        )
