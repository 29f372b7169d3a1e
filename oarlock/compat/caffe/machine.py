"""The inside of a net: its data, its blobs, and the passes that fill them."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache, partial
from itertools import pairwise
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
from oarlock.compat.caffe.blobs import Blob, SharingBlob, blobs_of
from oarlock.compat.caffe.data import DATA_TYPES, source_of
from oarlock.compat.caffe.definitions import Definition
from oarlock.compat.caffe.gradients import Backward, Tape
from oarlock.compat.caffe.host import HOST_TYPES, Host
from oarlock.compat.caffe.passes import Arrays, Inputs, Span
from oarlock.compat.caffe.translation import Translation
from oarlock.compat.caffe.translators import TRANSLATORS
from oarlock.compat.caffe.translators.site import Site
from oarlock.compat.caffe.weights import Weights
from oarlock.compat.caffe.wiring import built_layers, gradient_flow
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


def layer_type_list() -> list[str]:
    """The types of layer that a net may have, in order."""
    return sorted({*TRANSLATORS, *DATA_TYPES, *HOST_TYPES})


class _Compiled:
    """A translation, and the passes that have been asked of it."""

    def __init__(self, translation: Translation, training: bool) -> None:
        self.translation = translation
        self.span = cache(partial(Span, translation, training=training))
        self.backward = cache(partial(Backward, translation, training=training))


class Machine:
    """Runs a net: all layers as one compiled function, or those between two on the host.

    With `as_topology` a layer on the host is refused, before any module of the user's is imported.

    Attributes:
        sources, hosts: The data layers, and the layers that run on the host, by their numbers.
        fed: The names of the data layers' tops.
        translation: That of all layers, for the shapes with which they last ran or were reshaped.
        callbacks: Functions of a layer's number, by the moment at which they are called.
    """

    def __init__(
        self, net: Definition, input_shapes: Mapping[str, Shape], seed: int, as_topology: bool
    ) -> None:
        self.net, self.layers = net, built_layers(net)
        data, hosted = self._sorted_by_place(input_shapes)
        if as_topology:
            self.refuse_hosts(hosted)
        random = np.random.default_rng(seed)
        self.sources = {
            at: source_of(Site(net, self.layers[at], []), random.spawn(1)[0], input_shapes)
            for at in data
        }
        self._seed, self._passes = np.uint32(random.integers(2**32)), 0
        self.blobs: ByName[Blob] = ByName("blob", blobs_of(self.layers).items())
        self._lasting: set[str] = set()
        for source in self.sources.values():
            self._lasting.update(source.tops if source.is_input else source.constants)
            for name, shape in source.shapes.items():
                self.blobs[name]._replace(source.constants.get(name, 0), shape)
        # The tops that no compiled layer makes, each with the number of its layer.
        self._roots = {
            top: at
            for at in (*data, *hosted)
            for top in self.layers[at].top
            if top not in self.layers[at].bottom
        }
        self.callbacks: dict[str, list[Callable[[int], object]]] = {}
        self._tape = Tape()
        self.hosts: dict[int, Host] = {}
        own: dict[int, list[Shape]] = {}
        layers, training = self.layers, net.message.state.phase == TRAIN

        @lru_cache(_MOST_SHAPES * (1 + len(hosted)))
        def compiled(count: int, shapes: tuple[tuple[str, Shape], ...]) -> _Compiled:
            return _Compiled(Translation(net, layers, count, dict(shapes), own), training)

        self._compiled = compiled
        for at in hosted:
            if layers[at].bottom:
                self._shape_blobs(self._for_present_shapes(at).translation)
            self.hosts[at] = Host(Site(net, layers[at], []), self.blobs)
            own[at] = self.hosts[at].shapes
        self._followed = {len(layers): self._for_present_shapes(len(layers))}
        self.translation = made = self._followed[len(layers)].translation
        self._shape_blobs(made)
        self.weights = Weights({**made.learned, **made.hidden}, random)
        for at, host in self.hosts.items():
            host.join(self.weights, made.stages[at].uses)
        learns = [any(made.learned[use.name].has_gradient for use in s.uses) for s in made.stages]
        self._flow = gradient_flow(net, layers, learns)

    def _sorted_by_place(self, input_shapes: Mapping[str, Shape]) -> tuple[list[int], list[int]]:
        """The numbers of the data layers, and of those on the host."""
        data, hosted, known = [], [], layer_type_list()
        for at, each in enumerate(self.layers):
            if each.type not in known:
                hint = choices(each.type, known, most=len(known))
                raise self.net.layer_error(each, f"has a type that oarlock does not run. {hint}")
            is_replaced = (
                each.type == "Python" and not each.bottom and input_shapes.keys() & each.top
            )
            if each.type in DATA_TYPES or is_replaced:
                data.append(at)
            elif each.type in HOST_TYPES:
                hosted.append(at)
        self.fed = [top for at in data for top in self.layers[at].top]
        if unknown := [name for name in input_shapes if name not in self.fed]:
            raise UnknownNameError(
                f"input_shapes has {unknown[0]!r}, which is no top of a data layer in this phase. "
                f"{choices(unknown[0], self.fed)}"
            )
        return data, hosted

    def refuse_hosts(self, numbers: Iterable[int]) -> None:
        """Raise if there are any such layers."""
        for at in numbers:
            raise self.net.layer_error(
                self.layers[at],
                "runs in NumPy on the host, so no topology can hold it. Use caffe.Net, or take "
                "the layer out of the net.",
            )

    @property
    def is_one_function(self) -> bool:
        """Whether no Python code needs to run between the layers."""
        return not (self.hosts or self.callbacks)

    @property
    def whole(self) -> Span:
        """All layers, in a net with none on the host."""
        return self._followed[len(self.layers)].span(0, len(self.layers))

    def span(self, start: int, stop: int, last: int | None = None) -> Span:
        """Compiled layers, for the present shapes, in a pass that ends before layer `last`."""
        return self._fitting(start, stop, last or stop).span(start, stop)

    def follow_shapes(self) -> None:
        """Give all blobs the shapes that follow from those of the data layers' tops."""
        for start, stop in self._runs(0, len(self.layers), by_layer=False):
            if start in self.hosts:
                self.hosts[start].reshape()
            else:
                self._follow(stop, ())

    def forward(self, start: int, stop: int) -> float:
        """Run layers, fill all the blobs that they write, and return their loss."""
        if start >= stop:
            raise ArgumentError("The layers start and end are in the wrong order.")
        losses = []
        for first, end in self._runs(start, stop, by_layer=bool(self.callbacks)):
            self._call_back("before_forward", first)
            if first in self.hosts:
                losses.append(self.hosts[first].forward())
            else:
                span = self.advance(first, end, stop)
                written = self._written_by(span)
                values, loss, _ = self.run(span, tuple(written.values()))
                for blob, value in written.items():
                    self.blobs[blob]._replace(values[value], span.translation.shapes[value])
                losses.append(loss)
            self._call_back("after_forward", first)
        return sum(map(float, losses))

    def advance(self, start: int, stop: int, last: int | None = None) -> Span:
        """Give the data layers among some compiled layers their next batch."""
        for at, source in self.sources.items():
            for name, values in source.take().items() if start <= at < stop else ():
                self.blobs[name]._replace(values, values.shape)
        return self.span(start, stop, last)

    def run(self, span: Span, wanted: tuple[str, ...]) -> tuple[Arrays, Any, Inputs]:
        """One pass on the blobs as they are: the values wanted, the loss, and what went in."""
        self._passes += 1
        made = span.translation
        known = {value: self._read(made, blob) for value, blob in span.known.items()}
        parameters = self.weights.on_device(span.parameters)
        inputs = Inputs(parameters, known, self._seed, np.uint32(self._passes))
        values, state, loss = span.forward(inputs, self._seeds(made, span.weights), wanted)
        self._tape.record(span, _with_state_alone(made, inputs), wanted, lambda: values)
        for name, array in state.items():
            self.weights.write(name, array)
        return values, loss, inputs

    def backward(self, start: int, stop: int) -> None:
        """Add to the parameters' diffs, and set those of the blobs."""
        if start >= stop:
            raise ArgumentError("backward goes down from start to end, which is the earlier layer.")
        for first, end in reversed(self._runs(start, stop, by_layer=bool(self.callbacks))):
            self._call_back("before_backward", first)
            if first not in self.hosts:
                self._compiled_backward(
                    self._fitting(first, end, stop).backward(first, end, self._flow)
                )
            elif (passes := self._flow[first]) is not None:
                self.hosts[first].backward(passes)
            self._call_back("after_backward", first)

    def edited_seed(self) -> str | None:
        """A blob from whose diff a backward pass starts, if that is not just its loss weight."""
        plan = self._whole_backward()
        for value in plan.seeds:
            blob = self._seeding_blob(plan.translation, value)
            if blob and not blob._memory(diff=True).is_all(blob._loss_weight):
                return blob.name
        return None

    def show(self, inputs: Inputs, ready: Mapping[str, Any], *, with_diffs: bool) -> None:
        """Have the blobs show a pass that has been made, and make it again only if they are read.

        `ready` has the blobs that are known already. The parameters must be copies.
        """
        span, plan, own = self.whole, self._whole_backward(), Tape()
        wanted = tuple(span.last.values())
        values = cache(lambda: span.forward(inputs, {}, wanted)[0])
        before = _with_state_alone(span.translation, inputs)
        for tape in (own, self._tape):
            tape.record(span, before, wanted, values)

        def content(blob: str) -> Any:
            return values()[span.last[blob]]

        @cache
        def gradients() -> Arrays:
            shapes = span.translation.shapes
            seeds = {name: np.full(shapes[name], w, np.float32) for name, w in span.weights.items()}
            return plan(
                seeds, own, content, lambda names: {n: inputs.parameters[n] for n in names}
            )[1]

        for blob, value in self._written_by(span).items():
            # A layer that ran in place on an input would otherwise change the next pass's.
            if blob not in self._lasting:
                self.blobs[blob]._replace(partial(content, blob), span.translation.shapes[value])
        for blob, source in ready.items():
            if blob not in self._lasting:
                self.blobs[blob]._memory().set(source)
        for blob, value in plan.written.items() if with_diffs else ():
            self.blobs[blob]._memory(diff=True).set(lambda value=value: gradients().get(value, 0))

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

    def overwritten_inputs(self) -> dict[str, Any]:
        """The content of each input that a layer changes in place."""
        names = self.translation.in_place & self._lasting
        return {name: self.blobs[name]._data.snapshot() for name in names}

    def _runs(self, start: int, stop: int, *, by_layer: bool) -> list[tuple[int, int]]:
        cuts = range(start, stop) if by_layer else [at + d for at in self.hosts for d in (0, 1)]
        return list(pairwise(sorted({start, stop, *(at for at in cuts if start < at < stop)})))

    def _call_back(self, moment: str, at: int) -> None:
        for callback in self.callbacks.get(moment, ()):
            callback(at)

    def _for_present_shapes(self, count: int) -> _Compiled:
        shapes = ((top, self.blobs[top].shape) for top, at in self._roots.items() if at < count)
        return self._compiled(count, tuple(shapes))

    def _fitting(self, start: int, stop: int, last: int) -> _Compiled:
        """A translation for some layers. Those from `last` on need not fit the present shapes."""
        layers = self.layers[start:stop]
        names = {name for each in layers for name in (*each.bottom, *each.top)}
        for count in sorted(self._followed, reverse=True):
            made = self._followed[count].translation
            if count >= stop and all(self.blobs[n].shape == made.shape_of(n) for n in names):
                self.weights.declare(made.hidden)
                return self._followed[count]
        earlier = {name for each in self.layers[:start] for name in each.top}
        return self._follow(min([last, *(at for at in self.hosts if at > start)]), names & earlier)

    def _follow(self, count: int, kept: Iterable[str]) -> _Compiled:
        """Have the first layers take up the inputs' shapes, unless a `kept` blob would change."""
        compiled = self._for_present_shapes(count)
        made = compiled.translation
        for name, parameter in made.learned.items():
            if parameter.shape != (shape := self.translation.learned[name].shape):
                shapes = {top: self.blobs[top].shape for top in self._roots}
                raise ConfigError(
                    f"With the inputs {shapes}, blob {name!r} would need shape {parameter.shape}, "
                    f"but it has shape {shape}. Reshape only the axes that no weight depends on."
                )
        for name in kept:
            self._checked(made, name)
        self._followed[count] = compiled
        if count == len(self.layers):
            self.translation = made
        self.weights.declare(made.hidden)
        self._shape_blobs(made)
        return compiled

    def _shape_blobs(self, made: Translation) -> None:
        for name in made.blobs.keys() - self._roots.keys():
            if self.blobs[name].shape != made.shape_of(name):
                self.blobs[name]._replace(0, made.shape_of(name))

    def _written_by(self, span: Span) -> dict[str, str]:
        return {
            blob: value
            for blob, value in span.last.items()
            if value not in span.known and not isinstance(self.blobs[blob], SharingBlob)
        }

    def _whole_backward(self) -> Backward:
        return self._followed[len(self.layers)].backward(0, len(self.layers), self._flow)

    def _compiled_backward(self, plan: Backward) -> None:
        made = plan.translation
        seeds = self._seeds(made, plan.seeds)
        if seeds:
            read = partial(self._read, made)
            of_parameters, of_values = plan(seeds, self._tape, read, self.weights.on_device)
        else:
            of_parameters = of_values = {}
        for name, gradient in of_parameters.items():
            self.weights.diffs[name].add(gradient)
        for blob, value in plan.written.items():
            self.blobs[blob]._memory(diff=True).set(of_values.get(value, 0))

    def _seeding_blob(self, made: Translation, value: str) -> Blob | None:
        """None for a loss with no top, or in place, where `backward` overwrites the diff."""
        blob = made.holders.get(value)
        is_lost = value in made.weights and blob in made.in_place
        return None if blob is None or is_lost else self.blobs[blob]

    def _seeds(self, made: Translation, values: Iterable[str]) -> Arrays:
        """The diffs of these values, less those that are all zeros."""
        seeds = {}
        for value in values:
            shape = made.shapes[value]
            if (blob := self._seeding_blob(made, value)) is None:
                seeds[value] = np.full(shape, made.weights.get(value, 0), np.float32)
            elif not blob._memory(diff=True).is_all(0):
                seeds[value] = self._checked(made, blob.name).diff.copy()
        return seeds

    def _read(self, made: Translation, name: str) -> Any:
        return self._checked(made, name)._memory().snapshot()

    def _checked(self, made: Translation, name: str) -> Blob:
        blob, shape = self.blobs[name], made.shape_of(name)
        if blob.shape != shape:
            raise ArgumentError(
                f"Blob {name!r} has shape {blob.shape}, but the net's inputs give it {shape}. "
                "Reshape the inputs, and call net.reshape() before you fill other blobs."
            )
        return blob


def _with_state_alone(made: Translation, inputs: Inputs) -> Inputs:
    state = {name: each for name, each in inputs.parameters.items() if name in made.graph.state}
    return inputs._replace(parameters=copied(state) if state else {})
