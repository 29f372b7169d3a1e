"""A model for a table or a folder of images, in one call.

It is the model of `oarlock train DATA --label COLUMN`, and its folder is that command's.
"""

import argparse
import csv
import io
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.checks import flag
from oarlock.base.errors import ArgumentError, CheckpointError, DataError, FileFormatError, choices
from oarlock.base.files import PathLike, as_path
from oarlock.compat.onnx import export
from oarlock.parameters import ParameterPool
from oarlock.proto import ModelConfig
from oarlock.runs import flags, training
from oarlock.runs.folder import Trained, open_model
from oarlock.runs.predicting import inferred, with_source
from oarlock.runs.predictions import not_finite
from oarlock.runs.report import Report
from oarlock.runs.scoring import score
from oarlock.runs.tables import TableSource
from oarlock.topology.compiler.classes import classes_of
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer.inference import infer, predictions

__all__ = ["Model", "Report", "load", "train"]

_BATCH_SIZE = 128
_FLAG = re.compile(r"(?<![\w'\"-])--(no-)?([a-z][a-z-]+)( (?=[A-Z'\d]|classes))?")


class Model:
    """A topology and its weights, which predict from raw rows. `train` and `load` give one.

    Each method takes a table's path, a pandas, Polars or Arrow frame, a folder of images or one
    image. Their `layout` are the keywords of `train` that describe a file, such as `delimiter`.

    Attributes:
        topology, parameters: For `infer`, a trainer or any other call that takes the two.
        classes: Those of a classifier, in the order of its probabilities. Otherwise empty.

    Example:
        >>> import numpy as np
        >>> import pyarrow as pa
        >>> from oarlock import auto
        >>> flats = pa.table({"area": range(20, 120), "rent": np.linspace(300, 1800, 100)})
        >>> model = auto.train(flats, "rent", passes=1, verbose=False)
        >>> model.predict(flats).shape
        (100,)
    """

    topology: ModelConfig
    parameters: ParameterPool
    classes: list[Any]

    def __init__(self, trained: Trained) -> None:
        self._trained, graph = trained, Graph(trained.config)
        self.topology, self.parameters = trained.config, trained.pool
        self._output = predictions(graph)[0]
        self.classes = classes_of(graph, self._output)

    def predict(self, data: Any, **layout: Any) -> NDArray[Any]:
        """Each row's class, or its number: [rows], or [rows, labels] for several labels.

        Args:
            data: A table's path, a frame, a folder of images or one image. Or a list of dicts, each
                with a row's cells by column. It needs no labels.
            **layout: The keywords of `train` that describe a file, such as `delimiter`.

        Example:
            >>> import numpy as np
            >>> import pyarrow as pa
            >>> from oarlock import auto
            >>> flats = pa.table({"area": range(20, 120), "rent": np.linspace(300, 1800, 100)})
            >>> model = auto.train(flats, "rent", passes=1, verbose=False)
            >>> model.predict([{"area": 60}, {"area": 85}]).shape
            (2,)
        """
        values = self._values(data, layout)
        if self.classes:
            return np.array(self.classes)[values.argmax(axis=1)]  # type: ignore[no-any-return]
        return values[:, 0] if values.shape[1:] == (1,) else values

    def probabilities(self, data: Any, **layout: Any) -> NDArray[np.float32]:
        """[rows, classes], for a classifier whose output is a softmax, as an automatic one's is."""
        if not self.classes:
            raise ArgumentError("The model predicts numbers, which have no probabilities.")
        return self._values(data, layout)

    def test(self, data: Any, **layout: Any) -> Report:
        """The metrics on rows that have their labels, beside those of a constant guess.

        Args:
            data: A table's path, a frame or a folder of images.
            **layout: The keywords of `train` that describe a file, such as `delimiter`.

        Example:
            >>> import numpy as np
            >>> import pyarrow as pa
            >>> from oarlock import auto
            >>> flats = pa.table({"area": range(20, 120), "rent": np.linspace(300, 1800, 100)})
            >>> model = auto.train(flats, "rent", passes=1, verbose=False)
            >>> sorted(model.test(flats).metrics)
            ['mae', 'r2', 'rmse']
        """
        with _in_keywords():
            return score(self._trained, data, _settings(layout, flags.LAYOUT))

    def export(self, path: PathLike) -> None:
        """Write an ONNX file that takes the same raw columns.

        It needs the extra `onnx`.

        Args:
            path: The file to write.

        Example:
            >>> import numpy as np
            >>> import onnxruntime
            >>> import pyarrow as pa
            >>> from oarlock import auto
            >>> flats = pa.table({"area": range(20, 120), "rent": np.linspace(300, 1800, 100)})
            >>> model = auto.train(flats, "rent", passes=1, verbose=False)
            >>> model.export("rent.onnx")
            >>> onnxruntime.InferenceSession("rent.onnx").get_inputs()[0].shape
            ['batch']
        """
        export(self.topology, self.parameters, path)

    def _values(self, data: Any, layout: dict[str, Any]) -> NDArray[Any]:
        outputs = [self._output]
        if isinstance(data, list | tuple):
            values: NDArray[Any] = infer(self.topology, self.parameters, data, self._output)
        else:
            with _in_keywords():
                settings = _settings(layout, flags.LAYOUT)
                trained, source, layers = with_source(self._trained, data, outputs, settings)
                blocks = source.blocks(layers, None)
                parts = inferred(trained, source, layers, blocks, outputs, _BATCH_SIZE)
                values = np.concatenate([each[self._output] for each in parts])
            for note in source.notes() if isinstance(source, TableSource) else ():
                warnings.warn(note, stacklevel=3)
        if not (finite := np.isfinite(values.reshape(len(values), -1)).all(axis=1)).all():
            raise not_finite(self._output, int(finite.argmin()) + 1)
        return values


