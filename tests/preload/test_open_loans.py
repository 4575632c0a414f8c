"""A descriptor that stays open while its file changes, here or elsewhere."""

import fcntl
import hashlib
import os
import subprocess
import time

import pytest
from preloadkit import LARGE, SMALL, TTL, content
from test_loans import compiled

from rig.mounts import MIB, wait_until

OLD = content(SMALL)


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


def hold(at, *names):
    for name in names:
        at(f"{name} = os.open({name!r}, os.O_RDONLY)")
        assert at(f"behind({name})") == "cache"


def test_a_reader_follows_an_append_and_keeps_its_version_through_a_rewrite(at):
    names = "grown", "rotated", "asked", "rewritten", "longer", "shrunk", "replaced"
    at.cache(dict.fromkeys(names, OLD))
    hold(at, *names)
    assert {at(f"os.read({name}, 10)") for name in names} == {OLD[:10]}
    for name in "grown", "rotated", "asked":
        append(at.real / name, b"line\n")
    (at.real / "rotated").rename(at.real / "rotated.1")
    for name, data in {
        "rewritten": OLD[::-1],
        "longer": OLD[:-1] + b"\0\0",
        "shrunk": b"x",
    }.items():
        with open(at.real / name, "r+b") as file:
            file.truncate(file.write(data))
    (at.real / "new").write_bytes(b"new")
    (at.real / "new").rename(at.real / "replaced")
    time.sleep(TTL)

    assert at("os.fstat(asked).st_size") == SMALL + 5
    for name in names:
        rest = OLD[10:] + b"line\n" * (name in names[:3])
        assert at(f"b''.join(iter(lambda: os.read({name}, 65536), b''))") == rest, name


def test_an_append_that_the_mount_follows_puts_no_zeros_in_a_lent_file(at):
    more = content(6 * MIB, 1)  # too much to be fetched at once for the mount's own handles
    at.cache({"file": OLD})
    hold(at, "file")
    at("other = os.open('file', os.O_RDONLY | os.O_SYNC)")
    assert at("behind(other)") == "mount"
    append(at.real / "file", more)
    wait_until(lambda: at("os.fstat(other).st_size") > SMALL, "the mount to follow")
    whole = "md5(b''.join(iter(lambda: os.read(file, 1 << 20), b'')))"
    assert at(whole) == hashlib.md5(OLD + more).hexdigest()


@pytest.mark.parametrize("is_warm", [True, False], ids=["lent", "on-the-mount"])
def test_a_file_that_the_job_removes_replaces_or_moves_is_read_and_locked_as_before(at, is_warm):
    old = content(MIB) * 12
    changes = {
        "removed": "os.unlink('removed')",
        "replaced": "open('new', 'w').close(); os.replace('new', 'replaced')",
        "folder/moved": "os.rename('folder', 'other')",
    }
    (at.cache if is_warm else at.put)(dict.fromkeys(changes, old))
    for number, (name, change) in enumerate(changes.items()):
        at(f"file{number} = open({name!r}, 'rb'); {change}")
        assert at(f"behind(file{number}.fileno())") == ("cache" if is_warm else "mount")
    time.sleep(TTL)
    for number, name in enumerate(changes):
        assert at(f"md5(file{number}.read())") == hashlib.md5(old).hexdigest(), name
        assert at(f"fcntl.lockf(file{number}, fcntl.LOCK_SH)") is None, name


def test_a_copy_of_a_descriptor_sees_a_write_whatever_its_number_was_used_for(at):
    at.cache({"file": OLD})
    hold(at, "file")
    at("open('file', 'wb', 0).write(b'new'); spare = os.open('/dev/null', 0); os.read(spare, 1)")
    assert at("os.pread(os.dup2(file, spare), 10, 0)") == b"new"


def test_a_reader_that_waits_at_the_end_of_a_lost_file_gets_an_error(at):
    at.cache({"lost": OLD, "own": OLD})
    hold(at, "lost", "own")
    assert at("[len(os.read(fd, 1 << 20)) for fd in (lost, lost, own, own)]") == [SMALL, 0] * 2
    append(at.real / "lost", b"line\n")
    (at.real / "lost").unlink()
    at("os.unlink('own')")
    time.sleep(TTL)
    assert at("os.read(lost, 10)") == at("os.fstat(lost)") == "ESTALE"
    assert at("os.pread(lost, 10, 0)") == OLD[:10]
    assert at("os.read(own, 10), os.fstat(own).st_nlink") == (b"", 0)


