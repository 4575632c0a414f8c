"""Which file a job's descriptor really is, and that the job cannot tell."""

import errno
import fcntl
import hashlib
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from preloadkit import LARGE, SMALL, content

from rig.mounts import settle, wait_until
from rig.slow import SlowSource

# Each way to ask a descriptor for its attributes.
PROBE = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>
static struct stat s;
static struct statx x;
static void show(long error) {
    printf("%ld %lx %lu %o %lu %d %ld %ld.%ld %ld.%ld\n", error, s.st_dev, s.st_ino, s.st_mode,
           (long)s.st_nlink, s.st_uid, s.st_size, s.st_mtim.tv_sec, s.st_mtim.tv_nsec,
           s.st_ctim.tv_sec, s.st_ctim.tv_nsec);
    memset(&s, 0, sizeof s);
}
static void show_x(long error) {
    s = (struct stat){.st_dev = makedev(x.stx_dev_major, x.stx_dev_minor), .st_ino = x.stx_ino,
        .st_mode = x.stx_mode, .st_nlink = x.stx_nlink, .st_uid = x.stx_uid, .st_size = x.stx_size,
        .st_mtim = {x.stx_mtime.tv_sec, x.stx_mtime.tv_nsec},
        .st_ctim = {x.stx_ctime.tv_sec, x.stx_ctime.tv_nsec}};
    memset(&x, 0, sizeof x);
    show(error);
}
int main(int count, char **names) {
    int (*old)(int, int, void *) = dlsym(RTLD_DEFAULT, "__fxstat");
    int (*old64)(int, int, void *) = dlsym(RTLD_DEFAULT, "__fxstat64");
    int flags = count > 2 ? O_RDWR : O_RDONLY; /* unknown when it is compiled: __open_2 */
    int fds[] = {open(names[1], flags), open64(names[1], O_RDONLY),
                 openat(AT_FDCWD, names[1], flags), fileno(fopen(names[1], "r")),
                 fileno(fopen64(names[1], "rbe")), fileno(freopen(names[1], "r", stdin))};
    show(stat(names[1], &s));
    for (int n = 0, fd; n < 6 && (fd = fds[n], 1); n++) {
        char name[40], head[4096];
        struct statfs space, its;
        sprintf(name, "/proc/self/fd/%d", fd);
        if (read(fd, head, sizeof head) != sizeof head) return 1;
        if (fstatfs(fd, &space) || statfs(names[1], &its) || space.f_type != its.f_type) return 2;
        show(fstat(fd, &s));
        show(fstat64(fd, (void *)&s));
        show(fstatat(fd, "", &s, AT_EMPTY_PATH));
        show(old(1, fd, &s));
        show(old64(1, fd, &s));
        show(syscall(SYS_fstat, fd, &s));
        show(stat(name, &s));
        show_x(statx(fd, "", AT_EMPTY_PATH, STATX_ALL, &x));
        show_x(syscall(SYS_statx, fd, "", AT_EMPTY_PATH, STATX_ALL, &x));
    }
}
"""


def compiled(at, name, code, *flags):
    program = at.job.cache.parent / f"{at.seen.name}-{name}"
    command = ["cc", "-O2", "-xc", "-", "-o", program, *flags]
    subprocess.run(command, input=code, text=True, check=True)
    return program


def test_a_cold_file_is_fetched_and_then_lent_at_the_cost_of_one_open(at):
    at.put({"small": content(SMALL), "large": content(LARGE), "a.live": content(SMALL)})
    assert at("opened('small'), opened('large')") == ("source", "mount")
    assert at("len(open('large', 'rb').read())") == LARGE
    at.until_lent("small", "large")
    with at.reading_nothing():
        opens = at.nas.counters().opens
        for name, size in ("small", SMALL), ("large", LARGE):
            assert at(f"open({name!r}, 'rb').read()") == content(size)
        assert at.nas.counters().opens == opens + 2
    assert at("opened('a.live')") == "source"
    at.job.ask("settle", seconds=30)
    assert at("opened('a.live')") == "source"

    (at.real / "small").write_bytes(content(SMALL, 1))
    assert at("open('small', 'rb').read()") == content(SMALL, 1)


def test_the_source_sends_a_small_file_once_whether_it_fits_or_not(start):
    at = start("--cache-size", "6M")
    at.put({f"{part}/{n}": content(SMALL, n) for part in ("fits", "over") for n in range(40)})
    read = "[md5(open(f'{}/{{n}}', 'rb').read()) for n in range(40)]".format
    truth = [hashlib.md5(content(SMALL, n)).hexdigest() for n in range(40)]

    def sent_for(part):
        before = at.nas.counters().read_bytes
        assert at(read(part)) == truth
        at.job.ask("settle", seconds=30)
        return (at.nas.counters().read_bytes - before) / SMALL

    assert (sent_for("fits"), sent_for("fits"), sent_for("over")) == (40, 0, 40)
    status = at.job.status()
    assert 0 < status["roomless_reads"] == sent_for("over") < 40
    assert status["source_bytes"] == 0


def test_telling_a_large_file_from_a_program_starts_no_read_ahead(at):
    """On SMB every file is executable. The client's read-ahead could fetch a chunk twice."""
    data = content(3 << 20)
    at.put({"shard": data})
    (at.real / "shard").chmod(0o755)
    settle(at.real)
    before = at.nas.counters().read_bytes
    assert at("md5(open('shard', 'rb').read())") == hashlib.md5(data).hexdigest()
    assert at.nas.counters().read_bytes - before <= len(data) + os.sysconf("SC_PAGESIZE")


