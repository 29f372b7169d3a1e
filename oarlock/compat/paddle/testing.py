"""Running saved weights on a config's test data, as `paddle train --job=test` does."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from oarlock import readers
from oarlock.base.errors import ConfigError
from oarlock.base.files import PathLike, as_path, atomic_path, file_errors
from oarlock.compat.paddle.job import columns_of, report
from oarlock.compat.paddle.modules import paddle_importable
from oarlock.compat.paddle.providers import open_source
from oarlock.compat.paddle.swig_paddle.arguments import Slot
from oarlock.compat.paddle.swig_paddle.evaluator import Evaluator
from oarlock.compat.paddle.swig_paddle.inputs import Inputs
from oarlock.compat.paddle.swig_paddle.passes import Pass
from oarlock.compat.paddle.swig_paddle.printers import Printers, rows_text
from oarlock.compat.paddle.trainer_config_helpers.builder import Builder
from oarlock.compat.paddle.weights import read_weights


def run_tests(
    parsed: Builder,
    path: Path,
    models: Sequence[PathLike],
    seed: int,
    missing: str,
    predictions: PathLike | None,
) -> None:
    """Report each of `models`, and write the outputs of all to `predictions/rank-00000`."""
    config = parsed.config
    if not (config.HasField("test_data_config") and config.model_config.output_layer_names):
        raise ConfigError(
            f"To be tested, {path} must name a test_list in define_py_data_sources2(...), and its "
            "results with outputs(...)."
        )
    inputs, file = Inputs(config.model_config), None
    printers = Printers(inputs)
    with paddle_importable(path.parent), ExitStack() as stack:
        args = parsed.provider_args[True]
        reader, types = open_source(config.test_data_config, args, inputs.names, path.parent, seed)
        if predictions is not None:
            with file_errors("write", folder := as_path(predictions)):
                folder.mkdir(parents=True, exist_ok=True)
            temporary = stack.enter_context(atomic_path(folder / "rank-00000"))
            file = stack.enter_context(temporary.open("w"))
        for model in models:
            weights = read_weights(inputs.config, model, missing, seed)
            evaluator, cost, count = Evaluator(), 0.0, 0
            for samples in readers.batch(reader, config.opt_config.batch_size)():
                batch = inputs.batch_of(columns_of(samples, inputs.names), types)
                latest = Pass(batch, weights, False, seed, 0)
                evaluator._add(latest)
                printers.print_layers(latest)
                printers.evaluate(latest)
                outputs = dict(zip(batch.model.graph.outputs, latest.slots(), strict=True))
                costs = (outputs[name].value for name in batch.model.graph.costs if name in outputs)
                cost += sum(each.copyToNumpyMat().sum(dtype=float) for each in costs if each)
                count += len(samples)
                if file:
                    file.writelines(_lines(outputs))
            if not count:
                raise ConfigError(f"The test data of {path} has no samples.")
            mean = cost / count if batch.model.graph.costs else None
            report(f"{model} test samples {count}", mean, evaluator._metrics())


def _lines(outputs: dict[str, Slot]) -> Iterator[str]:
    """One for each row, with each output's numbers before a semicolon."""
    columns = {name: _rows(slot) for name, slot in outputs.items()}
    if len(set(map(len, columns.values()))) > 1:
        counts = {name: len(column) for name, column in columns.items()}
        raise ConfigError(f"To be written side by side, the outputs need equal rows: {counts}.")
    for row in zip(*columns.values(), strict=True):
        yield "".join(f"{each};" for each in row) + "\n"


def _rows(slot: Slot) -> list[str]:
    if slot.value is None:
        return [str(each) for each in slot.ids or ()]
    return rows_text(slot.value.copyToNumpyMat()).splitlines()
