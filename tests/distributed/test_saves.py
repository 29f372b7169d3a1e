"""Saves by the clock and by results, with a frozen base, in several processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import sys
from types import SimpleNamespace

from oarlock import distributed, parameters
from oarlock.trainer import Checkpoints, EndIteration, SGDTrainer, optimizer
from oarlock.trainer.checkpoints import checkpointer
from tests.trainer.checkpoints.runs import stop_at
from tests.trainer.checkpoints.test_size import MODEL, SAMPLES
from tests.trainer.models import assert_identical

distributed.initialize()
now = [0]
checkpointer.time = SimpleNamespace(monotonic=lambda: now[0])


def tick(event):
    now[0] += (25 if distributed.is_root() else 70) * isinstance(event, EndIteration)


def fit(saves, *more):
    pool, rule = parameters.create(MODEL), optimizer.Momentum(0.001)
    trainer = SGDTrainer(rule, freeze="_[ab].*", devices="all", shard_weights=True)
    trainer.train(SAMPLES * 4, MODEL, pool, 3, SAMPLES, [tick, *more], 4, checkpoint=saves)
    return dict(pool)


saves = Checkpoints(sys.argv[1], None, None, minutes=1, keep_best=1)
fit(saves, stop_at(EndIteration, 5))
weights = fit(saves)
assert_identical(weights, fit(None))
if distributed.is_root():
    assert_identical(parameters.load(saves.folder), weights)
    assert len(saves.best()) == 1
"""


@pytest.mark.slow
def test_the_roots_clock_decides_and_sharded_frozen_weights_are_stored_once(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
    }
    command = [sys.executable, "-m", "oarlock", "launch", "-n", "2", script, tmp_path / "run"]
    subprocess.run(command, env=environment, check=True, timeout=300)
    *checkpoints, base = sorted(os.listdir(tmp_path / "run"))
    assert [int(name.split("-")[-1]) for name in checkpoints] == [3, 4, 5, 8, 11, 12]
    assert base == "frozen-000001.safetensors"