def test_a_small_miss_costs_its_reader_no_call_more(grounds, start):
    nas = SlowSource(grounds.backing, grounds.path.with_name("with-attributes"), attr_timeout=60)
    at = start(nas=nas)
    at.put({name: content(SMALL) for name in ("open", "stream")})
    at("import ctypes; libc = ctypes.CDLL(None); libc.fopen.restype = ctypes.c_void_p")
    at("os.stat('open').st_size, os.stat('stream').st_size")
    # The daemon's own look at the file must not count.
    os.kill(daemon := at.job.status()["pid"], signal.SIGSTOP)
    try:
        at("fd = os.open('open', os.O_RDONLY); stream = libc.fopen(b'stream', b'r')")
        before = at.nas.counters().calls
        shown = at("libc.fgetc(ctypes.c_void_p(stream)), os.fstat(fd)[:7], os.read(fd, 9)")
        assert at.nas.counters().calls == before
    finally:
        os.kill(daemon, signal.SIGCONT)
    assert shown == (content(SMALL)[0], (at.seen / "open").stat()[:7], content(SMALL)[:9])


def test_bytes_that_a_job_read_while_the_file_changed_are_not_stored(at):
    at.put({"file": content(SMALL)})
    at("pass")
    at.nas.hang("read", f"/{at.seen.name}/file")
    faults = at.nas.counters().faults
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(at, "opened('file')")
        try:
            wait_until(lambda: at.nas.counters().faults > faults, "the job's read")
            with open(at.real / "file", "r+b") as file:
                file.write(b"new")
        finally:
            at.nas.heal()
        assert reading.result() == "source"
    at.job.ask("settle", seconds=30)
    assert at.job.ask("flush", at.seen)["freed_files"] == 0


def test_each_kind_of_open_is_lent_and_each_kind_of_stat_shows_the_source(at):
    probe = compiled(at, "probe", PROBE, "-D_FORTIFY_SOURCE=2", "-ldl")
    at.put({"file": content(SMALL), "cold": content(LARGE)})
    at.job.warm(at.seen / "file")
    at.until_lent("file")
    with at.reading_nothing():
        shown = at.job.run(probe, at.seen / "file").splitlines()
    assert len(shown) == 55 and len(set(shown)) == 1
    assert len(set(at.job.run(probe, at.seen / "cold").splitlines())) == 1


def test_a_descriptor_is_known_when_it_is_copied_inherited_or_sent(at):
    at.cache({"file": content(SMALL)})
    real = (at.seen / "file").stat()
    truth = real.st_dev, real.st_ino, real.st_mode, real.st_mtime_ns
    show = "(s := os.fstat(fd)).st_dev, s.st_ino, s.st_mode, s.st_mtime_ns"
    count = "len(os.listdir('/proc/self/fd'))"
    before = at(count)
    at("first = os.open('file', os.O_RDONLY); fd = os.dup(first); os.close(first)")
    assert at(f"behind(fd), {count}, ({show})") == ("cache", before + 1, truth)
    heir = f"import os; fd = 0; print(({show}))"
    run = f"subprocess.check_output([sys.executable, '-Sc', {heir!r}], stdin=fd, text=True)"
    assert at(f"import subprocess; {run}") == f"{truth}\n"

    receiver, address = at.process(), f"\0cachefs-test-{os.getpid()}"
    unix = "import socket; link = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)"
    receiver(f"{unix}; link.bind({address!r})")
    at(f"{unix}; link.connect({address!r}); socket.send_fds(link, [b'x'], [fd]); os.close(fd)")
    assert receiver(f"fd = socket.recv_fds(link, 1, 1)[1][0]; behind(fd), ({show})") == (
        "cache",
        truth,
    )
    assert at.job.ask("flush", at.seen)["spared_files"] == 1


