"""The benchmark's results as text, Markdown tables and a chart."""

import os
import platform
import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks.contenders import CONTENDERS

_OURS, _PEERS = "#1f6fb2", "#a7adb4"


class Speed(NamedTuple):
    """Samples per second in each round, and the cost that was compared."""

    rates: list[float]
    cost: float

    @property
    def median(self):
        return statistics.median(self.rates)


class Start(NamedTuple):
    """The seconds to the first step, cold and for JAX also from its cache; and peak memory."""

    seconds: list[float]
    peak_bytes: int


@dataclass
class Results:
    """`speeds` and `starts` are by workload and contender. `growth` is peak bytes by samples."""

    rounds: int
    seconds: float
    versions: dict[str, str] = field(default_factory=dict)
    speeds: dict[str, dict[str, Speed]] = field(default_factory=dict)
    starts: dict[str, dict[str, Start]] = field(default_factory=dict)
    growth: dict[int, int] = field(default_factory=dict)
    suite: str = "speed"

    @property
    def name(self):
        """Runs on different releases of JAX have their own files, and places in the manual."""
        return "-".join([self.suite, "jax", *self.versions.get("jax", "").split(".")[:2]]).rstrip(
            "-"
        )

    @property
    def has_chart(self):
        return bool(self.speeds) and self.suite == "speed"

    def setting(self):
        libraries = ", ".join(f"{name} {number}" for name, number in self.versions.items())
        return f"{_cores()} cores of {_processor()}; {libraries}."


def _cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def _processor():
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"model name\s*: (.+)", info.read_text())
    return found[1] if found else platform.machine()


def _ratio(speeds, contender):
    """To the fastest peer, or None if none ran."""
    peers = [each.median for name, each in speeds.items() if not CONTENDERS[name].is_ours]
    return speeds[contender].median / max(peers) if peers else None


def speed_lines(workload, speeds):
    lines = []
    for name, speed in speeds.items():
        ratio, spread = (
            _ratio(speeds, name),
            f"({min(speed.rates):,.0f} to {max(speed.rates):,.0f})",
        )
        lines.append(
            f"{workload:10}{CONTENDERS[name].title:26}{speed.median:9,.0f} samples/s {spread:21}"
            f"  cost {speed.cost:.5f}{'' if ratio is None else f'  ratio {ratio:.2f}'}"
        )
    return "\n".join(lines)


def _table(header, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _speed_tables(results):
    columns = list(results.speeds.values())
    names = [name for name in CONTENDERS if any(name in each for each in columns)]
    rows = [
        [CONTENDERS[n].title, *(f"{c[n].median:,.0f}" if n in c else "not run" for c in columns)]
        for n in names
    ]
    if "oarlock" in names and all(_ratio(each, "oarlock") for each in columns):
        ratios = (f"**{_ratio(each, 'oarlock'):.2f}**" for each in columns)
        rows.append(["**oarlock ÷ the fastest peer**", *ratios])
    for title, top, bottom in [
        ("oarlock ÷ JAX loop", "oarlock", "jax"),
        ("NumPy-style ÷ built-in rule", "equation", "oarlock"),
    ]:
        if top in names and bottom in names:
            rows.append([title, *(f"{c[top].median / c[bottom].median:.2f}" for c in columns)])
    length = f" of {results.seconds:g} seconds" if results.suite == "speed" else ""
    yield f"Each figure is the median of {results.rounds} rounds{length}."
    yield _table(["Samples a second", *(f"`{name}`" for name in results.speeds)], rows)
    if results.has_chart:
        yield f"![Samples a second of each contender on each workload]({results.name}.svg)"


def _start_table(starts):
    columns, times, peaks = list(starts.values()), [], []
    for name, start in columns[0].items():
        title = CONTENDERS[name].title
        for at, when in enumerate(["", " from JAX's cache"][: len(start.seconds)]):
            cells = (f"{each[name].seconds[at]:.1f} s" for each in columns)
            times.append([f"{title}: first step{when}", *cells])
        peaks.append([f"{title}: peak memory", *(_mib(c[name].peak_bytes) for c in columns)])
    return _table(["In a fresh process", *(f"`{name}`" for name in starts)], times + peaks)


def _mib(size):
    return f"{size / 2**20:,.0f} MiB"


def markdown(results):
    blocks = [results.setting()]
    if results.speeds:
        blocks.extend(_speed_tables(results))
    if results.starts:
        blocks.append(_start_table(results.starts))
    if results.growth:
        peaks = (
            f"{_mib(size)} after {samples:,} samples" for samples, size in results.growth.items()
        )
        blocks.append(f"On `mlp`, oarlock's peak memory is {', and '.join(peaks)}.")
    return "\n\n".join(blocks) + "\n"


def draw(results, folder):
    """A panel for each workload, with a line from each contender's slowest round to its fastest."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    figure = Figure(figsize=(2 + 1.8 * len(results.speeds), 3), layout="constrained")
    (panels,) = figure.subplots(1, len(results.speeds), sharey=True, squeeze=False)
    for panel, (workload, speeds) in zip(panels, results.speeds.items(), strict=True):
        titles = [CONTENDERS[name].title for name in speeds]
        colours = [_OURS if CONTENDERS[name].is_ours else _PEERS for name in speeds]
        panel.barh(titles, [each.median for each in speeds.values()], color=colours)
        slowest, fastest = ([end(each.rates) for each in speeds.values()] for end in (min, max))
        panel.hlines(titles, slowest, fastest, color="black", linewidth=0.8)
        panel.set_title(workload)
        panel.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(3))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("samples a second: the median, and the range of the rounds", size="medium")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "oarlock"}):
        figure.savefig(folder / f"{results.name}.svg", metadata={"Date": None})


def write(results, folder):
    """Save the tables and the chart, and return the tables."""
    folder.mkdir(parents=True, exist_ok=True)
    text = markdown(results)
    (folder / f"{results.name}.md").write_text(text, encoding="utf-8")
    if results.has_chart:
        draw(results, folder)
    return text


def update_page(results, page):
    """Replace what stands between the two comments that hold this run's name."""
    mark = f"<!-- {results.name} -->\n"
    parts = page.read_text(encoding="utf-8").split(mark)
    if len(parts) != 3:
        raise SystemExit(f"{page} needs the line {mark.strip()} before and after the tables.")
    page.write_text(mark.join([parts[0], f"\n{markdown(results)}\n", parts[2]]), encoding="utf-8")
    if results.has_chart:
        draw(results, page.parent)
