"""The examples on pretrained weights, on small random models in local folders."""

import os
import re
import runpy
import signal
import string
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parents[1]
LETTERS = string.ascii_lowercase

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(1)
    return torch


@pytest.fixture
def transformers(torch, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    pytest.importorskip("datasets")
    pytest.importorskip("peft")
    return pytest.importorskip("transformers")


@pytest.fixture
def run(monkeypatch, capsys):
    def printed_by(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return printed_by


def test_the_classifier_is_pytorchs_and_is_served(torch, transformers, run, tmp_path):
    from benchmarks import plain_pytorch

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS]
    transformers.BertTokenizer({w: at for at, w in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes, **dropout)
    transformers.BertModel(config).save_pretrained(tmp_path)
    random = np.random.default_rng(0)
    for ending, letters in {"neg": LETTERS[:4], "pos": LETTERS[4:8]}.items():
        lines = (" ".join(random.choice([*letters], size)) for size in random.integers(3, 14, 640))
        (tmp_path / f"rt-polarity.{ending}").write_text("\n".join(lines))

    options = [str(tmp_path), "--model", str(tmp_path), "--rate", "0.01"]
    printed = run("examples/fine_tune_classifier.py", *options, "--out", tmp_path / "out")
    found = dict(re.findall(r"(\w+) accuracy: ([\d.]+)%", printed))
    assert float(found["test"]) > 95 and found["served"] == found["test"]

    saved = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "out/model")
    expected = plain_pytorch.main(["classifier", *options])
    ids = torch.tensor(random.integers(5, 13, (8, 9)))
    torch.testing.assert_close(saved(ids).logits, expected(ids).logits, atol=1e-3, rtol=0)


def test_lora_follows_pytorch_through_a_kill(torch, transformers, run, tmp_path):
    import peft

    words = ["<|endoftext|>", "Ġ", *LETTERS]
    transformers.GPT2Tokenizer({w: at for at, w in enumerate(words)}, []).save_pretrained(tmp_path)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64}
    config = transformers.GPT2Config(vocab_size=len(words), bos_token_id=0, eos_token_id=0, **sizes)
    config.initializer_range = 0.3
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    (tmp_path / "text").write_text("the film is good " * 3100)
    script = "examples/fine_tune_lora.py"
    options = [str(tmp_path / "text"), "--model", str(tmp_path), "--steps", "200"]

    def costs(printed):
        return [float(each) for each in re.findall(r"cost ([\d.]+)", printed)]

    whole = run(script, *options, "--out", tmp_path / "whole")
    expected = costs(run("benchmarks/plain_pytorch.py", "lora", *options))
    assert len(expected) == 200 and expected[-1] < expected[0] - 0.5
    np.testing.assert_allclose(costs(whole), expected, atol=1e-4)

    # It must compile as this process does, to give the same bits.
    prelude = (
        "import jax, runpy, sys; jax.config.update('jax_disable_most_optimizations', True); "
        f"runpy.run_path({script!r}, run_name='__main__')"
    )
    command = [sys.executable, "-c", prelude, *options, "--out", tmp_path / "killed"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT, env=environment) as child:
        for line in child.stdout:
            if line.startswith(b"step 25:"):
                child.kill()
    assert child.returncode == -signal.SIGKILL
    resumed = run(script, *options, "--out", tmp_path / "killed")
    assert 0 < len(costs(resumed)) < 200 and whole.endswith(resumed)
    assert len(resumed.rpartition("the film is")[2].strip()) > 0

    files = [tmp_path / each / "adapters/adapter_model.safetensors" for each in ("whole", "killed")]
    assert files[0].read_bytes() == files[1].read_bytes()
    base = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, files[0].parent)
    assert loaded.transformer.h[0].attn.c_attn.lora_B.default.weight.any()


def test_the_frozen_backbone_stays_as_it_is(torch, tmp_path, capsys):
    random, nn = np.random.default_rng(0), torch.nn
    for part, count in {"train": 25, "test": 5}.items():
        for channel, name in enumerate(["red", "green"]):
            (tmp_path / part / name).mkdir(parents=True)
            for at in range(count):
                pixels = random.integers(64, size=(8, 8, 3)) + 190 * np.eye(3)[channel]
                Image.fromarray(pixels.astype("uint8")).save(tmp_path / part / name / f"{at}.png")

    def make_net(classes):
        net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten())
        net.add_module("fc", nn.Linear(8 * 6 * 6, classes))
        return net

    fine_tune = runpy.run_path(str(ROOT / "examples/fine_tune_images.py"))["fine_tune"]
    tuned = fine_tune(make_net, tmp_path, size=8, passes=3)
    printed = capsys.readouterr().out
    assert "test accuracy: 100.00% of 10" in printed
    assert "of 9 weights and statistics, these moved: fc.weight, fc.bias\n" in printed
    assert not tuned[1].running_mean.any() and tuned[1].num_batches_tracked == 0
