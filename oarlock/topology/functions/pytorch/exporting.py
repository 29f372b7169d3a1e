"""One call of a module as a graph of ATen operators, with no operator that writes in place."""

import logging
import re
import traceback
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import partial, reduce
from io import StringIO
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from oarlock.base.collector import collection_paused
from oarlock.base.errors import ConfigError
from oarlock.proto.shapes import Shape
from oarlock.topology.functions.aten import registry
from oarlock.topology.functions.pytorch import hugging_face, structure
from oarlock.topology.functions.pytorch.attributes import FIRST_CALL, assignments, flags
from oarlock.topology.functions.pytorch.gradients import mark_stopped_gradients, recording_backward
from oarlock.topology.functions.pytorch.guards import Guards
from oarlock.topology.functions.pytorch.interpreter import check_operators
from oarlock.topology.functions.pytorch.recurrent import whole_recurrent_layers
from oarlock.topology.functions.pytorch.skeleton import Skeleton, module_name, named_tensors
from oarlock.topology.functions.pytorch.tensors import as_array
from oarlock.topology.functions.pytorch.watching import (
    TensorCalls,
    no_outside_randomness,
)

_DATA_DEPENDENT = (
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)


class Call(NamedTuple):
    """A call, apart from its arrays.

    Attributes:
        path: That of the module which is called.
        attribute: Its method, or an attribute that it computes.
        given: `(args, kwargs)`, or None to read the attribute, and then the attributes that
            earlier calls have assigned. It has a Slot for each array.
        training: The paths of the modules that are in training mode.
    """

    path: str
    attribute: str
    given: Any
    training: frozenset[str]


class Submodule:
    """In place of a module that a call returns."""

    def __init__(self, path: str) -> None:
        self.path = path


@dataclass(frozen=True)
class Program:
    """An exported call.

    Attributes:
        sources: For each input of the graph: a tensor's name, a constant, or a Slot of the call.
        targets: For each output: the name of the tensor that it is written to, or else None.
        result: What the call returns and the attributes that it assigns, with a Slot for each
            output that has no target.
        discarded: The targets whose new values count for this call alone.
    """

    graph: Any
    guards: Guards
    sources: list[Any]
    targets: list[str | None]
    result: Any
    discarded: set[str]


class _Caller(torch.nn.Module):  # type: ignore[misc]
    """Export takes a module's `forward`, with tensors in and out."""

    def __init__(self, skeleton: Skeleton, module: Any, call: Call, results: list[Any]) -> None:
        super().__init__()
        self.module = module
        self._watcher = partial(TensorCalls, skeleton)
        self._call, self._report = call, results.append

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        call = self._call
        # A module may write to its argument.
        inputs = [each.clone() for each in tensors]
        arguments, earlier = structure.joined(call.given, inputs)
        watcher = self._watcher(self.module, inputs)
        with (
            no_outside_randomness(call.path),
            recording_backward(),
            whole_recurrent_layers(),
            assignments(self.module, earlier, watcher.is_state) as assigned,
            watcher,
        ):
            before = flags(self.module)
            returned = getattr(self.module.get_submodule(call.path), call.attribute)
            if arguments is not None:
                returned = returned(*arguments[0], **arguments[1])
        result, outputs = structure.split(
            structure.mapped(self._plain, (returned, assigned)), _is_traced
        )
        self._report((result, before - flags(self.module)))
        # Each is then a node of its own, which marking the gradients leaves in place.
        return tuple(each.clone() if torch.is_tensor(each) else each for each in outputs)

    def _plain(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.nn.Module):
            paths = {id(each): path for path, each in self.module.named_modules()}
            return Submodule(paths[id(leaf)])
        if hugging_face.is_cache(leaf):
            return None
        if not _is_traced(leaf) and any(map(_is_traced, getattr(leaf, "__dict__", {}).values())):
            raise ConfigError(
                f"{module_name(self._call.path)} returns a {type(leaf).__name__}, which cannot "
                "hold JAX arrays. Return its tensors in a tuple, a dict or a dataclass."
            )
        return leaf


