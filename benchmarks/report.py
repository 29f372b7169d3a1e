"""The benchmark's results as text, Markdown tables and a chart."""

import platform
import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks.contenders import CONTENDERS
from benchmarks.peak import cores
from benchmarks.workloads import WORKLOADS

_OURS, _PEERS = "#1f6fb2", "#a7adb4"


class Speed(NamedTuple):
    """Samples per second in each round, and the cost that was compared."""

    rates: list[float]
    cost: float

    @property
    def median(self):
        return statistics.median(self.rates)


class Start(NamedTuple):
    """The seconds to the first step, in a first run and in a second; and peak memory."""

    seconds: list[float]
    peak_bytes: int


@dataclass
class Results:
    """`speeds` and `starts` are by workload and contender. `growth` is peak bytes by samples.

    `operations` are those of one sample, by workload, and `peak` the CPU's in a second.
    """

    rounds: int
    seconds: float
    versions: dict[str, str] = field(default_factory=dict)
    speeds: dict[str, dict[str, Speed]] = field(default_factory=dict)
    starts: dict[str, dict[str, Start]] = field(default_factory=dict)
    growth: dict[int, int] = field(default_factory=dict)
    operations: dict[str, float] = field(default_factory=dict)
    peak: float | None = None

    @property
    def name(self):
        """Runs on different releases of JAX have their own files, and places in the manual."""
        release = self.versions.get("jax", "").split(".")[:2]
        return "-".join(["speed", "jax", *release]).rstrip("-")

    def setting(self):
        libraries = ", ".join(f"{name} {number}" for name, number in self.versions.items())
        peak = f", with a peak of {self.peak / 1e9:.0f} GFLOP/s in float32" if self.peak else ""
        return f"{cores()} cores of {_processor()}{peak}; {libraries}."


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
            f"{workload:15}{CONTENDERS[name].title:31}{speed.median:9,.0f} samples/s {spread:21}"
            f"  cost {speed.cost:.5f}{'' if ratio is None else f'  ratio {ratio:.2f}'}"
        )
    return "\n".join(lines)


def _table(header, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _ratio_rows(results):
    for name, speeds in results.speeds.items():
        peers = [each for each in speeds if not CONTENDERS[each].is_ours]
        if peers and "oarlock" in speeds:
            fastest, ours = max(peers, key=lambda each: speeds[each].median), speeds["oarlock"]
            best = max(ours.rates) / max(max(speeds[each].rates) for each in peers)
            used = results.peak and max(ours.rates) * results.operations[name] / results.peak
            yield [
                f"`{name}`",
                CONTENDERS[fastest].title,
                f"**{_ratio(speeds, 'oarlock'):.2f}**",
                f"{best:.2f}",
                f"{WORKLOADS[name].aim:.1f}",
                f"{used:.0%}" if used else "not measured",
            ]


def _by_workload(figures, columns):
    """A row for each workload. `columns` gives the cells of a contender's figures, by heading."""
    names = [name for name in CONTENDERS if any(name in each for each in figures.values())]
    pairs = [(name, heading) for heading in columns for name in names]
    rows = [
        [f"`{workload}`", *(columns[h](each[n]) if n in each else "" for n, h in pairs)]
        for workload, each in figures.items()
    ]
    return [f"{CONTENDERS[name].title}{heading}" for name, heading in pairs], rows


def _speed_tables(results):
    yield f"Each figure is the median of {results.rounds} rounds of {results.seconds:g} seconds."
    if rows := list(_ratio_rows(results)):
        header = [
            "Workload",
            "Fastest peer",
            "oarlock ÷ that peer",
            "By best rounds",
            "Aim",
            "Share of the peak",
        ]
        yield _table(header, rows)
    header, rows = _by_workload(results.speeds, {"": lambda speed: f"{speed.median:,.0f}"})
    yield _table(["Samples a second", *header], rows)
    yield f"![Samples a second of each contender on each workload]({results.name}.svg)"


def _start_table(starts):
    columns = {
        ": first step": lambda start: f"{start.seconds[0]:.1f} s",
        ": in a second run": lambda start: f"{start.seconds[1]:.1f} s",
        ": peak memory": lambda start: _mib(start.peak_bytes),
    }
    header, rows = _by_workload(starts, columns)
    return _table(["In a fresh process", *header], rows)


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

    rows = -(-len(results.speeds) // 3)
    figure = Figure(figsize=(12, 0.5 + 1.6 * rows), layout="constrained")
    for at, (workload, speeds) in enumerate(results.speeds.items(), 1):
        panel = figure.add_subplot(rows, 3, at)
        titles = [CONTENDERS[name].title for name in speeds]
        colours = [_OURS if CONTENDERS[name].is_ours else _PEERS for name in speeds]
        panel.barh(titles, [each.median for each in speeds.values()], color=colours)
        slowest, fastest = ([end(each.rates) for each in speeds.values()] for end in (min, max))
        panel.hlines(titles, slowest, fastest, color="black", linewidth=0.8)
        panel.set_title(workload)
        panel.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(3))
        panel.spines[["top", "right"]].set_visible(False)
        panel.invert_yaxis()
    figure.supxlabel("samples a second: the median, and the range of the rounds", size="medium")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "oarlock"}):
        figure.savefig(folder / f"{results.name}.svg", metadata={"Date": None})


def write(results, folder):
    """Save the tables and the chart, and return the tables."""
    folder.mkdir(parents=True, exist_ok=True)
    text = markdown(results)
    (folder / f"{results.name}.md").write_text(text, encoding="utf-8")
    if results.speeds:
        draw(results, folder)
    return text


def update_page(results, page):
    """Replace what stands between the two comments that hold this run's name."""
    mark = f"<!-- {results.name} -->\n"
    parts = page.read_text(encoding="utf-8").split(mark)
    if len(parts) != 3:
        raise SystemExit(f"{page} needs the line {mark.strip()} before and after the tables.")
    page.write_text(mark.join([parts[0], f"\n{markdown(results)}\n", parts[2]]), encoding="utf-8")
    if results.speeds:
        draw(results, page.parent)
