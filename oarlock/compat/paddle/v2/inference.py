"""Running trained parameters on samples."""

from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from oarlock.base.checks import describe, one_of
from oarlock.base.errors import ArgumentError
from oarlock.compat.paddle.swig_paddle import CREATE_MODE_TESTING, GradientMachine
from oarlock.compat.paddle.v2.data_feeder import DataFeeder, Feeding
from oarlock.compat.paddle.v2.parameters import Parameters, checked
from oarlock.compat.paddle.v2.pickles import read_inference_model
from oarlock.compat.paddle.v2.topology import Layers, Topology, binary

__all__ = ["Inference", "infer"]

Field = str | Sequence[str]


class Inference:
    """Some layers, with a copy of the weights that `parameters` has now.

    In place of `output_layer`, `fileobj` may be a file from `Topology.serialize_for_inference`.
    """

    def __init__(
        self,
        parameters: Parameters,
        output_layer: Layers | None = None,
        fileobj: IO[bytes] | None = None,
    ) -> None:
        if output_layer is not None:
            topology = Topology(output_layer)
            model, self._types = topology.proto(), topology.data_type()
        elif fileobj is not None:
            model, self._types = read_inference_model(binary(fileobj, "read"))
        else:
            raise ArgumentError("Inference needs an output_layer or a fileobj.")
        self._machine = GradientMachine.createFromConfigProto(model, CREATE_MODE_TESTING)
        self._machine._fill(
            {it.name: checked(parameters).values_for(it) for it in model.parameters}
        )

    def iter_infer(self, input: Iterable[Any], feeding: Feeding = None) -> Iterator[list[Any]]:
        """For all samples as one batch: each output's "value", "id" and "prob"."""
        if not isinstance(input, Iterable):
            raise ArgumentError(f"input must be a list of samples, got {describe(input)}.")
        if samples := list(input):
            yield self._machine.forwardTest(DataFeeder(self._types, feeding)(samples))

    def iter_infer_field(self, field: Field, **settings: Any) -> Iterator[list[Any]]:
        """For each output, a list of these fields. `settings` are those of `iter_infer`."""
        given = field if isinstance(field, list | tuple) else [field]
        fields = [one_of("field", each, ("value", "id", "prob")) for each in given]
        for outputs in self.iter_infer(**settings):
            for name, output in zip(self._machine._config.output_layer_names, outputs, strict=True):
                for absent in (each for each in fields if output[each] is None):
                    has = [each for each, array in output.items() if array is not None]
                    raise ArgumentError(f"Layer {name!r} has no field {absent!r}, but has {has}.")
                yield [np.asarray(output[each]) for each in fields]

    def infer(
        self,
        input: Iterable[Any],
        field: Field = "value",
        flatten_result: bool = True,
        feeding: Feeding = None,
    ) -> Any:
        """As the function `infer`. Without `flatten_result`, each field is a list by output."""
        rows = self.iter_infer_field(field, input=input, feeding=feeding)
        fields: list[Any] = [list(each) for each in zip(*rows, strict=True)]
        if flatten_result:
            for arrays in fields:
                if len(widths := {each.shape[1:] for each in arrays}) > 1:
                    raise ArgumentError(
                        f"Outputs with rows of the shapes {sorted(widths)} cannot be joined. Use "
                        "Inference(parameters, layers).infer(input, flatten_result=False)."
                    )
            fields = [np.concatenate(arrays) for arrays in fields]
        return fields[0] if len(fields) == 1 else fields


def infer(
    output_layer: Layers,
    parameters: Parameters,
    input: Iterable[Any],
    feeding: Feeding = None,
    field: Field = "value",
) -> Any:
    """Run samples as one batch, in test mode. Sequences, and several outputs, lie end to end.

    Args:
        output_layer: The layer whose values you want, or a list of layers.
        parameters: The weights.
        input: A list of samples, each a tuple of fields.
        feeding: Each data layer's place in a sample. By default it is the order of their making.
        field: "value", "id" or "prob", for an array, or a list of those, for a list of arrays.

    Example:
        >>> from oarlock.compat.paddle import v2 as paddle
        >>> x = paddle.layer.data("x", paddle.data_type.dense_vector(3))
        >>> line = paddle.layer.fc(x, 1, paddle.activation.Linear(), name="line")
        >>> paddle.infer(line, paddle.parameters.create(line), [([1, 2, 3],), ([4, 5, 6],)]).shape
        (2, 1)
    """
    return Inference(parameters, output_layer).infer(input, field, feeding=feeding)
