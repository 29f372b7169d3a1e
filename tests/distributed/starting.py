"""Starting real processes on loopback, which always end with the test."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HERE = Path(__file__).resolve().parent
LAUNCH = (sys.executable, "-m", "oarlock", "launch")
TIMEOUT = 600


@contextmanager
def started(*command, cwd, devices=1, **variables):
    """The processes of a launcher that is killed end by themselves."""
    outside = ("OMPI_", "SLURM_", "PMI", "MPI_", "OARLOCK_", "XLA_FLAGS")
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith(outside)},
        "PYTHONPATH": str(ROOT),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": os.environ.get("JAX_DISABLE_MOST_OPTIMIZATIONS", "1"),
        **variables,
    }
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def finished(process):
    output, errors = process.communicate(timeout=TIMEOUT)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def run(*command, **settings):
    with started(*command, **settings) as process:
        return finished(process)


def records(folder, processes):
    """What each process has written of itself."""
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(processes)]


def listening_addresses():
    """Those of this process's own TCP sockets, on Linux."""
    own = {
        os.path.realpath(each).rpartition("[")[2][:-1] for each in Path("/proc/self/fd").iterdir()
    }
    found = []
    for table in Path("/proc/self/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == "0A" and row[9] in own:
                words = textwrap.wrap(row[1].partition(":")[0], 8)
                address = ip_address(b"".join(int(w, 16).to_bytes(4, sys.byteorder) for w in words))
                found.append(getattr(address, "ipv4_mapped", None) or address)
    return found
