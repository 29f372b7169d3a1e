"""A raw row gets one prediction, whatever holds it and whichever rows are beside it."""

import csv
import json
import re
from datetime import time, timedelta
from functools import partial
from unicodedata import normalize

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest

from oarlock import DataError, FileFormatError, auto, infer


def rows_of(**columns):
    return [{name: it[n % len(it)] for name, it in columns.items()} for n in range(60)]


def saved(path, rows, delimiter=","):
    with path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return path


def trained(data, **settings):
    return auto.train(data, "y", task="numbers", passes=1, verbose=False, **settings)


def assert_alike(model, rows, *others):
    expected = model.predict(rows)
    for each in pa.Table.from_pylist(rows), *others:
        np.testing.assert_allclose(model.predict(each), expected, atol=1e-4)
        found = infer(model.topology, model.parameters, each)[:, 0]
        np.testing.assert_allclose(found, expected, atol=1e-4)
    return expected


CODES = {
    "ram_gb": ["8 gb", "16 gb", ""],
    "version": ["1.1", "1.10", "1.2"],
    "release": ["2.1", "beta"],
    "seats": ["1,000", "2,500", "40", ""],
    "dose": ["0.50", "1.00", "2.25"],
}


@pytest.fixture(scope="module")
def coded(tmp_path_factory):
    rows = rows_of(**CODES, note=["これが 良い", "ごみ です"], y=range(7))
    path = saved(tmp_path_factory.mktemp("codes") / "t.csv", rows)
    model = trained(path, categories=list(CODES), text="note")
    model.export(path.with_suffix(".onnx"))
    return model, rows[2], onnxruntime.InferenceSession(path.with_suffix(".onnx"))


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("ram_gb", [*CODES["ram_gb"], "other"]),
        ("version", [*CODES["version"], "other"]),
        ("release", ["2.1", "2.10"]),
        ("seats", ["1,000", "?", "7"]),
        ("seats", [*CODES["seats"], "other"]),
        ("dose", [*CODES["dose"], "other"]),
        ("note", [normalize("NFD", "これが"), "ごみ"]),
    ],
)
def test_values_that_differ_stay_apart_everywhere(coded, tmp_path, column, values):
    model, row, session = coded
    rows = [row | {column: each} for each in values]
    expected = assert_alike(model, rows, saved(tmp_path / "t.csv", rows))
    assert len(set(expected)) == len(values)
    feeds = {it.name: np.array([r[it.name] for r in rows], object) for it in session.get_inputs()}
    for name in "seats", "dose":
        cells = (each.replace(",", "").replace("other", "9").strip("?") for each in feeds[name])
        feeds[name] = np.array([float(each or "nan") for each in cells])
    np.testing.assert_allclose(session.run(None, feeds)[0][:, 0], expected, atol=1e-4)


def test_a_key_that_json_lines_spell_in_two_ways_is_refused(coded, tmp_path):
    model, row, _ = coded
    rows = [row, {name.replace("note", "Note"): cell for name, cell in row.items()}]
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for predict in model.predict, lambda it: infer(model.topology, model.parameters, it):
        with pytest.raises(FileFormatError, match="'note' in some lines and 'Note' in others"):
            predict(path)


def test_decimal_commas_with_units_and_in_categories_with_gaps(tmp_path):
    rows = rows_of(load_kg=["1,5 kg", "20 kg"], dose=["0,5", "1,5", ""], y=["1,5", "2", "3", "7"])
    model = trained(path := saved(tmp_path / "t.csv", rows, ";"), categories="dose")
    expected = assert_alike(model, rows, path)
    np.testing.assert_allclose(model.predict([{"load_kg": 1.5, "dose": 0.5}]), expected[:1], 1e-4)
    assert len(set(expected[:6])) == 6
    with pytest.raises(DataError, match="Give it as a number"):
        model.predict(pa.table({"load_kg": ["1.234 kg"], "dose": [0.5]}))


@pytest.mark.parametrize("classes", [["1.1", "1.10", "1.2"], ["16 gb", "8 gb"]])
def test_classes_that_are_asked_for_stay_as_written(tmp_path, classes):
    rows = rows_of(cost_usd=["$1,200.50", "$3.25", "$7,000"], ram_gb=classes)
    path = saved(tmp_path / "t.csv", rows)
    model = auto.train(path, "ram_gb", task="classes", passes=1, verbose=False)
    assert model.classes == classes
    np.testing.assert_allclose(model.probabilities(rows), model.probabilities(path), atol=1e-5)


def test_times_of_day_and_durations(tmp_path):
    rows = rows_of(
        slot=[time(9), time(10, 30)],
        wait=[timedelta(seconds=n) for n in (50, 600, 7000)],
        size=["?", *(str(n / 4) for n in range(40))],
        y=range(7),
    )
    in_seconds = [row | {"wait": row["wait"].total_seconds()} for row in rows]
    assert_alike(trained(pa.Table.from_pylist(rows)), rows, saved(tmp_path / "t.csv", in_seconds))


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    rows = rows_of(x=[*np.arange(29) / 2, "unknown"], z=range(9), y=range(7))
    with pytest.warns(UserWarning, match="Column 'x' has 'unknown' among numbers"):
        return trained(saved(tmp_path_factory.mktemp("wordy") / "t.csv", rows))


