"""Reading job launchers' variables. Nothing here connects to anything."""

import pytest

from oarlock import ArgumentError, distributed
from oarlock.distributed.membership import Membership, from_environment, own_gpus, parse_address


def open_mpi(local_size, **more):
    numbers = {"RANK": 3, "SIZE": 4, "LOCAL_RANK": 1, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in numbers.items()} | more


def slurm(nodes, **more):
    numbers = {"SLURM_PROCID": "3", "SLURM_NTASKS": "4", "SLURM_LOCALID": "1"}
    return {"SLURM_STEP_NODELIST": nodes, **numbers, **more}


MPICH = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "4"}


@pytest.mark.parametrize(
    ("variables", "host", "local_size"),
    [
        (open_mpi(4, OMPI_MCA_orte_hnp_uri="1.0;tcp://192.0.2.1:4"), "127.0.0.1", 4),
        (open_mpi(2, OMPI_MCA_orte_hnp_uri="1.0;tcp://127.0.0.1,192.0.2.1:4"), "192.0.2.1", 2),
        (open_mpi(2, OARLOCK_COORDINATOR="first:9"), "first", 2),
        (slurm("a,b", SLURM_PROCID="0") | open_mpi(4), "127.0.0.1", 4),
        (MPICH, "127.0.0.1", 4),
        (slurm("gpu7"), "127.0.0.1", 4),
        (slurm("gpu[03-04]", SLURM_STEP_NUM_NODES="2"), "gpu03", 2),
        (slurm("r[1,3]n[08-09],other", SLURM_STEP_NUM_NODES="4"), "r1n08", 1),
        (slurm("a,b[1-2]"), "a", 1),
    ],
)
def test_a_job_on_one_machine_stays_on_loopback(variables, host, local_size):
    member = from_environment(variables, None)
    assert member._replace(port=0) == (host, 0, 3, 4, 1, local_size)


def test_jobs_and_their_steps_get_ports_of_their_own():
    jobs = [slurm("a", SLURM_JOB_ID=job, SLURM_STEP_ID=step) for job in "12" for step in "01"]
    assert len({from_environment(each, None).port for each in jobs}) == 4
    assert from_environment(jobs[0], "[::1]:9")[:2] == ("::1", 9)


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"},
        open_mpi(2, OARLOCK_JOINED_PID="0"),
    ],
)
def test_a_batch_script_or_a_spawned_worker_joins_nothing(monkeypatch, variables):
    monkeypatch.setattr("os.environ", variables)
    distributed.initialize()
    assert (distributed.rank(), distributed.world_size(), distributed.is_root()) == (0, 1, True)


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        (open_mpi(2), "does not say which one runs process 0"),
        (open_mpi("many"), "OMPI_COMM_WORLD_LOCAL_SIZE to a whole number"),
        ({"SLURM_STEP_NODELIST": "a"}, "SLURM_PROCID"),
        (open_mpi(4, OARLOCK_COORDINATOR="first"), "OARLOCK_COORDINATOR must be"),
    ],
)
def test_a_job_that_cannot_be_read_is_refused(variables, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        from_environment(variables, None)


@pytest.mark.parametrize("address", ["", ":1", "a:0", "a:b", "::1:9", "http://a:9", 9])
def test_a_bad_address_is_refused(address):
    with pytest.raises(ArgumentError, match="free port"):
        parse_address(address, "coordinator")


@pytest.mark.parametrize(
    ("local_size", "visible", "own"),
    [(1, "0,1", None), (2, None, [1]), (2, "4,5,6,7", [2, 3]), (2, "5", None)],
)
def test_processes_share_out_a_machines_gpus(local_size, visible, own):
    assert own_gpus(Membership("", 0, 1, 2, 1, local_size), visible) == own
