import platform
import shutil
from types import SimpleNamespace

import psutil
import pytest

from nawah_lib.runs import machine
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.machine import GIB


def v1(limit, used):
    stat = f"cache 1\ntotal_inactive_file {GIB // 2}\ntotal_active_file {GIB // 2}\n"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


def v2(limit, used):
    stat = f"anon 1\ninactive_file {GIB // 2}\nactive_file {GIB // 2}\n"
    return {"memory.max": limit, "memory.current": used, "memory.stat": stat}


@pytest.mark.parametrize(
    ("own", "groups", "expected"),
    [
        ("0::/", {"": v2(8 * GIB, 3 * GIB)}, 6),
        ("0::/job/step", {"job": v2(4 * GIB, 3 * GIB), "job/step": v2("max", GIB)}, 2),
        ("0::/job", {"job": v2("max", GIB)}, 100),
        ("5:cpu:/other\n4:memory:/job\n0::/", {"memory/job": v1(8 * GIB, 2 * GIB)}, 7),
        ("4:memory:/docker/unseen", {"memory": v1(4 * GIB, 2 * GIB)}, 3),
        ("4:memory:/", {"memory": v1(2**63 - 4096, 2 * GIB)}, 100),
        ("", {}, 100),
    ],
)
def test_memory_is_what_the_tightest_cgroup_leaves(tmp_path, monkeypatch, own, groups, expected):
    (tmp_path / "own").write_text(own)
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (tmp_path / group / name).write_text(f"{value}".strip() + "\n")
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))
    assert machine.available_memory_gib() == expected


@pytest.mark.parametrize(
    ("needed", "shown"), [(3072, "3.00 KiB"), (5 << 20, "5.00 MiB"), (3 * GIB // 2, "1.50 GiB")]
)
def test_a_full_disk_is_described_in_fitting_units(tmp_path, monkeypatch, needed, shown):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=12))
    with pytest.raises(InputError, match=f"needs about {shown}, but only 12 B is free"):
        machine.require_disk(tmp_path / "new", needed, "the grid")


@pytest.mark.parametrize(
    ("system", "processor", "release", "supported"),
    [
        ("Linux", "aarch64", "", True),
        ("Darwin", "arm64", "14.0", True),
        ("Darwin", "arm64", "13.6.1", False),
        ("Darwin", "x86_64", "15.1", False),
        ("Windows", "AMD64", "", False),
    ],
)
def test_other_systems_are_refused_at_the_start(
    monkeypatch, capsys, tmp_path, system, processor, release, supported
):
    from nawah_lib.cli import main

    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: processor)
    monkeypatch.setattr(platform, "mac_ver", lambda: (release, (), processor))
    assert main(["status", str(tmp_path)]) == (0 if supported else 1)
    assert ("Nawah runs on Linux, and on macOS 14" in capsys.readouterr().err) != supported
