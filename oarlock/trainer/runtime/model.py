"""A topology with its compiled functions, which are kept between calls and between trainers."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, TypeVar

from oarlock.base.errors import ArgumentError
from oarlock.parameters.store import Store
from oarlock.proto import ModelConfig
from oarlock.topology.compiler.compiled import check_parameters, require_cost
from oarlock.topology.compiler.graph import (
    DataTypes,
    Graph,
    TopologyLike,
    model_config,
    types_by_name,
)
from oarlock.topology.functions.topology import code_of
from oarlock.topology.kinds.base import KINDS, is_built_in
from oarlock.trainer.metrics import Reporter

T = TypeVar("T")


class Cache(Generic[T]):
    """It keeps the `size` values that were used most recently."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return Cache, (self._size,)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """The value for `key`, made now if there is none."""
        with self._lock:
            value = self._values.pop(key) if key in self._values else make()
            self._values[key] = value
            if len(self._values) > self._size:
                self._values.popitem(last=False)
        return value


class Model:
    """Get one with `model_for`.

    Attributes:
        key: Equal for models that have the same config and functions.
        compiled: Jitted functions, by what they compute and where.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.key = _identity(graph.config, {n: code.function for n, code in graph.code.items()})
        self.compiled: Cache[Any] = Cache(64)
        self._reporters: dict[tuple[str, ...], Reporter] = {}

    @property
    def is_shareable(self) -> bool:
        """Whether trainers may share what is compiled.

        A user's own kind of layer, or a callback, may hold a value that has changed unnoticed.
        """
        kinds = [KINDS.get(layer.type) for layer in self.graph.config.layers]
        return all(kind is None or is_built_in(kind) for kind in kinds) and not any(
            code.pin and code.pin.has_callbacks for code in self.graph.code.values()
        )

    def reporter(self, objectives: tuple[str, ...] = ()) -> Reporter:
        """For a trainer whose objectives have these costs."""
        if objectives not in self._reporters:
            self._reporters[objectives] = Reporter(self.graph, objectives)
        return self._reporters[objectives]

    def require_trainable(self, store: Store) -> None:
        """Refuse a model, or weights for it, that cannot be trained or tested."""
        require_cost(self.graph)
        for name, metric in self.graph.metrics.items():
            if metric.conf.type == "seq_text_printer":
                warnings.warn(
                    f"Evaluator {name!r} writes no file under SGDTrainer. Printers run in the "
                    "interfaces of oarlock.compat.paddle, and in `oarlock train config.py`.",
                    stacklevel=4,
                )
        for name, data in self.graph.inputs.items():
            if not data.output.declared:
                raise ArgumentError(
                    f"The topology does not say what data layer {name!r} is fed. Pass data_types, "
                    f"such as {{{name!r}: data_type.dense_vector({data.conf.size})}}, with "
                    f"data_type.integer_value for a label, for each of {list(self.graph.inputs)}."
                )
        check_parameters(self.graph, self.graph.parameters, store.shapes())


_models: Cache[Model] = Cache(16)


def model_for(topology: TopologyLike, data_types: DataTypes | None) -> Model:
    """The model of a topology as it is now. An equal one that was used lately is shared."""
    data_types = types_by_name(data_types)
    key = _identity(model_config(topology), code_of(topology)), repr(data_types)
    return _models.get(key, lambda: Model(Graph(topology, data_types)))


def _identity(config: ModelConfig, code: Mapping[str, Hashable]) -> Hashable:
    # A user's kind may have been registered again, with other code.
    kinds = tuple(KINDS.get(layer.type) for layer in config.layers)
    return config.SerializePartialToString(deterministic=True), kinds, tuple(code.items())
