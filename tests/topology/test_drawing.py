import re
import shutil
import xml.etree.ElementTree as ElementTree

import pytest

from oarlock import ArgumentError, OarlockError
from oarlock.topology import data_type, layer, parse_network
from oarlock.topology.display.drawing import draw
from tests.topology.catalogue.case import conf_of, dense, integer

needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz is not installed")


def edges(text):
    names = dict(re.findall(r'(n\d+) \[label="(.*?)\\n', text))
    return {(names[a], names[b]) for a, b in re.findall(r"(n\d+) -> (n\d+)", text)}


def small():
    out = layer.fc([hidden := layer.fc(dense("x", 3), 4, name="hidden"), hidden], 2, name="out")
    return parse_network(layer.classification_cost(out, integer("label", 2), name="cost"))


def test_each_layer_and_connection_is_drawn_once(tmp_path):
    text = draw(small(), path := tmp_path / "graph.dot")
    assert path.read_text() == text and text.count("->") == 4
    assert edges(text) == {("x", "hidden"), ("hidden", "out"), ("out", "cost"), ("label", "cost")}
    assert r"hidden\nfc\n4; 16 parameters" in text


def test_a_group_is_a_box_with_its_loop():
    def step(row):
        return layer.fc([row, layer.memory("state", 2, boot_layer=boot)], 2, name="state")

    boot, rows = dense("boot", 2), layer.data("rows", data_type.dense_vector_sequence(2))
    text = draw(parse_network(layer.last_seq(layer.recurrent_group(step, rows, name="rnn"), "end")))
    reached = {start: {start} for start in ("rows", "boot")}
    for _ in range(6):
        for seen in reached.values():
            seen |= {b for a, b in edges(text) if a in seen}
    assert all("end" in seen for seen in reached.values())
    assert text.count("subgraph cluster") == text.count("style=dashed") == 1


def test_a_topology_that_cannot_run_is_drawn_with_the_reason():
    conf_of(config := small()).inputs[0].input_layer_name = "nowhere"
    assert "Cannot run: Layer 'out'" in draw(config)


@needs_dot
def test_names_stay_text_in_the_picture(tmp_path):
    names = ['a"]; evil [label="b', "back\\", r"\N \G \l", "<b>x</b> &amp; {a|b}", "größe", "node"]
    top = dense("two\nlines", 2)
    for name in [*names, "long" * 9000]:
        top = layer.fc(top, 2, name=name)
    draw(parse_network(top), path := tmp_path / "graph.svg")
    parts = list(ElementTree.parse(path).iter())
    assert {*names, r"two\nlines"} <= {each.text for each in parts}
    assert sum(each.get("class") == "node" for each in parts) == len(names) + 2


def test_a_picture_needs_dot_and_a_known_suffix(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OarlockError, match="Install Graphviz, or name a .dot file"):
        draw(small(), tmp_path / "graph.png")
    with pytest.raises(ArgumentError, match="names no format for a graph"):
        draw(small(), tmp_path / "graph.txt")
    assert list(tmp_path.iterdir()) == []
