"""Parsing of the CPU quota, from synthetic files in the Linux kernel's formats."""

import pytest

from fastact._runtime import _read_cgroup_quota
from tests.support import linux_only

pytestmark = linux_only


@pytest.mark.parametrize(
    ("cgroup_entry", "mount_entry", "files", "expected"),
    [
        ("0::/a/b", "/ {} rw - cgroup2 none rw", {"a/b/cpu.max": "max 100000"}, 0),
        ("0::/a/b", "/ {} rw - cgroup2 none rw", {"a/cpu.max": "150 100", "a/b/cpu.max": "9 1"}, 2),
        ("0::/", "/ {} rw shared:4 - cgroup2 none rw", {"cpu.max": "20000 100000"}, 1),
        (
            "3:cpu,cpuacct:/docker/id\n2:cpuset:/",
            "/docker/id {} rw - cgroup cgroup rw,cpu,cpuacct",
            {"cpu.cfs_quota_us": "300000\n", "cpu.cfs_period_us": "100000\n"},
            3,
        ),
        (
            "1:cpu:/",
            "/ {} rw - cgroup cgroup rw,cpu",
            {"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100000\n"},
            0,
        ),
    ],
)
def test_quota_is_read_from_cgroup_v1_and_v2(tmp_path, cgroup_entry, mount_entry, files, expected):
    (tmp_path / "cgroup").write_text(cgroup_entry)
    (tmp_path / "mountinfo").write_text("30 24 0:26 " + mount_entry.format(tmp_path / "fs"))
    for name, text in files.items():
        (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / name).write_text(text)
    assert _read_cgroup_quota(str(tmp_path)) == expected


@pytest.mark.parametrize("character", ["\r", "\f", "\x85", " ", "\\", "\n"])
def test_quota_is_read_from_paths_with_special_characters(tmp_path, character):
    escaped = f"\\{ord(character):03o}" if character in " \\\n" else character
    cgroup_name = f"a{character.strip(chr(10))}b"
    (tmp_path / f"f{character}s" / cgroup_name).mkdir(parents=True)
    (tmp_path / f"f{character}s" / cgroup_name / "cpu.max").write_text("300 100")
    (tmp_path / "cgroup").write_text(f"0::/{cgroup_name}\n")
    (tmp_path / "mountinfo").write_text(
        f"29 24 0:25 / /mnt/x{escaped}y rw - tmpfs  rw\n"
        f"30 24 0:26 / {tmp_path}/f{escaped}s rw - cgroup2 none rw\n"
    )
    assert _read_cgroup_quota(str(tmp_path)) == 3
