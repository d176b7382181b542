"""The cores and the memory that a container leaves to a process."""

import pytest

from zyxc import machine, settings

SWAP = {"facts": "SwapTotal:     2 kB"}


def confine(membership, files, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "membership")


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ("0::/elsewhere", {"cpu.max": "1600000 100000"}, 8),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "5", "cpu/a/cpu.cfs_period_us": "10"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}, 8),
    ],
)
def test_threads_default_to_the_usable_cores(membership, files, threads, tmp_path, monkeypatch):
    confine(membership, files, tmp_path, monkeypatch)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setenv("ZYXC_CACHE", str(tmp_path))
    assert settings.current().threads == threads


@pytest.mark.parametrize(
    ("membership", "files", "nbytes"),
    [
        ("0::/a/b", {"a/memory.max": "4096", "a/b/memory.max": "max"}, 4096),
        ("5:memory:/a", {"memory/a/memory.limit_in_bytes": "8192"}, 8192),
        ("0::/", {"memory.max": "4096", **SWAP}, 6144),
        ("0::/", {"memory.max": "4096", "memory.swap.max": "0", **SWAP}, 4096),
        ("0::/a/b", {"a/b/memory.max": "4096", "a/memory.swap.max": "512", **SWAP}, 4608),
        ("0::/", {"memory.max": "4096", "memory.swap.max": "max", **SWAP}, 6144),
        ("5:memory:/", {"memory/memory.memsw.limit_in_bytes": "5000", **SWAP}, 5000),
    ],
)
def test_a_container_has_less_memory(membership, files, nbytes, tmp_path, monkeypatch):
    confine(membership, files, tmp_path, monkeypatch)
    monkeypatch.setattr(machine, "_MEMORY_FACTS", tmp_path / "facts")
    assert machine.usable_memory.__wrapped__() == nbytes
