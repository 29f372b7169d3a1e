"""The evaluators and the layer that print."""

from pathlib import Path

import pytest

from oarlock import OarlockError
from oarlock.compat.paddle import DataProviderConverter, parse_config, swig_paddle
from oarlock.compat.paddle import trainer_config_helpers as p
from oarlock.topology import data_type
from tests.compat.paddle import book_configs
from tests.compat.paddle.common import machine_of, outputs

TYPES = [data_type.dense_vector_sequence(3), data_type.integer_value_sequence(3)]
SAMPLES = [([[1, 5, 2], [4, 0, 3]], [1, 2]), ([[0, 0.5, 7]], [2])]


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def evaluate(machine, batch, kind=swig_paddle.PASS_TEST, batches=1):
    evaluators = machine.makeEvaluator(), machine.makeEvaluator()
    for _ in range(batches):
        machine.forward(batch, outputs(), kind)
        for each in evaluators:
            machine.eval(each)


def run(printer, **settings):
    def config():
        x, label = p.data_layer("x", 3), p.data_layer("label", 3)
        p.inputs(x, label)
        printer(x, label)
        p.outputs(p.sum_cost(p.layer_math.square(x)))

    evaluate(machine_of(config), DataProviderConverter(TYPES)(SAMPLES), **settings)


@pytest.mark.parametrize("name", ["beam", "nobeam", "nest"])
def test_the_text_printer_writes_what_paddle_wrote(shared, name):
    folder, config = shared("corpus/paddle/rnn_gen"), getattr(book_configs, f"rnn_gen_{name}")
    parsed = parse_config(config)
    (printer,) = parsed.model_config.evaluators
    printer.result_file, printer.dict_file = "said", str(folder / "test_gen_dict.txt")
    (machine := machine_of(parsed)).loadParameters(folder / "t1")
    nested = name == "nest"
    types = [data_type.integer_value(15), data_type.dense_vector(2, 2 * nested)]
    samples = [(0, [[[0, 0]]] * 15)] if nested else [(at, [0, 0]) for at in range(15)]
    evaluate(machine, DataProviderConverter(types)(samples))
    assert Path("said").read_text().rstrip() == (folder / f"r1.test.{name}").read_text().rstrip()


def test_the_text_printer_replaces_its_file_and_adds_each_batch_once():
    Path("words").write_text("a\r\nb c\r\né\r\n", encoding="utf-8-sig", newline="")
    Path("said").write_text("old")

    def printer(x, label):
        p.seqtext_printer_evaluator(p.maxid_layer(x), "said", None, "words", delimited=False)

    run(printer, batches=2)
    assert Path("said").read_text(encoding="utf-8") == "0\tb ca\n1\té\n" * 2
    Path("words").write_text("a\nb")
    with pytest.raises(OarlockError, match="2 lines, too few for the id 2"):
        run(printer)


@pytest.mark.parametrize(
    ("printer", "text"),
    [
        (
            lambda x, y: p.value_printer_evaluator(x),
            "layer=x value:\n1 5 2\n4 0 3\n0 0.5 7\nsequence pos:\n0 2 3",
        ),
        (
            lambda x, y: p.gradient_printer_evaluator(x),
            "layer=x grad matrix:\n2 10 4\n8 0 6\n0 1 14",
        ),
        (
            lambda x, y: p.maxid_printer_evaluator(x, 2),
            "layer=x row max id vector:\n1 : 5, 2 : 2, \n0 : 4, 2 : 3, \n2 : 7, 1 : 0.5, ",
        ),
        (
            lambda x, y: p.maxframe_printer_evaluator(p.dot_prod_layer(x, x, "n")),
            "layer=n sequence max frames:\n0 : 30, total 2 frames\n0 : 49.25, total 1 frames",
        ),
        (
            lambda x, y: p.classification_error_printer_evaluator(x, y, name="e"),
            "Printer=e Classification Error:\n0\n1\n0",
        ),
        (lambda x, y: p.printer_layer(y, "got %s!"), "got ids:\n1 2 2\nsequence pos:\n0 2 3\n!"),
    ],
)
def test_what_a_printer_says(capsys, printer, text):
    run(printer, kind=swig_paddle.PASS_TRAIN)
    assert capsys.readouterr().err == text + "\n"


def test_a_printer_inside_a_group_is_refused():
    def step(x):
        p.value_printer_evaluator(x)
        return p.fc_layer(x, 1)

    with pytest.raises(OarlockError, match="prints inside a recurrent group"):
        run(lambda x, y: p.recurrent_group(step, x))
