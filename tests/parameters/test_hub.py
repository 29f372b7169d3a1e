"""A pool takes the files of a model hub, and lists whatever it did not take."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from oarlock import parameters, topology
from oarlock.base.errors import ArgumentError, ConfigError, FileFormatError
from oarlock.parameters import ParameterPool
from oarlock.topology import data_type

BASE = {"embeddings.weight": np.full((3, 2), 1, "f"), "layer.0.weight": np.full((2, 2), 2, "f")}


def under(prefix, arrays=BASE):
    return {prefix + name: array for name, array in arrays.items()}


def blank(arrays):
    return ParameterPool({name: np.zeros_like(array) for name, array in arrays.items()})


def sharded(folder, arrays):
    files = {name: f"model-{at}.safetensors" for at, name in enumerate(arrays)}
    for name, file in files.items():
        save_file({name: arrays[name]}, folder / file)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    return index


def test_a_file_an_index_and_their_folders_give_the_same(tmp_path):
    (one := tmp_path / "one").mkdir()
    save_file(BASE, one / "model.safetensors")
    for path in (sharded(tmp_path, BASE), tmp_path, str(one), one / "model.safetensors"):
        pool = blank(BASE)
        assert pool.update(path).complete
        np.testing.assert_equal(dict(pool), BASE)
        np.testing.assert_equal(dict(parameters.load(path)), BASE)


def test_shards_that_are_not_what_the_index_says_are_refused(tmp_path):
    index, shard = sharded(tmp_path, BASE), tmp_path / "model-1.safetensors"

    def refused(message):
        with pytest.raises(FileFormatError, match=message):
            parameters.load(tmp_path)

    save_file(BASE, shard)
    refused("two arrays named 'embeddings.weight'")
    save_file(under("other."), shard)
    refused("puts 'layer.0.weight' in model-1.safetensors")
    shard.unlink()
    refused("model-1.safetensors, which is not beside it")
    for text in (
        "{",
        "[]",
        '{"weight_map": {"a": 1}}',
        '{"weight_map": {"a": "../a.safetensors"}}',
    ):
        index.write_text(text)
        refused("no index of shards")
    index.rename(tmp_path / "pytorch_model.bin")
    refused("pickle")


@pytest.mark.parametrize(("ours", "theirs"), [("bert.", ""), ("", "bert."), ("a.b.", "")])
def test_a_prefix_on_one_side_does_not_matter(ours, theirs):
    pool = blank(under(ours))
    report = pool.update(under(theirs))
    assert report.renamed == {ours + name: theirs + name for name in BASE}
    np.testing.assert_equal(dict(pool), under(ours))


def test_a_prefix_is_not_guessed(tmp_path):
    save_file(BASE, file := tmp_path / "base.safetensors")
    towers = blank(under("query.") | under("passage."))
    for pool in (towers, blank({"x.embeddings.weight": np.ones((3, 2)), "y": 1.0})):
        assert not pool.update(BASE, strict=False).updated
        with pytest.raises(ConfigError, match="0 fit; . missing.*2 extra"):
            pool.update(file, strict=False)


def test_a_new_head_is_listed_until_it_is_skipped():
    pool = blank(under("bert.") | {"classifier.weight": np.ones((2, 2), "f")})
    given = BASE | {"pooler.weight": np.ones(2)}
    with pytest.raises(ConfigError, match="missing .'classifier.weight'.*extra .'pooler.*skip="):
        pool.update(given)
    with pytest.raises(ConfigError, match="2 fit; 1 extra"):
        pool.update(given, skip="classifier.*")
    with pytest.raises(ArgumentError, match="'clasifier.*matches no name"):
        pool.update(given, skip="clasifier.*")
    assert not any(array.any() for array in pool.values())
    report = pool.update(given, skip=["classifier.*", "pooler.*", "bert.layer.*"])
    assert report.complete and report.updated == ["bert.embeddings.weight"]
    assert [name for name in pool if pool[name].any()] == report.updated


def test_earlier_spellings_match_unless_the_name_is_taken():
    pool = blank({"a.LayerNorm.weight": 0.0, "b.parametrizations.weight.original1": 0.0})
    pool.update({"a.LayerNorm.gamma": 1.0, "b.weight_v": 2.0})
    assert [each.item() for each in pool.values()] == [1, 2]
    both = blank({"a.weight": 0.0, "a.base_layer.weight": 0.0})
    assert both.update({"a.weight": 1.0}, strict=False).missing == ["a.base_layer.weight"]


@pytest.mark.slow
def test_the_files_of_transformers_and_peft(tmp_path):
    peft, torch, transformers = map(pytest.importorskip, ["peft", "torch", "transformers"])
    config = transformers.GPT2Config(
        vocab_size=20, n_embd=8, n_layer=1, n_head=2, n_positions=16, bos_token_id=0, eos_token_id=0
    )

    def made(net):
        inputs = {"ids": data_type.array(4, "int32")}
        model = topology.from_torch(lambda net, b: net(b["ids"]).logits.sum((1, 2)), net, inputs)
        return model, parameters.create(model)

    def assert_holds(net):
        torch.testing.assert_close(
            model.trained(pool).state_dict(), net.state_dict(), rtol=0, atol=0
        )

    def new():
        return transformers.GPT2LMHeadModel(config)

    model, pool = made(new())
    (net := new()).save_pretrained(tmp_path / "sharded", max_shard_size=2000)
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) > 1
    pool.update(tmp_path / "sharded")
    assert_holds(net)
    (net := new().bfloat16()).transformer.save_pretrained(tmp_path / "base")
    pool.update(tmp_path / "base")
    assert_holds(net.float())

    tied = ["transformer.wte.weight", "lm_head.weight"]
    for left_out in (*tied, None):
        net = new()
        arrays = {k: v.numpy() for k, v in net.state_dict().items() if k != left_out}
        pool.update(arrays)
        assert_holds(net)
    with pytest.raises(ConfigError, match="1 extra .'lm_head.weight'"):
        pool.update(arrays | {"lm_head.weight": -arrays["lm_head.weight"]})

    def adapted(net):
        return peft.get_peft_model(
            net, peft.LoraConfig(fan_in_fan_out=True, init_lora_weights=False)
        )

    model, pool = made(adapted(new()))
    net = adapted(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "sharded"))
    net.save_pretrained(tmp_path / "adapters", save_embedding_layers=False)
    pool.update(tmp_path / "sharded", skip="*.lora_*")
    assert len(pool.update(tmp_path / "adapters", strict=False).updated) == 2
    assert_holds(net)
