"""Layers that only predict use the weights that their counterparts train."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from oarlock import ConfigError, infer, parameters
from oarlock.topology import attr, layer, parse_network
from tests.topology import tagger_run
from tests.topology.catalogue.case import dense, integer

KEPT = Path(__file__).parent / "kept"
# It starts with 0, and then alternates.
ALTERNATING = np.float32([[9, 0], [0, 0], [0, 9], [9, 0]])


@pytest.fixture
def x():
    return dense("x", 2, 1)


@pytest.fixture
def tag():
    return integer("tag", 2, 1)


def transitions(model):
    return [each.inputs[0].input_parameter_name for each in model.layers if "crf" in each.type]


def test_a_decoder_parsed_alone_decodes_with_the_trained_pool(x, tag):
    path = layer.crf_decoding(x)
    pool = parameters.create(parse_network(layer.crf(x, tag, name="crf")))
    pool["_crf.w0"] = ALTERNATING
    (found,) = infer(parse_network(path), pool, [{"x": [[0, 1]] * 4}])
    assert found.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("name", [None, "chain"])
def test_all_decoders_of_the_scores_share_the_crfs_one_parameter(x, tag, name):
    first = layer.crf_decoding(x)
    cost = layer.crf(layer.dropout(x, 0.1), tag, param_attr=attr.Param(name, l2_rate=0.5))
    alone = parse_network(first)
    model = parse_network(cost, first, layer.crf_decoding(x, label=tag))
    (parameter,) = model.parameters
    assert (parameter.name, parameter.decay_rate) == (name or "___crf_layer_0__.w0", 0.5)
    assert transitions(alone) + transitions(model) == [parameter.name] * 4


def test_each_head_has_its_own_pair_and_a_crf_of_another_model_does_not_count(x, tag):
    other = dense("other", 2, 1)
    layer.crf(x, tag, name="abandoned")
    costs = layer.crf(x, tag, name="a"), layer.crf(other, tag, name="b")
    model = parse_network(*costs, layer.crf_decoding(other), layer.crf_decoding(x))
    assert transitions(model) == ["_a.w0", "_b.w0", "_b.w0", "_a.w0"]


def test_static_transitions_and_those_of_a_decoder_with_no_crf_are_its_own(x, tag):
    assert transitions(parse_network(layer.crf_decoding(x, name="path"))) == ["_path.w0"]
    fixed = attr.Param(is_static=True, initializer=ALTERNATING)
    path = layer.crf_decoding(x, param_attr=fixed, name="path")
    assert transitions(parse_network(layer.crf(x, tag, name="c"), path)) == ["_path.w0", "_c.w0"]


@pytest.mark.parametrize(
    ("more", "complaint"),
    [
        (lambda x, tag: [layer.crf_decoding(layer.clip(x, -1, 1))], "no crf reads"),
        (lambda x, tag: [layer.crf_decoding(x), layer.crf(x, tag)], "several crf"),
        (lambda x, tag: [layer.crf_decoding(x, param_attr=attr.Param("typo"))], "'typo'"),
        (lambda x, tag: [layer.crf_decoding(x, param_attr=attr.Param(initializer=1))], "initial"),
    ],
)
def test_a_doubt_is_named(x, tag, more, complaint):
    with pytest.raises(ConfigError, match=f"{complaint}.*nothing trains.*'_crf.w0'.*attr.Param"):
        parse_network(layer.crf(x, tag, name="crf"), more(x, tag))


def test_a_generator_beside_the_group_that_trains_its_step_needs_named_weights(x, tag):
    def model(shared):
        def step(source, word):
            return layer.fc(layer.addto([source, word]), 2, param_attr=shared, bias_attr=False)

        source = layer.StaticInput(dense("source", 2))
        cost = layer.classification_cost(layer.recurrent_group(step, [source, x], name="g"), tag)
        inputs = [source, layer.GeneratedInput(2, "words", 2)]
        return parse_network(cost, layer.beam_search(step, inputs, 0, 1, 2, name="said"))

    assert [each.name for each in model(attr.Param("w")).parameters] == ["w", "words"]
    with pytest.raises(ConfigError, match="'said' has the step of group 'g'.*nothing trains"):
        model(None)


@pytest.mark.parametrize("trainer", ["adam", pytest.param("optax", marks=pytest.mark.slow)])
def test_a_run_stored_with_the_decoders_own_transitions_resumes(trainer, tmp_path):
    """The first release wrote these, in mid-pass and mid-window. Never make them again."""
    shutil.copytree(KEPT / f"tagger-{trainer}", tmp_path / "run")
    costs, pool = tagger_run.run(trainer, tmp_path / "run")
    expected = json.loads((KEPT / "tagger-costs.json").read_text())[trainer]
    assert 3 <= len(costs) < 6
    np.testing.assert_allclose(costs[-3:], expected[3:], rtol=1e-5)
    assert "_path.w0" not in pool


def test_stored_weights_decode_with_the_trained_transitions():
    (file,) = KEPT.glob("tagger-adam/*/weights.safetensors")
    pool = parameters.load(file)
    pool["___crf_layer_0__.w0"] = ALTERNATING
    assert "_path.w0" in pool
    (found,) = infer(tagger_run.tagger(), pool, [{"x": np.zeros((4, 2))}], "path")
    assert found.tolist() == [0, 1, 0, 1]
