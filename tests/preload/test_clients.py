"""Real programs under the library. The source's own count shows that each reads from the cache."""

import hashlib
import sqlite3
import subprocess

import h5py
import lmdb
import numpy as np
import pytest
from PIL import Image
from preloadkit import LARGE, SMALL, content

ROWS = np.arange(400_000, dtype=np.uint32).reshape(400, 1000)
TOTAL = int(ROWS.sum())


def warm(at, *names):
    at.adopt()
    at.job.warm(at.seen)
    at.until_lent(*names)


def test_numpy_pillow_and_sqlite(at):
    np.save(at.real / "rows.npy", ROWS)
    Image.fromarray(ROWS.astype(np.uint8)).save(at.real / "rows.png")
    with sqlite3.connect(at.real / "rows.db") as db:
        db.execute("CREATE TABLE rows AS SELECT 42 AS answer")
    warm(at, "rows.npy", "rows.png", "rows.db")
    at("import numpy as np, sqlite3; from PIL import Image")
    query = "db.execute('SELECT sum(answer) FROM rows').fetchall()"
    with at.reading_nothing():
        assert at("seen = np.load('rows.npy', mmap_mode='r'); int(seen.sum())") == TOTAL
        assert at("int(np.asarray(Image.open('rows.png')).sum())") == ROWS.astype(np.uint8).sum()
        assert at(
            f"db = sqlite3.connect('file:rows.db?mode=ro&immutable=1', uri=True); {query}"
        ) == [(42,)]

    writer = at.process()
    writer("import numpy as np; own = np.load('rows.npy', mmap_mode='r+'); own[0, 0] = 7")
    writer("own.flush()")
    assert at("int(seen[0, 0])") == np.load(at.real / "rows.npy")[0, 0] == 7

    at("db = sqlite3.connect('file:rows.db?mode=ro', uri=True); db.execute('BEGIN').close()")
    assert at(query) == [(42,)]
    writer("""import sqlite3
db = sqlite3.connect('rows.db', timeout=0, isolation_level=None)
def add():
    try:
        return db.execute('INSERT INTO rows VALUES (1)').rowcount
    except sqlite3.OperationalError as error:
        return str(error)""")
    assert writer("add()") == "database is locked"
    at("db.commit()")
    assert (writer("add()"), at(query)) == (1, [(43,)])


def test_h5py_reads_and_keeps_a_writer_out_and_follows_one_in_swmr_mode(at):
    for name in "rows.h5", "growing.h5":
        with h5py.File(at.real / name, "w", libver="latest") as file:
            file.create_dataset("rows", data=ROWS, maxshape=(None, 1000))
    warm(at, "rows.h5", "growing.h5")
    with at.reading_nothing():
        read = "import h5py; file = h5py.File('rows.h5'); int(file['rows'][:].sum())"
        assert at(read) == TOTAL
    writer = at.process()
    assert writer("import h5py; h5py.File('rows.h5', 'r+')") == "EAGAIN"
    assert writer("h5py.File('rows.h5', 'r+')") == "EAGAIN"
    assert at("int(file['rows'][:].sum())") == TOTAL
    assert writer("h5py.File('rows.h5', 'r+')") == "EAGAIN"
    at("file.close()")

    writer("file = h5py.File('growing.h5', 'r+', libver='latest'); file.swmr_mode = True")
    at("rows = h5py.File('growing.h5', swmr=True)['rows']")
    for count in 401, 402:
        writer(f"rows = file['rows']; rows.resize({count}, 0); rows[-1] = {count}; rows.flush()")
        assert at("rows.refresh(); len(rows), int(rows[-1, -1])") == (count, count)


def test_lmdb_readers_see_each_commit_of_a_writer_in_the_job(at):
    with lmdb.open(str(at.real / "db"), map_size=1 << 28) as env, env.begin(write=True) as txn:
        for number, row in enumerate(ROWS):
            txn.put(b"%d" % number, row.tobytes())
    warm(at, "db/data.mdb")
    get = "with env.begin() as txn: value = txn.get({!r})\nvalue".format
    with at.reading_nothing():
        at("import lmdb; env = lmdb.open('db', readonly=True, lock=False, map_size=1 << 28)")
        assert at(get(b"7")) == ROWS[7].tobytes()
    at("env.close(); env = lmdb.open('db', readonly=True, map_size=1 << 28)")
    assert at("[line for line in open('/proc/self/maps') if '.chunks' in line] != []")

    writers = at.process(), at.process()
    for writer in writers:
        writer("import lmdb; env = lmdb.open('db', map_size=1 << 28)")
    for number in range(6):
        put = f"with env.begin(write=True) as txn: txn.put(b'new{number}', b'{number}' * 300_000)"
        writers[number % 2](put)
        assert at(get(b"new%d" % number)) == b"%d" % number * 300_000
    for writer in writers:
        writer("env.close()")
    at("env.close()")
    with lmdb.open(str(at.real / "db"), readonly=True, lock=False) as env, env.begin() as txn:
        assert len(dict(txn.cursor())) == len(ROWS) + 6


