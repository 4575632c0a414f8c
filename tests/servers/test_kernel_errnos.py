"""NFS leaks errnos of 512 and more, and FUSE refuses a reply that carries one."""

import errno
import os

import pytest

from cachefs.errors import os_error
from cachefs.fuse.guard import translate
from rig.jobs import Job
from rig.seccomp import failing

ENOTSUPP, EJUKEBOX = 524, 528
BOTH = pytest.mark.parametrize(
    ("leaked", "seen"), [(ENOTSUPP, errno.EOPNOTSUPP), (EJUKEBOX, errno.EIO)]
)


def errno_of(call, *args):
    with pytest.raises(OSError) as caught:
        call(*args)
    return caught.value.errno


@BOTH
def test_the_caller_gets_an_ordinary_error(kit, mount, leaked, seen):
    (kit / "link").symlink_to("small")
    leak = failing(leaked, "symlinkat", "linkat", "mknodat", "readlinkat")
    made = mount(source=kit, preexec_fn=leak, expect=str(leaked))
    calls = [
        (os.symlink, "small", made / "soft"),
        (os.link, made / "small", made / "hard"),
        (os.mkfifo, made / "pipe"),
        (os.readlink, made / "link"),
    ]
    for call in calls:
        with Job(errno_of, *call) as job:
            if not job.ends_within(20):
                made.destroy()  # nothing else frees the caller
                pytest.fail(f"{call[0].__name__} got no answer")
            assert job.result() == seen
    assert (made / "small").read_bytes() == (kit / "small").read_bytes()


@BOTH
def test_replies_that_skip_the_fast_path_are_mended_too(leaked, seen):
    assert translate(os_error(leaked)).errno == seen
