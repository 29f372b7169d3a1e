import xml.etree.ElementTree as ElementTree

from oarlock.topology import attr, layer, parse_network, summary
from tests.topology.catalogue.case import conf_of, dense, image, integer


def test_summary_lists_shapes_and_counts():
    conv = layer.img_conv(image("pixel", 1, 28, 28), 5, 8, "conv")
    drop = layer.dropout(layer.batch_norm(conv, "relu", "bn"), 0.5, "drop")
    out = layer.fc(drop, 10, "softmax", "out")
    config = parse_network(layer.classification_cost(out, integer("label", 10), name="cost"))
    assert summary(config).splitlines() == [
        "layer  type                       output       parameters  inputs",
        "pixel  data                       1 x 28 x 28",
        "conv   exconv                     8 x 24 x 24         208  pixel",
        "bn     batch_norm, relu           8 x 24 x 24          32  conv",
        "drop   addto, dropout 0.5         8 x 24 x 24              bn",
        "out    fc, softmax                10               46,090  drop",
        "label  data                       10 classes",
        "cost   multi-class-cross-entropy  1                        out, label",
        "46,330 parameters, 46,314 trainable",
    ]


def test_a_shared_parameter_counts_once_in_the_total():
    tied = {"param_attr": attr.Param("w"), "bias_attr": False}
    config = parse_network(layer.fc(layer.fc(dense("x", 3), 3, **tied), 3, **tied))
    assert summary(config).endswith("\n9 parameters, 9 trainable")


def test_a_topology_that_cannot_run_is_listed_with_the_reason():
    config = parse_network(layer.fc(dense("x", 3), 2, name="out"))
    conf_of(config).type = "mystery"
    *_, row, _, reason = summary(config).splitlines()
    assert row.split() == ["out", "mystery", "2", "8", "x"]
    assert reason.startswith("Cannot run: Layer 'out' (mystery)")


def test_a_notebook_gets_a_table_in_which_names_stay_text():
    name = "<script>$a$ & b</script>"
    table = summary(parse_network(layer.fc(dense("x", 3), 2, name=name)))
    page = ElementTree.fromstring(f"<div>{table._repr_html_()}</div>")
    assert [["".join(cell.itertext()) for cell in row] for row in page.iter("tr")] == [
        ["layer", "type", "output", "parameters", "inputs"],
        ["x", "data", "3", "", ""],
        [name, "fc", "2", "8", "x"],
    ]
    assert page.find("table/caption").text == "8 parameters, 8 trainable"
    assert repr(table) == str(table)
