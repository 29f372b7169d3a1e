"""topology.load and topology.save."""

import random
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np
import pytest
from google.protobuf import text_format

from oarlock import ArgumentError, ConfigError, FileFormatError, OarlockError, parameters, topology
from oarlock.proto import TrainerConfig
from oarlock.proto.io import write_message
from oarlock.topology import data_type

KEPT = Path(__file__).parent / "kept"


@pytest.fixture
def config():
    return topology.load(KEPT / "model.pbtxt")


@pytest.mark.parametrize("name", ["model.pbtxt", "model.pb"])
def test_a_model_saved_by_the_first_version_computes_what_it_did(name):
    """Never regenerate the files in kept/: users have files like them."""
    model = topology.compile(topology.load(KEPT / name))
    pool = parameters.load(KEPT / "weights.safetensors")
    batch = {"pixel": np.sin(np.arange(32)).reshape(2, 16), "label": np.int32([2, 0])}
    costs = jax.jit(model.forward)(dict(pool), batch)["cost"]
    np.testing.assert_allclose(costs, np.loadtxt(KEPT / "costs.txt", ndmin=2), 1e-5)


@pytest.mark.parametrize("suffix", ["pbtxt", "pb"])
def test_a_trainer_config_gives_its_model(config, tmp_path, suffix):
    trainer = TrainerConfig(model_config=config)
    trainer.opt_config.algorithm, trainer.opt_config.learning_rate = "sgd", 0.1
    trainer.data_config.type = "py2"
    write_message(trainer, path := tmp_path / f"trainer.{suffix}")
    assert topology.load(path) == config
    trainer.ClearField("model_config")
    write_message(trainer, path)
    with pytest.raises(FileFormatError, match="holds no layers"):
        topology.load(path)


def test_a_syntax_error_in_a_trainer_config_gives_its_own_line(tmp_path):
    (path := tmp_path / "t.pbtxt").write_text('model_config {\n type: "nn"\n layer {}\n}\n')
    with pytest.raises(FileFormatError, match='t.pbtxt, line 3: .*no field named "layer"'):
        topology.load(path)


def test_save_takes_only_a_topology(config, tmp_path):
    with pytest.raises(ArgumentError, match="must be a ModelConfig"):
        topology.save(tmp_path / "model.pb", config)


def test_a_cut_binary_file_never_runs_with_other_layers_or_parameters(config, tmp_path):
    """Protobuf has no end mark, so a cut between two fields can be told only by what is missing."""
    content, path = (KEPT / "model.pb").read_bytes(), tmp_path / "cut.pb"
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with suppress(FileFormatError, ConfigError):
            topology.compile(loaded := topology.load(path))
            if len(loaded.layers) > 1:
                assert (loaded.layers, loaded.parameters) == (config.layers, config.parameters)


def test_a_damaged_binary_file_raises_only_our_errors(tmp_path):
    content, path = (KEPT / "model.pb").read_bytes(), tmp_path / "damaged.pb"
    draw, refused = random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(content)
        damaged[draw.randrange(len(content))] = draw.randrange(256)
        path.write_bytes(damaged)
        try:
            topology.summary(loaded := topology.load(path))
            topology.compile(loaded)
            parameters.create(loaded)
        except OarlockError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(("folder", "least"), [("protostr", 37), ("parsed", 15)])
def test_every_real_paddle_config_loads_and_saves_without_loss(shared, tmp_path, folder, least):
    paths = sorted(shared(f"corpus/paddle/{folder}").glob("*.protostr"))
    assert len(paths) >= least
    for path in paths:
        config, text = topology.load(path), path.read_text()
        if not text.startswith("model_config"):
            text = f"model_config {{ {text} }}"
        assert config == text_format.Parse(text, TrainerConfig()).model_config, path.name
        for saved in (tmp_path / "model.pbtxt", tmp_path / "model.pb"):
            topology.save(config, saved)
            assert topology.load(saved) == config, path.name
        assert config.layers[-1].name in topology.summary(config)


@pytest.mark.parametrize("name", ["02_lenet", "03_resnet32", "03_vgg"])
def test_paddles_image_models_give_the_sizes_that_paddle_recorded(shared, name):
    config = topology.load(shared(f"corpus/paddle/parsed/book_{name}.protostr"))
    sizes = {conf.name: conf.size for conf in config.layers}
    pixel, label = config.input_layer_names
    model = topology.compile(config, {label: data_type.integer_value(sizes.pop(label))})
    params = {
        each.name: jax.ShapeDtypeStruct((each.size,), np.float32) for each in config.parameters
    }
    batch = {pixel: np.zeros((1, sizes[pixel]), np.float32), label: np.int32([0])}
    found = jax.eval_shape(lambda p: model.forward(p, batch, outputs=list(sizes)), params)
    assert {name: value.size for name, value in found.items()} == sizes
