"""Whole messages from parse_config, against those of Paddle's own parser."""

import re

import pytest
from google.protobuf import text_format

from oarlock.compat.paddle import parse_config
from oarlock.proto import ModelConfig, TrainerConfig
from oarlock.topology.compiler.vertex import bound_slots
from oarlock.topology.kinds.base import KINDS
from tests.compat.paddle import book_configs, layer_configs
from tests.compat.paddle.common import DIGITS_CONFIG


def text_of(message):
    """Paddle printed twelve digits."""
    text = text_format.MessageToString(message)
    return re.sub(r"(?<=: )[-\d.e]+$", lambda n: f"{float(n[0]):.12g}", text, flags=re.MULTILINE)


def expected(path):
    text = path.read_text()
    return text_format.Parse(text, TrainerConfig() if text.startswith("model_") else ModelConfig())


def remove_what_cannot_run(model):
    gone = set()
    for conf in model.layers:
        if conf.type not in KINDS or gone & {each.input_layer_name for each in conf.inputs}:
            gone |= {conf.name, *bound_slots(conf).values()}
    root = model.sub_models[0]
    for listed in (
        model.layers,
        model.parameters,
        model.output_layer_names,
        root.layer_names,
        root.output_layer_names,
    ):
        for each in [each for each in listed if getattr(each, "name", each) in gone]:
            listed.remove(each)


def names_in(module, *others):
    return [n for n, each in vars(module).items() if callable(each) and n not in others]


@pytest.mark.parametrize("name", names_in(layer_configs, "data"))
def test_the_networks_of_paddles_parser_tests(shared, name):
    theirs = expected(shared(f"corpus/paddle/protostr/{name}.protostr"))
    ours = parse_config(getattr(layer_configs, name))
    if isinstance(theirs, ModelConfig):
        ours = ours.model_config
        if name == "test_fc":
            remove_what_cannot_run(theirs)
    assert text_of(ours) == text_of(theirs)


@pytest.mark.parametrize(
    "name", [n for n in vars(book_configs) if n.startswith(("book", "rnn_gen_"))]
)
def test_the_networks_of_the_book(shared, name):
    theirs = expected(shared(f"corpus/paddle/parsed/{name}.protostr"))
    # The v2 API, which wrote the book's files, sets this default.
    theirs.sub_models[0].ClearField("reversed")
    assert text_of(parse_config(getattr(book_configs, name)).model_config) == text_of(theirs)


def test_a_file_gives_paddles_whole_trainer_config(shared, tmp_path):
    (tmp_path / "config.py").write_text(DIGITS_CONFIG)
    theirs = expected(shared("corpus/paddle/parsed/testTrainConfig.protostr"))
    assert text_of(parse_config(tmp_path / "config.py", "")) == text_of(theirs)
