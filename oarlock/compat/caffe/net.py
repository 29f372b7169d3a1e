"""A Caffe net, as pycaffe shows it."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import wraps
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oarlock import parameters
from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError, UnknownNameError, choices
from oarlock.base.files import PathLike, as_path
from oarlock.compat.caffe.blobs import BaseBlob, Blob, copy_into
from oarlock.compat.caffe.data.sources import MemorySource
from oarlock.compat.caffe.definitions import Definition, definition_of
from oarlock.compat.caffe.fillers import Array
from oarlock.compat.caffe.host.layer import Layer
from oarlock.compat.caffe.machine import ByName, Machine
from oarlock.compat.caffe.models import is_hdf5, matches, write_hdf5_model, write_model
from oarlock.compat.caffe.process import notify, seed_or_new
from oarlock.compat.caffe.weights import ParameterBlob
from oarlock.proto import ModelConfig
from oarlock.proto.blobs import blob_to_array
from oarlock.proto.caffe_pb2 import TEST, TRAIN, NetParameter, NetState
from oarlock.proto.shapes import Shape

_PHASES: dict[object, Any] = {TRAIN: TRAIN, TEST: TEST, "TRAIN": TRAIN, "TEST": TEST}


def _is_phase(value: object) -> bool:
    return isinstance(value, int | str) and not isinstance(value, bool) and value in _PHASES


def _in_pycaffes_forms(init: Callable[..., None]) -> Callable[..., None]:
    """pycaffe has two other orders of the arguments, and calls the first `network_file`."""

    @wraps(init)
    def arranged(net: "Net", *given: Any, **named: Any) -> None:
        if "network_file" in named and "prototxt" not in named:
            named["prototxt"] = named.pop("network_file")
        order = None
        if len(given) > 2 and _is_phase(given[1]) and isinstance(given[2], int):
            order = ("prototxt", "phase", "level", "stages", "weights")
        elif len(given) > 2 and isinstance(given[1], str | os.PathLike) and _is_phase(given[2]):
            order = ("prototxt", "weights", "phase", "level", "stages")
        if order is None:
            init(net, *given, **named)
        else:
            init(net, *given[len(order) :], **dict(zip(order, given, strict=False)), **named)

    return arranged


class NetLayer(NamedTuple):
    """One of `net.layers`."""

    type: str
    blobs: list[ParameterBlob]


class Net:
    """A net in one phase. `Net(prototxt, weights, phase)` works too.

    Args:
        prototxt: The net's file, or a NetParameter.
        phase: TRAIN or TEST, or its name.
        weights: A file to `copy_from`.
        level, stages: With the phase, they pick the layers. The file's own stages count too.
        input_shapes: Shapes for tops of data layers. Such a layer reads no data, and its tops
            are inputs.
        seed: Makes fillers, dropout and transforms repeatable.

    Attributes:
        blobs: What flows between the layers, by name.
        params: The blobs of each layer that has any, by the layer's name.
        inputs, outputs: The names of the Input layers' tops, and of the blobs that no layer reads.
        layers, layer_dict: Each layer's `type` and `blobs`, in order and by name. That of a
            Python layer is the object of your class.
        bottom_names, top_names: The blobs of each layer.
        blob_loss_weights, losses: Each blob's weight in the loss, and the names of those with one.

    Example:
        >>> from oarlock.compat import caffe
        >>> spec = caffe.NetSpec()
        >>> spec.data = caffe.layers.Input(shape={"dim": [1, 3]})
        >>> spec.score = caffe.layers.InnerProduct(spec.data, num_output=2)
        >>> net = caffe.Net(spec.to_proto(), caffe.TEST)
        >>> {name: blob.data.shape for name, blob in net.blobs.items()}
        {'data': (1, 3), 'score': (1, 2)}
    """

    _as_topology: ClassVar[bool] = False

    @_in_pycaffes_forms
    def __init__(
        self,
        prototxt: PathLike | NetParameter | Definition,
        phase: int | str,
        weights: PathLike | None = None,
        level: int = 0,
        stages: Sequence[str] | None = None,
        *,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        seed: int | None = None,
    ) -> None:
        given = _state(phase, level, stages)
        net = definition_of(prototxt)
        state = net.message.state
        state.MergeFrom(given)
        machine = Machine(net, _shapes(input_shapes), seed_or_new(seed), self._as_topology)
        self._machine = machine
        self.name, self.phase = net.message.name, state.phase

        self._stages = built = machine.translation.stages
        self._layer_names = [stage.message.name for stage in built]
        self.blobs: Mapping[str, Blob] = machine.blobs
        self.inputs = [
            top for each in machine.sources.values() if each.is_input for top in each.tops
        ]
        self.outputs = list(machine.translation.outputs)
        self.layers: list[NetLayer | Layer] = [
            machine.hosts[at].layer
            if at in machine.hosts
            else NetLayer(s.message.type, [ParameterBlob(machine.weights, use) for use in s.uses])
            for at, s in enumerate(built)
        ]
        named = list(zip(self._layer_names, self.layers, strict=True))
        self.layer_dict = ByName("layer", named)
        self.params: Mapping[str, Sequence[BaseBlob]] = ByName(
            "layer with blobs", ((name, each.blobs) for name, each in named if each.blobs)
        )
        self.bottom_names = ByName("layer", ((s.message.name, [*s.message.bottom]) for s in built))
        self.top_names = ByName("layer", ((s.message.name, [*s.message.top]) for s in built))
        self.blob_loss_weights = {name: blob._loss_weight for name, blob in self.blobs.items()}
        self.losses = [name for name, weight in self.blob_loss_weights.items() if weight]
        # Scripts use these members of pycaffe, whatever their names say.
        self._blob_names, self._blobs = list(self.blobs), list(self.blobs.values())
        self._blob_loss_weights = list(self.blob_loss_weights.values())
        self._inputs, self._outputs = self._ids(self.inputs), self._ids(self.outputs)

        inline = {
            f"{stage.message.name}/{at}": blob_to_array(blob, f"A blob of {stage.message.name!r}")
            for stage in built
            for at, blob in enumerate(stage.message.blobs)
        }
        self._copy_in(inline, net.origin)
        if weights is not None:
            self.copy_from(weights)

    @property
    def topology(self) -> ModelConfig:
        """The net as a ModelConfig, whose layers are named after its blobs."""
        self._machine.refuse_hosts(self._machine.hosts)
        self.reshape()
        config = ModelConfig()
        config.CopyFrom(self._machine.translation.config)
        return config

    @property
    def parameters(self) -> Any:
        """The pool of `topology`. It holds the net's own weights, so training it trains the net."""
        if not self._machine.hosts:
            self.reshape()
        return self._machine.weights.pool()

    def forward(
        self,
        blobs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **inputs: ArrayLike,
    ) -> dict[str, Array]:
        """Run the layers from `start` to `end`, and return copies of the outputs and of `blobs`.

        Inputs that are given are copied in first, and take the shape of what is given if it has
        their number of axes. With an `end`, the outputs are that layer's tops.

        Args:
            blobs: The names of further blobs to return.
            start: The name of the first layer to run.
            end: The name of the last.
            **inputs: An array for each input blob, by name. Images are [batch, channels, height,
                width].

        Example:
            >>> import numpy as np
            >>> from oarlock.compat import caffe
            >>> spec = caffe.NetSpec()
            >>> spec.data = caffe.layers.Input(shape={"dim": [1, 3]})
            >>> spec.score = caffe.layers.InnerProduct(spec.data, num_output=2)
            >>> net = caffe.Net(spec.to_proto(), caffe.TEST)
            >>> net.forward(data=np.ones((5, 3)))["score"].shape
            (5, 2)
        """
        first, last = self._index(start, 0), self._index(end, len(self.layers) - 1)
        wanted = self._named(self.outputs if end is None else self.top_names[end], blobs)
        for name, values in inputs.items():
            if name not in self.inputs:
                raise UnknownNameError(
                    f"The net has no input {name!r}. {choices(name, self.inputs)}"
                )
            blob, shape = self.blobs[name], getattr(values, "shape", ())
            if len(shape) == len(blob.shape):
                blob.reshape(shape)
            copy_into(blob.data, values, f"Input {name!r}")
        self._machine.forward(first, last + 1)
        return {name: blob.data.copy() for name, blob in wanted.items()}

    def forward_all(self, blobs: Iterable[str] | None = None, **inputs: Any) -> dict[str, Array]:
        """`forward` on any number of samples, a batch at a time. The last is filled with zeros."""
        if inputs.keys() != set(self.inputs):
            raise ArgumentError(f"forward_all needs samples for each of {self.inputs}.")
        names = _listed(blobs)
        parts = [self.forward(names, None, None, **batch) for batch in self._batch(inputs)]
        return self._joined(parts, inputs)

    def forward_backward_all(
        self, blobs: Iterable[str] | None = None, diffs: Iterable[str] | None = None, **given: Any
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """`forward` and `backward` on any number of samples, and what they return for all of them.

        `given` has samples for the inputs, and for the `diff` of outputs, each by its blob's name.
        """
        names, more, results = _listed(blobs), _listed(diffs), []
        for batch in self._batch(given):
            seeds = {name: batch.pop(name) for name in given if name not in self.inputs}
            found = self.forward(names, None, None, **batch)
            results.append((found, self.backward(more, None, None, **seeds)))
        values, gradients = (self._joined(parts, given) for parts in zip(*results, strict=True))
        return values, gradients

    def backward(
        self,
        diffs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **outputs: ArrayLike,
    ) -> dict[str, Array]:
        """Add the gradients to the parameters' `diff`, going from layer `start` down to `end`.

        It starts from the `diff` of the outputs, which may be given, and is the loss weight unless
        set. It returns copies of the `diff` of the inputs, or of `end`'s bottoms, and of `diffs`.
        """
        last, first = self._index(start, len(self.layers) - 1), self._index(end, 0)
        wanted = self._named(self.inputs if end is None else self.bottom_names[end], diffs)
        for name, values in outputs.items():
            self.blobs[name].diff = values
        self._machine.backward(first, last + 1)
        return {name: blob.diff.copy() for name, blob in wanted.items()}

    def function(self) -> Callable[..., dict[str, Array] | None]:
        """Dragon's form of one pass: `f(return_outputs=True, **inputs)`.

        It runs `forward`, and in the phase TRAIN also `backward`. The parameters' `diff` adds up
        from one solver's update to the next.
        """

        def run(return_outputs: bool = True, **inputs: ArrayLike) -> dict[str, Array] | None:
            outputs = self.forward(None, None, None, **inputs)
            if self.phase == TRAIN:
                if self._machine.weights.diffs_are_updates:
                    self.clear_param_diffs()
                self._backward(len(self.layers) - 1, 0)
            return outputs if return_outputs else None

        return run

    def before_forward(self, run: Callable[[int], object]) -> None:
        """Have `run(number)` called before each layer. Each layer is then compiled alone."""
        self._add_callback("before_forward", run)

    def after_forward(self, run: Callable[[int], object]) -> None:
        """Have `run(number)` called when a layer has filled its tops, which it may edit."""
        self._add_callback("after_forward", run)

    def before_backward(self, run: Callable[[int], object]) -> None:
        """Have `run(number)` called before each layer's backward pass."""
        self._add_callback("before_backward", run)

    def after_backward(self, run: Callable[[int], object]) -> None:
        """Have `run(number)` called when a layer has set its diffs, which it may edit."""
        self._add_callback("after_backward", run)

    def reshape(self) -> None:
        """Give all blobs the shapes that follow from those of the inputs."""
        self._machine.follow_shapes()

    def clear_param_diffs(self) -> None:
        """Set the parameters' `diff` to zero."""
        self._machine.weights.clear_diffs()

    def set_input_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Give the first MemoryData layer its samples."""
        found = [each for each in self._machine.sources.values() if isinstance(each, MemorySource)]
        if not found:
            raise ArgumentError("set_input_arrays needs a MemoryData layer, and the net has none.")
        found[0].set_arrays(data, labels)

    def copy_from(self, weights: PathLike) -> list[str]:
        """Load the layers that a weight file has, by name. An error leaves all as they were.

        It prints and returns the names of the layers that the file has no weights for.
        """
        path = as_path(weights, "weights")
        loaded = self._copy_in(dict(parameters.load(path)), str(path))
        missing = [
            stage.message.name
            for stage in self._stages
            if any(use.name not in loaded for use in stage.uses)
        ]
        if missing:
            notify(
                f"{path} has no weights for these layers, which keep theirs: {', '.join(missing)}"
            )
        return missing

    load_hdf5 = copy_from

    def save(self, path: PathLike) -> None:
        """Write a `.caffemodel` atomically, or HDF5 if `path` ends in `.h5`.

        Args:
            path: The file to write.

        Example:
            >>> from oarlock.compat import caffe
            >>> spec = caffe.NetSpec()
            >>> spec.data = caffe.layers.Input(shape={"dim": [1, 3]})
            >>> spec.score = caffe.layers.InnerProduct(spec.data, num_output=2)
            >>> net = caffe.Net(spec.to_proto(), caffe.TEST)
            >>> net.save("net.caffemodel")
            >>> loaded = caffe.Net(spec.to_proto(), caffe.TEST, "net.caffemodel")
            >>> loaded.params["score"][0].data.shape
            (2, 3)
        """
        if is_hdf5(as_path(path)):
            self.save_hdf5(path)
        else:
            write_model(as_path(path), self.name, self._stages, self._machine.weights)

    def save_hdf5(self, path: PathLike) -> None:
        """Write the weights in Caffe's HDF5 format, atomically."""
        write_hdf5_model(as_path(path), self._stages, self._machine.weights)

    def share_with(self, other: "Net") -> None:
        """From now on use the very weights of `other`'s layers, for those of the same names."""
        if not isinstance(other, Net):
            raise ArgumentError(f"share_with needs a Net, got {describe(other)}.")
        theirs = {
            f"{stage.message.name}/{at}": use
            for stage in reversed(other._stages)
            for at, use in enumerate(stage.uses)
        }
        shapes = {key: use.shape for key, use in theirs.items()}
        for use, key in list(matches(self._stages, shapes, other._machine.net.origin)):
            self._machine.weights.share(use.name, other._machine.weights, theirs[key].name)

    _set_input_arrays = set_input_arrays

    def _forward(self, start: int, end: int) -> float:
        return self._machine.forward(self._number(start), self._number(end) + 1)

    def _backward(self, start: int, end: int) -> None:
        self._machine.backward(self._number(end), self._number(start) + 1)

    def _top_ids(self, layer: int) -> list[int]:
        return self._ids(self._stages[layer].message.top)

    def _bottom_ids(self, layer: int) -> list[int]:
        return self._ids(self._stages[layer].message.bottom)

    def _ids(self, blobs: Iterable[str]) -> list[int]:
        return [self._blob_names.index(name) for name in blobs]

    def _number(self, given: int) -> int:
        return whole_number("A layer's number", given, 0, len(self.layers) - 1)

    def _add_callback(self, moment: str, run: Callable[[int], object]) -> None:
        if not callable(run):
            raise ArgumentError(f"{moment} needs a function, got {describe(run)}.")
        self._machine.callbacks.setdefault(moment, []).append(run)

    def _batch(self, samples: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        counts = {name: len(each) for name, each in samples.items()}
        if len({*counts.values()}) != 1 or 0 in counts.values():
            raise ArgumentError(
                f"Each blob needs equally many samples, and some, but has {counts}."
            )
        size = self.blobs[next(iter(samples))].num
        for at in range(0, max(counts.values()), size):
            batch = {name: np.asarray(each[at : at + size]) for name, each in samples.items()}
            yield {
                name: np.pad(rows, [(0, size - len(rows)), *[(0, 0)] * (rows.ndim - 1)])
                for name, rows in batch.items()
            }

    def _joined(
        self, parts: Sequence[Mapping[str, Array]], samples: Mapping[str, Any]
    ) -> dict[str, Array]:
        """The batches' results, less those of the padding."""
        first, rows = next(iter(samples.items()))
        joined = {
            name: np.concatenate([np.atleast_1d(p[name]) for p in parts]) for name in parts[0]
        }
        size = self.blobs[first].num
        return {
            n: each[: len(rows)] if self.blobs[n].num == size else each
            for n, each in joined.items()
        }

    def _copy_in(self, arrays: Mapping[str, Any], origin: str) -> set[str]:
        shapes = {key: each.shape for key, each in arrays.items()}
        found = {use.name: key for use, key in matches(self._stages, shapes, origin)}
        for name, key in found.items():
            self._machine.weights.write(name, arrays[key])
        return set(found)

    def _index(self, name: str | None, default: int) -> int:
        if name is not None and name not in self._layer_names:
            raise UnknownNameError(
                f"The net has no layer {name!r}. {choices(name, self._layer_names)}"
            )
        return default if name is None else self._layer_names.index(name)

    def _named(self, names: list[str], more: Iterable[str] | None) -> dict[str, Blob]:
        return {name: self.blobs[name] for name in (*names, *_listed(more))}

    def __repr__(self) -> str:
        return f"<Net {self.name!r}: {len(self.layers)} layers, outputs {self.outputs}>"


class TopologyNet(Net):
    """A net that is wanted for its topology, and so imports no module that its file names."""

    _as_topology = True


def topology_of(prototxt: PathLike) -> ModelConfig:
    """The ModelConfig of a net's TEST phase. No weights are made."""
    return TopologyNet(prototxt, TEST).topology


def _listed(names: Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _state(phase: Any, level: Any, stages: Any) -> NetState:
    if not _is_phase(phase):
        raise ArgumentError(f"phase must be TRAIN or TEST, got {describe(phase)}.")
    stages = [stages] if isinstance(stages, str) else stages or []
    if not (isinstance(stages, list | tuple) and all(isinstance(each, str) for each in stages)):
        raise ArgumentError(f"stages must be a list of names, got {describe(stages)}.")
    level = whole_number("level", level, -(2**31), 2**31 - 1)
    return NetState(phase=_PHASES[phase], level=level, stage=stages)


def _shapes(given: Mapping[str, Sequence[int]] | None) -> dict[str, Shape]:
    given = {} if given is None else given
    if not (isinstance(given, Mapping) and all(np.ndim(each) == 1 for each in given.values())):
        raise ArgumentError(f"input_shapes must map blobs' names to shapes, got {describe(given)}.")
    return {
        name: tuple(whole_number(f"Each length of input {name!r}", each) for each in shape)
        for name, shape in given.items()
    }
