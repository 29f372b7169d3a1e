"""One run from the shell: its folder, resuming it, its predictions and its ONNX file."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest

from oarlock import parameters, readers, topology
from oarlock.topology import data_type, layer
from oarlock.trainer import SGDTrainer, optimizer
from tests.cli.boxes import (
    CLASSES,
    START,
    boxes,
    classifier,
    oarlock,
    refusal,
    softmax_of,
    table,
    write_boxes,
    write_project,
)
from tests.compat.onnx.runtime import run_file

FLAGS = (
    "--standardize --batch-size 16 --optimizer sgd --learning-rate 0.5 --momentum 0.8 --seed 3 "
    "--weight-decay 0.01 --clip-norm 0.4 --accumulate 2 --ema 0.7 --freeze *.wbias --log-every 2"
)
AGAIN = "train model.pbtxt --data train.csv --test test.csv --out run"
TRAIN_X, TRAIN_Y = boxes(64, 0)
NEW_X, _ = boxes(16, 1)


def standardized(x):
    return (x - TRAIN_X.mean(axis=0)) / TRAIN_X.std(axis=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    # As in the tests, whose runs must equal this one to the bit.
    jax.config.update("jax_disable_most_optimizations", True)
    with chdir(folder := tmp_path_factory.mktemp("trained")):
        write_project()
        write_boxes("new.csv", 16, 1, ("height", "id", "width"))
        return folder, oarlock(f"{START} {FLAGS} --out run --passes 3")


@pytest.fixture(autouse=True)
def in_a_copy(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained[0], tmp_path / "project"))


def weights(folder="run"):
    return parameters.load(f"{folder}/weights.safetensors")


def test_the_flags_train_as_the_same_arguments_do_in_python(trained):
    config = classifier()
    pool = parameters.create(config, seed=3)
    rule = optimizer.Momentum(0.5, 0.8, weight_decay=0.01)
    trainer = SGDTrainer(rule, seed=3, clip_norm=0.4, accumulate=2, ema=0.7, freeze="*.wbias")
    samples = list(zip(standardized(TRAIN_X), TRAIN_Y, strict=True))
    trainer.train(readers.shuffle(samples, 64, 3), config, pool, 3, batch_size=16)
    averaged = trainer.averaged(config, pool)
    latest = parameters.load(max(Path("run").glob("checkpoint-*")))
    for name in pool:
        np.testing.assert_allclose(weights()[name], averaged[name], atol=1e-5)
        np.testing.assert_array_equal(parameters.load("run")[name], weights()[name])
        np.testing.assert_allclose(latest[name], pool[name], atol=1e-5)

    header, rows = table(Path("run/log.csv").read_text())
    assert rows[:, 0].tolist() == ["batch", "batch", "test", "pass"] * 3
    chances = softmax_of(standardized(NEW_X), averaged)[range(16), boxes(16, 1)[1]]
    assert float(rows[-2, header.index("cost")]) == pytest.approx(-np.log(chances).mean(), 1e-4)
    assert trained[1].splitlines()[:3] == [
        "Training on 64 samples of train.csv, and testing on 16 of test.csv.",
        "  x: columns 'width', 'height', standardized",
        "  label: column 'shape', as the classes '=square', 'tall', 'wide'",
    ]
    assert f"| test cost {-np.log(chances).mean():.4g}" in trained[1].splitlines()[5]


@pytest.mark.parametrize("lost", [None, "weights.safetensors", "checkpoint-*"])
def test_a_runs_folder_gives_python_and_every_command_the_same_weights(lost):
    expected, predicted = dict(weights()), oarlock("infer run --data test.csv")
    for each in Path("run").glob(lost) if lost else ():
        shutil.rmtree(each) if each.is_dir() else each.unlink()
    oarlock("convert run converted.npz")
    for pool in map(parameters.load, ["run", "converted.npz"]):
        assert all(np.array_equal(pool[name], expected[name]) for name in expected)
    assert oarlock("infer run --data test.csv") == predicted
    assert topology.load("run") == topology.load("run/model.pbtxt")


def test_a_resume_keeps_the_flags_left_out_and_equals_an_unbroken_run():
    oarlock(f"{START} {FLAGS} --out split --passes 1")
    write_boxes("train.csv", 64, 0, ("shape", "height", "width"))
    out = oarlock("train model.pbtxt --data train.csv --test test.csv --out split --passes 3")
    assert "after step 4" in out and "pass 1/3" not in out and "pass 3/3" in out
    assert np.array_equal(weights("split")["_output.w0"], weights()["_output.w0"])
    assert Path("split/log.csv").read_text() == Path("run/log.csv").read_text()


def test_the_same_command_again_trains_nothing():
    before = weights()["_output.w0"], Path("run/log.csv").read_text()
    assert "has had its 3 passes already" in oarlock(f"{START} {FLAGS} --out run --passes 3")
    assert np.array_equal(weights()["_output.w0"], before[0])
    assert Path("run/log.csv").read_text() == before[1]


def test_a_new_rate_is_announced_and_remembered():
    out = oarlock("train model.pbtxt --data train.csv --out run --passes 4 --learning-rate 0.125")
    assert "--learning-rate 0.125, in place of 0.5" in out and "no longer tested" in out
    header, rows = table(Path("run/log.csv").read_text())
    assert rows[rows[:, 0] == "batch", header.index("learning_rate")][-3:].tolist() == [
        *("0.5", "0.125", "0.125")
    ]
    assert json.loads(Path("run/run.json").read_text())["settings"]["learning_rate"] == 0.125


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--batch-size 8", "with --batch-size 16, and cannot go on with --batch-size 8"),
        ("--optimizer adam", "--optimizer sgd"),
        ("--momentum 0.9", "--momentum 0.8"),
        ("--precision bfloat16", "--precision float32"),
        ("--missing 0", "without --missing"),
        ("--devices many", "'all' or a count"),
        ("--weights run", "without --weights"),
        ("--freeze '*'", "--freeze *.wbias"),
        ("--skip-footer 1", "does not hold the samples"),
        ("--data test.csv", "does not hold the samples"),
    ],
)
def test_a_resume_with_other_settings_is_refused(flags, words):
    assert words in refusal(f"{AGAIN} --passes 5 {flags}")


def test_a_folder_with_other_work_in_it_is_refused():
    topology.save(classifier(classes=4), "other.pbtxt")
    assert "another topology" in refusal(AGAIN.replace("model.pbtxt", "other.pbtxt"))
    Path("run/run.json").rename("record")
    assert "no run.json" in refusal(AGAIN)
    for each in Path("run").glob("checkpoint-*"):
        shutil.rmtree(each)
    assert "no checkpoint to go on from" in refusal(AGAIN)
    Path("record").rename("run/run.json")
    assert "no checkpoint to go on from" in refusal(AGAIN)
    assert "is a file" in refusal(f"{START} --out train.csv")


def test_a_run_that_arrives_while_the_data_is_read_keeps_its_record(monkeypatch):
    monkeypatch.setattr("oarlock.runs.folder.record_to_resume", lambda *_: None)
    assert "changed while" in refusal(f"{START} {FLAGS} --out run --momentum 0.1")


def test_a_run_that_starts_from_another_is_fed_as_that_was():
    Path("few.csv").write_text("height,shape,width\n1500,wide,3\n2500,tall,1\n")
    out = oarlock(
        "train model.pbtxt --data few.csv --out next --weights run --passes 1 --optimizer sgd "
        "--learning-rate 1e-30"
    )
    assert "Starting from 2 of the 2 parameters in run." in out
    assert np.array_equal(weights("next")["_output.w0"], weights()["_output.w0"])
    assert oarlock("infer next --data new.csv") == oarlock("infer run --data new.csv")


def test_other_classes_are_learnt_afresh_and_other_layers_start_afresh():
    hidden = layer.fc(layer.data("x", data_type.dense_vector(2)), 3, name="hidden")
    topology.save(classifier(hidden), "deeper.pbtxt")
    Path("few.csv").write_text("height,shape,width\n1500,round,3\n2500,flat,1\n")
    out = oarlock("train deeper.pbtxt --data few.csv --out next --weights run --passes 1")
    assert "as the classes 'flat', 'round'" in out and "standardized" in out
    assert "start afresh: ['_hidden.w0', '_hidden.wbias', '_output.w0']." in out


def test_starting_weights_that_fit_nothing_are_refused():
    topology.save(classifier(classes=4), "other.pbtxt")
    line = f"{START} --out next --weights run".replace("model.pbtxt", "other.pbtxt")
    assert "No weight in run fits" in refusal(line)


def test_predictions_go_by_the_columns_names_and_need_no_label():
    header, rows = table(oarlock("infer run --data new.csv --keep id"))
    assert header == ["id", "prediction", *(f"output:{each}" for each in CLASSES)]
    wanted = softmax_of(standardized(NEW_X), weights())
    np.testing.assert_allclose(rows[:, 2:].astype(float), wanted, atol=1e-6)
    assert rows[:, 0].tolist() == [f"{at:03}" for at in range(16)]
    assert rows[:, 1].tolist() == [["'=square", "tall", "wide"][at] for at in wanted.argmax(1)]
    assert "'=square" in rows[:, 1]


def test_predictions_as_json_lines_over_several_groups_of_batches():
    write_boxes("many.csv", 70, 2)
    oarlock("infer run --data many.csv --out out/all.jsonl --batch-size 1 --output cost --keep id")
    rows = [json.loads(line) for line in Path("out/all.jsonl").read_text().splitlines()]
    x, y = boxes(70, 2)
    costs = -np.log(softmax_of(standardized(x), weights())[range(70), y])
    assert [row["id"] for row in rows] == [f"{at:03}" for at in range(70)]
    np.testing.assert_allclose([row["cost"] for row in rows], costs, atol=1e-5)


def test_a_runs_weights_are_fed_as_the_run_was_wherever_the_topology_comes_from():
    newest = max(Path("run").glob("checkpoint-*"))
    wanted = softmax_of(standardized(NEW_X), parameters.load(newest))
    for model in (newest, f"model.pbtxt --weights {newest}/weights.safetensors"):
        _, rows = table(oarlock(f"infer {model} --data new.csv"))
        np.testing.assert_allclose(rows[:, 1:].astype(float), wanted, atol=1e-6)


def test_a_folder_with_no_record_is_whole_all_the_same():
    wanted = oarlock("infer run --data new.csv")
    Path("run/run.json").unlink()
    assert oarlock("infer run --data new.csv") == wanted


def test_a_model_that_names_no_columns_takes_them_in_the_files_order():
    pool = {name: each for name, each in weights().items() if "output" in name}
    shutil.rmtree("run")
    topology.save(classifier(), "run/model.pbtxt")
    parameters.ParameterPool(pool).save("run/weights.safetensors")
    Path("bare.csv").write_text("id,a,label,b\nk,0.5,2,-1\n")
    assert "--drop" in refusal("infer run --data bare.csv")
    header, (row,) = table(oarlock("infer run --data bare.csv --keep id"))
    (wanted,) = softmax_of([[0.5, -1]], weights())
    assert header == ["id", "prediction", "output:0", "output:1", "output:2"]
    np.testing.assert_allclose(row[1:].astype(float), [wanted.argmax(), *wanted], atol=1e-6)


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ("width,heigth\n1,2\n", "", "has no column 'height'. Did you mean 'heigth'?"),
        ("width,height\n1,2\n1,x\n", "--out old.csv", "line 3, column 2 ('height')"),
        ("width,height\n3e38,1\n", "", "not finite for sample 1"),
        ("width,height\n1,2\n", "--keep name", "has no column 'name'"),
        ("width,height,prediction\n1,2,3\n", "--keep prediction", "Two columns"),
        ("width,height\n1,2\n", "--output outptu", "Did you mean 'output'?"),
        ("width,height\n1,2\n", "--columns x=height,width", "cannot be changed"),
        ("width,height\n1,2\n", "--out bad.csv", "destroy an input"),
        ("width,height\n1,2\n", "--out run/log.csv", "destroy an input"),
        ("width,height\n1,2\n", "--batch-size 0", "--batch-size must be"),
    ],
)
def test_what_infer_refuses(content, flags, words):
    Path("bad.csv").write_text(content)
    Path("old.csv").write_text("earlier predictions")
    assert words in refusal(f"infer run --data bad.csv {flags}")


@pytest.mark.parametrize(
    ("edit", "words"),
    [(('"format": 2', '"format": 3'), "Upgrade oarlock"), (('"data"', '"'), "is damaged")],
)
def test_a_record_that_cannot_be_read_is_never_passed_over(edit, words):
    Path("run/run.json").write_text(Path("run/run.json").read_text().replace(*edit))
    for line in (AGAIN, "infer run --data new.csv", "export run model.onnx"):
        assert words in refusal(line)


def test_the_onnx_file_takes_the_columns_as_they_are_in_the_data():
    out = oarlock("export run model.onnx")
    assert out == "Wrote model.onnx.\n  input x: batch x 2\n  output output: batch x 3\n"
    found = run_file("model.onnx", {"x": NEW_X})["output"]
    np.testing.assert_allclose(found, softmax_of(standardized(NEW_X), weights()), atol=1e-6)
    notes = {each.key: json.loads(each.value) for each in onnx.load("model.onnx").metadata_props}
    assert notes == {"columns/x": ["width", "height"], "classes/output": CLASSES}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run model.onnx --output x", "'x' is a data layer"),
        ("model.pbtxt run/weights.safetensors", "must end in .onnx"),
        ("model.pbtxt model.onnx", "--weights"),
        ("nowhere model.onnx", "Cannot read nowhere"),
    ],
)
def test_what_export_refuses(line, words):
    assert words in refusal(f"export {line}")


@pytest.mark.slow
def test_two_processes_train_the_same_run_as_one():
    words = f"launch -n 2 -m oarlock {START} {FLAGS} --out team --passes 3".split()
    done = subprocess.run(
        [sys.executable, "-m", "oarlock", *words],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("pass 3/3") == 1
    np.testing.assert_allclose(weights("team")["_output.w0"], weights()["_output.w0"], atol=1e-5)
    assert "after step 12" in oarlock(AGAIN.replace("run", "team") + " --passes 4 --devices 1")