def test_tail_and_a_stream_follow_a_cached_log(at):
    code = """#include <stdio.h>
        #include <unistd.h>
        int main(int count, char **names) {
            for (FILE *log = fopen(names[1], "r");; clearerr(log), fflush(stdout), usleep(20000))
                for (int next; (next = getc(log)) != EOF;) putchar(next);
        }"""
    commands = [compiled(at, "follow", code)], ["tail", "-f", "-s", "0.05"]
    at.cache({"log": b"first\n"})
    options = at.job.options() | {"stdout": subprocess.PIPE}
    with at.reading_nothing():
        readers = [subprocess.Popen([*each, at.seen / "log"], **options) for each in commands]
        for reader in readers:
            at.enter_context(reader)
            at.callback(reader.kill)
            assert reader.stdout.readline() == b"first\n"
    for line in b"second\n", b"third\n":
        append(at.real / "log", line)
        assert [reader.stdout.readline() for reader in readers] == [line] * 2


@pytest.mark.parametrize("is_warm", [True, False], ids=["lent", "on-the-mount"])
def test_the_jobs_own_writes_show_at_once(at, is_warm):
    old = content(LARGE)
    changes = {
        "appended": ("open(name, 'ab', 0).write(b'more')", old + b"more"),
        "patched": ("os.pwrite(os.open(name, os.O_WRONLY), b'new', 0)", b"new" + old[3:]),
        "rewritten": ("open(name, 'wb', 0).write(b'short')", b"short"),
        "truncated": ("os.truncate(name, 7)", old[:7]),
    }
    (at.cache if is_warm else at.put)(dict.fromkeys(changes, old))
    writer = at.process()
    for name, (change, new) in changes.items():
        at(f"fd = os.open({name!r}, os.O_RDONLY); os.read(fd, 10)")
        assert at("behind(fd)") == ("cache" if is_warm else "mount")
        writer(f"name = {name!r}; {change}")
        assert at("os.fstat(fd).st_size, os.pread(fd, 1 << 30, 0)") == (len(new), new), name
        assert at(f"open({name!r}, 'rb').read()") == (at.real / name).read_bytes() == new


def test_readers_on_the_mount_see_a_truncation_by_name_and_a_writer_that_once_locked(start):
    at = start("--ttl", "1h")
    at.cache({"cut": OLD, "locked": OLD})
    hold(at, "cut", "locked")
    writer = at.process()
    writer("fd = os.open('cut', os.O_RDWR); os.pwrite(fd, b'abc', 0)")
    assert at("os.pread(cut, 3, 0), behind(cut)") == (b"abc", "mount")
    writer("os.truncate('cut', 2)")
    seen = [at("os.fstat(cut).st_size, os.pread(cut, 3, 0)")]

    writer("own = os.open('locked', os.O_RDONLY)")
    for data in b"one", b"two":
        writer("file = open('locked', 'r+b', 0); fcntl.lockf(file, fcntl.LOCK_EX)")
        writer(f"file.write({data!r}); file.close()")
        seen.append(at("os.pread(locked, 3, 0), open('locked', 'rb').read(3)"))
    assert seen == [(2, b"ab"), (b"one", b"one"), (b"two", b"two")]

    writer("file = open('locked', 'r+b'); fcntl.lockf(file, fcntl.LOCK_EX)")
    writer("again = open('locked', 'r+b')")
    with open(at.seen / "locked", "r+b") as file, pytest.raises((BlockingIOError, PermissionError)):
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_cold_reader_that_locks_after_a_writer_has_come_sees_its_writes(at):
    at.put({"file": content(LARGE)})
    at("fd = os.open('file', os.O_RDONLY); log = open('file', 'ab', 0)")
    at("fcntl.flock(fd, fcntl.LOCK_SH); os.fstat(fd).st_size")
    assert at(f"log.write(b'new'); os.pread(fd, 9, {LARGE})") == b"new"


def test_each_way_to_read_a_stream_sees_the_jobs_write(at):
    code = r"""
        #define _GNU_SOURCE
        #include <stdio.h>
        #include <wchar.h>
        static char text[9], *line;
        static size_t room;
        static wchar_t wide[9];
        #define TRY(read) { \
            char name[] = {'a' + __COUNTER__, 0}; \
            FILE *in = fopen(name, "r"), *out = fopen(name, "w"); \
            fputs("new", out), fclose(out), putchar(read); }
        int main(int count, char **names) {
            TRY(getc(in)) TRY(fgetc(in)) TRY(getc_unlocked(in)) TRY(fgetc_unlocked(in))
            TRY(fscanf(in, "%c", text) ? *text : 0)
            TRY(fread(text, 1, count, in) ? *text : 0)
            TRY(fread_unlocked(text, 1, count, in) ? *text : 0)
            TRY(*fgets(text, count + 1, in)) TRY(*fgets_unlocked(text, count + 1, in))
            TRY(getdelim(&line, &room, 0, in) ? *line : 0)
            TRY(fgetwc(in)) TRY(getwc(in)) TRY(*fgetws(wide, 2, in))
        }"""
    for name, flag in ("plain", "-O0"), ("fortified", "-D_FORTIFY_SOURCE=2"):
        at.cache({f"{name}/{letter}": b"old" for letter in "abcdefghijklm"})
        assert at.sh(f"cd {name}; {compiled(at, name, code, flag)}") == "n" * 13, name