def _is_traced(value: Any) -> bool:
    return isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def export(
    skeleton: Skeleton,
    call: Call,
    shapes: Sequence[Shape],
    dtypes: Sequence[Any],
    free: Collection[tuple[int, int]],
) -> Program:
    """Export a call. Each `(input, axis)` of `free` stays free if the module allows it."""
    module = _prepared(skeleton, call.training)
    names = {f"module.{name}": skeleton.name_of(each) for name, each in named_tensors(module)}
    examples = tuple(
        torch.empty(shape, dtype=dtype, device="cpu")
        for shape, dtype in zip(shapes, dtypes, strict=True)
    )
    dynamic = tuple(
        {
            axis: torch.export.Dim.AUTO
            for axis, n in enumerate(shape)
            if (at, axis) in free and n > 1
        }
        for at, shape in enumerate(shapes)
    )
    results: list[Any] = []
    with collection_paused(), _quiet(), torch.enable_grad(), _explained(call):
        exported = torch.export.export(
            _Caller(skeleton, module, call, results),
            examples,
            dynamic_shapes={"tensors": dynamic} if any(dynamic) else None,
            strict=False,
        )
        mark_stopped_gradients(exported.graph_module)
        exported = exported.run_decompositions(_decompositions())
    graph, signature = exported.graph_module, exported.graph_signature
    check_operators(graph)
    sources: list[Any] = []
    inputs: list[Any] = []
    for spec, node in zip(
        signature.input_specs, graph.graph.find_nodes(op="placeholder"), strict=True
    ):
        if spec.kind == InputKind.USER_INPUT:
            sources.append(structure.Slot(len(inputs)))
            inputs.append(node.meta["val"])
        elif spec.kind != InputKind.CONSTANT_TENSOR:
            sources.append(names[spec.target])
        else:
            sources.append(as_array(exported.constants[spec.target]))
    targets = [
        None if spec.kind == OutputKind.USER_OUTPUT else names[spec.target]
        for spec in signature.output_specs
    ]
    result, flipped = results[-1]
    discarded = _discarded(skeleton, call, flipped, targets)
    return Program(graph, Guards(inputs), sources, targets, result, discarded)


def _discarded(
    skeleton: Skeleton, call: Call, flipped: Collection[Any], targets: Sequence[str | None]
) -> set[str]:
    """RWKV rescales its weights when its mode has changed, and notes that in a flag.

    The next call gets the flag as it was, so it must also get the weights as they were.
    """
    weights = {k for k in targets if k and isinstance(skeleton.tensors[k], torch.nn.Parameter)}
    for path, name, _ in sorted(flipped):
        if weights and path in call.training:
            raise ConfigError(
                f"{module_name(path)} writes to {min(weights)!r} and notes that in {name!r}, which "
                f"does not last from step to step, so it would write at every step. {FIRST_CALL}"
            )
    return weights if flipped else set()


def _prepared(skeleton: Skeleton, training: Collection[str]) -> Any:
    module = skeleton.copy()
    for path, each in module.named_modules():
        each.training = path in training
        # Export takes what is assigned to a buffer for its next value, but drops any other's.
        for name, value in list(vars(each).items()):
            if torch.is_tensor(value) and skeleton.name_of(value):
                delattr(each, name)
                each.register_buffer(name, value, persistent=False)
        hugging_face.prepare(each)
    return module


def _decompositions() -> Any:
    table = torch.export.default_decompositions()
    for name in registry.KEPT_WHOLE:
        if (
            operator := reduce(lambda at, word: getattr(at, word, None), name.split("."), torch.ops)
        ) in table:
            table.pop(operator)
    return table


@contextmanager
def _quiet() -> Iterator[None]:
    """Export warns of its own internals, and prints the graph so far when it fails."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


@contextmanager
def _explained(call: Call) -> Iterator[None]:
    try:
        yield
    except _DATA_DEPENDENT as error:
        raise ConfigError(
            f"{module_name(call.path)} lets a tensor's values decide a branch or a shape, which a "
            f"compiled step cannot do{_place(error)}. Use torch.where or torch.cond there, or do "
            f"that part in the loss. {_advice(_place(error))}".strip()
        ) from error


def _advice(place: str) -> str:
    if "num_batches_tracked" in place:
        return "For a batch norm, set a momentum other than None."
    return hugging_face.RANDOM_SETTINGS if re.search("drop|skip", place) else ""


def _place(error: Exception) -> str:
    """The last line of a module's code, which may be one of torch's layers."""
    machinery = (*torch.__path__, __file__.rpartition("pytorch")[0])
    own = [
        each
        for each in traceback.extract_tb(error.__traceback__)
        if not each.filename.startswith(machinery)
        or (each.name == "forward" and each.filename.startswith(*torch.nn.__path__))
    ]
    return f": `{own[-1].line}` in {own[-1].filename}, line {own[-1].lineno}" if own else ""
