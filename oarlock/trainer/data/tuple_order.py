"""Noticing tuples that may be (input, target) for a model whose target comes first."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from oarlock.base.errors import DataError
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.compiler.targets import model_inputs
from oarlock.topology.inputs.batching import stack_fields
from oarlock.topology.inputs.factory import field_for
from oarlock.topology.inputs.fields import Unfit
from oarlock.trainer.data.collation import Collation, length_of


class TupleOrder:
    """Tuples go by the order of the data layers, and are never reordered.

    Where that order has a target before an input, the first batch of tuples must show which order
    it has, by not fitting the usual one.

    Attributes:
        in_doubt: Whether that is still to be shown.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._own = graph, list(graph.inputs)
        self.in_doubt = graph.has_own_types and len(self._own) > 1
        self._suspects: Sequence[str] = ()

    @cached_property
    def _usual(self) -> list[str]:
        inputs = model_inputs(self._graph)
        return sorted(self._own, key=lambda name: name not in inputs)

    def observe(self, values: Sequence[Any], names: Sequence[str], *, is_batch: bool) -> None:
        """Look at a tuple that is about to feed `names`: one sample, or a batch of each field."""
        usual = [name for name in self._usual if name in names]
        if usual == list(names):
            self.in_doubt = self._usual != self._own
            return
        self._suspects, self.in_doubt = names, False
        with suppress(Unfit):
            fields = [field_for(self._graph.inputs[name]) for name in usual]
            if is_batch:
                if None in map(length_of, values):
                    return
                values = Collation(fields).by_sample(values)
            pairs = zip(fields, values, strict=True)
            taken = [field.take_all(value if is_batch else [value]) for field, value in pairs]
            if all(map(len, taken)):
                stack_fields(fields, taken, short=False)
            self.in_doubt = True

    def check(self, source: str) -> None:
        """Refuse the batch that has been read, if all its tuples fit both orders."""
        if self.in_doubt and self._suspects:
            own, usual = self._orders()
            raise DataError(
                f"In {source}, the fields of each tuple fit both {own}, the order of the model's "
                f"data layers, and {usual}, with the target last. Say which it is, as in "
                f"feeding={usual}, or yield dicts."
            )

    def hint(self) -> str:
        """For an error about a value, if the tuple that held it fits the usual order."""
        if not (self.in_doubt and self._suspects):
            return ""
        own, usual = self._orders()
        return f" Tuples are read as {own}. If the target is last, pass feeding={usual}."

    def _orders(self) -> tuple[list[str], list[str]]:
        return list(self._suspects), [name for name in self._usual if name in self._suspects]