def test_an_lmdb_with_locks_is_safe_from_a_writer_outside_the_job(at):
    def commit(env, key):
        with env.begin(write=True) as txn:
            txn.put(key, b"value")

    for name in "idle", "busy":
        with lmdb.open(str(at.real / name)) as env:
            commit(env, b"first")
    warm(at, "idle/data.mdb", "busy/data.mdb")
    keys = "with env.begin() as txn: keys = [key for key, _ in txn.cursor()]\nkeys"
    at("import lmdb")

    # Who came first keeps the cache, and with it one commit. A writer beside it is refused.
    with at.reading_nothing(at_most=4096):
        at("env = lmdb.open('idle', readonly=True)")
        assert at(keys) == [b"first"]
    writer = at.process()
    writer("import lmdb; env = lmdb.open('idle')")
    with lmdb.open(str(at.seen / "idle")) as env:
        commit(env, b"second")
        assert at(keys) == [b"first"]
        put = "with env.begin(write=True) as txn: txn.put(b'third', b'')"
        assert "busy" in writer(f"try:\n {put}\nexcept lmdb.Error as e: why = str(e)\nwhy")
    at("env.close()")

    # Who comes second joins the other on the source.
    with lmdb.open(str(at.seen / "busy")) as env:
        at("env = lmdb.open('busy', readonly=True)")
        commit(env, b"second")
        assert at(keys) == [b"first", b"second"]


def test_cp_tar_rsync_and_git(at, work):
    (tree := at.real / "tree").mkdir()
    files = {"small": content(SMALL), "large": content(LARGE)}
    for name, data in files.items():
        (tree / name).write_bytes(data)
        (tree / name).chmod(0o664)
    git = "git -c user.name=test -c user.email=test@localhost"
    subprocess.run(
        f"git init -q; git add .; {git} commit -qm one", shell=True, cwd=tree, check=True
    )
    warm(at, "tree/small", "tree/large", "tree/.git/HEAD")
    work.chmod(0o777)
    with at.reading_nothing():
        at.sh(f"""cd tree; mkdir {work}/cp {work}/tar; cp -a small large {work}/cp
            tar c --format=posix small large | tar xp -C {work}/tar
            rsync -a small large {work}/rsync/""")
        shown = at.sh("cd tree; git cat-file blob HEAD:large | md5sum")
    assert shown.split()[0] == hashlib.md5(files["large"]).hexdigest()
    assert at.sh("cd tree; git status --short; git fsck; cp -p large ../copy") == ""
    assert (at.real / "copy").read_bytes() == files["large"]
    for tool in "cp", "tar", "rsync":
        for name, data in files.items():
            copy, original = (work / tool / name).stat(), (tree / name).stat()
            assert (copy.st_mode, copy.st_mtime_ns) == (original.st_mode, original.st_mtime_ns)
            assert (work / tool / name).read_bytes() == data


TRAINER = """
import numpy as np, torch

class Rows:
    def __getitem__(self, number):
        return torch.from_numpy(np.load(f"{number}.npy").astype(np.int64))

def epoch(method):
    options = {"sampler": range(8), "num_workers": 1, "multiprocessing_context": method}
    return sum(int(row.sum()) for row in torch.utils.data.DataLoader(Rows(), **options))
"""


@pytest.mark.stacks
def test_torch_safetensors_and_pyarrow(at):
    at("import numpy as np, pyarrow as pa, pyarrow.parquet as pq, safetensors.numpy as st, torch")
    at(f"rows = np.arange({ROWS.size}).reshape({ROWS.shape})")
    at("table = pa.table([rows.ravel()], ['a'])")
    at("torch.save(torch.from_numpy(rows), 'a.pt'); st.save_file({'a': rows}, 'a.safetensors')")
    at("pq.write_table(table, 'a.parquet')\nfor n in range(8): np.save(str(n), rows[n::8])")
    (at.job.cache.parent / "trainer.py").write_text(TRAINER)
    at(f"sys.path.append({str(at.job.cache.parent)!r}); import trainer")
    warm(at, "a.pt", "a.safetensors", "a.parquet", *(f"{number}.npy" for number in range(8)))
    with at.reading_nothing():
        for read in (
            "torch.load('a.pt').sum()",
            "torch.load('a.pt', mmap=True).sum()",
            "st.load_file('a.safetensors')['a'].sum()",
            "pq.read_table('a.parquet')['a'].to_numpy().sum()",
            "pq.read_table('a.parquet', memory_map=True)['a'].to_numpy().sum()",
            "trainer.epoch('fork')",
            "trainer.epoch('spawn')",
        ):
            assert at(f"int({read})") == TOTAL, read
