"""Lists of paths that are larger than memory."""

import json
import resource

from adminkit import CLIP_SIZE, CLIPS, SHARD_SIZE, TRAIN, refusal
from click.testing import CliRunner

from cachefs.cli import caching
from rig.mounts import MIB


def in_little_memory():
    resource.setrlimit(resource.RLIMIT_AS, (128 * MIB, 128 * MIB))


def test_a_list_is_not_held_in_memory(mount, tree, work):
    mounted = mount(source=tree)
    with (work / "list").open("w") as file:
        for _ in range(2500):
            file.writelines(f"{name:3000}\n" for name in CLIPS)
    options = {"cwd": mounted.path, "preexec_fn": in_little_memory}
    warmed = mounted.report("warm", "--from-file", work / "list", **options)
    assert (warmed["files"], warmed["cached_bytes"]) == (len(CLIPS), len(CLIPS) * CLIP_SIZE)


def test_an_endless_line_is_refused(mount, tree, work):
    mounted = mount(source=tree)
    (work / "list").write_text(f"{mounted / 'readme'}\n{'x' * 4097}")
    said = refusal("warm", "--from-file", work / "list")
    assert "line 2" in said and "at most 4096 bytes" in said
    assert "NUL" in refusal("pin", "--from-file", "/dev/zero", preexec_fn=in_little_memory)


def test_the_parts_of_a_list_do_not_evict_each_other(mount, tree, work, monkeypatch):
    mounted = mount("--cache-size", "5M", source=tree)
    (work / "list").write_text("".join(f"{mounted / name}\n" for name in (*TRAIN, "missing")))
    monkeypatch.setattr(caching, "_PART_PATHS", 1)
    done = CliRunner().invoke(caching.warm, ["--from-file", str(work / "list"), "--json"])
    warmed = json.JSONDecoder().raw_decode(done.stdout)[0]
    assert 2 * SHARD_SIZE <= warmed["cached_bytes"] == mounted.status()["cached_bytes"]
    assert warmed["shortfall_bytes"] == len(TRAIN) * SHARD_SIZE - warmed["cached_bytes"] > 0
    assert (warmed["files"], len(warmed["errors"]), done.exit_code) == (len(TRAIN), 1, 1)
