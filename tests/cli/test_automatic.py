"""`oarlock train DATA --label COLUMN` and `auto`: one model, reached in every way."""

import csv
import json
import shutil
import unicodedata
from contextlib import chdir
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from PIL import Image
from sklearn import metrics

from oarlock import ArgumentError, DataError, auto, infer, parameters, readers, topology
from oarlock.runs import automatic
from oarlock.runs.flags import first_settings
from oarlock.runs.preparing import prepared
from oarlock.runs.whole import feeds_in
from tests.cli.boxes import oarlock, refusal, table
from tests.compat.onnx.runtime import session_of

CLASSES = ["=1+1", "NA", 'né à, "Ré"']
START = "train shop.csv --label KIND"


def shop(count, seed):
    """Each kind of column, with empty cells. The class shows in the weight, city and review."""
    random = np.random.default_rng(seed)
    kind = random.integers(3, size=count)
    words = np.array(["Great", "awful", "好"])[kind]
    frame = pd.DataFrame(
        {
            "Order ID": np.arange(count),
            "weight": (4000 + 900 * kind + 300 * random.standard_normal(count)).round(),
            "stamp": 1_700_000_000 + random.integers(60, size=count),
            "paid": random.random(count) < 0.5,
            "city": np.where(
                random.random(count) < 0.8, np.array(["Oslo", "Rome", "Łódź"])[kind], None
            ),
            "sold at": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(random.integers(9000, size=count), "h"),
            "review": [f"{word}, so I say: item {at} was this!" for at, word in enumerate(words)],
            "shop": "ours",
            "kind": np.array(CLASSES)[kind],
        }
    )
    frame.loc[3::11, ["weight", "sold at", "review"]] = None
    return frame


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    jax.config.update("jax_disable_most_optimizations", True)
    with chdir(folder := tmp_path_factory.mktemp("shop")):
        shop(120, 0).to_csv("shop.csv", index=False)
        new = shop(30, 1)
        new.loc[0, ["city", "review"]] = "Lima", "nothing known"
        new.loc[1, "review"] = "GREAT...awful"
        new.loc[2, "city"] = "N/A"
        new.loc[4, "city"] = unicodedata.normalize("NFD", "Łódź")
        new.to_csv("later.csv", index=False)
        return folder, oarlock(f"{START} --passes 3")


@pytest.fixture(autouse=True)
def in_a_copy(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained[0], tmp_path / "project"))


def chances(file="later.csv", run="run"):
    return table(oarlock(f"infer {run} --data {file}"))[1][:, 1:].astype(float)


def chosen(content, **given):
    """What a new run makes of a table."""
    if isinstance(content, str):
        Path("t.csv").write_text(content)
    data = "t.csv" if isinstance(content, str) else content
    return prepared(None, data, None, first_settings(given), given, None, None)


def test_it_says_what_it_chose(trained):
    lines = trained[1].splitlines()
    assert lines[0] == "Training on 102 samples of shop.csv, with 18 more held out for validation."
    assert lines[1:9] == [
        "  numbers: columns 'weight', 'stamp', 'paid', standardized",
        "  city: column 'city', as the categories '', 'Oslo', 'Rome', 'Łódź'",
        "  sold_at: column 'sold at', as a date",
        "  review: column 'review', as text with 9 known words",
        f"  kind: column 'kind', as the classes {', '.join(map(repr, CLASSES))}",
        "  left out: 'shop', which has one value",
        "  left out: 'Order ID', which numbers the rows",
        "The model predicts classes, by a linear part beside two layers of 64 units.",
    ]


def test_the_command_python_and_onnx_agree_on_the_same_raw_rows():
    wanted, frame = chances(), pd.read_csv("later.csv")
    config, pool, model = topology.load("run/model.pbtxt"), parameters.load("run"), auto.load("run")
    with open("later.csv", encoding="utf-8") as stream:
        as_text = [
            {key.upper(): cell for key, cell in row.items()} for row in csv.DictReader(stream)
        ]
    dated = frame.assign(**{"sold at": pd.to_datetime(frame["sold at"])})
    for rows in (as_text, frame.to_dict("records"), dated.to_dict("records"), frame, dated):
        np.testing.assert_allclose(infer(config, pool, rows), wanted, atol=1e-6)
    for data in ("later.csv", frame, pl.read_csv("later.csv"), as_text):
        np.testing.assert_allclose(model.probabilities(data), wanted, atol=1e-6)
    names = [CLASSES[at] for at in wanted.argmax(axis=1)]
    assert model.predict(frame).tolist() == names

    assert "input city: batch, string" in oarlock("export run model.onnx")
    fed = {name: frame[name].to_numpy("float64") for name in ("weight", "stamp", "paid")}
    fed |= {name: frame[name].to_numpy(object) for name in ("city", "review")}
    fed["sold at"] = (dated["sold at"] - pd.Timestamp(0)).dt.total_seconds().to_numpy()
    session = session_of("model.onnx")
    found, best = session.run(["output", "prediction"], fed)
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert best.tolist() == names
    fed["review"][3] = ""
    alone = session.run(["output"], {name: cells[3:4] for name, cells in fed.items()})[0]
    np.testing.assert_allclose(alone, wanted[3:4], atol=1e-5)


