# ruff: noqa: RUF001
"""However a cell is typed, the command, `infer` and the ONNX file make one prediction of it."""

import csv
import random
from datetime import UTC, datetime, timedelta, timezone
from unicodedata import normalize

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest

from oarlock import DataError, FileFormatError, auto, infer
from tests.cli.boxes import oarlock

# The second Vietnamese name, and the ohm sign, are in neither of Unicode's normal forms.
STRINGS = {
    "city": ["Oslo", "New York", "Łódź", "d'Or", "Huế", "Vi\u00ea\u0323t", "5 \u2126", "007", ""],
    "paid": ["true", "false"],
    "kept": ["TRUE", "FALSE", ""],
    "note": ["très bon café", "awful, so-so", "これは 良い", "Straße 5"],
}
START = datetime(2024, 1, 13, tzinfo=UTC)
VALUES = {
    "cost_usd": [1200.5, -3.25, 0.0, 7.0, 1e6, None],
    "dose": [0.1, 2.5, 1500.25, None],
    "store": [10, -30, 2_000_000],
    "day": [START + timedelta(hours=101 * n, seconds=n % 2) for n in range(8)] + [None],
    "wave": [START, START + timedelta(hours=9.5), None],
}
SPACES = " \t\n\r\v\f\0\x1c\x85\u00a0\u2003\u2028\u202f\u3000\ufeff"
ODD = [*SPACES, *"\"',.-#=\\\u200b\u0301İß１🙂\U0001fae9\U0002ebf0\U00016d43", "NA", "null", "1"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, choose = tmp_path_factory.mktemp("awkward"), random.Random(0).choice
    rows = [{name: choose(it) for name, it in (STRINGS | VALUES).items()} for _ in range(120)]
    path = saved(folder / "t.csv", [row | {"y": n % 7} for n, row in enumerate(rows)])
    categories = ["city", "paid", "kept", "dose", "store", "wave"]
    settings = {"task": "numbers", "passes": 1, "categories": categories, "text": "note"}
    model = auto.train(path, "y", out=folder / "run", verbose=False, **settings)
    model.export(folder / "model.onnx")
    return model, folder, onnxruntime.InferenceSession(folder / "model.onnx")


def saved(path, rows, quoting=csv.QUOTE_MINIMAL):
    with path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list(rows[0]), quoting=quoting)
        writer.writeheader()
        writer.writerows(rows)
    return path


def padded(draw, text, spaces=SPACES):
    before, after = ("".join(draw.choices(spaces, k=draw.randrange(4))) for _ in range(2))
    return before + text + after


def mistyped(draw, text):
    for _ in range(draw.randrange(3)):
        at = draw.randrange(len(text) + 1)
        text = draw.choice(
            [
                *(text.upper(), text.lower(), text.title(), text[:at] + text[at:].swapcase()),
                *(normalize(form, text) for form in ("NFC", "NFD", "NFKC")),
                normalize("NFD", text[:at]) + text[at:],
                text[:at] + draw.choice(ODD) + text[at:],
                text.replace(" ", draw.choice(SPACES)),
                draw.choice(ODD),
            ]
        )
    return padded(draw, text)


def written(draw, name, value):
    """One of the ways to write a number or a date."""
    if value is None:
        forms = ["", "NA", "n/a", "?", "-", "NULL", "#N/A", "\u2014"]
    elif isinstance(value, datetime):
        local = value.astimezone(timezone(timedelta(hours=draw.choice([-5, 1, 5.5]))))
        forms = [
            str(local),
            local.isoformat(),
            f"{value:%Y-%m-%dT%H:%M:%S}Z",
            f"{value:%Y/%m/%d %X}",
        ]
    else:
        forms = [str(value), f"{value:,.2f}", f"{value:+.9f}", f"{value:.9e}"]
        forms += [f"{value:_.2f}".replace("_", " "), str(value).replace("-", "\u2212")]
        forms += [f"${value:,.2f}", f"{value} USD"] * (name == "cost_usd")
    return padded(draw, draw.choice(forms), " ")


def by_onnx(session, rows):
    feeds = {}
    for each in session.get_inputs():
        cells = [row[each.name] for row in rows]
        kinds = {"string": object, "float": "float32", "double": "float64", "int64": "int64"}
        cells = [it.timestamp() if isinstance(it, datetime) else it for it in cells]
        feeds[each.name] = np.array(cells, kinds[each.type[len("tensor(") : -1]])
    return session.run(None, feeds)[0][:, 0]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_three_routes_give_one_prediction(served, tmp_path, quoting):
    (model, folder, session), draw = served, random.Random(quoting)
    meant, typed = [], []
    for _ in range(400):
        strings = {name: mistyped(draw, draw.choice(each)) for name, each in STRINGS.items()}
        values = {name: draw.choice(each) for name, each in VALUES.items()}
        meant.append(strings | values)
        typed.append(strings | {name: written(draw, name, it) for name, it in values.items()})
    expected = by_onnx(session, meant)
    path, out = saved(tmp_path / "t.csv", typed, quoting), tmp_path / "out.csv"
    oarlock(f"infer {folder / 'run'} --data {path} --out {out}")
    np.testing.assert_allclose(
        np.loadtxt(out, delimiter=",", skiprows=1)[:, 0], expected, atol=1e-4
    )
    for each in meant, typed, pa.Table.from_pylist(typed), path:
        found = infer(model.topology, model.parameters, each)[:, 0]
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_padding_and_letter_case_do_not_hide_a_category(served):
    (_, _, session), draw = served, random.Random(0)
    row = {name: each[0] for name, each in (STRINGS | VALUES).items()}
    clean = by_onnx(session, [row | {"city": each} for each in [*STRINGS["city"], "Lima"]])
    assert len(set(clean)) == len(clean)
    cities = [padded(draw, each) for each in [*STRINGS["city"], "Lima"]]
    found = by_onnx(session, [row | {"city": each, "paid": "  tRue"} for each in cities])
    np.testing.assert_array_equal(found, clean)


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        *(("cost_usd", each) for each in ["1_000", "١٢", "1234 567", "0x10", "1,2,3", "inf"]),
        *(("day", each) for each in ["20240113", "2024-W03", "2024-02-30", "soon"]),
    ],
)
def test_what_a_file_refuses_a_dict_refuses(served, tmp_path, column, cell):
    row = {name: str(each[0]) for name, each in (STRINGS | VALUES).items()}
    rows = [row, row | {column: cell}]
    for each in rows, pa.Table.from_pylist(rows), saved(tmp_path / "t.csv", rows):
        with pytest.raises((DataError, FileFormatError), match=cell):
            served[0].predict(each)