def test_a_job_sees_its_writes_after_a_login_manager_has_removed_the_table(start):
    at = start()
    at.cache({"file": OLD})
    hold(at, "file")
    table = at.job.env["CACHEFS_PRELOAD_1"].split()[1]
    os.unlink(table)
    wait_until(lambda: os.path.exists(table), "the table's name")
    at.sh("printf new > file")
    assert at("os.read(file, 9)") == b"new"
    at.close()
    wait_until(lambda: not os.path.lexists(table), "the name to go with the mount")


def test_a_lent_mapping_shows_each_write_of_a_stream(at):
    at.cache({"file": OLD})
    at("with open('file', 'rb') as file: seen = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)")
    at("fd, records = os.open('file', os.O_WRONLY), [b'%08d' % n for n in range(40)]")
    assert at("[each for each in records if os.pwrite(fd, each, 0) and seen[:8] != each]") == []


def test_a_write_takes_no_reader_to_another_version_or_file(at):
    at.cache({"rewritten": OLD, "reused": OLD})
    hold(at, "rewritten", "reused")
    with open(at.real / "rewritten", "r+b") as file:
        file.write(b"elsewhere")
    at("open('rewritten', 'ab', 0).write(b'here')")
    # The server may give a deleted file's inode number to the next one. This looks the same.
    (at.real / "reused").rename(at.real / "new")
    (at.real / "new").write_bytes(b"")
    at("open('new', 'wb', 0).write(b'another file')")
    assert at("os.read(rewritten, 1 << 20), os.read(reused, 1 << 20)") == (OLD, OLD)


def test_a_mapping_sees_the_jobs_writes_and_all_writers_share_their_pages(at):
    at.cache({"file": OLD})
    at("with open('file', 'rb') as file: seen = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)")
    one, other = at.process(), at.process()
    one("fd = os.open('file', os.O_RDWR); os.pwrite(fd, b'abc', 0); own = mmap.mmap(fd, 0)")
    assert at("seen[:4]") == b"abc" + OLD[3:4]
    at("seen.close()")
    other("fd = os.open('file', os.O_RDWR); own = mmap.mmap(fd, 0); own[4:5] = b'x'")
    one("own[5:6] = b'y'")
    assert at("open('file', 'rb').read(6)[4:]") == other("own[4:6]") == b"xy"
    for writer in one, other:
        writer("own.flush()")
    assert (at.real / "file").read_bytes() == b"abc" + OLD[3:4] + b"xy" + OLD[6:]


def test_a_file_is_not_lent_while_the_job_can_write_to_it(at):
    at.cache({"mapped": OLD, "closed": OLD})
    writer = at.process()
    writer("""import ctypes
fd, libc = os.open('mapped', os.O_RDWR), ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
address = libc.mmap(None, 4096, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, 0)
os.close(fd)
os.close(os.open('closed', os.O_RDWR))""")
    at.until_lent("closed")
    assert at("opened('mapped')") == "source"
    writer.close()
    at.until_lent("mapped")


def test_a_held_file_is_pinned_and_still_counts(start):
    at = start("--cache-size", "8M")
    at.cache({"mapped": content(LARGE), "small": OLD})
    at("small = os.open('small', os.O_RDONLY)")
    at("with open('mapped', 'rb') as file: seen = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)")
    assert at.job.status()["pinned_bytes"] == LARGE + SMALL
    at.put({str(number): content(LARGE, number) for number in range(1, 4)})
    for number in range(1, 4):
        assert at(f"open('{number}', 'rb').read()") == content(LARGE, number)
    wait_until(lambda: at.job.ask("flush", at.seen)["spared_files"] == 2, "only these to stay")
    with at.reading_nothing():
        assert at("seen[:], os.read(small, 1 << 20)") == (content(LARGE), OLD)
        assert at("opened('small')") == "cache"

    for name in "mapped", "small":
        os.unlink(at.real / name)
    at("seen.close(); os.close(small)")
    at.job.ask("flush", at.seen)
    assert at.job.status()["cached_bytes"] == 0
