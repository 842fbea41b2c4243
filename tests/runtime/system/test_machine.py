import os
import subprocess
import sys

import pytest

from flowinfer.gadgets.server.service import Service
from flowinfer.runtime.system import machine
from flowinfer.runtime.system.atomic import atomic_path

VERSION_2 = {"cpu.max": "250000 100000", "memory.max": "4000000", "memory.stat": "anon 1000000\nfile 2500000"}
LAYOUTS = {
    "a container": ("0::/", VERSION_2),
    "a step of a batch job": (
        "0::/job/step",
        {"job/step/cpu.max": "max 100000", "job/step/memory.max": "max"}
        | {f"job/{name}": text for name, text in VERSION_2.items()},
    ),
    "a container under version 1": (
        "4:memory:/docker/abc\n3:cpuset:/\n1:cpu,cpuacct:/docker/abc",
        {
            "cpu,cpuacct/cpu.cfs_quota_us": "250000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "4000000",
            "memory/memory.stat": "rss 5\ntotal_rss 1000000",
        },
    ),
}


@pytest.fixture
def limited(tmp_path, monkeypatch):
    def lay_out(own, files):
        for name, text in (files | {"own": own}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(machine, "CGROUP", tmp_path)
        monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
        machine.core_count.cache_clear()

    yield lay_out
    machine.core_count.cache_clear()


@pytest.mark.parametrize("name", LAYOUTS)
def test_cores_and_memory_follow_the_limits(name, limited, tmp_path):
    limited(*LAYOUTS[name])
    assert (machine.core_count(), machine.total_bytes(), machine.free_bytes()) == (3, 4_000_000, 3_000_000)
    assert Service(tmp_path / "state").memory._budget_bytes == 1_000_000


def test_without_a_quota_all_cores_count(limited):
    limited("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"})
    assert machine.core_count() == 64


def test_the_partial_file_of_a_killed_process_goes_with_the_next_write(tmp_path):
    killed = (
        "import os, pathlib, sys; from flowinfer.runtime.system.atomic import atomic_path\n"
        "with atomic_path(pathlib.Path(sys.argv[1])) as partial: partial.write_text('a name'); os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", killed, tmp_path / "scan.h5"])
    assert len(list(tmp_path.iterdir())) == 1
    with atomic_path(tmp_path / "scan.h5") as partial:
        partial.touch()
    assert [path.name for path in tmp_path.iterdir()] == ["scan.h5"]
