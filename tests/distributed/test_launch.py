"""The launcher, on scripts that never import JAX and so start quickly."""

import json
import os
import signal
import socket
import time

import pytest

from oarlock import cli
from oarlock.distributed import launcher
from tests.distributed.starting import LAUNCH, ROOT, finished, run, started


@pytest.fixture
def launch(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(launcher, "_ESCALATION", ((0.5, signal.SIGTERM), (1.0, signal.SIGKILL)))

    def call(*arguments, script=""):
        header = "import os, signal, sys, time\nfrom oarlock.distributed import *\n"
        (tmp_path / "job.py").write_text(header + script)
        return cli.main(["launch", *map(str, arguments)]), *capfd.readouterr()

    return call


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]])
def test_each_process_runs_the_script_as_python_would(launch, tmp_path, target):
    (tmp_path / "beside.py").write_text("import json")
    script = """
import beside
initialize()
facts = [rank(), world_size(), is_root(), __name__, sys.argv[1:], __file__, hash("word")]
os.write(1, beside.json.dumps(facts).encode() + b"\\n")
"""
    status, output, errors = launch("-n", 2, *target, "-n", "--", "a b", script=script)
    found = sorted(map(json.loads, output.splitlines()))
    common = ["__main__", ["-n", "--", "a b"], str(tmp_path / "job.py"), found[0][-1]]
    assert (status, errors, found) == (0, "", [[0, 2, True, *common], [1, 2, False, *common]])


def test_ranks_count_on_across_machines(launch):
    nodes = "--nodes", 3, "--node-rank", 2, "--coordinator", "127.0.0.1:1"
    _, output, _ = launch(
        "-n", 2, *nodes, "job.py", script="os.write(1, b'%d/%d ' % (rank(), world_size()))"
    )
    assert sorted(output.split()) == ["4/6", "5/6"]


@pytest.mark.parametrize(
    ("action", "status", "line"),
    [
        ("1 / 0", 1, "failed with ZeroDivisionError: division by zero"),
        ("sys.exit(7)", 7, "exited with status 7"),
        ("sys.exit('no data')", 1, "failed with SystemExit: no data"),
        ("os._exit(3)", 3, "exited with status 3"),
        ("os.kill(os.getpid(), 9)", 137, "was ended by SIGKILL"),
    ],
)
def test_a_failure_ends_even_a_process_that_ignores_sigterm(launch, action, status, line):
    script = f"signal.signal(15, signal.SIG_IGN)\ntime.sleep(100) if is_root() else {action}"
    found, _, errors = launch("-n", 2, "job.py", script=script)
    assert (found, errors.splitlines()[-1]) == (status, f"oarlock: process 1 {line}")
    assert ('job.py", line 4' in errors) == (action == "1 / 0") and "runpy" not in errors


def test_the_workers_of_a_dead_process_end_too(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, time\nif os.fork():\n os.kill(os.getpid(), 9)\ntime.sleep(100)\nprint('late')"
    )
    done = run(*LAUNCH, "job.py", cwd=tmp_path, PYTHONUNBUFFERED="1")
    assert (done.returncode, done.stdout) == (137, "")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_the_processes_end_with_the_launcher(tmp_path, number):
    (tmp_path / "job.py").write_text(
        "import os, time\nopen(f'{os.getpid()}.pid', 'w').close()\ntime.sleep(100)\nprint('late')"
    )
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with started(*LAUNCH, "-n", 2, "job.py", cwd=tmp_path) as process:
            wait_for(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
            os.kill(process.pid, number)
            done = finished(process)
    finally:
        signal.signal(signal.SIGINT, before)
    assert done.stdout == ""
    assert done.returncode == (-number if number == signal.SIGKILL else 128 + number)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("-n 2", "Name the script"),
        ("-n 2 absent.py", "Cannot run absent.py"),
        ("-n 0 job.py", "-n must be a whole number of at least 1"),
        ("--nodes 2 job.py", "needs the same --coordinator"),
        ("--nodes 2 --coordinator 127.0.0.1:1 job.py", "--node-rank of its own from 0 to 1"),
        ("--nodes 2 --node-rank 2 --coordinator 127.0.0.1:1 job.py", "from 0 to 1, got 2"),
        ("--coordinator 127.0.0.1 job.py", "address and a free port"),
        ("--coordinator 127.0.0.1:70000 job.py", "address and a free port"),
    ],
)
def test_bad_arguments_are_one_line(launch, arguments, complaint):
    status, _, errors = launch(*arguments.split())
    assert status == 1 and complaint in errors and errors.count("\n") == 1


def test_a_port_in_use_is_refused(launch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = launch("--coordinator", f"127.0.0.1:{taken.getsockname()[1]}", "job.py")
    assert status == 1 and "cannot listen" in errors and "in use" in errors
