# ruff: noqa: RUF001
"""However a table is saved or typed, a model makes the same of it, or says why not."""

import csv
import io
import json
import re

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest

from oarlock import DataError, FileFormatError, OarlockError, auto, infer, readers
from oarlock.base.cells import unit_pattern
from oarlock.cli import main
from oarlock.readers.sources.tabular.opening import open_table

NAMES = ["kind", "weight_kg", "share (%)", "cost_usd", "dose", "bodyMass"]
ROWS = [
    [
        ["red", "Zoë's blue"][n % 2],
        1000 + 37 * n,
        n + 0.5,
        25.25 * n - 99,
        [0.5, 2.5][n % 3 > 0],
        n / 8,
    ]
    for n in range(40)
]


def saved(rows=ROWS, names=NAMES, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([names, *rows])
    return text.getvalue()


def respelt(**forms):
    """The rows, with a function of each value in the columns whose names start so."""
    changes = [next((f for key, f in forms.items() if it.startswith(key)), str) for it in NAMES]
    return [[change(cell) for change, cell in zip(changes, row, strict=True)] for row in ROWS]


def german(number):
    return f"{number:,}".translate(str.maketrans(".,", ",."))


GERMAN_ROWS = respelt(**dict.fromkeys(["weight", "share", "cost", "dose", "body"], german))
WITH_UNITS = respelt(weight="{} kg".format, share="{}%".format, cost="${}".format)
FORMS = {
    "names as words": saved(
        names=["Kind", "Weight Kg", "Share (%)", "COST-USD", "Dose", "Body Mass"]
    ),
    "full-width brackets": saved().replace("(%)", "（%）"),
    "groups above the names": "Details,Values,,More,Rest,\n" + saved(),
    "the units of the names": saved(WITH_UNITS),
    "a sign before the currency": saved(WITH_UNITS).replace("$-", "-$"),
    "capitals": saved(respelt(kind=str.upper)),
    "full-width letters": saved().replace("red", "ｒｅｄ"),
    "no-break spaces": saved().replace("s blue", "s\u00a0blue"),
    "a curly apostrophe": saved().replace("'", "’"),
    "decimal commas": saved(GERMAN_ROWS, delimiter=";"),
}


def trained(path, text):
    path.write_text(text, encoding="utf-8", newline="")
    return auto.train(
        path, "bodyMass", categories="dose", passes=1, verbose=False, out=path.parent / path.stem
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("forms")


@pytest.fixture(scope="module")
def model(folder):
    return trained(folder / "clean.csv", saved())


@pytest.fixture(scope="module")
def expected(model):
    return model.predict([dict(zip(NAMES, row, strict=True)) for row in ROWS])


@pytest.mark.parametrize("form", FORMS)
def test_each_form_predicts_as_the_clean_rows_do(model, expected, tmp_path, form):
    (path := tmp_path / "rows.csv").write_text(FORMS[form], encoding="utf-8", newline="")
    np.testing.assert_allclose(model.predict(path), expected, atol=1e-5)
    found = infer(model.topology, model.parameters, path)
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-5)


def test_units_are_read_in_training_and_in_dicts_and_frames(model, expected, folder):
    other = trained(folder / "units.csv", saved(WITH_UNITS))
    assert other.topology == model.topology
    rows = [dict(zip(NAMES, row, strict=True)) for row in WITH_UNITS]
    for each in rows, pa.Table.from_pylist(rows):
        np.testing.assert_allclose(other.predict(each), expected, atol=1e-5)


@pytest.mark.parametrize("cell", ["5 lb", "5 g", "5 mkg"])
def test_another_unit_is_refused(model, tmp_path, cell):
    (path := tmp_path / "rows.csv").write_text(saved(WITH_UNITS).replace("1037 kg", cell))
    with pytest.raises(FileFormatError, match=r"line 3, column 2 .* where a number is needed"):
        model.predict(path)
    with pytest.raises(DataError, match="needs a number"):
        model.predict(list(csv.DictReader(path.read_text().splitlines())))


def test_the_letter_case_of_a_unit_counts():
    assert re.match(unit_pattern("power (MW)"), "5 MW")
    assert re.match(unit_pattern("Weight Kg"), "5 kg")
    assert not re.match(unit_pattern("power (MW)"), "5 mW")
    assert not re.match(unit_pattern("power_mW"), "5 MW")


@pytest.mark.parametrize(
    ("cells", "why"),
    [
        ([f"{'$€'[n % 2]}{n}.5" for n in range(40)], "write plain numbers"),
        ([f"{n},500 kg" for n in range(1, 41)], "write plain numbers"),
        ([f"{n % 12 + 1}/{n % 28 + 1}/24" for n in range(40)], "write the year in four digits"),
    ],
)
def test_a_column_in_doubt_is_left_out_with_the_way_to_read_it(cells, why):
    with pytest.raises(DataError, match=f"'x' has .* {why}"):
        auto.train(pa.table({"x": cells, "y": np.arange(40.0)}), "y")


def test_a_workbook_is_named_as_one(tmp_path):
    (path := tmp_path / "t.xlsx").write_bytes(b"PK\x03\x04" + bytes(40))
    with pytest.raises(FileFormatError, match="Save its table as CSV"):
        auto.train(path, "y")


def test_a_label_may_be_numbers_in_strings(tmp_path):
    lines = (json.dumps({"x": str(n / 4), "y": str(n / 2)}) + "\n" for n in range(40))
    (path := tmp_path / "rows.jsonl").write_text("".join(lines))
    model = auto.train(path, "y", passes=1, verbose=False)
    assert not model.classes
    assert model.test(path).metrics["r2"] > 0


@pytest.mark.parametrize("command", ["infer", "test"])
def test_the_commands_show_an_unknown_category(model, folder, tmp_path, capsys, command):
    (path := tmp_path / "rows.csv").write_text(saved().replace("red", "red.", 2))
    assert main([command, str(folder / "clean"), "--data", str(path)]) == 0
    assert "line 2, column 1 ('kind') has 'red.', which the model" in capsys.readouterr().err


def test_text_follows_the_decimal_comma_of_the_training_file(expected, folder):
    model = trained(folder / "german.csv", FORMS["decimal commas"])
    rows = [dict(zip(NAMES, row, strict=True)) for row in GERMAN_ROWS]
    for each in rows, pa.Table.from_pylist(rows):
        with pytest.raises(DataError, match=r"'1\.000', which is 1000 as the training file"):
            model.predict(each)
        with pytest.raises(DataError, match="Give it as a number"):
            infer(model.topology, model.parameters, each)

    rows = [row | {"weight_kg": row["weight_kg"] + ",0"} for row in rows]
    by_python = [dict(zip(NAMES, row, strict=True)) for row in respelt()]
    for each in rows, pa.Table.from_pylist(rows), by_python, folder / "german.csv":
        np.testing.assert_allclose(model.predict(each), expected, atol=1e-5)
    for each in pa.Table.from_pylist(rows), readers.csv(folder / "german.csv"):
        found = infer(model.topology, model.parameters, each)
        np.testing.assert_allclose(found[:, 0], expected, atol=1e-5)

    model.export(folder / "german.onnx")
    feeds = {name: np.float32([row[at] for row in ROWS]) for at, name in enumerate(NAMES[1:4], 1)}
    feeds["kind"] = np.array([row["kind"].upper() for row in rows], object)
    feeds["dose"] = np.array([float(row["dose"].replace(",", ".")) for row in rows])
    (found,) = onnxruntime.InferenceSession(folder / "german.onnx").run(None, feeds)
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-4)


