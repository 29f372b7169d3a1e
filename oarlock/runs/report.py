"""A model's metrics on labelled data, beside those of a constant guess, as text or as a picture."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError
from oarlock.base.files import PathLike
from oarlock.base.tables import printable, text_table
from oarlock.trainer.handlers import plots

_MOST_CLASSES_SHOWN, _MOST_POINTS = 20, 5_000
_BINS, _LONGEST_BAR = 9, 40
_AS_TEXT = {"parse_math": False, "usetex": False}


class Report:
    """What `Model.test` finds. Printing it gives what `oarlock test` prints.

    Attributes:
        metrics: The model's, by name. A classifier has "accuracy", "balanced_accuracy", "macro_f1",
            "log_loss" and with two classes "roc_auc". A regression has "r2", "rmse" and "mae".
            They are those of scikit-learn.
        constant: The same for a constant guess: the data's own class shares, or its mean.
        beats_constant: Whether the accuracy, or R², is above that guess's. None with no guess.

    Example:
        report = model.test("later.csv")
        print(report.metrics["accuracy"], report.constant["accuracy"])
    """

    def __init__(
        self, title: str, metrics: Mapping[str, float], constant: Mapping[str, float] | None = None
    ) -> None:
        self._title, self.metrics, self.constant = title, dict(metrics), dict(constant or {})
        first = next(iter(metrics))
        self.beats_constant = bool(metrics[first] > constant[first]) if constant else None

    def __repr__(self) -> str:
        columns = [self.metrics, *[self.constant] * bool(self.constant)]
        rows = [["", "model", "constant guess"][: 1 + len(columns)]]
        rows += [[name, *(_shown(each[name]) for each in columns)] for name in self.metrics]
        parts = [f"Tested on {printable(self._title)}.", text_table(rows, right=(1, 2))]
        return "\n\n".join([*parts, *self._details()])

    def plot(self, path: PathLike | None = None) -> Any:
        """The confusion matrix or the residuals as a matplotlib figure, saved to any `path`."""
        figure = self._figure()
        plots.save(figure, path)
        return figure

    def _details(self) -> list[str]:
        return []

    def _figure(self) -> Any:
        raise ArgumentError("Only a model of one class or of numbers a sample has a picture.")


def _shown(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:#.4g}"


class ClassReport(Report):
    """That of a classifier. `confusion` has a row for each true class, a column for each guess."""

    def __init__(
        self, title: str, classes: Sequence[Any], truth: NDArray[Any], chances: NDArray[Any]
    ) -> None:
        self.classes, size = list(classes), len(classes)
        self.confusion = _confusion(truth, chances)
        shares = np.bincount(truth, minlength=size) / len(truth)
        self._usual = self.classes[shares.argmax()]
        guess = np.broadcast_to(shares, chances.shape)
        super().__init__(title, _class_metrics(truth, chances), _class_metrics(truth, guess))

    def _shown_classes(self) -> NDArray[np.intp]:
        counts = self.confusion.sum(axis=1) + self.confusion.sum(axis=0)
        common = np.argsort(-counts, kind="stable")[:_MOST_CLASSES_SHOWN]
        return np.sort(common[counts[common] > 0])

    def _details(self) -> list[str]:
        shown, matrix = self._shown_classes(), self.confusion
        names = [str(self.classes[at]) for at in shown]
        rows = [["true \\ predicted", *names, "recall", "precision"]]
        for at, name in zip(shown, names, strict=True):
            totals = matrix[at].sum(), matrix[:, at].sum()
            shares = [f"{matrix[at, at] / each:.3f}" if each else "-" for each in totals]
            rows.append([name, *map(str, matrix[at, shown]), *shares])
        details = [text_table(rows, right=range(1, len(rows[0])))]
        if matrix[np.ix_(shown, shown)].sum() < matrix.sum():
            details.append(f"Those are the {len(shown)} commonest classes.")
        if not self.beats_constant:
            is_wiser = self.metrics["log_loss"] < self.constant["log_loss"]
            details.append(
                f"The model is no better than a constant guess of {self._usual!r}"
                f"{' in accuracy, though its probabilities are' * is_wiser}."
            )
        return details

    def _figure(self) -> Any:
        figure, (axes,) = plots.new_figure(1)
        shown = self._shown_classes()
        matrix, names = self.confusion[np.ix_(shown, shown)], [self.classes[at] for at in shown]
        figure.set_size_inches(3.5 + 0.35 * len(shown), 3 + 0.35 * len(shown))
        plots.label(axes, "confusion matrix", "predicted")
        axes.set_ylabel("true", fontsize=9, color="0.3")
        axes.grid(False)
        axes.imshow(matrix, cmap="Blues", vmin=0)
        ticks = range(len(shown)), [printable(str(each))[:30] for each in names]
        axes.set_xticks(*ticks, rotation=45, ha="right", **_AS_TEXT)
        axes.set_yticks(*ticks, **_AS_TEXT)
        for (row, column), count in np.ndenumerate(matrix):
            colour = "white" if count > matrix.max() / 2 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, fontsize=8)
        return figure


def _confusion(truth: NDArray[Any], chances: NDArray[Any]) -> NDArray[np.intp]:
    size = chances.shape[1]
    pairs = truth.astype(np.intp) * size + chances.argmax(axis=1)
    return np.bincount(pairs, minlength=size**2).reshape(size, size)


def _class_metrics(truth: NDArray[Any], chances: NDArray[Any]) -> dict[str, float]:
    matrix = _confusion(truth, chances)
    right, true, guessed = matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)
    present = true + guessed > 0
    own = chances[np.arange(len(truth)), truth].astype(np.float64)
    metrics = {
        "accuracy": right.sum() / len(truth),
        "balanced_accuracy": (right[true > 0] / true[true > 0]).mean(),
        "macro_f1": (2 * right[present] / (true + guessed)[present]).mean(),
        "log_loss": abs(np.log(own.clip(np.finfo(np.float32).eps)).mean()),
    }
    if len(true) == 2 and true.all():
        negatives = np.sort(chances[truth == 0, 1])
        below = [np.searchsorted(negatives, chances[truth == 1, 1], it) for it in ("left", "right")]
        metrics["roc_auc"] = np.mean(below) / len(negatives)
    return {name: float(value) for name, value in metrics.items()}


class NumberReport(Report):
    """That of a regression. `residuals` are the labels less the predictions."""

    def __init__(
        self, title: str, names: Sequence[str], truth: NDArray[Any], predicted: NDArray[Any]
    ) -> None:
        truth = truth.astype(np.float64)
        self._names, self._predicted, self.residuals = names, predicted, truth - predicted
        spread = truth - truth.mean(axis=0)
        super().__init__(title, *(_number_metrics(it, spread) for it in (self.residuals, spread)))

    def _details(self) -> list[str]:
        # The few far ones would leave all the others in one bar.
        reach = np.quantile(abs(self.residuals), 0.99) or 1.0
        counts, edges = np.histogram(self.residuals.clip(-reach, reach), _BINS, (-reach, reach))
        middles = (edges[:-1] - edges[-2::-1]) / 2
        rows = [["label - prediction", "samples", ""]]
        for middle, count in zip(middles, counts, strict=True):
            bar = "#" * int(np.ceil(count / counts.max() * _LONGEST_BAR))
            rows.append([_shown(middle) if middle else "0", f"{count:,}", bar])
        verdict = ["The model is no better than a constant guess of the mean."]
        return [text_table(rows, right=(0, 1)), *verdict * (not self.beats_constant)]

    def _figure(self) -> Any:
        names, every = self._names[:9], -(-len(self.residuals) // _MOST_POINTS)
        figure, panels = plots.new_figure(len(names))
        for at, (name, axes) in enumerate(zip(names, panels, strict=True)):
            plots.label(axes, f"residuals of {name}", "prediction")
            axes.set_ylabel("label - prediction", fontsize=9, color="0.3")
            points = self._predicted[::every, at], self.residuals[::every, at]
            axes.scatter(*points, s=8, alpha=0.5, color=plots.COLOURS[0], linewidths=0)
            axes.axhline(0, color="0.3", linewidth=1)
        return figure


def _number_metrics(residuals: NDArray[Any], spread: NDArray[Any]) -> dict[str, float]:
    squares, variance = (residuals**2).mean(axis=0), (spread**2).mean(axis=0)
    unexplained = np.divide(squares, variance, out=1.0 * (squares > 0), where=variance > 0)
    return {
        "r2": float(1 - unexplained.mean()),
        "rmse": float(np.sqrt(squares).mean()),
        "mae": float(abs(residuals).mean()),
    }
