"""A topology with its compiled functions for testing and inference, kept between calls."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax

from oarlock.base.errors import ArgumentError
from oarlock.parameters.store import Store
from oarlock.proto import ModelConfig
from oarlock.topology.compiler.compiled import Outcome, check_parameters, require_cost, run_layers
from oarlock.topology.compiler.graph import (
    DataTypes,
    Graph,
    TopologyLike,
    model_config,
    types_by_name,
)
from oarlock.topology.functions.topology import code_of
from oarlock.topology.kinds.base import KINDS
from oarlock.trainer.metrics import Reporter

_MOST_MODELS = 16
_models: OrderedDict[Hashable, "Model"] = OrderedDict()
_lock = threading.Lock()


class Model:
    """Get one with `model_for`.

    Attributes:
        key: Equal for models that compute the same.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.key = _identity(graph.config, graph.code)
        self.reporter = Reporter(graph)
        self._evaluations: dict[tuple[str, ...] | None, Evaluation] = {}

    def evaluation(self, outputs: tuple[str, ...] | None) -> "Evaluation":
        """The test-mode function for the values of `outputs`, or with None for the report."""
        if outputs not in self._evaluations:
            graph = self.graph
            if outputs is None:
                made = Evaluation(graph, graph.vertices, self.reporter.pack)
            else:
                made = Evaluation(
                    graph,
                    graph.needed_for(outputs),
                    lambda outcome: [outcome.values[name].result() for name in outputs],
                )
            self._evaluations[outputs] = made
        return self._evaluations[outputs]

    def require_trainable(self, store: Store) -> None:
        """Refuse a model, or weights for it, that cannot be trained or tested."""
        require_cost(self.graph)
        for name, data in self.graph.inputs.items():
            if not data.output.declared:
                raise ArgumentError(
                    f"The topology does not say what data layer {name!r} is fed. Pass data_types, "
                    f"such as {{{name!r}: data_type.dense_vector({data.conf.size})}}, with "
                    f"data_type.integer_value for a label, for each of {list(self.graph.inputs)}."
                )
        check_parameters(self.graph, self.graph.parameters, store.shapes())


class Evaluation:
    """Some layers in test mode, jitted.

    Attributes:
        layers: Their names, in running order.
        inputs, parameters: The names of the data layers and parameters that they need.
        jitted: `f(values of parameters, arrays)`.
    """

    def __init__(
        self, graph: Graph, layers: Iterable[str], result: Callable[[Outcome], Any]
    ) -> None:
        self.layers = needed = dict.fromkeys(layers)
        used = {name for layer in needed for name in graph.vertices[layer].slots.values()}
        self.inputs = [name for name in graph.inputs if name in needed]
        self.parameters = [name for name in graph.parameters if name in used]

        def evaluate(values: Sequence[jax.Array], arrays: Sequence[Any]) -> Any:
            params = dict(zip(self.parameters, values, strict=True))
            batch = dict(zip(self.inputs, arrays, strict=True))
            key = jax.random.key(0)
            return result(run_layers(graph, needed, params, batch, training=False, key=key))

        self.jitted = jax.jit(evaluate)

    def __call__(self, store: Store, arrays: Sequence[Any]) -> Any:
        """Start on one batch."""
        with store.lock:
            return self.jitted(store.peek(self.parameters), arrays)


def model_for(topology: TopologyLike, data_types: DataTypes | None) -> Model:
    """The model of a topology as it is now. An equal one that was used lately is shared."""
    data_types = types_by_name(data_types)
    key = _identity(model_config(topology), code_of(topology)), repr(data_types)
    with _lock:
        model = _models.pop(key, None) or Model(Graph(topology, data_types))
        _models[key] = model
        if len(_models) > _MOST_MODELS:
            _models.popitem(last=False)
    return model


def _identity(config: ModelConfig, code: Mapping[str, Hashable]) -> Hashable:
    # A user's kind may have been registered again, with other code.
    kinds = tuple(KINDS.get(layer.type) for layer in config.layers)
    return config.SerializePartialToString(deterministic=True), kinds, tuple(code.items())
