"""What Linux says of a container's limits."""

import pytest
from terrazzo.host.systems.linux import Linux

pytestmark = pytest.mark.needs("linux")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_cgroup_quota(write, tmp_path, files, expected):
    for name, text in files.items():
        write(f"sys/fs/cgroup/{name}", text)
    assert Linux(tmp_path).cpu_quota() == expected


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({"memory.max": "max", "memory.current": "5"}, 8192),
        ({"memory.max": "900", "memory.current": "500", "memory.stat": "file 70\ninactive_file 30"}, 430),
        (
            {
                "memory/memory.limit_in_bytes": "900",
                "memory/memory.usage_in_bytes": "800",
                "memory/memory.stat": "inactive_file 0",
            },
            100,
        ),
    ],
)
def test_the_room_for_copies_is_the_least_of_the_machines_and_the_cgroups(files, free, write, tmp_path):
    write("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   8 kB\n")
    for name, text in files.items():
        write(f"sys/fs/cgroup/{name}", text)
    assert Linux(tmp_path).free_memory() == free