def test_changes_through_a_descriptor_or_its_name_in_proc_reach_the_source(at):
    at.cache({"one": content(SMALL), "two": content(SMALL)})
    at("fd = os.open('one', os.O_RDONLY); name = f'/proc/self/fd/{fd}'")
    assert at("os.readlink(name), os.path.realpath(name)") == (str(at.seen / "one"),) * 2
    at("os.fchmod(fd, 0o640); os.utime(fd, ns=(5, 7)); os.setxattr(fd, 'user.a', b'b')")
    found = (at.real / "one").stat()
    assert (found.st_mode & 0o777, found.st_mtime_ns) == (0o640, 7)
    assert os.getxattr(at.real / "one", "user.a") == b"b"
    shown = "(s := os.fstat(fd)).st_mode & 0o777, s.st_mtime_ns, os.listxattr(fd)"
    assert at(f"behind(fd), {shown}") == ("cache", 0o640, 7, ["user.a"])

    at("fd = os.open('two', os.O_RDONLY); held = mmap.mmap(fd, 0, prot=mmap.PROT_READ)")
    at("with open(f'/dev/fd/{fd}', 'wb') as file: file.write(b'new')")
    assert (at.real / "two").read_bytes() == at("os.read(fd, 10)") == b"new"
    assert at("held[:]") == content(SMALL)


def test_a_descriptor_shows_at_once_what_the_job_changes_by_name(at):
    changes = "os.utime(name, (5, 7))", "os.link(name, name + '.2')", "os.chown(name, -1, -1)"
    at.cache({f"frozen/{number}": b"data" for number in range(len(changes))})
    show = "(s := os.stat({})).st_nlink, s.st_mtime_ns, s.st_ctime_ns".format
    for number, change in enumerate(changes):
        at(f"name = 'frozen/{number}'; fd = os.open(name, os.O_RDONLY); {change}")
        assert at(f"behind(fd), {show('fd')}") == ("cache", *at(show("name"))), change


def test_a_sync_of_a_reader_reaches_the_source(at):
    at.cache({"file": content(SMALL)})
    at.nas.fail(errno.EIO, "fsync", match=f"/{at.seen.name}/file")
    at.callback(at.nas.heal)
    for sync in "fsync", "fdatasync":
        assert at(f"os.{sync}(os.open('file', os.O_RDONLY))") == "EIO"


def test_realpath_allocates_with_a_glibc_whose_dlsym_finds_its_oldest_version(at):
    """All before 2.36 do, and that version refuses a null buffer."""
    code = """#include <errno.h>
        #include <string.h>
        char *realpath(const char *path, char *out) {
            return out ? strcpy(out, "/found") : (errno = EINVAL, out);
        }"""
    old = compiled(at, "old.so", code, "-shared", "-fPIC")
    python = at.process(LD_PRELOAD=f"{at.job.env['LD_PRELOAD']}:{old}")
    python("import ctypes; libc = ctypes.CDLL(None); libc.realpath.restype = ctypes.c_char_p")
    assert python("libc.realpath(b'.', None)") == b"/found"


