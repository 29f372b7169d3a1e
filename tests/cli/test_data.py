"""How `oarlock train` and `oarlock infer` feed a model from files and folders."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from oarlock import parameters, topology
from oarlock.runs.flags import first_settings
from oarlock.runs.preparing import prepared
from oarlock.runs.whole import feeds_in
from oarlock.topology import data_type, layer
from oarlock.topology.compiler.classes import values_of
from oarlock.topology.compiler.graph import Graph
from tests.cli.boxes import classifier, oarlock, refusal, softmax_of, table
from tests.topology.catalogue.case import dense, image, integer

TRAIN = "train model.pbtxt --data data --out run --passes 1"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    topology.save(classifier(), "model.pbtxt")


def read(content=None, config=None, **given):
    """All that a new run would make of `data`."""
    if content is not None:
        Path("data").write_text(content)
    given = {"standardize": False, **given}
    graph = Graph(config or classifier())
    return prepared(graph, "data", None, first_settings(given), given, None, None)


def plain(reader):
    """The samples of a reader of batches."""
    batches = ([np.asarray(it.array).tolist() for it in each.values()] for each in reader())
    return [list(sample) for each in batches for sample in zip(*each, strict=True)]


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("a,b,label\n1.5,2,2\n3,4,0\n", {}),
        ("Label;a;b\n2.0;1.5;2\n0;3;4\n", {}),
        (",x_1,note,x_2,label\n0,1.5,n,2,2\n1,3,,4,0\n", {}),
        ("b,y,a,c\n2,2,1.5,9\n4,0,3,9\n", {"columns": ["x=a, b"], "label": "y"}),
        ("B,Y,A,c\n2,2,1.5,9\n,,,\n4,0,3,9\n", {"columns": ["x=a,b"], "label": "y", "drop": ["C"]}),
        ("a,b,label\n1.5,2,2\n7,7,NA\n8,8,\n3,4,0\n", {}),
        ('"a, m",b,id,label\n1.5,2,7,2\n3,,8,0\n', {"drop": ["id"], "missing": 4}),
        ("1,5\t2\t2\n3\t4\t0\n9\t9\t9\n", {"names": "a,b,label", "skip_footer": 1}),
        ('{"x": [1.5, 2], "label": 2, "id": "a"}\n{"x": [3, 4], "label": 0}\n', {}),
        ('{"a": 1.5, "b": [2], "label": 2}\n{"b": [4], "a": 3, "label": 0.0}\n', {}),
    ],
)
def test_ways_to_write_the_same_samples(content, settings):
    assert plain(read(content, **settings).training.in_order(9)) == [[[1.5, 2], 2], [[3, 4], 0]]


@pytest.mark.parametrize(
    ("labels", "classes", "ids"),
    [
        ("2 0 2", [], [2, 0, 2]),
        ("10 -1 9", [-1, 9, 10], [2, 0, 1]),
        ("3 1 2.0", [1, 2, 3], [2, 0, 1]),
        ("dog None cat", ["None", "cat", "dog"], [2, 0, 1]),
        ("true false true", [False, True], [1, 0, 1]),
        ("02 01 02", ["01", "02"], [1, 0, 1]),
    ],
)
def test_labels_are_ids_or_else_sorted_classes(labels, classes, ids):
    samples = read("a,b,label\n" + "".join(f"1,2,{each}\n" for each in labels.split()))
    assert values_of(feeds_in(samples.config)["label"].conf) == classes
    assert [label for _, label in plain(samples.training.in_order(2))] == ids


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ("a,b,y\n1,2,0\n", "", "with --label COLUMN. Those left are 'a', 'b', 'y'."),
        ("a,b,c,label\n1,2,3,0\n", "", "takes 2 value(s), but data has 3 for it: 'a', 'b', 'c'"),
        ("a,b,label\n1,2,0\n", "--label lable", "no column 'lable'. Did you mean 'label'?"),
        ("a,b,label\n1,2,0\n", "--columns z=a,b", "a data layer's name"),
        ("a,b,label\n1,2,0\n", "--columns x=a,label --label label", "both 'x' and 'label'"),
        ("a,b,label\n1,2,0\n", "--task numbers", "is for a model that oarlock builds"),
        ("a,b,label\n1,2,0\n1,2,1\n1,2,2\n1,2,3\n", "", "4 different values"),
        ("a,b,label\n1,2,0\n1,red,1\n", "", "as with --drop 'b'."),
        ("1,2,0\n1,2,0\n", "", "pass --names A,B,...; if this line is the header, pass --header."),
        ("a;b;label\n1,234;2;0\n", "", "Pass --decimal '.' for the first, or --decimal ','"),
        ("a,b,label\n1,2,0\n", "--delimiter ab", "--delimiter must be one character"),
        ("a,b,label\n1,2,0\n", "--momentum 0.9", "needs --optimizer sgd"),
        ("a,b,label\n1,2,0\n", "--learning-rate nan", "--learning-rate must be"),
        ("a,b,label\n1,2,0\n", "--freeze nothing", "nothing"),
        ('{"x": [1, 2], "label": 0}\n{"x": [1], "label": 0}', "", "line 2, key 'x' has 1 value(s)"),
        ('{"x": [1, 1e39], "label": 0}', "", "has 1e+39, which is not finite in float32"),
        ("", "", "has no rows"),
    ],
)
def test_a_training_file_that_does_not_fit_is_refused(content, flags, words):
    Path("data").write_text(content)
    assert words in refusal(f"{TRAIN} {flags}")


@pytest.mark.parametrize(
    ("seen", "new", "words"),
    [
        ("cat", "Cat", "is 'Cat', which is not one of the classes that the model was trained on."),
        ("7", "1", "line 2, column 3 ('label') is '1', which is not one of the classes"),
        ("1", "3", "('label') is 3, which is out of range"),
        ("1", "0.5", "is 0.5, but its data layer needs a whole number."),
        ("1", "", "No row of test has a value in 'label'."),
    ],
)
def test_a_test_file_is_held_to_the_training_files_classes(seen, new, words):
    Path("data").write_text(f"a,b,label\n1,2,{seen}\n")
    Path("test").write_text(f"a,b,label\n1,2,{new}\n")
    assert words in refusal(f"{TRAIN} --test test --missing 0")


def test_a_file_too_large_to_hold_is_streamed_whole(monkeypatch):
    monkeypatch.setattr("oarlock.runs.samples.HELD_BYTES", 100)
    samples = read("a,b,label\n" + "".join(f"{n},0,1\n" for n in range(50))).training
    order = [int(x[0]) for x, _ in plain(samples.shuffled(3, 0))]
    assert samples.window < 10 and order != sorted(order) == list(range(50))


def test_a_regression_on_text_and_sequences_from_json_lines():
    words = layer.pooling(layer.embedding(integer("words", 5, 1), 2, "table"), "sum")
    city = layer.embedding(integer("city", 2), 2, "places")
    output = layer.addto([words, city], name="=sum")
    cost = layer.square_error_cost(output, dense("target", 2))
    topology.save(topology.parse_network(cost), "model.pbtxt")
    Path("data").write_text(
        '{"words": [1, 4], "city": "Rome", "rent": 1, "price": 2}\n'
        '{"words": [3], "city": "Oslo", "rent": 0, "price": 1}\n'
    )
    oarlock(f"{TRAIN} --label price,rent")
    pool = parameters.load("run/weights.safetensors")
    Path("new").write_text('{"city": "Rome", "words": [0, 2]}')
    header, (row,) = table(oarlock("infer run --data new --output =sum --output table"))
    assert header == ["'=sum:price", "'=sum:rent", "table"]
    steps = pool["_table.w0"][[0, 2]]
    np.testing.assert_allclose(row[:2].astype(float), steps.sum(0) + pool["_places.w0"][1], 1e-5)
    assert np.array_equal(np.float32(json.loads(row[2])), steps)
    Path("new").write_text("city,words\nRome,1\n")
    assert "Use a JSON Lines file" in refusal("infer run --data new")


def test_a_config_with_no_types_is_given_them_once():
    config = classifier()
    for each in config.layers:
        each.ClearField("input_type")
    topology.save(config, "model.pbtxt")
    Path("data").write_text("a,b,label\n1,2,0\n")
    assert "--type" in refusal(TRAIN)
    assert "Did you mean 'integer_value'?" in refusal(f"{TRAIN} --type label=integer_valeu")
    oarlock(f"{TRAIN} --type label=integer_value(3) --no-standardize")
    assert topology.load("run/model.pbtxt") == read().config
    assert "passes already" in oarlock(TRAIN)


def paint(name, colour, size=(3, 2)):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(name)


def test_folders_of_images():
    topology.save(classifier(image("pixel", 3, 1, 2)), "model.pbtxt")
    for name in ("data/sea/1", "test/sea/deep/2", "new/b"):
        paint(f"{name}.png", "blue")
    paint("data/fire/1.png", "red", (5, 5))
    paint("new/-a/1.png", "red")
    out = oarlock(f"{TRAIN} --test test")
    assert "pixel: images of 3 x 1 x 2" in out and "the classes 'fire', 'sea'" in out

    pool = parameters.load("run/weights.safetensors")
    wanted = softmax_of([[1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1]], pool)
    assert f"test cost {-np.log(wanted[1, 1]):.4g}" in out
    header, rows = table(oarlock("infer run --data new"))
    assert header == ["file", "prediction", "output:fire", "output:sea", "output:(unused 2)"]
    assert rows[:, 0].tolist() == ["'-a/1.png", "b.png"]
    np.testing.assert_allclose(rows[:, 2:].astype(float), wanted, atol=1e-6)

    Path("new/b.png").unlink()
    assert "1.png is '-a', which is not one of the classes" in refusal(f"{TRAIN} --test new")
    assert table(oarlock("infer run --data test/sea/deep/2.png"))[1][0, 0] == "2.png"
    Path("t.csv").write_text("a,b\n1,2\n")
    assert "trained on images" in refusal("infer run --data t.csv")
    paint("data/stray.png", "red")
    assert "stray.png has no class" in refusal(TRAIN)


def test_numbered_folders_are_their_own_ids_and_shuffle_without_being_held(monkeypatch):
    monkeypatch.setattr("oarlock.runs.samples.HELD_BYTES", 0)
    for label in range(12):
        paint(f"data/{label}/1.png", (label,) * 3)
    reader = read(config=classifier(dense("pixel", 6), 12)).training.shuffled(5, 0)
    found = [(round(pixels[0] * 255), label) for pixels, label in plain(reader)]
    assert found != sorted(found) == [(label, label) for label in range(12)]


def test_a_model_that_images_cannot_feed_is_refused():
    paint("data/a/1.png", "red")
    assert "Give the layer a height and a width" in refusal(TRAIN)
    assert "--standardize is about columns" in refusal(f"{TRAIN} --standardize")
    words = layer.pooling(layer.embedding(layer.data("w", data_type.integer_value_sequence(2)), 2))
    topology.save(classifier(words), "model.pbtxt")
    assert "cannot feed the data layers 'w', 'label'" in refusal(TRAIN)


def test_infer_says_when_its_rows_do_not_line_up_with_the_files():
    parameters.create(classifier()).save("w.safetensors")
    command = "infer model.pbtxt --weights w.safetensors --data data --drop note"
    Path("data").write_text('"the\nwidth",b,note\n1,2,"two\nlines"\n3,4,\n,,\n\n')
    assert len(table(oarlock(command))[1]) == 2
    Path("data").write_text("a,b,note\n1,2,\n,,\n3,4,\n")
    assert len(table(oarlock(f"{command} --keep a"))[1]) == 2
    with pytest.warns(UserWarning, match="line 3 is an empty row"):
        oarlock(command)
    assert ".csv or .jsonl" in refusal(f"{command} --out guesses.csv.gz")


def test_a_data_file_is_not_taken_for_the_log():
    Path("log.csv").write_text("a,b,label\n1,2,0\n")
    assert "would replace log.csv" in refusal("train model.pbtxt --data log.csv --out .")
