"""Signals that also end a torch DataLoader's workers."""

import signal
import subprocess
import sys

import pytest

from oarlock import parameters

pytestmark = pytest.mark.slow

SCRIPT = """
import multiprocessing, os, subprocess, sys, time, torch
from oarlock import parameters
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import EndIteration, SGDTrainer, optimizer

x = layer.data("x", data_type.dense_vector(1))
out = layer.fc(x, 1, name="f", bias_attr=False, param_attr=attr.Param(initializer=0.0))
model = parse_network(layer.sum_cost(out))

def handler(event):
    if isinstance(event, EndIteration) and event.step == 5:
        (worker,) = multiprocessing.active_children()
        # A worker ends quietly if the signal is its parent's, so a third process sends it.
        command = sys.argv[1].format(worker=worker.pid, main=os.getpid())
        subprocess.Popen(["sh", "-c", command])
        time.sleep(1.5)

data = torch.utils.data.TensorDataset(torch.ones(4000, 1))
loader = torch.utils.data.DataLoader(data, batch_size=2, num_workers=1)
trainer, pool = SGDTrainer(optimizer.Momentum(1.0)), parameters.create(model)
trainer.train(loader, model, pool, event_handler=handler, checkpoint="run")
"""


def run(command, folder):
    pytest.importorskip("torch")
    words = [sys.executable, "-c", SCRIPT, command]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    "command", ["kill {main} {worker}", "kill {worker}; sleep 0.3; kill {main}"]
)
def test_sigterm_to_the_whole_job_saves_the_run(command, tmp_path):
    ended = run(command, tmp_path)
    assert ended.returncode == -signal.SIGTERM, ended.stderr
    assert "Traceback" not in ended.stderr
    assert parameters.load(tmp_path / "run")["_f.w0"].item() == -5


def test_a_worker_that_dies_alone_is_still_an_error(tmp_path):
    ended = run("kill -9 {worker}", tmp_path)
    assert ended.returncode == 1
    assert "DataLoader worker" in ended.stderr
