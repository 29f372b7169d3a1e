"""`oarlock train config.py`."""

import re
import sys

import numpy as np
import pytest

from oarlock import cli, parameters

CONFIG = """
from paddle.trainer_config_helpers import *

define_py_data_sources2("train.list", "test.list", "points", "process", args={"scale": 2})
settings(4, 0.02, model_average=ModelAverage(1.0), regularization=L2Regularization(0.5))
y = data_layer("y", 1)
x = data_layer("x", get_config_arg("size", int, 2))
start = ParamAttr("w", initial_mean=1, initial_std=0)
outputs(square_error_cost(fc_layer(x, 1, LinearActivation(), None, start, False), y))
"""
PROVIDER = """
from paddle.trainer.PyDataProvider2 import *

def hook(settings, scale, is_train, **kwargs):
    settings.scale, settings.input_types = scale, [dense_vector(2), dense_vector(1)]

@provider(init_hook=hook, should_shuffle=False, cache=CacheType.CACHE_PASS_IN_MEM)
def process(settings, file_name):
    with open(file_name) as lines:
        for line in lines:
            *x, y = map(float, line.split())
            yield x, [settings.scale * y]
"""
ROWS = np.random.default_rng(0).normal(size=(12, 3))
X, Y = ROWS[:, :2], 2 * ROWS[:, 2:]


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "job").mkdir()
    files = {
        "config.py": CONFIG,
        "points.py": PROVIDER,
        "train.list": "a\r\n\r\nb",
        "test.list": "c",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    for name, rows in zip("abc", np.split(ROWS, [5, 8]), strict=True):
        np.savetxt(folder / name, rows)
    return folder


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_it_trains_tests_and_saves_the_average_and_resumes(job, capsys):
    for passes in ("1", "2"):
        flags = ["--num_passes", passes, "--use_gpu=0", "--checkpoint", "run", "--log_period=2"]
        assert cli.main(["train", "job/config.py", *flags]) == 0
    history, costs = [np.ones((2, 1))], []
    for rows in [slice(0, 4), slice(4, 8)] * 2:
        w = history[-1]
        costs.append(np.mean((errors := X[rows] @ w - Y[rows]) ** 2))
        history.append(w - 0.02 * (2 * X[rows].T @ errors + 0.5 * w))
    # The first block of the average ends with the third update, so all four count.
    averages = [np.mean(history[1:3], 0), np.mean(history[1:], 0)]
    expected = []
    for pass_id, average in enumerate(averages):
        saved = parameters.load(f"output/model/pass-0000{pass_id}")["w"]
        np.testing.assert_allclose(saved, average, rtol=1e-5)
        own = costs[2 * pass_id :][:2]
        expected += [own[1], np.mean(own), np.mean((X[8:] @ average - Y[8:]) ** 2)]
    printed = re.findall(
        r"^pass \d (?:batch 1 |test )?cost (\S+)$", capsys.readouterr().out, re.MULTILINE
    )
    np.testing.assert_allclose(list(map(float, printed)), expected, rtol=1e-5)
    assert not {"paddle", "points"} & set(sys.modules)


def test_a_later_pass_starts_from_the_saved_one_and_sparse_rows_catch_up(job, capsys):
    (job / "points.py").write_text("""
from paddle.trainer.PyDataProvider2 import *
process = provider({"id": integer_value(2)})(lambda settings, file_name: [0] * 4)
""")
    (job / "config.py").write_text("""
from paddle.trainer_config_helpers import *
define_py_data_sources2("train.list", None, "points", "process")
settings(4, 0.1, learning_rate_schedule="pass_manual", learning_rate_args="0:9,1:1")
table = ParamAttr("w", sparse_update=True, l2_rate=0.5)
outputs(sum_cost(embedding_layer(data_layer("id", 2), 1, param_attr=table)))
""")
    parameters.ParameterPool({"w": np.ones((2, 1), "float32")}).save("out/pass-00000")
    assert (
        cli.main(["train", "--config=job/config.py", "--start_pass=1", "--passes=2", "--out=out"])
        == 0
    )
    expected = [[(0.6 / 1.05 - 0.4) / 1.05], [1 / 1.1]]
    np.testing.assert_allclose(parameters.load("out/pass-00001")["w"], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        ("config.py", "define_py", "# define_py", "must name its data"),
        ("config.py", '"points"', '"pints"', "module 'pints' cannot be imported"),
        ("config.py", '"process"', '"proces"', "Did you mean 'process'"),
        ("config.py", "test.list", "absent.list", "Cannot read absent.list"),
        ("config.py", "int, 2", "int, 3", "has size 3, but its type is dense_vector(2)"),
        ("points.py", ", dense_vector(1)", "", "needs input_types for the inputs ['x', 'y']"),
        ("points.py", "yield x,", "yield x, x,", "a tuple in the order ['x', 'y']"),
        ("test.list", "c", "", "lists no data files"),
    ],
)
def test_a_fault_is_one_line(job, capsys, file, old, new, complaint):
    edit(job / file, old, new)
    assert cli.main(["train", "job/config.py"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line


def test_it_says_what_a_method_ignores(job, capsys):
    edit(job / "config.py", "0.02,", "0.02, 1, 1, learning_method=AdamaxOptimizer(),")
    edit(job / "points.py", "yield x,", "yield x, x,")
    cli.main(["train", "job/config.py"])
    assert capsys.readouterr().out.splitlines() == [
        "Note: as in Paddle, adamax ignores L2 regularization.",
        "Note: as in Paddle, adamax ignores the learning-rate schedule.",
    ]


def descent(steps):
    """The weights before each of so many batches and after the last, and each one's gradient."""
    history, gradients = [np.ones((2, 1))], []
    for rows in [slice(0, 4), slice(4, 8)] * (steps // 2):
        gradients.append(2 * X[rows].T @ (X[rows] @ history[-1] - Y[rows]))
        history.append(history[-1] - 0.02 * (gradients[-1] + 0.5 * history[-1]))
    return history, gradients


def figures(text, pattern):
    return [float(each) for each in re.findall(pattern, text, re.MULTILINE)]


def test_the_periods_and_the_test_job(job, capsys):
    edit(job / "config.py", "model_average=ModelAverage(1.0), ", "")
    flags = "-num_passes=4 --test_period=1 --show_parameter_stats_period=2 --saving_period=2"
    flags += " --saving_period_by_batches=2 --save_only_one=true --dot_period=9 --local=1"
    assert cli.main(["train", "--config=job/config.py", "--save_dir=out", *flags.split()]) == 0
    (history, gradients), said = descent(8), capsys.readouterr().out
    tests = [np.mean((X[8:] @ w - Y[8:]) ** 2) for w in history[1:]]
    assert figures(said, r"batch \d test cost (\S+)") == pytest.approx(tests, rel=1e-4)
    largest = [abs(each).max() for each in gradients[1::2]]
    assert figures(said, r"max_grad (\S+)") == pytest.approx(largest, rel=1e-4)
    saved = sorted(each.name[9:] for each in (job.parent / "out").iterdir())
    assert saved == ["0-001", "1-001", "2-001", "3", "3-001"]

    (job / "models").write_text("out/pass-00000-001\r\n\nout/pass-00003\n")
    test = ["train", "job/config.py", "--job=test", "--save_dir=out"]
    assert cli.main([*test, "--model_list=job/models"]) == 0
    assert cli.main([*test, "--test_pass=3", "--predict_output_dir=guesses"]) == 0
    costs = figures(capsys.readouterr().out, r"samples 4 cost (\S+)")
    assert costs == pytest.approx([tests[1], tests[7], tests[7]], rel=1e-4)
    rows = figures((job.parent / "guesses/rank-00000").read_text(), r"^(\S+);$")
    assert rows == pytest.approx((X[8:] @ history[-1] - Y[8:]).ravel() ** 2, rel=1e-4)

    parameters.ParameterPool({"other": np.ones(2, "float32")}).save("other.npz")
    assert cli.main([*test, "--init_model_path=other.npz"]) == 1
    assert (
        cli.main([*test, "-init_model_path=other.npz", "-load_missing_parameter_strategy=zero"])
        == 0
    )
    costs = figures(capsys.readouterr().out, r"cost (\S+)")
    assert costs == pytest.approx([np.mean(Y[8:] ** 2)], rel=1e-4)


def test_printers_and_the_pruning_hook_run_in_training_and_in_tests(job, capsys):
    edit(job / "config.py", "initial_std=0", 'initial_std=0, update_hooks=HookAttr("pruning", 0.5)')
    edit(job / "config.py", "start =", "value_printer_evaluator(y)\nstart =")
    assert cli.main(["train", "job/config.py", "--passes=1"]) == 0
    assert figures(capsys.readouterr().err, r"^([-\d.e]+)$") == pytest.approx(Y.ravel(), rel=1e-4)
    assert (parameters.load("output/model/pass-00000")["w"] == 0).tolist() == [[False], [True]]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--job=test", "needs --init_model_path"),
        ("--test_pass=1", "goes with --job=test"),
        ("--local=false", "no parameter servers"),
        ("--saving_period=0", "--saving-period must be"),
    ],
)
def test_flags_that_cannot_be_followed(job, capsys, flags, complaint):
    assert cli.main(["train", "job/config.py", *flags.split()]) == 1
    assert complaint in capsys.readouterr().err
