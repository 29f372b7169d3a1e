"""Metrics and printers."""

from collections.abc import Sequence
from typing import Any

from oarlock.compat.paddle.trainer_config_helpers.attrs import (
    Name,
)
from oarlock.compat.paddle.trainer_config_helpers.builder import (
    LayerOutput,
    add_layer,
    current,
    named,
    readable,
    several,
    whole,
)
from oarlock.topology.metrics import metric_kind_of

__all__ = [
    "auc_evaluator",
    "chunk_evaluator",
    "classification_error_evaluator",
    "classification_error_printer_evaluator",
    "column_sum_evaluator",
    "evaluator_base",
    "gradient_printer_evaluator",
    "maxframe_printer_evaluator",
    "maxid_printer_evaluator",
    "precision_recall_evaluator",
    "print_layer",
    "printer_layer",
    "seqtext_printer_evaluator",
    "sum_evaluator",
    "value_printer_evaluator",
]

PRINTERS = (
    "classification_error_printer",
    "gradient_printer",
    "max_frame_printer",
    "max_id_printer",
    "seq_text_printer",
    "value_printer",
)

Layer = LayerOutput
Layers = LayerOutput | Sequence[LayerOutput]
Weight = LayerOutput | None


def evaluator_base(
    input: Layer | Sequence[Layer],
    type: str,
    label: Layer | None = None,
    weight: Weight = None,
    name: Name = None,
    **fields: Any,
) -> None:
    """An evaluator of any type, with any fields of EvaluatorConfig."""
    builder, name = current(), named("evaluator", name)
    inputs = several(input) + [readable(each) for each in (label, weight) if each is not None]
    conf = builder.model.evaluators.add(name=builder.scoped(name), type=type, **fields)
    conf.input_layers.extend(each.conf.name for each in inputs)
    if type not in PRINTERS:
        metric_kind_of(conf)
    builder.scopes[-1].evaluator_names.append(conf.name)


def classification_error_evaluator(
    input: Layer,
    label: Layer,
    name: Name = None,
    weight: Weight = None,
    top_k: int | None = None,
    threshold: float | None = None,
) -> None:
    """The share of rows whose label is not among the `top_k`."""
    name = named("classification_error_evaluator", name)
    fields = {"top_k": top_k, "classification_threshold": threshold}
    evaluator_base(input, "classification_error", label, weight, name, **fields)


def auc_evaluator(input: Layer, label: Layer, name: Name = None, weight: Weight = None) -> None:
    """The area under the ROC curve of the last column."""
    evaluator_base(input, "last-column-auc", label, weight, named("auc_evaluator", name))


def precision_recall_evaluator(
    input: Layer,
    label: Layer,
    positive_label: int | None = None,
    weight: Weight = None,
    name: Name = None,
) -> None:
    """Precision, recall and F1."""
    name = named("precision_recall_evaluator", name)
    evaluator_base(input, "precision_recall", label, weight, name, positive_label=positive_label)


def chunk_evaluator(
    input: Layer,
    label: Layer,
    chunk_scheme: str,
    num_chunk_types: int,
    name: Name = None,
    excluded_chunk_types: Sequence[int] | None = None,
) -> None:
    """Precision, recall and F1 of whole tagged spans."""
    evaluator_base(
        input,
        "chunk",
        label,
        name=named("chunk_evaluator", name),
        chunk_scheme=chunk_scheme,
        num_chunk_types=whole("num_chunk_types", num_chunk_types),
        excluded_chunk_types=excluded_chunk_types,
    )


def sum_evaluator(input: Layer, name: Name = None, weight: Weight = None) -> None:
    """The mean of the rows' sums."""
    evaluator_base(input, "sum", None, weight, named("sum_evaluator", name))


def column_sum_evaluator(input: Layer, name: Name = None, weight: Weight = None) -> None:
    """The mean of the last column."""
    evaluator_base(input, "last-column-sum", None, weight, named("column_sum_evaluator", name))


def seqtext_printer_evaluator(
    input: Layer,
    result_file: str,
    id_input: Layer | None = None,
    dict_file: str | None = None,
    delimited: bool | None = None,
    name: Name = None,
) -> None:
    """Write each sample's ids to `result_file`, or the lines of `dict_file` that they number."""
    name = named("seqtext_printer_evaluator", name)
    files = {"dict_file": dict_file, "result_file": result_file, "delimited": delimited}
    if id_input is not None:
        readable(input).parents.append(id_input)
    inputs = [input] if id_input is None else [id_input, input]
    evaluator_base(inputs, "seq_text_printer", None, None, name, **files)


def value_printer_evaluator(input: Layers, name: Name = None) -> None:
    """Print the layers' values."""
    evaluator_base(input, "value_printer", name=named("value_printer_evaluator", name))


def gradient_printer_evaluator(input: Layers, name: Name = None) -> None:
    """In training, print the gradient of the cost by the layers' values."""
    evaluator_base(input, "gradient_printer", name=named("gradient_printer_evaluator", name))


def maxid_printer_evaluator(
    input: Layers, num_results: int | None = None, name: Name = None
) -> None:
    """Print each row's largest values, with their columns."""
    name = named("maxid_printer_evaluator", name)
    evaluator_base(input, "max_id_printer", name=name, num_results=num_results)


def maxframe_printer_evaluator(
    input: Layers, num_results: int | None = None, name: Name = None
) -> None:
    """Print each sequence's largest values, with their steps."""
    name = named("maxframe_printer_evaluator", name)
    evaluator_base(input, "max_frame_printer", name=name, num_results=num_results)


def classification_error_printer_evaluator(
    input: Layer, label: Layer, threshold: float = 0.5, name: Name = None
) -> None:
    """Print each row's error."""
    name, type = named("classification_error_printer_evaluator", name), PRINTERS[0]
    evaluator_base(input, type, label, name=name, classification_threshold=threshold)


def printer_layer(input: Layers, format: str | None = None, name: Name = None) -> None:
    """Print the layers' values at each forward pass, each in the place of a `%s` of `format`."""
    inputs = several(input)
    text = format or "\n".join(f"layer={each.full_name} %s" for each in inputs)
    add_layer("print", named("print", name), inputs, None, user_arg=text)


print_layer = printer_layer
