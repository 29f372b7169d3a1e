"""Curves that grow while a model trains."""

import os
import sys

from oarlock.base.errors import MissingExtraError, UnknownNameError, choices
from oarlock.base.files import PathLike, as_path, file_errors


class Ploter:
    """One curve for each title. With the variable `DISABLE_PLOT=True`, nothing is drawn."""

    def __init__(self, *args: str) -> None:
        self._curves: dict[str, list[tuple[float, float]]] = {title: [] for title in args}

    def append(self, title: str, step: float, value: float) -> None:
        """Add a point to a curve."""
        if title not in self._curves:
            raise UnknownNameError(f"There is no curve {title!r}. {choices(title, self._curves)}")
        self._curves[title].append((step, value))

    def reset(self) -> None:
        """Forget all points."""
        for points in self._curves.values():
            points.clear()

    def plot(self, path: PathLike | None = None) -> None:
        """Draw the curves into an image file, or with no path into a notebook's cell."""
        display = sys.modules.get("IPython.display")
        if os.environ.get("DISABLE_PLOT") == "True" or not (path or display):
            return
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise MissingExtraError.of("Ploter", "matplotlib", "plot") from error
        figure = Figure()
        axes = figure.subplots()
        for title, points in self._curves.items():
            if points:
                axes.plot(*zip(*points, strict=True), label=title)
                axes.legend(loc="upper left")
        if path:
            with file_errors("write", path):
                figure.savefig(as_path(path))
        elif display:
            display.clear_output(wait=True)
            display.display(figure)
