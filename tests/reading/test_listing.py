"""A listing brings each entry's attributes, also those that the C lister leaves to Python."""

import os

from rig.mounts import MIB, settle

YEAR = 31_556_952 * 10**9


def listed(folder):
    stats = {entry.name: entry.stat(follow_symlinks=False) for entry in os.scandir(folder)}
    return {name: (s.st_mode, s.st_size, s.st_nlink, s.st_mtime_ns) for name, s in stats.items()}


def test_a_folder_of_many_pages_lists_entries_of_every_kind(source, attach, mount):
    for number in range(3000):
        (source / f"{number}{'n' * (number % 250)}").write_bytes(bytes(number % 7))
    os.mkfifo(source / "fifo")
    (source / "dangling").symlink_to("nowhere")
    attach("-t", "tmpfs", "-o", "mode=751", "tmpfs", source / "other-device")
    (source / "other-device/inside").write_text("inside")
    settle(source)
    mounted = mount()
    assert listed(mounted.path) == listed(source)
    assert listed(mounted / "other-device") == listed(source / "other-device")


def test_times_before_1970_are_exact_and_those_past_2262_stop_there(source, attach, mount):
    attach("-t", "tmpfs", "tmpfs", source / "times")
    for name, when in {"old": -20 * YEAR - 1, "far": 500 * YEAR}.items():
        (source / "times" / name).write_text(name * MIB)
        os.utime(source / "times" / name, ns=(when, when))
    settle(source)
    folder = mount() / "times"
    found = listed(folder)
    assert found["old"][-1] == -20 * YEAR - 1
    assert found["far"][-1] // YEAR == 2262 - 1970
    for name in found:
        assert (folder / name).read_text() == name * MIB
