"""What a released cachefs stored must open in every later one.

These files are made from docs/formats.md, with none of the product's code. A change that breaks
this test needs a migration, and a new test beside this one.
"""

import json
import sqlite3
import struct
import zlib
from pathlib import Path

import xxhash

from rig.mounts import MIB, report, settle

SCHEMA = """
CREATE TABLE files (id INTEGER PRIMARY KEY, path BLOB NOT NULL UNIQUE, charge INTEGER NOT NULL,
    held INTEGER NOT NULL, size INTEGER NOT NULL, standing INTEGER NOT NULL,
    prior_use REAL NOT NULL, last_use REAL NOT NULL, attrs BLOB NOT NULL,
    checked_by INTEGER NOT NULL, chunks BLOB NOT NULL);
CREATE TABLE totals (id INTEGER PRIMARY KEY, files, charge, held, pinned);
"""
READY, HOLE, PINNED = 4, 5, 9


def store_file(store, ledger, number, path, data):
    """Cache `data` as the start of the file. The rest of it is a hole."""
    stat = path.stat()
    cached = store / "data" / f"{number >> 12:x}" / f"{number:x}.chunks"
    cached.parent.mkdir(parents=True, exist_ok=True)
    with cached.open("wb") as file:
        file.write(data)
        file.truncate(stat.st_size)
    hashes = [xxhash.xxh3_64_intdigest(data[at : at + MIB]) for at in range(0, len(data), MIB)]
    holes = -(-stat.st_size // MIB) - len(hashes)
    chunks = bytes([READY] * len(hashes) + [HOLE] * holes)
    chunks += struct.pack(f"<{len(hashes)}Q", *hashes) + bytes(8 * holes)
    chunks = zlib.compress(chunks) if len(hashes) + holes >= 512 else chunks
    attrs = struct.pack(
        "<QQqqHHIIIIQq",
        *(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, 0, stat.st_mode),
        *(stat.st_nlink, stat.st_uid, stat.st_gid, 0, stat.st_blocks, stat.st_atime_ns),
    )
    sizes = len(data), len(data), stat.st_size
    row = number, bytes(path), *sizes, PINNED, 0.0, 1.0, attrs, 1
    ledger.execute(
        "INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (*row, chunks + xxhash.xxh3_64_digest(chunks)),
    )


def test_a_cache_and_its_pins_in_format_1_open_whole(work, source, mount):
    data = bytes(range(256)) * (2 * MIB // 256)
    (source / "dense").write_bytes(data)
    with (source / "sparse").open("wb") as file:
        file.write(data)
        file.truncate(600 * MIB)
    store = work / "old-cache" / "cachefs-store"
    store.mkdir(parents=True)
    (store / "format").write_text("1\n")
    (store / "pins.json").write_text(json.dumps({"format": 1, "paths": [str(source)]}))
    ledger = sqlite3.connect(store / "ledger.db")
    ledger.executescript(SCHEMA)
    store_file(store, ledger, 0x1000, source / "dense", data)
    store_file(store, ledger, 0x1001, source / "sparse", data)
    ledger.execute("INSERT INTO totals VALUES (0, 2, ?1, ?1, ?1)", [2 * len(data)])
    ledger.commit()
    ledger.close()
    settle(source)

    mounted = mount(cache=store.parent)
    assert mounted.report("flush", mounted.path)["freed_bytes"] == 0
    assert (mounted / "dense").read_bytes() == data
    with (mounted / "sparse").open("rb") as file:
        assert file.read(3 * MIB) == data + bytes(MIB)
    status = mounted.status()
    assert (status["source_bytes"], status["pins"]) == (0, [str(mounted.path)])


def test_a_protected_file_in_format_1_is_restored(source, mount):
    store = source / ".cachefs-kept-0"
    store.mkdir(0o700)
    stem = f"v1-{xxhash.xxh3_64_hexdigest(b'run/best.ckpt')}-1798200000000000000"
    (store / stem).write_bytes(b"weights")
    record = {"format": 1, "path": "run/best.ckpt", "reason": "deleted"}
    (store / f"{stem}.json").write_text(json.dumps(record))

    mounted = mount()
    mounted.run("restore", mounted / "run/best.ckpt")
    assert (mounted / "run/best.ckpt").read_bytes() == b"weights"


def test_a_list_of_caches_in_format_1_is_read(work, source, local_disk):
    local_disk("/var/cache", mode=0o755)
    (store := work / "old-cache/cachefs-store").mkdir(parents=True)
    (store / "format").write_text("1\n")
    folder, roster = str(store.parent), Path("/var/cache/cachefs/.roster")
    for each in roster.parent, roster:
        each.mkdir(0o700)
    note = {"format": 1, "folder": folder, "source": str(source), "mountpoint": "/mnt/data"}
    note |= {"budget": "disk", "allowance": 7 * MIB, "used": 7 * MIB, "firm": MIB}
    note |= {"wants": 0, "outranks": 0.0, "is_closed": True, "written_at": 1798200000.5}
    (roster / f"{xxhash.xxh3_64_hexdigest(folder.encode())}.json").write_text(json.dumps(note))

    (cache,) = [each for each in report("caches") if each["folder"] == folder]
    assert (cache["source"], cache["used_bytes"]) == (str(source), 7 * MIB)
    assert cache["last_used"] == 1798200000.5
