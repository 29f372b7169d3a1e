import pytest

from oarlock.base import memory

MIB = 2**20


@pytest.fixture
def system(tmp_path, monkeypatch):
    def make(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    return make


def test_the_machine_s_own_limit():
    assert memory.shortfall(32 * MIB) is None
    assert memory.shortfall(2**60).startswith("needs 1,073,741,824.0 GiB of memory, but ")


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": 100 * MIB},
        {
            "proc/self/cgroup": "0::/job/step",
            "sys/fs/cgroup/job/memory.max": 100 * MIB,
            "sys/fs/cgroup/job/step/memory.max": "max",
        },
        {
            "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/unseen",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 100 * MIB,
        },
        {
            "proc/self/cgroup": "0::/",
            "proc/meminfo": "SwapTotal:  1000000 kB",
            "sys/fs/cgroup/memory.max": 70 * MIB,
            "sys/fs/cgroup/memory.swap.max": 30 * MIB,
        },
    ],
    ids=["v2", "v2 parent", "v1 container", "swap"],
)
def test_a_cgroup_s_limit_less_what_is_held(system, files):
    system({**files, "proc/self/status": "RssAnon:\t   10240 kB"})
    assert memory.shortfall(90 * MIB) is None
    assert memory.shortfall(91 * MIB).endswith("(its cgroup) leaves 90 MiB")