def test_an_unseen_category_adds_nothing_and_an_empty_row_is_predicted():
    config, pool = topology.load("run"), parameters.load("run")
    rows = [{"city": each} for each in ("Lima", "Rome", None, "N/A", "Ło\u0301dz\u0301")]
    wanted = [[0, 0, 0, 0], [0, 0, 1, 0], [1, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]]
    assert infer(config, pool, rows, "city/one_hot").tolist() == wanted
    with pytest.raises(DataError, match="takes a category's name, and no id"):
        infer(config, pool, [{"city": 1}], "city/one_hot")
    header, first, *others = Path("later.csv").read_text().splitlines()
    Path("gap.csv").write_text("\n".join([header, first, "," * 8, others[-1], "," * 8]))
    np.testing.assert_allclose(chances("gap.csv")[::2], chances()[[0, -1]], atol=1e-6)
    assert len(chances("gap.csv")) == 3


def test_the_weights_are_those_of_the_best_pass_and_the_statistics_are_untrained():
    log = pd.read_csv("run/log.csv")
    pool, start = parameters.load("run"), parameters.create(config := topology.load("run"))
    saved = parameters.load("run/weights.safetensors")
    assert all(np.array_equal(pool[name], saved[name]) for name in pool)
    assert np.array_equal(pool["_numbers/standardized.mean"], start["_numbers/standardized.mean"])
    job = chosen(Path("shop.csv"), label="kind")
    assert job.config == config
    batches = list(job.validation.in_order(18)())
    cost = infer(config, pool, batches, "cost", batch_size=None).mean()
    assert cost == pytest.approx(log[log.event == "test/validation"].cost.min(), rel=1e-4)


def test_the_report_has_scikit_learns_figures():
    truth = [CLASSES.index(it) for it in pd.read_csv("later.csv", na_filter=False)["kind"]]
    found, report = chances(), auto.load("run").test("later.csv")
    guess = np.tile(np.bincount(truth) / len(truth), (len(truth), 1))
    for own, p in ((report.metrics, found), (report.constant, guess)):
        wanted = {
            "accuracy": metrics.accuracy_score(truth, p.argmax(1)),
            "balanced_accuracy": metrics.balanced_accuracy_score(truth, p.argmax(1)),
            "macro_f1": metrics.f1_score(truth, p.argmax(1), average="macro"),
            "log_loss": metrics.log_loss(truth, p / p.sum(1, keepdims=True)),
        }
        assert own == pytest.approx(wanted, rel=1e-4)
    assert np.array_equal(report.confusion, metrics.confusion_matrix(truth, found.argmax(1)))
    assert report.metrics["accuracy"] > 0.9 and report.beats_constant
    out = oarlock("test run --data later.csv --plot matrix.png")
    assert out.startswith(f"{report}\n") and "no better" not in out
    assert Path("matrix.png").read_bytes().startswith(b"\x89PNG")


def test_a_test_file_with_one_class_or_wrong_labels():
    frame = pd.read_csv("later.csv", na_filter=False)
    frame[frame.kind == "NA"].rename(columns=str.title).to_csv("one.csv", index=False)
    assert auto.load("run").test("one.csv").confusion[1, 1] > 5
    frame.assign(kind=np.roll(frame.kind, 1)).to_csv("mixed.csv", index=False)
    assert "no better than a constant guess" in oarlock("test run --data mixed.csv")
    frame.assign(kind="other").to_csv("other.csv", index=False)
    assert "'other', which is not one of the classes" in refusal("test run --data other.csv")
    assert "the model predicts 'kind'" in refusal("test run --data later.csv --label city")


def test_a_resume_equals_an_unbroken_run_and_an_edited_topology_trains():
    oarlock(f"{START} --out split --passes 1")
    assert "Resuming" in oarlock("train shop.csv --label kind --out split --passes 3")
    assert np.array_equal(chances(run="split"), chances())
    assert "does not hold the samples" in refusal("train later.csv --label kind")
    assert "started with --label KIND" in refusal("train shop.csv --label city")

    text = Path("run/model.pbtxt").read_text().replace('"relu"', '"tanh"')
    Path("mine.pbtxt").write_text(text.replace("  size: 64\n  active", "  size: 8\n  active"))
    assert "held out" in oarlock("train mine.pbtxt --data shop.csv --out mine --passes 1")
    assert parameters.load("mine")["_hidden2.w0"].shape == (8, 8)
    assert "names its columns" in refusal("train mine.pbtxt --data shop.csv --out x --label city")


