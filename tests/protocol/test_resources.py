"""A process's memory and cores, under each way of laying out cgroups."""

import sys
from types import SimpleNamespace

import proclimits
import psutil
import pytest

from layerswarm.common.resources import Memory, usable_cores, usable_memory
from support.cgroups import CORES, GB, MACHINE, V1_UNLIMITED, fake_cgroups

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")

UNCONFINED = Memory(MACHINE.available)


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    with fake_cgroups(tmp_path, monkeypatch) as fake:
        yield fake


def stat(**counts):
    return "\n".join(f"{key} {value}" for key, value in counts.items())


def v1_memory(limit, usage=0, **counts):
    return {
        "memory.limit_in_bytes": limit,
        "memory.usage_in_bytes": usage,
        "memory.stat": stat(**{"total_inactive_file": 0} | counts),
    }


def v1_cpu(quota):
    return {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100_000}


def mount_v1(fake, root, groups):
    """Beside an empty v2 hierarchy, as systemd's hybrid layout has it."""
    memberships = ["4:memory:/docker/abc", "3:cpu,cpuacct:/docker/abc", "2:cpuset:/docker/abc", "0::/"]
    mounts = [(root, name, "cgroup", f"rw,{name}") for name in ("memory", "cpu,cpuacct", "cpuset")]
    fake.mount(memberships, [*mounts, ("/", "unified", "cgroup2", "rw")], groups)


def test_without_cgroups_or_without_limits_the_machine_counts(cgroups):
    assert (usable_memory(), usable_cores(), usable_cores(logical=True)) == (UNCONFINED, CORES, 2 * CORES)
    cgroups.container({})
    assert (usable_memory(), usable_cores()) == (UNCONFINED, CORES)
    mount_v1(cgroups, "/docker/abc", {"memory": v1_memory(V1_UNLIMITED, GB), "cpu,cpuacct": v1_cpu(-1)})
    assert (usable_memory(), usable_cores()) == (UNCONFINED, CORES)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"memory.max": 4 * GB, "memory.current": GB}, Memory(3 * GB, 4 * GB)),
        ({"memory.high": 4 * GB, "memory.current": GB}, Memory(3 * GB, 4 * GB)),
        ({"memory.max": 4 * GB, "memory.high": 2 * GB}, Memory(2 * GB, 2 * GB)),
        ({"memory.high": 2 * GB, "memory.current": 3 * GB}, Memory(0, 2 * GB)),
        ({"memory.max": 62 * GB}, Memory(MACHINE.available, 62 * GB)),
        ({"memory.max": 100 * GB}, UNCONFINED),
        ({"memory.max": 4 * GB, "memory.stat": "?", "memory.current": ""}, Memory(4 * GB, 4 * GB)),
    ],
    ids=["max", "high", "both", "above high", "a busier machine", "above the machine", "usage hidden"],
)
def test_a_containers_memory_is_what_its_limit_leaves(cgroups, files, expected):
    cgroups.container(files)
    assert usable_memory() == expected


def test_page_cache_is_free_unless_it_is_shared_memory_or_not_yet_written(cgroups):
    counts = stat(anon=GB, file=7 * GB, shmem=GB, active_file=4 * GB, inactive_file=2 * GB, file_dirty=GB)
    cgroups.container({"memory.max": 8 * GB, "memory.current": 8 * GB, "memory.stat": counts})
    assert usable_memory() == Memory(5 * GB, 8 * GB)


def test_the_tightest_ancestor_counts_and_so_does_what_its_other_children_use(cgroups):
    own = "/system.slice/models.slice/layerswarm.service"
    groups = {
        "/system.slice": {"memory.max": 10 * GB, "memory.current": 9 * GB},
        "/system.slice/models.slice": {"memory.high": 4 * GB, "memory.current": GB, "cpu.max": "300000 100000"},
        own: {"memory.max": 6 * GB, "cpu.max": "800000 100000"},
        "/user.slice": {"memory.max": GB, "cpu.max": "100000 100000"},
    }
    cgroups.v2(own, groups)
    assert (usable_memory(), usable_cores()) == (Memory(GB, 4 * GB), 3)


@pytest.mark.parametrize(("root", "below"), [("/docker/abc", ""), ("/", "/docker/abc")], ids=["container", "host"])
def test_cgroup_v1_is_read_through_a_mount_of_a_subtree_or_of_all(cgroups, root, below):
    memory = v1_memory(4 * GB, 3 * GB, active_file=1, total_active_file=GB, total_inactive_file=GB)
    mount_v1(cgroups, root, {f"memory{below}": memory, f"cpu,cpuacct{below}": v1_cpu(400_000)})
    assert (usable_memory(), usable_cores()) == (Memory(3 * GB, 4 * GB), 4)
    mount_v1(cgroups, root, {f"cpuset{below}": {"cpuset.cpus": "0-1,7"}})
    assert usable_cores() == 3


def test_cgroup_v1_tells_of_an_ancestor_that_the_container_cannot_see(cgroups):
    mount_v1(cgroups, "/docker/abc", {"memory": v1_memory(V1_UNLIMITED, GB, hierarchical_memory_limit=4 * GB)})
    assert usable_memory() == Memory(3 * GB, 4 * GB)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "125000 50000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "9900000 100000"}, CORES),
        ({"cpuset.cpus.effective": "0-2,8"}, 4),
        ({"cpuset.cpus.effective": "0-7", "cpu.max": "300000 100000"}, 3),
    ],
)
def test_cores_are_whole_and_within_the_quota_and_the_cpuset(cgroups, files, cores):
    cgroups.container(files)
    assert usable_cores() == cores


def test_the_processs_own_affinity_counts_too(cgroups, monkeypatch):
    cgroups.container({"cpu.max": "800000 100000"})
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: [0, 5])
    assert usable_cores() == 2


def test_a_windows_jobs_memory_limit_counts(cgroups, monkeypatch):
    source = proclimits.Source(interface=proclimits.Interface.WINDOWS_JOB_OBJECT, levels=("job",))
    budget = proclimits.MemoryBudget(limit=4 * GB, used=GB, available=3 * GB)
    monkeypatch.setattr(proclimits, "describe", lambda: SimpleNamespace(memory_source=source, memory_budget=budget))
    assert usable_memory() == Memory(3 * GB, 4 * GB)
