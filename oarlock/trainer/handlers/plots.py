"""Drawing curves with matplotlib. Nothing here uses pyplot, so no window or backend is needed."""

import functools
import io
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.checks import flag
from oarlock.base.errors import ArgumentError, MissingExtraError, UnknownNameError, choices
from oarlock.base.files import PathLike, as_path, write_bytes
from oarlock.base.tables import printable
from oarlock.trainer.handlers.rows import COUNTS, NORM

if TYPE_CHECKING:
    from oarlock.trainer.handlers.history import History

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")

_AS_TEXT = {"parse_math": False, "usetex": False}
_MOST_MARKERS = 40
_MOST_ACROSS = 3

Columns = dict[str, NDArray[Any]]


def plot_curves(
    runs: Mapping[str, "History"],
    path: PathLike | None,
    names: str | Sequence[str] | None,
    log_scale: bool,
) -> Any:
    """A panel for each figure. Colours tell training from tests, or with several runs those."""
    tables = {run: _tables(each) for run, each in runs.items()}
    # A reader looks the same in every run and panel.
    tests = list({part: None for own in tables.values() for part in list(own)[2:]})
    every_table = [table for run in tables.values() for table in run.values()]
    shown = _panels(every_table, names)
    figure, panels = new_figure(len(shown))
    legend: dict[str, Any] = {}
    for name, axes in zip(shown, panels, strict=True):
        label(axes, name, "step")
        axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)
        if flag("log_scale", log_scale) and (_values(name, every_table) > 0).any():
            axes.set_yscale("log", nonpositive="mask")
        for at, (run, own) in enumerate(tables.items()):
            lines = _draw_run(axes, own, name, tests, None if len(runs) == 1 else at)
            for part, line in lines.items():
                legend.setdefault(f"{run}: {part}" if len(runs) > 1 else part, line)
    add_legend(figure, legend, columns=min(len(legend), len(panels) + 2) if len(runs) == 1 else 2)
    save(figure, path)
    return figure


def new_figure(count: int) -> tuple[Any, list[Any]]:
    """A figure with `count` empty panels."""
    down = math.ceil(count / _MOST_ACROSS)
    across = math.ceil(count / down)
    size = max(3.8 * across, 5.2), 2.7 * down + 0.5
    figure = _figure_class()(figsize=size, dpi=120, layout="constrained")
    return figure, [figure.add_subplot(down, across, at + 1) for at in range(count)]


def label(axes: Any, title: str, across: str) -> None:
    """Name a panel and its horizontal axis, and quieten its frame."""
    axes.set_title(printable(title), loc="left", fontsize=11, **_AS_TEXT)
    axes.set_xlabel(across, fontsize=9, color="0.3")
    axes.tick_params(which="both", labelsize=9, color="0.6", labelcolor="0.3")
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("0.6")


def add_legend(figure: Any, lines: Mapping[str, Any], columns: int) -> None:
    """One legend under all panels."""
    # The names are set afterwards, since matplotlib drops one that starts with an underscore.
    legend = figure.legend(
        list(lines.values()),
        ["line"] * len(lines),
        loc="outside lower center",
        ncols=max(columns, 1),
        frameon=False,
        fontsize=9,
    )
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set(text=printable(name), **_AS_TEXT)


def save(figure: Any, path: PathLike | None) -> None:
    """Write the figure, if there is a path, in the format of its suffix."""
    if path is not None:
        target, known = as_path(path), figure.canvas.get_supported_filetypes()
        if (kind := target.suffix[1:].lower()) not in known:
            raise ArgumentError(
                f"The suffix of {target} names no image format. Use .png, .svg or .pdf."
            )
        write_bytes(target, _image(figure, kind))


def _image(figure: Any, kind: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=kind)
    return content.getvalue()


@functools.cache
def _figure_class() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise MissingExtraError.of("Plotting", "matplotlib", "plot") from error

    class Picture(Figure):  # type: ignore[misc]
        def _repr_png_(self) -> bytes:
            """A notebook shows a plain Figure only once pyplot has been used."""
            return _image(self, "png")

    return Picture


def _tables(history: "History") -> dict[str, Columns]:
    """By their names in the legend."""
    tests = {
        "test" if name is None else f"test {name}": table
        for name, table in history.tests_by_name.items()
    }
    return {"batches": history.batches, "train": history.passes, **tests}


def _panels(tables: Sequence[Columns], names: str | Sequence[str] | None) -> list[str]:
    known = list({name: None for table in tables for name in table if name not in COUNTS})
    if not known:
        raise ArgumentError("There is nothing to plot: no batch, pass or test has been recorded.")
    if names is None:
        if "learning_rate" in known[1:] and np.ptp(_values("learning_rate", tables)) == 0:
            known.remove("learning_rate")
        return [name for name in known if not name.startswith(f"{NORM}/")] or known
    wanted = [names] if isinstance(names, str) else list(names)
    for name in wanted or [""]:
        if name not in known:
            raise UnknownNameError(f"There is no figure {name!r} to plot. {choices(name, known)}")
    return wanted


def _values(name: str, tables: Sequence[Columns]) -> NDArray[Any]:
    return np.concatenate([table[name] for table in tables if name in table])


def _draw_run(
    axes: Any, tables: Mapping[str, Columns], name: str, tests: list[str], number: int | None
) -> dict[str, Any]:
    """`number` is the run's among several. Returns the lines that the legend should explain."""
    curves = {part: _curve(table, name) for part, table in tables.items() if name in table}
    lines = {}
    for part, (steps, values) in curves.items():
        place = tests.index(part) + 1 if part in tests else 0
        colour = COLOURS[(place if number is None else number) % len(COLOURS)]
        style: dict[str, Any] = {"color": colour, "linewidth": 1.6}
        if part == "batches":
            style.update(linewidth=0.7 if name != "learning_rate" else 1.6)
            style.update(alpha=0.25 if "train" in curves else 0.9, zorder=1.9)
        elif part == "train" and number is not None:
            style.update(linestyle="--", linewidth=1.2)
        elif place > 1 and number is not None:
            style.update(linestyle=(0, (*(4, 1.5) * (place > 2), *(1, 1.5) * max(place - 2, 1))))
        if len(steps) <= (1 if part == "batches" else _MOST_MARKERS):
            style.update(marker="o", markersize=3)
        (lines[part],) = axes.plot(steps, values, **style)
    if number is not None and any(table for part, table in tables.items() if part != "batches"):
        lines.pop("batches", None)
    return lines


def _curve(table: Columns, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
    present = np.isfinite(table[name])
    steps = table.get("step", np.arange(len(present)))[present].astype(float)
    # Another trainer starts from step 1 again, and no line should lead back there.
    breaks = np.flatnonzero(np.diff(steps) < 0) + 1
    return np.insert(steps, breaks, np.nan), np.insert(table[name][present], breaks, np.nan)
