"""Running a trained model on new samples."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.base.passes import reading_pass
from oarlock.parameters import IParameterPool
from oarlock.parameters.pool import store_of
from oarlock.readers.protocol import ReaderLike, as_reader, reading
from oarlock.topology import Layer
from oarlock.topology.compiler.compiled import Outcome, check_parameters
from oarlock.topology.compiler.graph import DataTypes, Graph, TopologyLike
from oarlock.topology.functions.kinds import WholeModelCost
from oarlock.topology.groups.hypotheses import Beams
from oarlock.topology.inputs.ragged import Packed
from oarlock.trainer.data.feeder import Feeder, Feeding
from oarlock.trainer.data.pictures import fitted_images
from oarlock.trainer.runtime.evaluation import Evaluation
from oarlock.trainer.runtime.model import model_for

Output = str | Layer


def infer(
    topology: TopologyLike,
    parameters: IParameterPool,
    input: ReaderLike[Any],
    output: Output | Sequence[Output] | None = None,
    *,
    batch_size: int | None = 128,
    data_types: DataTypes | None = None,
    feeding: Feeding | None = None,
    seed: int = 0,
) -> Any:
    """A layer's values in test mode, as an array with one row for each sample of `input`.

    Sequences come as a list with an array for each sample, or if nested a list of such lists.
    A generator gives each sample's list of `Hypothesis`, best first.

    Args:
        topology: The model. It may be the one that was trained, with its cost.
        parameters: The pool with its weights.
        input: A list of samples, any other iterable of them, or a reader. They need only the
            fields that the output depends on. Or a DataFrame, an image, or the path of a table, of
            an image or of a folder of images.
        output: A layer or its name. A list of them gives a dict of results by name. By default it
            is the topology's output, or if that is a cost, the prediction that the cost reads.
        batch_size, data_types, feeding: As in `SGDTrainer.train`. A data layer whose type is not
            known is taken to be dense.
        seed: With each batch's position, it picks the random numbers of a model that draws some.

    Example:
        >>> import numpy as np
        >>> from oarlock import infer, parameters, topology
        >>> from oarlock.topology import data_type, layer
        >>> x = layer.data("x", data_type.dense_vector(3))
        >>> model = topology.parse_network(layer.fc(x, 2, name="out"))
        >>> infer(model, parameters.create(model), np.ones((5, 3))).shape
        (5, 2)
    """
    model, store = model_for(topology, data_types), store_of(parameters)
    several = isinstance(output, list | tuple)
    wanted: Any = output if several else [_prediction(model.graph) if output is None else output]
    names = tuple(map(_name, wanted))
    if not names:
        raise ArgumentError("output is an empty list. Name at least one layer.")
    seed = whole_number("seed", seed, least=0, most=2**32 - 1)

    def result(outcome: Outcome) -> list[Any]:
        return [outcome.values[name].result() for name in names]

    evaluate = model.compiled.get(names, lambda: Evaluation(model.graph, names, result))
    check_parameters(model.graph, evaluate.parameters, store.shapes())
    feeder = Feeder(model.graph, evaluate.layers, batch_size, feeding)
    feeder.order_columns(store, is_training=False)

    needed = [data for name, data in model.graph.inputs.items() if name in evaluate.layers]
    input = fitted_images(input, needed) or input
    # One pass is all that inference needs, so a generator will do.
    reader = (lambda: input) if hasattr(input, "__next__") else as_reader(input, "input")
    results: list[Any] = []
    with reading_pass(0), reading(reader, "input") as items:  # type: ignore[arg-type]
        for position, batch in enumerate(feeder.batches(items, "the input")):
            with store.lock:
                results.append(
                    evaluate(store.get(evaluate.parameters), batch.arrays, seed, position)
                )
            # Fetching the batch before lets the device work while the next one is read.
            if len(results) > 1:
                results[-2] = jax.device_get(results[-2])
    joined = {
        name: _joined(parts, model.graph.vertices[name].kind.output.batch_axis)
        for name, parts in zip(names, zip(*results, strict=True), strict=True)
    }
    return joined if several else joined[names[0]]


def _joined(parts: Sequence[Any], axis: int) -> Any:
    if isinstance(parts[0], Packed | Beams):
        return [sample for part in parts for sample in part.unpack()]
    return np.concatenate(parts, axis)


def _name(output: Output) -> str:
    name = output.name if isinstance(output, Layer) else output
    if not isinstance(name, str):
        raise ArgumentError(
            f"output must be a layer of the topology, or its name, got {describe(output)}."
        )
    return name


def predictions(graph: Graph) -> list[str]:
    """The topology's outputs that are no costs, or else the layers that its costs read first."""
    plain = [name for name in graph.outputs if name not in graph.costs]
    costs = [graph.vertices[name] for name in graph.outputs if name in graph.costs]
    if not plain and any(isinstance(cost.kind, WholeModelCost) for cost in costs):
        raise ArgumentError(
            "The topology was made from a loss alone, so it predicts nothing. Make it with "
            "predict=, a function of the parameters and a batch."
        )
    return list(dict.fromkeys(plain or [cost.sources[0][0] for cost in costs]))


def _prediction(graph: Graph) -> str:
    if len(found := predictions(graph)) != 1:
        raise ArgumentError(f"The topology has the outputs {found}. Choose with output=.")
    return found[0]