def test_a_regression_in_one_call(capsys):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (400, 2))
    frame = pd.DataFrame({"a": x[:, 0] * 1e4, "b": x[:, 1], "price": 2e5 + 5e4 * x.prod(axis=1)})
    frame.loc[5, "price"] = None
    model = auto.train(frame[:300], "Price", out="prices", passes=6)
    assert "that have no label are left out: 1." in capsys.readouterr().out
    truth, found = frame.price[300:], model.predict(frame[300:].drop(columns="price"))
    report = model.test(frame[300:])
    wanted = {
        "r2": metrics.r2_score(truth, found),
        "rmse": metrics.root_mean_squared_error(truth, found),
        "mae": metrics.mean_absolute_error(truth, found),
    }
    assert report.metrics == pytest.approx(wanted, rel=1e-4) and wanted["r2"] > 0.9
    assert report.constant["r2"] == 0 and "label - prediction" in str(report)
    assert len(report.plot().axes[0].collections[0].get_offsets()) == 100
    frame[300:].to_parquet("later.parquet")
    header, rows = table(oarlock("infer prices --data later.parquet"))
    assert header == ["prediction", "output"]
    np.testing.assert_allclose(rows.astype(float), np.c_[found, found], rtol=1e-6)


def test_nothing_is_fitted_on_the_validation_rows():
    frame = pd.DataFrame({"x": 2.0 ** np.arange(20), "c": list("abcdefghijklmnopqrst")})
    job = chosen(frame.assign(y=frame.x + 0.5), label="y")
    feeds = feeds_in(job.config)
    kept = frame[frame.c.isin([*feeds["c"].conf.vocabulary])].x
    assert (len(kept), job.validation.count) == (17, 3)
    assert feeds["numbers"].fill == feeds["numbers"].mean == pytest.approx([kept.mean()])
    assert feeds["numbers"].scale == feeds["y"].scale == pytest.approx([kept.std(ddof=0)])


@pytest.mark.parametrize(
    ("labels", "task", "classes"),
    [
        ([3, 1, 10] * 10, None, ["1", "3", "10"]),
        ([0.5, 1.5] * 15, None, ["0.5", "1.5"]),
        (["TRUE", "false", "true"] * 10, None, ["false", "true"]),
        (["None", "b", "007"] * 10, None, ["007", "None", "b"]),
        ([3, 1, 10] * 10, "numbers", []),
        ([0.5, 1.5, 2] * 10, None, []),
        (range(30), None, []),
        (range(30), "classes", list(map(str, range(30)))),
    ],
)
def test_classes_are_told_from_numbers(labels, task, classes):
    content = "x,y\n" + "".join(f"{at / 2},{each}\n" for at, each in enumerate(labels))
    config = chosen(content, label="y", **({"task": task} if task else {})).config
    assert feeds_in(config)["y"].conf.vocabulary == classes


def lines(header, row, *last):
    rows = [row.format(n=n, m=n % 12 + 1, y="ab"[n % 2]) for n in range(1, 31)]
    return "\n".join([header, *rows, *last])


def test_numbers_with_spaces_between_their_thousands():
    config = chosen(lines("x,y", "{n}\u00a0500,{y}"), label="y", validation=0).config
    assert feeds_in(config)["numbers"].mean == [16_000]


def test_the_order_of_day_and_month_is_kept_for_later_files():
    Path("t.csv").write_text(lines("x,y", "{n:02}/03/2024,{y}"))
    settings = first_settings(given := {"label": "y"})
    prepared(None, "t.csv", None, settings, given, None, None)
    assert settings["day_first"] is True


@pytest.mark.parametrize("other", ["Yes", "yes.", "\uff59es", "yes?"])
def test_classes_that_look_alike_are_pointed_out(other):
    job = chosen(f"x,y\n1,yes\n2,no\n3,{other}\n", label="y", validation=0)
    assert any("are two classes" in each for each in job.notes) == (other != "yes?")


