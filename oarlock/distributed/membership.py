"""A process's place in a run, as Open MPI, MPICH or Slurm describe it in the environment.

JAX could detect these itself, but its detection may also query cloud metadata addresses.
"""

import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError

LOOPBACK = "127.0.0.1"
COORDINATOR_VARIABLE = "OARLOCK_COORDINATOR"
# Below the ports that systems hand out to outgoing connections.
_PORTS = range(20000, 32000)


class Membership(NamedTuple):
    """Process `rank` of `size`, which is number `local_rank` of `local_size` on its machine."""

    host: str
    port: int
    rank: int
    size: int
    local_rank: int
    local_size: int


def parse_address(address: object, name: str) -> tuple[str, int]:
    """The host and the port of "HOST:PORT"."""
    found = isinstance(address, str) and re.fullmatch(
        r"(?:\[([\w:.%]+)\]|([\w.-]+)):(\d{1,5})", address, re.ASCII
    )
    if not found or not 0 < int(found[3]) < 2**16:
        raise ArgumentError(
            f"{name} must be the first machine's address and a free port on it, such as "
            f"'10.0.0.1:29500', got {describe(address)}."
        )
    return found[1] or found[2], int(found[3])


def from_environment(variables: Mapping[str, str], coordinator: str | None) -> Membership | None:
    """None for a process that no job launcher started."""

    def whole(*names: str, default: int | None = None) -> int:
        name = next((each for each in names if each in variables), None)
        if name is None and default is not None:
            return default
        if name is None or not variables[name].isdecimal():
            raise ArgumentError(
                f"The job launcher should have set {name or names[0]} to a whole number, but it is "
                f"{describe(variables.get(name or ''))}."
            )
        return int(variables[name])

    host = None
    # mpirun comes first, since inside a Slurm job it inherits the variables of its own daemon.
    if "OMPI_COMM_WORLD_SIZE" in variables:
        rank, size = whole("OMPI_COMM_WORLD_RANK"), whole("OMPI_COMM_WORLD_SIZE")
        local = whole("OMPI_COMM_WORLD_LOCAL_RANK"), whole("OMPI_COMM_WORLD_LOCAL_SIZE")
        job = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
        uri = variables.get("OMPI_MCA_orte_hnp_uri", "")
        hosts = re.search(r"tcp://([\d.,]+):", uri)
        others = [each for each in hosts[1].split(",") if each != LOOPBACK] if hosts else []
        host = next(iter(others), None)
    elif "MPI_LOCALNRANKS" in variables:
        rank, size = whole("PMI_RANK"), whole("PMI_SIZE")
        local = whole("MPI_LOCALRANKID"), whole("MPI_LOCALNRANKS")
        job = ("PMI_KVSNAME", "SLURM_JOB_ID")
    # A batch script has Slurm's other variables too, but only `srun` starts several processes.
    elif nodes := variables.get("SLURM_STEP_NODELIST"):
        rank, size = whole("SLURM_PROCID"), whole("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
        host = _first_node(nodes)
        alone = not re.search(r",|\[\d+-", nodes)
        machines = whole("SLURM_STEP_NUM_NODES", default=1 if alone else size)
        local = whole("SLURM_LOCALID"), -(-size // max(machines, 1))
        job = ("SLURM_JOB_ID", "SLURM_STEP_ID")
    else:
        return None

    if coordinator is not None:
        host, port = parse_address(coordinator, "coordinator")
    elif COORDINATOR_VARIABLE in variables:
        host, port = parse_address(variables[COORDINATOR_VARIABLE], COORDINATOR_VARIABLE)
    else:
        host = LOOPBACK if local[1] == size else host
        identity = " ".join(variables.get(name, "") for name in job)
        port = _PORTS[zlib.crc32(identity.encode()) % len(_PORTS)]
    if host is None:
        raise ArgumentError(
            "This job has several machines, and its launcher does not say which one runs process "
            f"0. Pass initialize(coordinator='HOST:PORT'), or set {COORDINATOR_VARIABLE}."
        )
    return Membership(host, port, rank, size, *local)


def own_gpus(member: Membership, visible: str | None) -> list[int] | None:
    """A process's share of the machine's `visible` GPUs, by position. None stands for all."""
    if member.local_size == 1:
        return None
    if visible is None:
        return [member.local_rank]
    # With fewer GPUs than processes, the scheduler has already given each process its own.
    share = len(visible.split(",")) // member.local_size
    return list(range(member.local_rank * share, (member.local_rank + 1) * share)) or None


def _first_node(nodes: str) -> str:
    """Of a list such as "gpu[03-05,08],login1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
