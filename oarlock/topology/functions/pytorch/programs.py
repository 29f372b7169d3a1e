"""The graphs of a module's calls, each exported when a call first needs it."""

import threading
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

from oarlock.proto.shapes import Shape
from oarlock.topology.functions.pytorch import structure
from oarlock.topology.functions.pytorch.exporting import Call, Program, export
from oarlock.topology.functions.pytorch.guards import examples_of
from oarlock.topology.functions.pytorch.skeleton import Skeleton, module_name
from oarlock.topology.functions.pytorch.tensors import torch_dtype

# Export changes global state of torch.
_EXPORTING = threading.RLock()


class Programs:
    """It frees the batch and length axes, and any other axis that has been seen to vary."""

    def __init__(self, skeleton: Skeleton, *, has_sequences: bool) -> None:
        self._skeleton = skeleton
        self._leading = 1 + has_sequences
        self._exported: dict[Hashable, list[tuple[list[Shape], Program]]] = defaultdict(list)

    def get(self, call: Call, arrays: Sequence[Any]) -> Program:
        """A graph that is right for arrays of these shapes, which may be symbolic."""
        dtypes = [torch_dtype(each.dtype) for each in arrays]
        examples = examples_of([each.shape for each in arrays])
        key = call._replace(given=structure.signature(call.given))
        with _EXPORTING:
            known = self._exported[key, *dtypes, *(each.ndim for each in arrays)]
            fitting = (each for _, each in known if all(map(each.guards.allow, examples)))
            if (program := next(fitting, None)) is None:
                program = self._export(call, examples, dtypes, [shapes for shapes, _ in known])
                known.append((examples[0], program))
        program.guards.check_all([each.shape for each in arrays], module_name(call.path))
        return program

    def _export(
        self, call: Call, examples: list[list[Shape]], dtypes: list[Any], seen: list[list[Shape]]
    ) -> Program:
        shapes = examples[0]
        free = {
            (at, axis)
            for at, shape in enumerate(shapes)
            for axis, size in enumerate(shape)
            if axis < self._leading or any(other[at][axis] != size for other in seen + examples)
        }
        # Not all code runs on symbolic sizes. An error of its own comes again with fixed ones.
        with suppress(Exception):
            program = export(self._skeleton, call, shapes, dtypes, free)
            if program.guards.allow(shapes):
                return program
        return export(self._skeleton, call, shapes, dtypes, ())