def test_columns_that_need_a_second_look():
    rows = [f"{n / 4 if n != 50 else 'tbd'},u-{n:x}-z,{n % 3},,{n % 2}" for n in range(60)]
    with pytest.warns(UserWarning, match="'tbd' among numbers, which counts as an empty cell"):
        job = chosen(
            "\n".join(["x,key,zip,none,y", *rows]), label="y", categories=["ZIP"], validation=0
        )
    assert {name: it.conf.kind for name, it in feeds_in(job.config).items()} == {
        "x": "numbers",
        "zip": "category",
        "y": "class",
    }
    notes = "\n".join(job.notes)
    assert "line 52, column 1 ('x') has 'tbd' among numbers" in notes
    assert (
        "'key', which has another value in most rows" in notes and "'none', which is empty" in notes
    )


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ("x,y\n1,2\n2,3\n", "", "Name the column to predict with --label"),
        ("x,y\n1,2\n2,3\n", "--label z", "no column 'z'"),
        ("x,y\n1,a\n2,a\n", "--label y", "nothing to learn"),
        ("x,y\n1,\n2,\n", "--label y", "No row of t.csv has a value in 'y'"),
        ("x,y\n1,a\n1,b\n", "--label y", "no column to predict from. 'x' has one value."),
        ("x,y\n1,a\n1e39,b\n", "--label y", "not finite in float32"),
        (lines("x;y", "{n},5;{y}", "1o;a"), "--label y", "has '1o' among numbers"),
        (lines("x,y", "2024-03-{n:02},{y}", "soon,a"), "--label y", "line 32, column 1 ('x')"),
        (lines("x,y", "01/{m:02}/20{n:02},{y}"), "--label y", "--day-first or --no-day-first"),
        ("x,y\n1,a\n2,b\n", "--label y --columns x=x", "a topology of your own"),
        ("x,y\n" + "".join(f"1,{n}.5\n" for n in range(30)) + "2,1o\n", "--label y", "'1o' among"),
        ("x,y\n" + "".join(f"1,a{n}\n" for n in range(30)), "--label y", "too many for classes"),
    ],
)
def test_what_is_refused(content, flags, words):
    Path("t.csv").write_text(content)
    assert words in refusal(f"train t.csv --out other {flags}")


def test_python_gets_advice_in_its_own_words():
    with pytest.raises(ArgumentError, match="predict with label=,"):
        auto.train("shop.csv")
    with pytest.raises(ArgumentError, match="Did you mean 'passes'"):
        auto.train("shop.csv", "kind", pases=1)
    with pytest.raises(DataError, match="has no column 'stamp'"):
        auto.load("run").predict([{"weight": 1}])


def test_a_stored_run_of_format_2_predicts_as_it_did():
    kept = Path(__file__).parent / "kept/run-2"
    assert json.loads((kept / "run.json").read_text())["format"] == 2
    wanted = table((kept / "predictions.csv").read_text())[1][:, 1:].astype(float)
    np.testing.assert_allclose(chances(kept / "rows.csv", kept), wanted, atol=1e-5)


@pytest.mark.slow
def test_a_folder_of_images(monkeypatch):
    monkeypatch.setattr(automatic, "LEAST_BATCHES", 16)
    random = np.random.default_rng(0)
    for folder, count in (("train/across", 12), ("train/down", 12), ("test/down", 4)):
        Path(folder).mkdir(parents=True)
        for at in range(count):
            stripes = np.tile(random.integers(256, size=8, dtype=np.uint8), (8, 1))
            Image.fromarray(stripes if "down" in folder else stripes.T).save(f"{folder}/{at}.png")
    assert "pixel: images of 1 x 8 x 8" in oarlock("train train --out stripes --passes 5")
    model = auto.load("stripes")
    assert model.test("test").confusion.tolist() == [[0, 0], [0, 4]]
    assert model.predict("test/down/0.png").tolist() == ["down"]
    reader = readers.image_folder("test", mode="L")
    costs = infer(model.topology, model.parameters, reader, "cost")
    np.testing.assert_allclose(costs[:, 0], -np.log(model.probabilities("test")[:, 1]), atol=1e-5)
    model.export("model.onnx")
    pixels = np.reshape([each["pixel"] for each in reader()], (4, 1, 8, 8))
    assert session_of("model.onnx").run(None, {"pixel": pixels})[1].tolist() == ["down"] * 4


@pytest.mark.slow
def test_the_readmes_four_lines():
    text = (Path(__file__).parents[2] / "README.md").read_text()
    lines = text[text.index("oarlock demo --csv") :].partition("```")[0].splitlines()
    assert len(lines) == 4
    shutil.rmtree("run")
    outs = [oarlock(line.partition("#")[0].removeprefix("oarlock ")) for line in lines]
    assert "input pixel2: batch" in outs[3]
    assert (pd.read_csv("guesses.csv").prediction == pd.read_csv("digits.csv").digit).mean() > 0.97
