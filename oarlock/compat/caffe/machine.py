"""The inside of a net: its data, its blobs, and the passes that fill them."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache, partial
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.base.errors import (
    ArgumentError,
    ConfigError,
    StaleEventError,
    UnknownNameError,
    choices,
)
from oarlock.compat.caffe.blobs import Blob
from oarlock.compat.caffe.data import DATA_TYPES, source_of
from oarlock.compat.caffe.definitions import Definition
from oarlock.compat.caffe.layers.site import Site
from oarlock.compat.caffe.passes import Arrays, Inputs, Span
from oarlock.compat.caffe.translation import Translation, check_types
from oarlock.compat.caffe.weights import Weights
from oarlock.compat.caffe.wiring import built_layers
from oarlock.proto.caffe_pb2 import TRAIN
from oarlock.proto.shapes import Shape

T = TypeVar("T")

_MOST_SHAPES = 32

copied: Callable[[Arrays], Arrays] = jax.jit(partial(jax.tree.map, jnp.copy))
"""Arrays that outlive the training step which destroys the given ones."""


class ByName(dict[str, T]):
    """A dict whose KeyError says what there is."""

    def __init__(self, noun: str, items: Iterable[tuple[str, T]] = ()) -> None:
        super().__init__(items)
        self._noun = noun

    def __missing__(self, name: str) -> NoReturn:
        raise UnknownNameError(f"The net has no {self._noun} {name!r}. {choices(name, self)}")


class Machine:
    """Runs a net.

    Attributes:
        sources: The data layers, by their numbers.
        fed: The names of their tops.
        translation: That for the shapes which those had when the net last ran or was reshaped.
    """

    def __init__(self, net: Definition, input_shapes: Mapping[str, Shape], seed: int) -> None:
        self.net, layers = net, built_layers(net)
        check_types(net, layers)
        data = {at: each for at, each in enumerate(layers) if each.type in DATA_TYPES}
        self.fed = [top for each in data.values() for top in each.top]
        if unknown := [name for name in input_shapes if name not in self.fed]:
            raise UnknownNameError(
                f"input_shapes has {unknown[0]!r}, which is no top of a data layer in this phase. "
                f"{choices(unknown[0], self.fed)}"
            )
        random = np.random.default_rng(seed)
        self.sources = {
            at: source_of(Site(net, each, []), random.spawn(1)[0], input_shapes)
            for at, each in data.items()
        }
        self._seed, self._passes = np.uint32(random.integers(2**32)), 0
        fed = self.fed

        @lru_cache(_MOST_SHAPES)
        def translate(shapes: tuple[Shape, ...]) -> tuple[Translation, Callable[[int, int], Span]]:
            made = Translation(net, layers, dict(zip(fed, shapes, strict=True)))
            return made, cache(partial(Span, made, training=net.message.state.phase == TRAIN))

        self._translate = translate
        shapes = {
            top: shape for each in self.sources.values() for top, shape in each.shapes.items()
        }
        self.translation, self.span = translate(tuple(shapes[name] for name in fed))
        made = self.translation
        self.weights = Weights({**made.learned, **made.hidden}, random)
        self.blobs: ByName[Blob] = ByName("blob")
        for name, value in made.blobs.items():
            shape = shapes.get(name, made.shapes[value])
            self.blobs[name] = Blob(name, shape, made.weights.get(value, 0.0))
        self._lasting: set[str] = set()
        for source in self.sources.values():
            self._lasting.update(source.tops if source.is_input else source.constants)
            for name, values in source.constants.items():
                self.blobs[name]._data.set(values)
        # Of the last forward pass: what it read, and the layers' state before it.
        self._last = Inputs({}, {}, self._seed, np.uint32(0))

    @property
    def whole(self) -> Span:
        """All layers."""
        return self.span(0, len(self.translation.stages))

    def follow_shapes(self) -> None:
        """Take up the present shapes of the data layers' tops."""
        made, span = self._translate(tuple(self.blobs[name].shape for name in self.fed))
        if made is self.translation:
            return
        for name, parameter in made.learned.items():
            if parameter.shape != (shape := self.translation.learned[name].shape):
                shapes = {name: self.blobs[name].shape for name in self.fed}
                raise ConfigError(
                    f"With the inputs {shapes}, blob {name!r} would need shape {parameter.shape}, "
                    f"but it has shape {shape}. Reshape only the axes that no weight depends on."
                )
        self.translation, self.span = made, span
        self.weights.declare(made.hidden)
        self._last = self._last._replace(parameters={}, known={})
        for name, value in made.blobs.items():
            if name not in self.fed and self.blobs[name].shape != made.shapes[value]:
                self.blobs[name]._replace(0, made.shapes[value])

    def forward(self, start: int, stop: int) -> Any:
        """Run layers, fill all the blobs that they write, and return their loss."""
        span = self.advance(start, stop)
        written = {blob: value for blob, value in span.last.items() if value not in span.known}
        values, loss, _ = self.run(span, tuple(written.values()))
        for blob, value in written.items():
            self.blobs[blob]._replace(values[value], span.translation.shapes[value])
        return loss

    def advance(self, start: int, stop: int) -> Span:
        """Give the data layers among some layers their next batch."""
        if start >= stop:
            raise ArgumentError("The layers start and end are in the wrong order.")
        for at, source in self.sources.items():
            for name, values in source.take().items() if start <= at < stop else ():
                self.blobs[name]._replace(values, values.shape)
        self.follow_shapes()
        return self.span(start, stop)

    def run(self, span: Span, wanted: tuple[str, ...]) -> tuple[Arrays, Any, Inputs]:
        """One pass on the blobs as they are: the values wanted, the loss, and what went in."""
        self._passes += 1
        known = {value: self._read(blob, value) for value, blob in span.known.items()}
        parameters = self.weights.on_device(span.parameters)
        inputs = Inputs(parameters, known, self._seed, np.uint32(self._passes))
        values, loss, state = span.forward(inputs, wanted)
        self._remember(inputs)
        for name, array in state.items():
            self.weights.write(name, array)
        return values, loss, inputs

    def backward(self, start: int, stop: int) -> None:
        """Add to the parameters' diffs, and set those of the blobs."""
        if start >= stop:
            raise ArgumentError("backward goes down from start to end, which is the earlier layer.")
        self.follow_shapes()
        span, last = self.span(start, stop), self._last
        known = {
            value: last.known[value] if value in last.known else self._read(blob, value)
            for value, blob in span.known.items()
        }
        now = self.weights.on_device(span.parameters)
        parameters = {name: last.parameters.get(name, each) for name, each in now.items()}
        seeds: dict[str, Any] = dict(span.weights)
        for value, blob in span.ends.items():
            # In place, the diff that the last call left is not that of this value.
            if not (value in seeds and span.first[blob] != value):
                seeds[value] = self.blobs[blob].diff.copy()
        seeds = {value: seed for value, seed in seeds.items() if np.any(seed)}
        of_parameters, of_values = span.backward(
            last._replace(parameters=parameters, known=known), seeds
        )
        for name, gradient in of_parameters.items():
            diff = self.weights.diffs[name].get()
            diff += np.asarray(gradient).reshape(diff.shape)
        for blob, value in span.first.items():
            if value in of_values:
                self.blobs[blob]._diff.set(of_values[value])

    def show(self, inputs: Inputs, ready: Mapping[str, Any]) -> None:
        """Have the blobs show a pass that has been made, and make it again only if they are read.

        `ready` has the blobs that are known already. The parameters must be copies.
        """
        span = self.whole
        # A layer that ran in place on an input would otherwise change the next pass's.
        written = {
            blob: value
            for blob, value in span.last.items()
            if value not in span.known and blob not in self._lasting
        }
        values = cache(lambda: span.forward(inputs, tuple(written.values()))[0])
        diffs = cache(lambda: span.backward(inputs, span.weights)[1])
        self._remember(inputs)
        for blob, value in written.items():
            source = ready.get(blob, lambda value=value: values()[value])
            self.blobs[blob]._replace(source, span.translation.shapes[value])
            if value not in span.ends and span.first[blob] not in span.translation.without_gradient:
                self.blobs[blob]._diff.set(lambda blob=blob: diffs()[span.first[blob]])

    def withhold(self) -> None:
        """Have the blobs that layers compute refuse to show an earlier pass as the latest."""

        def refuse() -> NoReturn:
            raise StaleEventError(
                "This blob was not kept: a solver keeps the blobs of the last iteration of each "
                "step() call that runs to its end. Use step(1), or net.forward()."
            )

        for name, blob in self.blobs.items():
            if name not in self.fed:
                blob._data.withhold(refuse)

    def _remember(self, inputs: Inputs) -> None:
        state = self.translation.graph.state
        before = {name: each for name, each in inputs.parameters.items() if name in state}
        self._last = inputs._replace(parameters=copied(before) if before else {})

    def _read(self, name: str, value: str) -> Any:
        blob, shape = self.blobs[name], self.translation.shapes[value]
        if blob.shape != shape:
            raise ArgumentError(
                f"Blob {name!r} has shape {blob.shape}, but the net's inputs give it {shape}. "
                "Reshape an input, and the other blobs follow."
            )
        return blob.data.copy()