@pytest.mark.parametrize(
    ("take", "rival"),
    [
        ("fcntl.flock(copy, fcntl.LOCK_EX); os.close(copy)", fcntl.flock),
        ("fcntl.flock(copy, fcntl.LOCK_SH)", fcntl.flock),
        ("fcntl.lockf(copy, fcntl.LOCK_SH); again = open('file', 'rb')", fcntl.lockf),
    ],
)
def test_a_lock_is_taken_on_the_source(at, take, rival):
    at.cache({"file": content(SMALL)})
    at("fd = os.open('file', os.O_RDONLY); copy = os.dup(fd); os.read(fd, 10)")
    assert at("behind(fd)") == "cache"
    assert at(f"{take}; behind(fd), os.read(fd, 10)") == ("source", content(SMALL)[10:20])
    with open(at.seen / "file", "r+b") as file, pytest.raises((BlockingIOError, PermissionError)):
        rival(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_lock_on_a_cold_file_outlasts_a_write_by_the_job(at):
    at.put({"file": content(LARGE)})
    at("fd = os.open('file', os.O_RDONLY)")
    assert at("behind(fd), fcntl.flock(fd, fcntl.LOCK_EX)") == ("mount", None)
    assert at(f"open('file', 'ab', 0).write(b'more'); os.pread(fd, 9, {LARGE})") == b"more"
    assert at("behind(fd)") == "mount"  # the lock of a closed descriptor would last a moment more
    with open(at.seen / "file", "r+b") as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_shell_keeps_the_lock_that_its_child_took(at):
    at.cache({"file": content(SMALL)})
    script = "exec 9< file; flock 9; if flock -n file true; then echo twice; else echo once; fi"
    assert at.sh(script) == "once\n"
    with at.reading_nothing():
        assert at.sh("wc -l < file").strip() == str(content(SMALL).count(b"\n"))


def test_programs_and_other_users_get_the_real_file(at):
    with open("/bin/echo", "rb") as program:
        (at.real / "echo").write_bytes(program.read())
    (at.real / "echo").chmod(0o755)
    at.cache({"file": content(SMALL)})
    run = "import os; os.execve(os.open('echo', os.O_RDONLY), ['echo', 'ran'], {})"
    assert at(f"import subprocess; subprocess.check_output([sys.executable, '-Sc', {run!r}])") == (
        b"ran\n"
    )
    before = at.job.status()["preload_opens"]
    at.job.run("cat", at.seen / "file", user=0, text=False)
    assert at.job.status()["preload_opens"] == before

    (at.real / "file").chmod(0)
    assert at("opened('file')") == "EACCES"


def test_a_program_with_address_sanitizer_runs_and_so_does_a_static_one(at):
    code = """#include <stdio.h>
        int main(int count, char **names) { return putchar(getc(fopen(names[1], "r"))) < 0; }"""
    at.cache({"file": b"x" * SMALL})
    with at.reading_nothing():
        checked = compiled(at, "checked", code, "-fsanitize=address")
        assert at.job.run(checked, at.seen / "file") == "x"
    assert at.job.run(compiled(at, "static", code, "-static"), at.seen / "file") == "x"


def test_opens_in_signal_handlers_and_after_a_fork_among_threads_never_wait(at):
    code = r"""
        #include <fcntl.h>
        #include <pthread.h>
        #include <signal.h>
        #include <stdlib.h>
        #include <sys/stat.h>
        #include <sys/time.h>
        #include <sys/wait.h>
        #include <unistd.h>
        static const char *name;
        static void look(int number) {
            struct stat found;
            char first;
            int fd = open(name, O_RDONLY | O_CLOEXEC);
            if (fstat(fd, &found) || found.st_mode != 0100644) _exit(2);
            if (read(fd, &first, 1) != 1 || first != 'x' || close(fd)) _exit(3);
        }
        static void *churn(void *unused) { for (;;) free(malloc(100000)), look(0); }
        int main(int count, char **names) {
            pthread_t thread;
            name = names[1];
            signal(SIGPROF, look);
            setitimer(ITIMER_PROF, &(struct itimerval){{0, 1000}, {0, 1000}}, 0);
            pthread_attr_t small;
            pthread_attr_init(&small);
            pthread_attr_setstacksize(&small, 32 << 10);
            pthread_create(&thread, &small, churn, 0);
            for (int n = 0, status; n < 100; n++) {
                if (!fork()) look(0), _exit(0);
                if (wait(&status) < 0 || status) return 4;
            }
            _exit(0);
        }"""
    program = compiled(at, "busy", code, "-pthread")
    at.cache({"file": b"x" * SMALL})
    with at.reading_nothing():
        at.job.run(program, at.seen / "file")


def test_a_file_in_an_immutable_tree_costs_the_source_nothing_until_the_job_changes_it(at):
    names = "frozen/kept", "frozen/replaced", "frozen/removed", "frozen/sub/moved", "frozen/written"
    at.cache(dict.fromkeys(names, content(SMALL)))
    at.job.ask("settle", seconds=30)
    at.nas.hang(match=f"/{at.seen.name}/frozen")
    try:
        for path in "frozen/kept", str(at.seen / "frozen/kept"):
            assert at(f"open({path!r}, 'rb').read()") == content(SMALL)
    finally:
        at.nas.heal()

    at.sh("echo new > new; mv new frozen/replaced; rm frozen/removed; echo new > frozen/written")
    read = "open('frozen/{}', 'rb').read()".format
    assert [at(read(name)) for name in ("replaced", "removed", "written")] == [
        *(b"new\n", "ENOENT", b"new\n")
    ]
    at.sh("mv frozen/sub frozen/other")
    assert at(read("sub/moved")) == "ENOENT"

    at.until_lent("frozen/kept")
    (at.real / "frozen/kept").write_bytes(b"changed elsewhere")
    at("held = open('frozen/kept', 'rb')")
    at.job.ask("flush", at.seen)
    assert at(read("kept")) == b"changed elsewhere"


def test_a_few_opens_in_an_immutable_folder_spare_the_job_the_others(at):
    at.put({f"frozen/{name}": b"old" for name in (*range(20), "changed")})
    at.job.warm(at.seen)
    (at.real / "frozen/changed").write_bytes(b"new")
    at.until_lent("frozen/0", "frozen/1")
    at.job.ask("settle", seconds=30)
    opens = at.nas.counters().opens
    assert at("{open(f'frozen/{number}').read() for number in range(20)}") == {"old"}
    assert at.nas.counters().opens == opens
    assert at("open('frozen/changed').read()") == "new"


def test_a_folder_that_the_job_renames_stays_warm_and_its_handles_can_lock(at):
    at.cache({"old/file": content(SMALL)})
    with at.reading_nothing():
        at("held = open('old/file', 'rb'); os.rename('old', 'new')")
        assert at("fcntl.flock(held, fcntl.LOCK_SH); behind(held.fileno())") == "source"
        at.until_lent("new/file")


def test_a_folder_can_be_removed_while_the_daemon_is_still_closing_its_files(at):
    at.put({"folder/large": content(LARGE)})
    assert at("opened('folder/large')") == "mount"
    calls = at.nas.counters().calls
    assert at("os.rmdir('folder')") == "ENOTEMPTY"
    assert at.nas.counters().calls < calls + 40, "it waited for the daemon in vain"
    at("os.unlink('folder/large')")
    at.nas.fail(errno.ENOTEMPTY, "rmdir", times=3)  # as NFS does, for its renamed file
    assert at("os.rmdir('folder')") is None


def test_the_removal_waits_for_a_daemon_that_is_held_up(at):
    at.put({"folder/large": content(LARGE)})
    assert at("opened('folder/large'), os.unlink('folder/large')") == ("mount", None)
    at.nas.fail(errno.ENOTEMPTY, "rmdir")
    os.kill(daemon := at.job.status()["pid"], signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        removal = pool.submit(at, "os.rmdir('folder')")
        try:
            wait([removal], timeout=1.5)  # longer than it waits for a daemon that runs
            at.nas.heal()
        finally:
            os.kill(daemon, signal.SIGCONT)
        assert removal.result() is None


def test_status_tells_what_was_read_past_the_cache(at):
    os.symlink("/etc/passwd", at.real / "outside")
    at.cache({"file": content(SMALL)})
    before = at.job.status()
    at("open('file', 'rb').close(); open('outside').close()")
    at("writer = open('new', 'wb', 0); writer.write(b'123'); open('new').close()")
    after = at.job.status()
    moved = {name: after[name] - before[name] for name in after if "_open" in name}
    assert (moved["preload_opens"], moved["preload_open_bytes"]) == (1, SMALL)
    assert (moved["cached_opens"], moved["direct_opens"], moved["direct_open_bytes"]) == (1, 1, 3)
    assert after["direct_paths"][0] == f"{at.seen.name}/new"
    assert after["outside_paths"][0] == f"{at.seen.name}/outside"

    at("writer.close()")
    settle(at.real)
    wait_until(lambda: at("opened('new')") == "cache", "a file that the job wrote to be cached")


def test_what_a_job_has_cached_is_not_fetched_again_on_its_mount(start):
    at, names = start("--no-fill"), [f"file{number}" for number in range(20)]
    at.put(dict.fromkeys(names, content(SMALL)))
    at.job.run("env", "-u", "LD_PRELOAD", "sh", "-c", f"cd {at.job.point}; ls -l; cat file1? | wc")
    at.until_lent(*names)
    with at.reading_nothing():
        at.job.run("env", "-u", "LD_PRELOAD", "sh", "-c", f"cd {at.job.point}; cat file? | wc")
