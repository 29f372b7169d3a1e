"""The examples on text, each on a few made-up lines."""

import gzip
import re

import numpy as np
import pytest

from tests.test_examples import run

__all__ = ["run"]

pytestmark = pytest.mark.slow


def test_sentence_polarity_learns_from_a_folder(run, tmp_path):
    random = np.random.default_rng(0)
    for suffix, word in {"pos": "superb", "neg": "dreary"}.items():
        fillers = random.choice(["a", "film", "caf\xe9", "\u2026", "plot"], (160, 3))
        text = "".join(f"{' '.join(each)} {word} {word} .\n" for each in fillers)
        (tmp_path / f"rt-polarity.{suffix}").write_bytes(text.encode("cp1252"))
    *log, last = run("sentence_polarity.py", tmp_path, "--passes", 8)
    assert len(log) == 8
    assert last == "test accuracy: 100.00% of 32 sentences"


def test_chunking_learns_and_its_metric_agrees_with_counted_spans(run, tmp_path):
    sentence = "The DT B-NP\ndog NN I-NP\nsaw VBD B-VP\n2 CD B-NP\n. . O\n\n"
    (tmp_path / "train.txt.gz").write_bytes(gzip.compress(sentence.encode() * 20))
    (tmp_path / "test.txt").write_text(sentence + sentence.replace("I-NP", "B-NP"))
    *log, last = run("chunking.py", tmp_path, "--passes", 40, "--hidden", 16)
    assert log[-1].endswith("validation F1 100.00%")
    # Of 6 chunks found and 7 wanted, 5 are right.
    assert last == f"test F1: {10 / 13:.2%} (by counting spans: {10 / 13:.2%})"


def test_char_transformer_continues_a_pattern(run, tmp_path):
    (tmp_path / "text.txt").write_text("row on " * 165)
    flags = "--size", 16, "--blocks", 1, "--passes", 60, "--temperature", 0
    *log, written = run(
        "char_transformer.py", "text.txt", *flags, "--prompt", "row", "--length", 10
    )
    assert float(re.search(r"([\d.]+) bits", log[-1])[1]) < 0.6
    assert written == "row on row on"
    with pytest.raises(SystemExit):
        run("char_transformer.py", "text.txt", "--prompt", "x")
