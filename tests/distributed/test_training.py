"""Training on virtual devices and in real processes. Each launch plays many scenes."""

import shutil
import signal
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from oarlock import cli, parameters
from oarlock.distributed.addresses import free_port
from oarlock.parameters.checkpoints import list_checkpoints
from tests.cli import test_paddle_train as paddle
from tests.distributed import mortal, quiet
from tests.distributed.starting import HERE, LAUNCH, finished, records, run, started
from tests.trainer import models

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")
slow = pytest.mark.slow


def assert_all_agree(done, folder, processes):
    assert done.returncode == 0, done.stderr
    first, *others = records(folder, processes)
    assert first and all(each == first for each in others)
    return first


def assert_trained_as_numpy_would(weights):
    start = models.regression()[1]
    models.assert_close(weights, models.numpy_training(mortal.equation, start, mortal.SAMPLES)[0])


def test_four_devices(tmp_path):
    done = run(sys.executable, HERE / "on_four_devices.py", "--but", cwd=tmp_path, devices=4)
    assert_all_agree(done, tmp_path, 1)


# Every process compiles for itself, so three play only the scenes where a third one matters.
FOR_THREE = (
    *quiet.SCENARIOS,
    "only_loopback_listens",
    "the_roots_batches_count_where_readers_differ",
    "each_sample_counts_once_with_uneven_and_empty_shards",
    "shards_give_the_batches_of_one_process",
    "a_stop_in_one_process_stops_all",
    "a_signal_to_one_process_stops_all",
    "an_error_in_one_process_raises_in_all",
)


@slow
def test_two_processes_of_two_devices_equal_one_device(tmp_path):
    script = HERE / "in_processes.py"
    done = run(*LAUNCH, "-n", 2, script, "--but", *FOR_THREE, cwd=tmp_path, devices=2)
    assert_all_agree(done, tmp_path, 2)


@slow
def test_three_processes_stay_in_step(tmp_path):
    done = run(*LAUNCH, "-n", 3, HERE / "in_processes.py", *FOR_THREE, cwd=tmp_path)
    assert_all_agree(done, tmp_path, 3)
    assert done.stdout == ""


@slow
def test_a_run_outlives_a_kill_an_error_and_a_signal(tmp_path):
    def steps():
        saved = int(list_checkpoints(tmp_path / "run")[-1].name.rpartition("-")[2])
        return [(each["steps"][0], each["steps"][-1]) for each in records(tmp_path, 2)], saved

    done = run(*LAUNCH, "-n", 2, mortal.__file__, "SIGKILL", 3, cwd=tmp_path)
    assert done.returncode == 128 + signal.SIGKILL
    assert done.stderr.endswith("oarlock: process 1 was ended by SIGKILL\n")
    assert steps()[1] == 2

    nodes = "--nodes", 2, "--coordinator", f"localhost:{free_port()}", "--node-rank"
    with ExitStack() as stack:
        commands = [(*LAUNCH, *nodes, node, mortal.__file__, "raise", 7) for node in range(2)]
        launchers = [stack.enter_context(started(*each, cwd=tmp_path)) for each in commands]
        first, second = map(finished, launchers)
    assert first.returncode == second.returncode == 1
    assert first.stderr.endswith("stopped: Process 1 failed with KeyError: 'no such key'\n")
    assert (
        second.stderr.startswith("Traceback") and 'raise KeyError("no such key")' in second.stderr
    )
    assert second.stderr.endswith("oarlock: process 1 failed with KeyError: 'no such key'\n")
    assert steps() == ([(2, 7)] * 2, 7)

    done = run(*LAUNCH, "-n", 2, mortal.__file__, "SIGTERM", 9, cwd=tmp_path)
    assert done.returncode == 128 + signal.SIGTERM, done.stderr
    assert steps() == ([(7, 9)] * 2, 9)

    _, pool = topology_and_pool = models.regression()
    trainer = mortal.SGDTrainer(mortal.equation)
    trainer.train(mortal.SAMPLES, *topology_and_pool, batch_size=4, checkpoint=tmp_path / "run")
    assert_trained_as_numpy_would(pool)


@slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")
def test_under_mpirun(tmp_path):
    # mpirun listens on every interface whatever it is told, so it gets a network of loopback alone.
    apart = "unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
    if not shutil.which("unshare") or run(*apart, "true", cwd=tmp_path).returncode:
        pytest.skip("needs a network namespace, with `unshare` and `ip`")
    on_loopback = {
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "OMPI_MCA_btl_tcp_if_include": "lo",
        "OMPI_MCA_plm": "isolated",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    mpirun = "mpirun", "--host", "localhost:2", "--bind-to", "none", "--timeout", 500, "-n", 2
    done = run(*apart, *mpirun, sys.executable, mortal.__file__, cwd=tmp_path, **on_loopback)
    assert_trained_as_numpy_would(assert_all_agree(done, tmp_path, 2)["weights"])
    assert_trained_as_numpy_would(parameters.load(tmp_path / "run"))
    assert done.stderr.count("pass 1/1: 0 batches") == 1


SOLVER = """
net_param {
  layer {
    name: "data" type: "DummyData" top: "x" top: "y"
    dummy_data_param { shape { dim: [8, 4] } shape { dim: [8, 2] } data_filler { type: "uniform" } }
  }
  layer {
    name: "fc" type: "InnerProduct" bottom: "x" top: "fc"
    inner_product_param { num_output: 2 weight_filler { type: "xavier" } }
  }
  layer { name: "loss" type: "EuclideanLoss" bottom: "fc" bottom: "y" top: "loss" }
}
base_lr: 0.1 momentum: 0.9 lr_policy: "fixed" max_iter: 6 display: 2 test_iter: 2 test_interval: 3
snapshot_prefix: "snap" random_seed: 1
"""

COMMANDS = """
import os
import oarlock.distributed.processes  # The processes join while it imports JAX.
from oarlock import cli, distributed
os.mkdir(folder := f"process-{distributed.rank()}")
os.chdir(folder)
assert cli.main(["train", "../solver.prototxt"]) == 0
assert cli.main(["train", "../config.py", "--passes", "2", "--checkpoint", "run"]) == 0
"""


@slow
def test_a_caffe_solver_and_a_paddle_config_give_what_they_do_alone(tmp_path, monkeypatch, capfd):
    files = {"solver.prototxt": SOLVER, "config.py": paddle.CONFIG, "points.py": paddle.PROVIDER}
    files |= {"train.list": "rows", "test.list": "rows", "commands.py": COMMANDS}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    np.savetxt(tmp_path / "rows", paddle.ROWS)
    done = run(*LAUNCH, "-n", 2, "commands.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "trains a copy" not in done.stderr and not any((tmp_path / "process-1").iterdir())
    monkeypatch.chdir(tmp_path)
    assert cli.main(["train", "solver.prototxt"]) == 0
    assert cli.main(["train", "config.py", "--passes", "2"]) == 0
    for name in ("snap_iter_6.caffemodel", "output/model/pass-00001"):
        models.assert_close(parameters.load(f"process-0/{name}"), parameters.load(name))
    alone = "".join(capfd.readouterr())
    for word in ("loss", "cost"):
        assert (done.stdout + done.stderr).count(word) == alone.count(word) > 0


STRANGE_NAME = """
import socket, sys
resolve = socket.getaddrinfo
# As on a machine whose name stands for its network address. Nothing is sent there.
socket.getaddrinfo = lambda host, *a, **k: resolve(
    "192.0.2.1" if host == socket.gethostname() else host, *a, **k
)
from oarlock import distributed
distributed.initialize()
import jax
from tests.distributed.starting import listening_addresses
print(jax.device_count(), distributed.rank(), *set(listening_addresses()))
if distributed.rank():
    raise ValueError("outside of training")
from oarlock.distributed.processes import WORLD
WORLD.all_gather("the first event")
"""


@slow
def test_under_slurm_gloo_keeps_to_loopback_and_an_error_ends_all(tmp_path):
    job = {
        "SLURM_STEP_NODELIST": "node7",
        "SLURM_STEP_NUM_TASKS": "2",
        "OARLOCK_COORDINATOR": f"127.0.0.2:{free_port()}",
    }
    with ExitStack() as stack:
        ranks = [{"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
        command = sys.executable, "-c", STRANGE_NAME
        tasks = [stack.enter_context(started(*command, cwd=tmp_path, **job, **r)) for r in ranks]
        first, second = map(finished, tasks)
    assert (first.stdout, second.stdout) == ("2 0 127.0.0.2\n", "2 1 127.0.0.2\n")
    assert first.returncode == second.returncode == 1
    assert "Process 1 failed with ValueError: outside of training" in first.stderr
