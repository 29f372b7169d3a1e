"""A topology as a picture, through Graphviz."""

import shutil
import subprocess
import textwrap
from collections.abc import Iterator

from oarlock.base.errors import ArgumentError, FileAccessError, MissingFileError
from oarlock.base.files import PathLike, as_path, file_errors, write_bytes
from oarlock.base.tables import printable
from oarlock.proto import LayerConfig, ModelConfig
from oarlock.topology.compiler.graph import TopologyLike, model_config
from oarlock.topology.display.summary import LayerRow, describe_layers
from oarlock.topology.kinds.base import KINDS, CostKind
from oarlock.topology.kinds.data import AS_FED

_TEXT_SUFFIXES = (".dot", ".gv")
_IMAGE_SUFFIXES = (".png", ".svg", ".pdf")
_DATA, _COST, _WITH_WEIGHTS, _PLAIN = "#e3f3e6", "#fde5d6", "#dcebf7", "#f6f6f6"
# Besides backslashes and quotes, Graphviz reads entities in a plain label.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_LONGEST_LINE = 60


def draw(topology: TopologyLike, path: PathLike | None = None) -> str:
    """The layers and their connections in Graphviz's DOT language, also written to `path`.

    A `.dot` or `.gv` file gets that text. A `.png`, `.svg` or `.pdf` gets the picture, which needs
    Graphviz's program `dot`. A topology that cannot run is drawn too.
    """
    text = "\n".join(_Drawing(topology).lines()) + "\n"
    if path is not None:
        target = as_path(path)
        suffix = target.suffix.lower()
        if suffix not in (*_TEXT_SUFFIXES, *_IMAGE_SUFFIXES):
            raise ArgumentError(
                f"The suffix of {target} names no format for a graph. Use one of "
                f"{', '.join(_IMAGE_SUFFIXES + _TEXT_SUFFIXES)}."
            )
        content = text.encode()
        write_bytes(
            target, content if suffix in _TEXT_SUFFIXES else rendered(content, suffix[1:], target)
        )
    return text


class _Drawing:
    """Nodes go by number, so that a layer's name is never more than the text of a label."""

    def __init__(self, topology: TopologyLike) -> None:
        self._config: ModelConfig = model_config(topology)
        self._rows, self._notes = describe_layers(topology)
        subs = self._config.sub_models
        self._groups = {each.name: each for each in subs if each.is_recurrent_layer_group}
        self._owners = {name: sub.name for sub in self._groups.values() for name in sub.layer_names}
        self._numbers = {conf.name: at for at, conf in enumerate(self._config.layers)}

    def lines(self) -> Iterator[str]:
        yield "digraph topology {"
        yield f'  graph [fontname="Helvetica", fontsize=10, label={dot_label(*self._notes)},'
        yield "    nodesep=0.3, ranksep=0.3, pad=0.15];"
        yield '  node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled",'
        yield '    color="#8a8a8a", margin="0.15,0.06"];'
        yield '  edge [fontname="Helvetica", fontsize=9, color="#555555", arrowsize=0.7];'
        yield from self._nodes(None)
        yield from dict.fromkeys(self._edges())
        yield "}"

    def _nodes(self, group: str | None) -> Iterator[str]:
        for at, (conf, row) in enumerate(zip(self._config.layers, self._rows, strict=True)):
            if self._owners.get(conf.name) != group:
                continue
            if conf.name in self._groups and at == self._numbers[conf.name]:
                yield f"  subgraph cluster_{at} {{"
                yield '  label="each step"; labeljust=l; style="rounded,dashed"; color="#8a8a8a";'
                yield from self._nodes(conf.name)
                yield "  }"
            else:
                label = dot_label(*_words(row))
                yield f'  n{at} [label={label}, fillcolor="{_colour(conf, row)}"];'

    def _edges(self) -> Iterator[str]:
        for conf in self._config.layers:
            for each in conf.inputs:
                words = "" if each.input_layer_argument == AS_FED else each.input_layer_argument
                yield from self._edge(each.input_layer_name, conf.name, words)
        for sub in self._groups.values():
            for link in (*sub.in_links, *sub.out_links):
                yield from self._edge(link.layer_name, link.link_name)
            for memory in sub.memories:
                yield from self._edge(memory.boot_layer_name, memory.link_name, "at first")
                back = "style=dashed, constraint=false, "
                yield from self._edge(memory.layer_name, memory.link_name, "", back)

    def _edge(self, source: str, target: str, words: str = "", style: str = "") -> Iterator[str]:
        if all(name in self._numbers and name not in self._groups for name in (source, target)):
            style += f"label={dot_label(' ' + words)}" if words else ""
            settings = f" [{style.removesuffix(', ')}]" if style else ""
            yield f"  n{self._numbers[source]} -> n{self._numbers[target]}{settings};"


def _words(row: LayerRow) -> list[str]:
    count = row.parameters and f"{row.parameters} parameters"
    return [row.layer, row.type, "; ".join(filter(None, [row.output, count]))]


def _colour(conf: LayerConfig, row: LayerRow) -> str:
    if conf.type == "data":
        return _DATA
    if issubclass(KINDS.get(conf.type, object), CostKind):
        return _COST
    return _WITH_WEIGHTS if row.parameters else _PLAIN


def dot_label(*lines: str) -> str:
    """A DOT string that shows these lines as they are."""
    shown = map(printable, lines)
    # Graphviz refuses a very long string, and a wide box would push the others out of sight.
    wrapped = [part for line in shown for part in textwrap.wrap(line, _LONGEST_LINE, max_lines=8)]
    return '"' + "\\n".join(part.translate(_ESCAPES) for part in wrapped) + '"'


def rendered(text: bytes, kind: str, target: object) -> bytes:
    """DOT text in one of Graphviz's output formats. Errors name `target`."""
    if (program := shutil.which("dot")) is None:
        raise MissingFileError(
            f"Drawing {target} needs Graphviz's program dot, which is not on the PATH. Install "
            "Graphviz, or name a .dot file to get the graph as text."
        )
    with file_errors("run", program):
        done = subprocess.run([program, f"-T{kind}"], input=text, capture_output=True, check=False)
    if done.returncode or not done.stdout:
        reason = done.stderr.decode(errors="replace").strip() or f"status {done.returncode}"
        raise FileAccessError(f"Graphviz could not draw {target}: {reason}")
    return done.stdout
