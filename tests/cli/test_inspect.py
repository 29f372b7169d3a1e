"""`oarlock inspect`."""

import numpy as np
import pytest

from oarlock import ArgumentError, cli, parameters, topology
from oarlock.backend.native import build, library
from oarlock.parameters import ParameterPool
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import EndTraining, SGDTrainer, optimizer
from tests.parameters.formats.samples import assert_same

X, Y = (layer.data(name, data_type.dense_vector(2)) for name in "xy")
CONFIG = parse_network(layer.square_error_cost(layer.fc(X, 2, name="out"), Y))


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    """What the command prints, with runs of spaces as one."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        returned = cli.main(["inspect", *map(str, words)])
        out, err = capsys.readouterr()
        assert returned == status, err
        return "\n".join(" ".join(line.split()) for line in (out + err).splitlines())

    return run


def test_with_no_file_it_says_which_kernels_are_in_use_and_why(inspect, monkeypatch, tmp_path):
    if best := next(library.available(), None):
        monkeypatch.delenv("OARLOCK_KERNELS", raising=False)
        assert f"kernels: native, for {best}" in inspect()
        monkeypatch.setenv("OARLOCK_KERNELS", "xla")
        assert "kernels: XLA's, as OARLOCK_KERNELS asks" in inspect()
    monkeypatch.setattr(library, "loaded", lambda _: None)
    monkeypatch.setattr(build, "instruction_sets", lambda: {"avx2": ()})
    monkeypatch.setattr(build, "library_path", lambda name: tmp_path / name)
    assert "XLA's, since the native ones are not built" in inspect()
    (tmp_path / "avx2").touch()
    assert "cannot load or run those for avx2" in inspect()
    assert "Name the file to draw first" in inspect("--graph", "a.svg", status=1)


def test_weights_with_their_figures_and_names_that_stay_text(inspect):
    ParameterPool({"w": np.float32([[1, 3]]), "a\x1b[2J\n": np.float16([np.inf, 2])}).save("w.npz")
    assert inspect("w.npz").splitlines() == [
        "w.npz: npz",
        "",
        "parameter shape type values mean std min max not finite",
        "w 1 x 2 float32 2 2 1 1 3",
        r"a\x1b[2J\n 2 float16 2 2 0 2 2 1",
        "2 arrays, 4 values, 12 bytes",
    ]
    assert "no topology to draw" in inspect("w.npz", "--graph", status=1)


def test_a_topology_as_a_table_and_as_a_graph(inspect, tmp_path):
    topology.save(CONFIG, "model.pb")
    assert "\nout fc 2 6 x\n" in inspect("model.pb")
    assert inspect("model.pb", "--graph").startswith("digraph")
    inspect("model.pb", "--graph", "model.dot")
    assert (tmp_path / "model.dot").read_text().startswith("digraph")


def test_a_folder_with_a_model_and_its_weights(inspect):
    topology.save(CONFIG, "demo/model.pbtxt")
    parameters.create(CONFIG).save("demo/weights.safetensors")
    assert all(each in inspect("demo") for each in ("out fc", "_out.w0 2 x 2"))


def test_a_run_with_its_model_its_weights_and_their_averages(inspect):
    pool, averaged = parameters.create(CONFIG), {}

    def keep(event):
        if isinstance(event, EndTraining):
            averaged.update(event.averaged_parameters)

    SGDTrainer(optimizer.Momentum(0.1), ema=0.5).train(
        lambda: [([1, 2], [3, 4])] * 3, CONFIG, pool, 1, None, keep, 1, checkpoint="run"
    )
    text = inspect("run")
    assert all(each in text for each in ("step 3", "also has averaged", "out fc", "_out.w0 2 x 2"))
    assert cli.main(["convert", "run", "w.npz", "--averaged"]) == 0
    assert_same(parameters.load("w.npz"), averaged)
    assert_same(parameters.load("run", averaged=True), averaged)
    assert not np.array_equal(parameters.load("run")["_out.w0"], averaged["_out.w0"])
    with pytest.raises(ArgumentError, match="Only a checkpoint"):
        parameters.load("w.npz", averaged=True)


@pytest.mark.parametrize(
    ("relative", "shown"),
    [
        ("corpus/paddle/parsed/testTrainConfig.protostr", "batch_size 100"),
        ("corpus/paddle/fit_a_line/fit_a_line.tar", "___fc_layer_0__.wbias 1 x 1 float32 1 22.63"),
        ("corpus/caffe/examples/mnist/lenet.prototxt", "431,080 parameters"),
        ("corpus/caffe/examples/mnist/lenet_train_test.prototxt", "mnist Data TRAIN data, label"),
        ("corpus/caffe/examples/mnist/lenet_solver.prototxt", 'lr_policy "inv"'),
        ("reference/caffe/solver/resume_adam/snap_iter_6.solverstate", "\nhistory/0 "),
        ("reference/caffe/data/mean.binaryproto", "blob 1 x 3 x 9 x 8"),
        ("reference/caffe2/convnet/predict_net.pb", "Conv data, conv1_w, conv1_b"),
        ("reference/singa/v3.0.0/net.desc", "conv1/weight 4 x 27"),
    ],
)
def test_the_other_systems_files(inspect, shared, relative, shown):
    assert shown in inspect(shared(relative))


def test_a_paddle_script_is_run_with_its_arguments(inspect, tmp_path):
    (tmp_path / "config.py").write_text(
        "from paddle.trainer_config_helpers import *\n"
        "settings(batch_size=4, learning_rate=0.1)\n"
        "outputs(fc_layer(data_layer('x', 2), get_config_arg('n', int, 1), name='out'))\n"
    )
    assert "15 parameters" in inspect("config.py", "--run", "--config-args", "n=5")


@pytest.mark.parametrize("name", ["w.caffemodel", "w.tar", "w.bin", "w.safetensors"])
def test_a_cut_file_is_one_line_that_names_it(inspect, tmp_path, name):
    parameters.create(CONFIG).save(name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-3])
    (line,) = inspect(name, status=1).splitlines()
    assert line.startswith(f"oarlock: {name} is ")