def test_only_a_currency_or_a_percent_sign_comes_before_its_number():
    forms = {"Tumor Stage": "Stage {}", "target_class": "class{}", "Quarter (Q)": "Q{}"}
    forms |= {"price (CHF)": "CHF {}", "pay_usd": "${}", "oran (%)": "%{}", "ram_gb": "{}gb"}
    table = pa.table({name: [form.format(n) for n in (1, 2)] for name, form in forms.items()})
    assert open_table(table).amounts() == list(forms)[3:]


def test_a_column_that_is_lacking_is_not_taken_from_one_of_a_like_name(tmp_path):
    rows = [{"t": n / 2, "T": n % 7 + 0.5, "a_b": n % 5 / 2, "a-b": n % 3 / 2} for n in range(40)]
    table = pa.Table.from_pylist(rows)
    model = auto.train(table.append_column("y", [np.arange(40) / 4]), "y", passes=1, verbose=False)
    capitals = table.rename_columns(["t", "T", "A_B", "A-B"])
    np.testing.assert_allclose(model.predict(capitals), model.predict(rows), atol=1e-5)
    for lacking in "T", "a_b":
        fewer = table.drop_columns(lacking)
        (path := tmp_path / "t.csv").write_text(fewer.to_pandas().to_csv(index=False))
        for each in fewer, fewer.to_pylist(), path:
            with pytest.raises(OarlockError, match=f"no column '{lacking}'"):
                model.predict(each)
            with pytest.raises(OarlockError, match=f"no column '{lacking}'"):
                infer(model.topology, model.parameters, each)
