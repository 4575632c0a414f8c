"""What a user namespace breaks works under `cachefs run`, which needs none."""

import os
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from jobkit import DATA_BYTES, NO_NAMESPACES, PYTHON

from rig.mounts import wait_until
from rig.plain_user import NOBODY

OTHER_GROUP = 100
ALLREDUCE = r"""
#include <mpi.h>
#include <stdio.h>
static unsigned char own[1 << 20], all[1 << 20];
int main(int count, char **names) {
    MPI_Init(&count, &names);
    if (!fread(own, sizeof own, 1, fopen(names[1], "r"))) return 1;
    MPI_Allreduce(own, all, sizeof own, MPI_UNSIGNED_CHAR, MPI_BXOR, MPI_COMM_WORLD);
    for (unsigned n = 0; n < sizeof all; n++)
        if (all[n]) return 2;
    fputs("reduced\n", stdout); /* in one write, or the ranks mix their lines */
    return MPI_Finalize();
}
"""
# It puts a key in the user's persistent keyring, or looks for it there.
KEYRING = """
import ctypes, os, sys
call = ctypes.CDLL(None).syscall
add_key, keyctl = {"x86_64": (248, 250), "aarch64": (217, 219)}[os.uname().machine]
ring = call(keyctl, 22, -1, ctypes.c_long(-2))
ring = ring if ring > 0 else -4  # the user's own, which a user namespace hides too
name = sys.argv[2].encode()
if sys.argv[1] == "add":
    sys.exit(call(add_key, b"user", name, b"ticket", 6, ctypes.c_long(ring)) < 0)
key = call(keyctl, 10, ctypes.c_long(ring), b"user", name, 0)
sys.exit(key < 0 or call(keyctl, 9, key, ctypes.c_long(ring)) < 0)
"""


@pytest.mark.parametrize("way", [[], ["--namespace"]], ids=["default", "namespace"])
def test_mpi_ranks_that_each_have_their_own_run_exchange_large_messages(node, dataset, way):
    program = node.work / "allreduce"
    subprocess.run(["mpicc.mpich", "-xc", "-", "-o", program], input=ALLREDUCE.encode(), check=True)
    rank = node.program, "run", dataset, "--quiet", *way, "--", program, dataset / "a/data"
    job = node.start("mpiexec.mpich", "-launcher", "fork", "-n", "2", *rank)
    assert job.finish() == 0, job.err
    assert job.out.split() == ["reduced"] * 2


def test_jobs_in_a_namespace_share_it_and_can_look_into_each_other(node, source):
    script = "echo $$ $(readlink /proc/self/ns/user /proc/self/ns/mnt); read _"
    first = node.start_run(source, "--namespace", "--", "sh", "-c", script)
    pid, *spaces = first.hear().split()
    second = node.start_run(source, "--namespace", "--", "sh", "-c", script, cwd=source)
    pid, *same = second.hear().split()
    assert spaces == same and os.readlink("/proc/self/ns/user") not in spaces
    assert first.finish("\n") == 0
    third = node.run(source, "--namespace", "--", "readlink", f"/proc/{pid}/cwd")
    assert third.out.strip() == str(source)


