"""What keeps imports fast: immutable listings that answer for missing names, and looking ahead."""

import errno
import os
import shutil
import subprocess
import time

import pytest

from admin.adminkit import ALICE, BOB, attempt
from reading.probes import noise
from rig.mounts import MIB, SETTLE_SECONDS, settle, wait_until

PACKAGES = [f"env/p{number}" for number in range(10)]
MODULES = [f"m{number}.py" for number in range(5)]


@pytest.fixture(scope="module")
def trees(stock):
    """Copies of one tree. Its folders are at rest too, which `settle` does not wait for."""
    made = [stock.folder() for _ in range(12)]
    for root in made:
        for package in PACKAGES:
            (root / package).mkdir(parents=True)
            for name in (*MODULES, "README"):
                (root / package / name).write_text(name)
    time.sleep(SETTLE_SECONDS)
    return made


@pytest.fixture
def tree(trees):
    yield (root := trees.pop())
    shutil.rmtree(root)


def probe(folder, count=20, stem="absent"):
    assert not any((folder / f"{stem}{number}").exists() for number in range(count))


def visit(root, packages=PACKAGES):
    os.listdir(root / "env")
    for package in packages:
        os.listdir(root / package)
        probe(root / package, 3)
        for name in MODULES:
            assert (root / package / name).read_text() == name


def test_an_immutable_listing_answers_for_the_names_that_it_lacks(tree, slow, mount):
    nas = slow(tree, attr_timeout=60, kind="nfs")
    seen = mount("--ttl=1h", "--immutable=env/", source=nas.path) / "env/p0"
    os.listdir(seen)
    time.sleep(1)
    nas.reset()
    probe(seen, 100)
    assert nas.counters().lookups == 0
    assert nas.counters().calls < 10


def test_a_folder_that_has_just_changed_is_always_asked(tree, mount):
    seen = mount("--ttl=inf", source=tree) / "env/p0"
    (tree / "env/p0/first").touch()
    os.listdir(seen)
    (tree / "env/p0/second").touch()
    assert "second" in os.listdir(seen)


def test_a_listing_hides_no_other_spelling_and_no_unlisted_name(tree, slow, mount):
    nas = slow(tree, ignore_case=True, kind="nfs")
    made = mount("--immutable=env/", source=nas.path)
    for package, name in (("p0", "readme"), ("p1", "M0.PY")):
        os.listdir(made / f"env/{package}")
        assert (made / f"env/{package}/{name}").exists()
    os.listdir(made / "env/p2")
    for name in (".snapshot", "@GMT-2020", "README~1", "README.", "é"):
        nas.reset()
        assert not (made / f"env/p2/{name}").exists()
        assert nas.counters().lookups


def test_a_listing_does_not_answer_for_a_bypassed_name(tree, mount):
    seen = mount("--immutable=env/", "--bypass=*.log", source=tree) / "env"
    os.listdir(seen / "p0")
    (tree / "env/p0/new.log").touch()
    assert (seen / "p0/new.log").exists()


def test_a_listing_tells_no_other_user_what_is_missing(tree, slow, mount):
    nas = slow(tree, kind="nfs")
    nas.deny(BOB.uid, "/env/p0/")
    made = mount("--shared", "--ttl=1", "--immutable=env/", source=nas.path)
    steps = ("list", "env/p0"), ("stat", "env/p0/absent"), ("stat", "env/p0/lacking")
    for user in ALICE, BOB:
        assert attempt(user, made.path, *steps)[1:] == attempt(user, nas.path, *steps)[1:]
    nas.deny(ALICE.uid, "/env/p0/")
    time.sleep(1)
    assert attempt(ALICE, made.path, *steps)[1:] == attempt(ALICE, nas.path, *steps)[1:]


def test_the_folders_of_the_last_visit_are_scanned_ahead_and_no_others(tree, slow, mount):
    nas = slow(tree, kind="nfs")
    made = mount("--ttl=3", source=nas.path)
    visit(made.path, PACKAGES[:6])
    (tree / "env/p5/README").write_text("longer than before")
    time.sleep(3)
    nas.reset()
    os.listdir(nas.path / "env/p9")
    each = nas.counters().readdirs
    nas.reset()
    os.listdir(made / "env")
    wait_until(lambda: nas.counters().readdirs >= 7 * each, "the scans")
    visit(made.path, PACKAGES[:6])
    assert (made / "env/p5/README").read_text() == "longer than before"
    assert nas.counters().readdirs == 7 * each


def test_a_folders_acl_is_remembered_for_the_ttl(tree, slow, mount):
    def acl(root):
        return os.getxattr(root / "env/p0", "system.posix_acl_access")

    subprocess.run(["setfacl", "-m", f"u:{BOB.uid}:rx", tree / "env/p0"], check=True)
    time.sleep(SETTLE_SECONDS)
    nas = slow(tree, kind="nfs")
    made = mount("--ttl=2", source=nas.path)
    first = acl(made.path)
    nas.fail(errno.EPERM, "xattr")
    assert acl(made.path) == first
    nas.heal()
    subprocess.run(["setfacl", "-m", f"u:{BOB.uid}:-", tree / "env/p0"], check=True)
    time.sleep(2.1)
    assert acl(made.path) == acl(tree) != first


def test_a_library_is_filled_only_while_no_job_waits_for_the_source(source, slow, mount):
    data = b"\x7fELF" + noise("library", 64 * MIB - 4)
    (source / "lib.so").write_bytes(data)
    settle(source)
    nas = slow(source)
    made = mount(source=nas.path)
    with open(made / "lib.so", "rb", buffering=0) as file:
        for offset in (0, *range(9 * MIB, 64 * MIB, 9 * MIB)):
            assert os.pread(file.fileno(), 100, offset) == data[offset : offset + 100]
        assert nas.counters().read_bytes <= 32 * MIB
        wait_until(lambda: nas.counters().read_bytes >= len(data), "the fill")
