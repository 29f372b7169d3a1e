"""The examples that open the step: a GAN, a diffusion model, DP-SGD and a physics-informed net."""

import ast
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

from oarlock import infer, parameters
from oarlock.trainer import SGDTrainer

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = ROOT / "examples"

pytestmark = [pytest.mark.slow, pytest.mark.optimized]


def start(example, folder, *arguments):
    folder.mkdir(exist_ok=True)
    return subprocess.Popen(
        [sys.executable, EXAMPLES / example, *arguments],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        text=True,
    )


def output_of(example, folder, *arguments):
    with start(example, folder, *arguments) as process:
        try:
            output, _ = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 0
    return output


def numbers(line):
    return [float(each) for each in re.findall(r"-?\d+\.\d*(?:e[-+]\d+)?", line)]


def saves(folder):
    """The newest checkpoint of each step."""
    paths = sorted(folder.glob("gan-run/checkpoint-*"))
    return {int(path.name.split("-")[-1]): path for path in paths}


def bits(checkpoint):
    """The weights, averages and optimizer states, without the unseeded state of `np.random`."""
    state = load_file(checkpoint / "state.safetensors")
    arrays = {name: state[name] for name in state if name.startswith(("average", "optimizer"))}
    arrays.update(parameters.load(checkpoint))
    assert len(arrays) == 4 * 12
    return {name: array.tobytes() for name, array in arrays.items()}


def test_the_gan_draws_the_circle_and_resumes_bit_for_bit_after_a_kill(tmp_path):
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    output = output_of("gan.py", unbroken)
    radius, spread, *quadrants = numbers(output.splitlines()[-1])
    assert radius == pytest.approx(2, abs=0.05)
    assert 0.05 < spread < 0.2  # The data have 0.1, and a filled disc would have 0.7.
    assert quadrants == pytest.approx([0.25] * 4, abs=0.05)

    with start("gan.py", killed) as process:
        try:
            deadline = time.monotonic() + 300
            while max(saves(killed), default=0) < 250:
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.002)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert 250 <= max(saves(killed)) < 2000

    assert output_of("gan.py", killed) == output
    resumed, expected = saves(killed)[2000], saves(unbroken)[2000]
    # A run that had started over would have counted more saves.
    assert resumed.name == expected.name
    assert bits(resumed) == bits(expected)


def test_the_gan_needs_under_40_lines_beside_its_networks():
    source = (EXAMPLES / "gan.py").read_text(encoding="utf-8")
    _docstring, *statements = ast.parse(source).body
    rest = [each for each in statements if getattr(each, "name", "") not in ("init", "mlp")]
    assert sum(each.end_lineno - each.lineno + 1 for each in rest) < 40


def test_the_diffusion_model_draws_each_cloud_with_the_noise_of_its_seed(capsys):
    example = runpy.run_path(str(EXAMPLES / "diffusion.py"))
    found = np.array([numbers(line) for line in capsys.readouterr().out.splitlines()])
    np.testing.assert_allclose(found[:, 0:2], example["MEANS"], atol=0.06)
    np.testing.assert_allclose(found[:, 4:6], example["DEVIATIONS"], rtol=0.15)

    first, again, other = (
        infer(example["model"], example["averaged"], [{"label": 0}] * 256, seed=seed)
        for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert len(np.unique(np.vstack([first, other]), axis=0)) == 512


def test_dp_sgd_is_a_loop_that_clips_each_sample_and_adds_noise_of_the_stated_size(capsys):
    example = runpy.run_path(str(EXAMPLES / "dp_sgd.py"))
    plain, noisy = numbers(capsys.readouterr().out)
    assert plain > 95 and noisy > 90

    def cost(w, pixel, label):
        hidden = jnp.tanh(pixel @ w["_hidden.w0"] + w["_hidden.wbias"].ravel())
        return -jax.nn.log_softmax(hidden @ w["_output.w0"] + w["_output.wbias"].ravel())[label]

    def flat(weights):
        return np.concatenate([np.ravel(weights[name]) for name in sorted(weights)])

    model, clip = example["model"], example["CLIP"]
    batch, gradient_of = list(example["test"]())[:128], jax.jit(jax.grad(cost))

    def noise_of_two_steps(pool):
        """What each update holds beyond the sum of the clipped gradients."""
        trainer = SGDTrainer(optax.sgd(1.0), gradient=example["clipped_and_noisy"])
        for _ in range(2):
            before = dict(pool)
            gradients = np.array([flat(gradient_of(before, s["pixel"], s["label"])) for s in batch])
            norms = np.linalg.norm(gradients, axis=1, keepdims=True)
            all_norms.extend(norms.ravel())
            clipped = (gradients * np.minimum(1, clip / norms)).sum(axis=0)
            trainer.train(batch, model, pool, batch_size=128)
            yield (flat(before) - flat(pool)) * 128 - clipped

    all_norms = []
    new, trained = (
        np.array(list(noise_of_two_steps(pool))) / (example["NOISE"] * clip)
        for pool in (parameters.create(model), example["pool"])
    )
    assert min(all_norms) < clip < max(all_norms)
    # The noise depends on the seed and the step alone, so a wrong gradient would show here.
    np.testing.assert_allclose(new, trained, atol=1e-4)
    # Over 2,410 weights, each of these figures has a standard error of 0.02 to 0.03.
    np.testing.assert_allclose(new.mean(axis=1), 0, atol=0.08)
    np.testing.assert_allclose(np.cov(new), np.eye(2), atol=0.1)


def test_the_physics_informed_net_is_closer_than_any_float32_numbers_can_be(tmp_path):
    exact = np.sin(np.pi * np.linspace(0, 1, 1001))
    rounding = np.abs(exact.astype(np.float32) - exact).max()
    double, single = (output_of("physics.py", tmp_path, *flag) for flag in ([], ["--float32"]))
    assert double.startswith("float64") and single.startswith("float32")
    assert numbers(double)[0] < rounding < numbers(single)[0] < 1e-3