def train(
    data: Any,
    label: str | Sequence[str] | None = None,
    *,
    out: PathLike | None = None,
    test: Any = None,
    topology: ModelConfig | None = None,
    verbose: bool = True,
    **settings: Any,
) -> Model:
    """Build a model for the data, train it until it no longer gains, and give its best weights.

    Args:
        data: A CSV, JSON Lines or Parquet file; a pandas, Polars or Arrow frame; or a folder of
            images with a sub-folder for each class.
        label: The column to predict, or several columns of numbers. Images need none.
        out: A folder for the model, its log and its checkpoints. A run that is there goes on.
        test: More data of the same kind, which is measured after each pass and decides nothing.
        topology: Your own, to make whole and train in place of the automatic one.
        verbose: Print what is chosen, and how the training goes.
        settings: The flags of `oarlock train`, such as `drop=["id"]`, `task="numbers"` or `seed=1`.

    Example:
        >>> import pyarrow as pa
        >>> from oarlock import auto
        >>> pets = pa.table({"kg": [9.5, 0.5, 12.0, 0.7] * 25, "kind": ["dog", "hen"] * 50})
        >>> model = auto.train(pets, "kind", verbose=False, passes=10)
        >>> model.predict([{"kg": 11.0}]).tolist()
        ['dog']
    """
    with _in_keywords():
        given = _settings({"label": label, **settings}, flags.REMEMBERED)
        folder = None if out is None else as_path(out, "out")
        say = print if flag("verbose", verbose) else None
        trained = training.train(topology, data, test, folder, given, say=say)
        # A run of the first format has its scaling beside the topology, which `load` joins.
        return (
            load(folder) if folder and trained.record and trained.record.feeds else Model(trained)
        )


def load(folder: PathLike) -> Model:
    """The model in the folder of a run, from `train` or from `oarlock train`.

    Args:
        folder: What was given as `out`.

    Example:
        >>> import numpy as np
        >>> import pyarrow as pa
        >>> from oarlock import auto
        >>> flats = pa.table({"area": range(20, 120), "rent": np.linspace(300, 1800, 100)})
        >>> _ = auto.train(flats, "rent", out="run", passes=1, verbose=False)
        >>> auto.load("run").predict([{"area": 60}]).shape
        (1,)
    """
    return Model(open_model(os.fspath(folder)))


def _settings(keywords: dict[str, Any], known: dict[str, Any]) -> flags.Settings:
    """As the flags of those names would give them."""
    given = {}
    for name, value in keywords.items():
        if name not in known:
            raise ArgumentError(f"There is no setting {name!r}. {choices(name, known)}")
        if known[name].get("action") == "append" and value is not None:
            value = [value] if isinstance(value, str) else list(map(str, value))
        elif name in ("label", "names") and isinstance(value, list | tuple):
            csv.writer(row := io.StringIO(), lineterminator="").writerow(value)
            value = row.getvalue()
        elif name in ("label", "weights") and value is not None:
            value = str(value)
        given[name] = value.item() if isinstance(value, np.generic) else value
    return flags.given_settings(argparse.Namespace(**given))


@contextmanager
def _in_keywords() -> Iterator[None]:
    """Advice names the command's flags."""

    def keyword(found: re.Match[str]) -> str:
        name = found[2].replace("-", "_")
        is_flag = name in (*flags.REMEMBERED, "out", "data", "test")
        return f"{name}={'False' if found[1] else ''}" if is_flag else found[0]

    try:
        yield
    except (ArgumentError, CheckpointError, DataError, FileFormatError) as error:
        error.args = (_FLAG.sub(keyword, str(error)),)
        raise
