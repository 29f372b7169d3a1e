"""A table's columns mean to an automatic model what they mean to their owner."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from oarlock import DataError, FileFormatError, auto, infer, readers

pytestmark = pytest.mark.filterwarnings("ignore:Column .power. has .unknown. among numbers")
CODES = [2**60 + 1, 2**60 + 2, 2**60 + 3]


@pytest.fixture(scope="module")
def frame():
    return pd.DataFrame(
        {
            "power": [{4: "?", 7: "unknown"}.get(n, str(50 + n)) for n in range(60)],
            "charges": [" " if n == 9 else str(n * 1.25) for n in range(60)],
            "zip": [str(10_000 + n % 30) for n in range(60)],
            "store": pd.Categorical([10, 30, 20, 20] * 15),
            "dose": np.float32([0.1, 0.2] * 30),
            "wave": pd.to_datetime(["2024-01-01 01:00", "2024-02-01 09:30"] * 30).tz_localize(
                "+01:00"
            ),
            "code": pd.Categorical(CODES * 20),
        }
    )


@pytest.fixture(scope="module")
def model(frame):
    return auto.train(frame, "code", categories=["dose", "wave"], passes=1, verbose=False)


def test_each_column_is_taken_for_what_it_holds(model):
    confs = [each.columns_conf for each in model.topology.layers]
    assert {name: conf.kind for conf in confs for name in conf.columns} == {
        **dict.fromkeys(["power", "charges"], "numbers"),
        **dict.fromkeys(["zip", "store", "dose", "wave"], "category"),
        "code": "class",
    }


def test_big_class_numbers_stay_apart(model):
    assert model.classes == CODES


def test_a_frame_its_dicts_and_its_file_predict_the_same(model, frame, tmp_path):
    frame.to_csv(tmp_path / "rows.csv", index=False)
    expected = model.probabilities(frame)
    for rows in frame.to_dict("records"), tmp_path / "rows.csv":
        np.testing.assert_allclose(model.probabilities(rows), expected, atol=1e-6)


def test_long_ids_stay_apart_beside_an_empty_cell():
    table = pa.table({"shop": CODES * 20, "kind": ["a", "b", "c"] * 20})
    model = auto.train(table, "kind", categories="shop", passes=3, verbose=False)
    rows = pa.table({"shop": [*CODES, None]})
    assert infer(model.topology, model.parameters, rows)[:3].argmax(axis=1).tolist() == [0, 1, 2]


def test_a_number_with_a_comma_is_never_an_empty_cell(model, frame):
    rows = frame[:2].assign(power=["1,234", "unknown"])
    with pytest.raises(DataError, match="1,234"):
        model.predict(rows)


def test_a_word_never_makes_a_fraction_of_thousands(tmp_path):
    prices = ["offen", *(f"1.{n:03}" for n in range(40)), *map(str, range(900, 940))]
    rows = "".join(f"{price};{n},5\n" for n, price in enumerate(prices))
    (path := tmp_path / "preise.csv").write_text(f"preis;y\n{rows}")
    with pytest.raises(FileFormatError, match="offen"):
        auto.train(path, "y", passes=1, verbose=False)


@pytest.mark.parametrize("read", [str, readers.table, readers.csv])
@pytest.mark.parametrize("charges", ["2,5", "2"])
def test_infer_never_makes_a_fraction_of_thousands(model, tmp_path, read, charges):
    rest = f"{charges};10001;10;1;2024-01-01"
    path = tmp_path / "rows.csv"
    path.write_text(f"power;charges;zip;store;dose;wave\n1.234;{rest}\noffen;{rest}\n")
    with pytest.raises(FileFormatError, match=r"offen|1\.234"):
        infer(model.topology, model.parameters, read(path))
    with pytest.raises(FileFormatError, match=r"offen|1\.234"):
        model.predict(path)


def test_a_word_empties_no_negative_number(model, frame, tmp_path):
    expected = model.probabilities(frame[:4].assign(power=[-3, -4.5, -5, np.nan]))
    rows = frame[:4].assign(power=["(3)", "\u22124.5", "5-", "unknown"])
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    np.testing.assert_allclose(model.probabilities(path), expected, atol=1e-6)
    for each in path, rows, rows.to_dict("records"):
        found = infer(model.topology, model.parameters, each)
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_the_topology_has_each_columns_order_of_day_and_month(tmp_path):
    days = pd.date_range("2024-01-01", periods=90)
    table = pd.DataFrame({"eu": days.strftime("%d/%m/%Y"), "us": days.strftime("%m/%d/%Y")})
    model = auto.train(table.assign(y=np.arange(90.0)), "y", passes=1, verbose=False)
    expected = model.predict([{"eu": "2024-02-01", "us": "2024-01-02"}, {"eu": None, "us": None}])
    rows = pd.DataFrame({"eu": ["01/02/2024", "NA"], "us": ["01/02/2024", "NA"]})
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    np.testing.assert_allclose(model.predict(path), expected, rtol=1e-5)
    for each in path, rows, rows.to_dict("records"), readers.csv(path):
        found = infer(model.topology, model.parameters, each)
        np.testing.assert_allclose(found[:, 0], expected, rtol=1e-5)
    with pytest.raises(DataError, match="trained with the day first"):
        infer(model.topology, model.parameters, rows.assign(eu="12/31/2024"))


def test_a_label_that_float32_would_round_away_is_refused():
    x = np.arange(100.0)
    with pytest.raises(DataError, match=r"'when'.* steps of 128\. Subtract 1700000000 "):
        auto.train(pa.table({"x": x, "when": 1.7e9 + x}), "when", validation=0, verbose=False)
    days = pa.table({"x": x, "when": 1.7e9 + 1000 * x})
    assert auto.train(days, "when", passes=10, verbose=False).test(days).metrics["r2"] > 0.99
