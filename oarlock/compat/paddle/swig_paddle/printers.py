"""The evaluators and layers that print. They run on the host, from a pass's values."""

import io
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import ConfigError, DataError
from oarlock.base.files import as_path, file_errors, read_bytes
from oarlock.base.text import decode_text
from oarlock.compat.paddle.swig_paddle.arguments import Slot
from oarlock.compat.paddle.swig_paddle.inputs import Inputs
from oarlock.compat.paddle.swig_paddle.passes import Pass
from oarlock.proto import EvaluatorConfig


class Printers:
    """Those of one model. All print to standard error, but `seq_text_printer` writes its file."""

    def __init__(self, inputs: Inputs) -> None:
        self._evaluators, self._layers = inputs.printers, inputs.print_layers
        self.start()

    def __bool__(self) -> bool:
        return bool(self._evaluators or self._layers)

    def start(self) -> None:
        """Have the next batch replace the files, which later ones add to."""
        self._words = cache(_words)
        self._begun: set[str] = set()
        self._latest: Pass | None = None

    def print_layers(self, latest: Pass) -> None:
        """Run the `print` layers."""
        for conf in self._layers:
            slots = latest.slots(tuple(each.input_layer_name for each in conf.inputs))
            text, *rest = conf.user_arg.split("%s", len(slots))
            pairs = zip(slots, rest, strict=False)
            _say(text + "".join(_described(slot) + after for slot, after in pairs))

    def evaluate(self, latest: Pass) -> None:
        """Run the evaluators, once for each pass."""
        if not self._evaluators or latest is self._latest:
            return
        self._latest = latest
        for conf in self._evaluators:
            names = tuple(conf.input_layers)
            slots = latest.slots(names)
            if conf.type == "seq_text_printer":
                self._write(conf, "".join(_texts(conf, slots, self._words(conf.dict_file))))
            elif conf.type == "classification_error_printer":
                errors = rows_text(_errors(conf, *slots[:2]))
                _say(f"Printer={conf.name} Classification Error:\n{errors}")
            elif conf.type != "gradient_printer":
                for name, slot in zip(names, slots, strict=True):
                    _say(f"layer={name} {_SHOWN[conf.type](conf, slot)}")
            elif latest.training:
                for name, slot in zip(names, slots, strict=True):
                    if slot.value is not None:
                        gradient = latest.gradient_by(name)[: slot.count]
                        _say(f"layer={name} grad matrix:\n{rows_text(gradient)}")

    def _write(self, conf: EvaluatorConfig, text: str) -> None:
        path, mode = as_path(conf.result_file), "a" if conf.result_file in self._begun else "w"
        with file_errors("write", path), path.open(mode, encoding="utf-8", newline="") as file:
            file.write(text)
        self._begun.add(conf.result_file)


def rows_text(rows: Iterable[Iterable[float]]) -> str:
    """A line for each row, with six digits for each number."""
    return "".join(" ".join(f"{each:g}" for each in row) + "\n" for row in rows)


def _say(text: str) -> None:
    print(text.rstrip("\n"), file=sys.stderr)


def _words(file: str) -> list[str]:
    """A word may hold any character but a line's end."""
    text = decode_text(read_bytes(as_path(file)), file) if file else ""
    return [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]


def _described(slot: Slot) -> str:
    text = "" if slot.value is None else f"value:\n{rows_text(slot.value.copyToNumpyMat())}"
    parts = {"ids": slot.ids, "sequence pos": slot.starts, "sub-sequence pos": slot.sub_starts}
    for title, part in parts.items():
        if part is not None:
            text += f"{title}:\n{' '.join(map(str, part))}\n"
    return text


def _values(conf: EvaluatorConfig, slot: Slot) -> NDArray[Any]:
    if slot.value is None:
        raise ConfigError(f"Evaluator {conf.name!r} needs real numbers, but its input has ids.")
    return slot.value.copyToNumpyMat()


def _largest(conf: EvaluatorConfig, values: NDArray[Any]) -> str:
    best = np.argsort(-values, kind="stable")[: conf.num_results]
    return "".join(f"{at} : {values[at]:g}, " for at in best)


def _max_ids(conf: EvaluatorConfig, slot: Slot) -> str:
    return "row max id vector:\n" + "\n".join(_largest(conf, row) for row in _values(conf, slot))


def _max_frames(conf: EvaluatorConfig, slot: Slot) -> str:
    values = _values(conf, slot)
    if slot.starts is None or values.shape[1] != 1:
        raise ConfigError(f"Evaluator {conf.name!r} needs a sequence with one number a step.")
    spans = pairwise(slot.starts)
    lines = (f"{_largest(conf, values[a:b, 0])}total {b - a} frames" for a, b in spans)
    return "sequence max frames:\n" + "\n".join(lines)


_SHOWN = {
    "value_printer": lambda conf, slot: _described(slot),
    "max_id_printer": _max_ids,
    "max_frame_printer": _max_frames,
}


def _errors(conf: EvaluatorConfig, prediction: Slot, label: Slot) -> NDArray[Any]:
    scores = _values(conf, prediction)
    if label.ids is None:
        wrong = (scores > conf.classification_threshold) != (_values(conf, label) > 0)
        return np.asarray(wrong.mean(axis=1, keepdims=True))
    best = np.argsort(-scores, kind="stable")[:, : conf.top_k]
    return np.asarray((best != label.ids.copyToNumpyArray()[:, None]).all(axis=1, keepdims=True))


def _texts(conf: EvaluatorConfig, slots: Sequence[Slot], words: Sequence[str]) -> Iterator[str]:
    """With several inputs, the first has each sample's number."""
    ids = [None if each.ids is None else each.ids.getData() for each in slots]
    if None in ids:
        raise ConfigError(f"Evaluator {conf.name!r} needs ids, such as those of a maxid_layer.")
    columns = [list(_samples(conf, each, words)) for each in slots[len(slots) > 1 :]]
    numbers = ids[0] if len(slots) > 1 else range(len(columns[0]))
    if numbers is None or len(numbers) != len(columns[0]):
        raise DataError(f"Evaluator {conf.name!r} needs one id a sample from its id_input.")
    for number, *texts in zip(numbers, *columns, strict=True):
        yield f"{number}{''.join(texts)}\n"


def _samples(conf: EvaluatorConfig, slot: Slot, words: Sequence[str]) -> Iterator[str]:
    ids = [] if slot.ids is None else slot.ids.getData()

    def text(start: int, end: int) -> str:
        if words and (last := max(ids[start:end], default=0)) >= len(words):
            raise DataError(f"{conf.dict_file} has {len(words)} lines, too few for the id {last}.")
        tokens = (words[id] if words else str(id) for id in ids[start:end])
        return "\t" + "".join(" " * conf.delimited + token for token in tokens)

    # A generator with several results a sample gives each as its length, its tokens and -1.
    beams = slot.scores.copyToNumpyMat() if slot.has_beams and slot.scores else None
    for at, (start, end) in enumerate(pairwise(slot.starts or range(len(ids) + 1))):
        if slot.sub_starts is not None:
            parts = [each for each in slot.sub_starts if start <= each <= end]
            yield "".join(text(*part) + "\n" for part in pairwise(parts))
        elif beams is None:
            yield text(start, end)
        else:
            lines: list[str] = []
            while start < end:
                rank, stop = len(lines), start + 1 + ids[start]
                lines.append(f"{rank}\t{beams[at, rank]:g}{text(start + 1, stop)}\n")
                start = stop + 1
            yield "\n" + "".join(lines)