def test_acls_groups_names_sockets_keys_and_setuid_are_as_without_it(node, source, dataset, work):
    (tree := source / "tree").mkdir()
    (tree / "file").write_text("data")
    for path, mode in (tree, 0o2770), (tree / "file", 0o640):
        os.chown(path, NOBODY, OTHER_GROUP)
        path.chmod(mode)
    subprocess.run(["setfacl", "-m", "g:50:rw", tree / "file"], check=True)
    shutil.copy("/usr/bin/id", work / "setuid")
    (work / "setuid").chmod(0o4755)
    os.mkfifo(source / "fifo", 0o666)
    (source / "fifo").chmod(0o666)
    key = f"cachefs-test-{os.getpid()}"
    assert node.start(*PYTHON, KEYRING, "add", key).finish() == 0

    talk = "import socket; s = socket.socket(socket.AF_UNIX); s.connect('socket'); s.send(b'hi')"
    python = shlex.join(PYTHON)
    script = f"""cd {source}; cp -a tree by-cp; rsync -aA tree/ by-rsync
        {python} "import shutil; shutil.copy2('tree/file', 'tree/by-copy2')"
        {python} "import os; os.link('tree/file', '../link'); os.replace('../link', 'back')"
        {python} "{talk}"; echo hello | dd of=fifo oflag=nonblock status=none
        {python} {shlex.quote(KEYRING)} find {key}
        ../setuid -u; cachefs run {dataset} --quiet -- wc -c {dataset}/a/data"""
    with socket.socket(socket.AF_UNIX) as server, open(source / "fifo", "r+b", 0) as fifo:
        server.bind(str(source / "socket"))
        (source / "socket").chmod(0o666)
        server.listen()
        job = node.run(source, "--", "sh", "-ec", script, extra_groups=[OTHER_GROUP])
        with server.accept()[0] as link:
            assert (link.recv(2), fifo.read(6)) == (b"hi", b"hello\n")
    assert job.out.split()[:2] == ["0", str(DATA_BYTES)]

    def rights(path):
        acl = subprocess.check_output(["getfacl", "-cnp", path], text=True)
        return path.stat().st_gid, path.stat().st_mode, acl

    for copy in "by-cp", "by-rsync":
        assert rights(source / copy) == rights(tree)
    for copy in "by-cp/file", "by-rsync/file", "tree/by-copy2", "back":
        assert rights(source / copy) == rights(tree / "file")
    wait_until(node.is_clean, "the mounts to go")


def test_ssh_takes_a_configuration_that_includes_a_file_of_roots(node, source, work):
    (work / "roots").write_text("Host *\n  User included\n")
    (work / "roots").chmod(0o644)
    (work / "config").write_text(f"Include {work}/roots\n")
    ssh = "ssh", "-G", "-F", work / "config", "localhost"
    user = {"user": 1, "group": 1}  # in a namespace, root's files would look like nobody's own
    assert "user included" in node.run(source, "--", *ssh, **user).out
    assert "Bad owner" in node.run(source, "--namespace", "--", *ssh, code=255, **user).err


def test_a_job_is_cached_where_user_namespaces_are_off(node, dataset):
    job = dataset, "--", "md5sum", dataset / "a/data"
    cold, warm = (node.summary(*job, **NO_NAMESPACES) for _ in range(2))
    assert (cold["source_bytes"], warm["source_bytes"]) == (DATA_BYTES, 0)
    assert warm["cached_opens"] == 1 and "namespace" not in warm["told"]


def test_the_users_own_library_stays_and_sees_the_calls_first(node, dataset, work):
    code = """#define _GNU_SOURCE
        #include <dlfcn.h>
        #include <stdio.h>
        #include <string.h>
        FILE *fopen(const char *path, const char *mode) {
            FILE *(*next)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
            return next(strcmp(path, "alias") ? path : DATA, mode);
        }"""
    build = (
        "cc",
        "-xc",
        "-",
        "-shared",
        "-fPIC",
        f'-DDATA="{dataset}/a/data"',
        "-o",
        work / "own.so",
    )
    subprocess.run(build, input=code.encode(), check=True)
    own = {"LD_PRELOAD": str(work / "own.so"), "ASAN_OPTIONS": "detect_leaks=0"}
    script = 'md5sum alias && test "${ASAN_OPTIONS#*:}" = detect_leaks=0'
    assert node.summary(dataset, "--", "sh", "-c", script, env=own)["source_bytes"] == DATA_BYTES


def test_a_container_is_cached_with_the_binds_that_the_job_names(node, dataset):
    """As with Apptainer's --bind and --env: nothing else of the host is there."""
    data = dataset / "a/data"
    node.run(dataset, "--", "md5sum", data)
    system = [path for path in map(Path, ("/usr", "/bin", "/lib", "/lib64")) if path.exists()]
    script = f"""IFS=,; for path in $CACHEFS_BIND; do set -- "$@" --bind "$path" "$path"; done
        exec bwrap --unshare-pid {" ".join(f"--ro-bind {path} {path}" for path in system)} \\
            --proc /proc --dev /dev "$@" md5sum {data}"""
    job = node.start_run(dataset, "--", "sh", "-c", f"({script}); cachefs status {dataset} --json")
    assert job.finish() == 0, job.err
    assert '"preload_opens": 1,' in job.out