def routes(model, rows, path):
    for each in rows, pa.Table.from_pylist(rows), saved(path, rows):
        yield partial(model.predict, each)
        yield lambda each=each: infer(model.topology, model.parameters, each)[:, 0]


def test_every_word_that_counts_as_empty_is_reported(wordy, tmp_path):
    words = ["unknown", "<5", "five"]
    rows = [{"x": each, "z": "1"} for each in [*words, "NA", "?", *words]]
    for route in routes(wordy, rows, tmp_path / "t.csv"):
        with pytest.warns(UserWarning, match="counts as an empty cell") as told:
            assert route() == pytest.approx(wordy.predict([{"x": None, "z": 1}] * len(rows)))
        assert [str(each.message).split("'")[3] for each in told] == words


def test_many_words_are_reported_in_a_few_lines(wordy):
    with pytest.warns(UserWarning, match="counts as an empty cell") as told:
        wordy.predict([{"x": f"word {n}", "z": 1} for n in range(50)])
    assert len(told) == 10 and str(told[-1].message).endswith("So do any further words.")


@pytest.mark.parametrize(
    ("column", "cell"),
    [*(("x", each) for each in ["$5", "5%", "5 kg", "5m", "5l"]), ("z", "$5"), ("z", "unknown")],
)
def test_an_amount_or_a_word_where_training_had_none_is_refused(wordy, tmp_path, column, cell):
    rows = [{"x": "1.5", "z": "1"}, {"x": "2.5", "z": "2", column: cell}]
    for route in routes(wordy, rows, tmp_path / "t.csv"):
        with pytest.raises((DataError, FileFormatError), match=re.escape(repr(cell))):
            route()


@pytest.mark.parametrize(
    ("spell", "other"),
    [
        (lambda n: f"${n:,}", "€5"),
        (lambda n: f" $  {n:,.2f} " if n > 0 else f"(${-n:,.2f})", "(5 kg)"),
        (lambda n: f"{n}%" if n > 0 else f"({-n}%)", "$5"),
        (lambda n: f"{'-' * (n < 0)}$\u2009{abs(n)}".replace("-", "\u2212"), "£5"),
        (lambda n: f"{n:_},00\u00a0€".replace("_", "."), "5 kg"),
    ],
)
def test_amounts_in_one_unit_are_the_numbers_without_it(tmp_path, spell, other):
    plain = rows_of(x=[*range(-3000, 30_000, 1111), None], y=[*range(1000, 24_000, 999), None])
    rows = [{name: "NA" if it is None else spell(it) for name, it in row.items()} for row in plain]
    model = auto.train(path := saved(tmp_path / "t.csv", rows), "y", passes=1, verbose=False)
    expected = trained(pa.Table.from_pylist(plain)).predict(plain)
    found = assert_alike(model, rows, path, plain, saved(tmp_path / "plain.csv", plain))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert model.test(path).metrics == model.test(pa.Table.from_pylist(plain)).metrics
    for route in routes(model, [{"x": other}], path):
        with pytest.raises(DataError, match=re.escape(other)):
            route()


def test_an_accountants_zero_and_cents_alone(tmp_path):
    rows = rows_of(x=[" $-   ", "$.50", *(f"${n}.25" for n in range(28))], y=range(7))
    model = trained(path := saved(tmp_path / "t.csv", rows))
    expected = model.predict([{"x": 0}, {"x": 0.5}])
    np.testing.assert_allclose(assert_alike(model, rows, path)[:2], expected, rtol=1e-5)


@pytest.mark.parametrize(
    "spell",
    [
        lambda n: f"{n / 2}K" if n % 10 else str(900 + n),
        lambda n: f"{n / 2}%" if n % 10 else str(n / 200),
        lambda n: f"${n * 100:_}".replace("_", "."),
        lambda n: f"{n * 37:04}A",
    ],
)
def test_what_only_looks_like_amounts_in_one_unit_is_no_number(tmp_path, spell):
    rows = rows_of(x=list(map(spell, range(60))), y=range(7))
    with pytest.raises(DataError, match="no column to predict from"):
        trained(saved(tmp_path / "t.csv", rows))


def test_python_warns_of_each_columns_first_unknown_category(coded, tmp_path):
    model, row, _ = coded
    rows = [row | {"release": each} for each in ("beta", "", "btea", "gamma")]
    for route in routes(model, rows, tmp_path / "t.csv"):
        with pytest.warns(UserWarning, match="'release'.* has 'btea', which the model") as told:
            route()
        assert len(told) == 1
