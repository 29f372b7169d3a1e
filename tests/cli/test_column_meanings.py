"""A table's columns mean to an automatic model what they mean to their owner."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from oarlock import DataError, FileFormatError, auto, infer

CODES = [2**60 + 1, 2**60 + 2, 2**60 + 3]


@pytest.fixture(scope="module")
def frame():
    return pd.DataFrame(
        {
            "power": ["?" if n == 4 else str(50 + n) for n in range(60)],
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
    rows = frame[:2].assign(power=["1,234.5", "unknown"])
    with pytest.raises(DataError, match=r"1,234\.5"):
        model.predict(rows)


def test_a_word_never_makes_a_fraction_of_thousands(tmp_path):
    prices = ["offen", *(f"1.{n:03}" for n in range(40)), *map(str, range(900, 940))]
    rows = "".join(f"{price};{n},5\n" for n, price in enumerate(prices))
    (path := tmp_path / "preise.csv").write_text(f"preis;y\n{rows}")
    with pytest.raises(FileFormatError, match="offen"):
        auto.train(path, "y", passes=1, verbose=False)
