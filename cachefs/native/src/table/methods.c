/* The extension module cachefs.native._table. _table.pyi describes its functions. */
#include "../methods.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../common.h"
#include "writer.h"

#define STORED_ATTRIBUTES offsetof(struct attributes, birth)
#define USES_A_CALL 256
#define RECORDS_A_CALL 16384

static struct writer writer; /* Python's lock guards it. A process has one table at most. */

static PyObject *fail(int error) {
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *opened(int error) {
    if (!error) return Py_BuildValue("IL", writer.header->tag, writer.header->began);
    if (writer.header) munmap(writer.header, writer.size);
    writer.header = NULL;
    return fail(error);
}

static bool append(PyObject *list, PyObject *item) {
    bool is_done = item && !PyList_Append(list, item);
    Py_XDECREF(item);
    return is_done;
}

METHOD(create) {
    int fd;
    unsigned tag;
    unsigned long long source_device, mount_device;
    const char *paths[4];
    PARSE("iIKKyyyy", &fd, &tag, &source_device, &mount_device, paths, paths + 1, paths + 2,
          paths + 3);
    for (int n = 0; n < 4; n++)
        if (strlen(paths[n]) >= PATH_BYTES / 2) return fail(ENAMETOOLONG);
    int error = writer_create(&writer, fd);
    if (error) return opened(error);
    struct header *header = writer.header;
    header->tag = tag;
    header->uid = geteuid();
    header->source_device = source_device;
    header->mount_device = mount_device;
    strcpy(header->source, paths[0]);
    strcpy(header->source_as_typed, paths[1]);
    strcpy(header->mountpoint, paths[2]);
    strcpy(header->data, paths[3]);
    header->magic = TABLE_MAGIC;
    return opened(0);
}

METHOD(take_over) {
    int fd;
    PARSE("i", &fd);
    return opened(writer_take_over(&writer, fd));
}

METHOD(renew) {
    double seconds, ttl;
    unsigned terms;
    int clock_ahead;
    PARSE("ddIi", &seconds, &ttl, &terms, &clock_ahead);
    if (terms & TAKES_BYTES) writer_add_spool(&writer);
    struct header *header = writer.header;
    header->terms = terms | (header->terms & OPENS_BY_PATH);
    header->ttl = ttl * TICKS_A_SECOND < INT32_MAX ? ttl * TICKS_A_SECOND : INT32_MAX;
    header->clock_ahead = clock_ahead;
    header->deadline = seconds ? ticks_now(header) + seconds * TICKS_A_SECOND : 0;
    Py_RETURN_NONE;
}

METHOD(doubt_paths) {
    PARSE("");
    writer.header->epoch++;
    doubt_checks(writer.header);
    Py_RETURN_NONE;
}

METHOD(doubt_checks) {
    PARSE("");
    doubt_checks(writer.header);
    Py_RETURN_NONE;
}

METHOD(needs_check) {
    const char *path;
    double seconds;
    PARSE("yd", &path, &seconds);
    const struct record *record = writer_find_offered(&writer, path);
    return PyBool_FromLong(record && !is_vouched(writer.header, record->facts.state,
                                                 record->vouched, seconds * TICKS_A_SECOND));
}

/* A writer of the job makes its mark and then clears `vouched`, so one of us sees the other. */
METHOD(begin_check) {
    static uint32_t checks;
    const char *path;
    PARSE("y", &path);
    struct header *header = writer.header;
    struct record *record = writer_find_offered(&writer, path);
    if (!record) Py_RETURN_NONE;
    uint32_t token = BEING_CHECKED | ++checks;
    header->terms |= OPENS_BY_PATH;
    record->vouched = token;
    if (has_writer(route_in(header, record->facts.ino))) Py_RETURN_NONE;
    uint32_t when = record->facts.state & IMMUTABLE ? header->epoch : ticks_now(header);
    return Py_BuildValue("KII", (unsigned long long)record->facts.file, token, when);
}

METHOD(vouch) {
    unsigned long long file, ino, size;
    long long mtime, ctime;
    uint32_t token, when;
    PARSE("(KII)(KKLL)", &file, &token, &when, &ino, &size, &mtime, &ctime);
    struct record *record = writer_find(&writer, file);
    const struct facts *facts = record ? &record->facts : NULL;
    if (facts && facts->ino == ino && facts->size == size)
        if (facts->mtime == mtime && facts->ctime == ctime)
            atomic_compare_exchange_strong(&record->vouched, &token, when);
    Py_RETURN_NONE;
}

METHOD(offer) {
    unsigned long long file;
    const char *path, *packed, *hashes;
    Py_ssize_t packed_size, hashes_size;
    unsigned state;
    PARSE("Kyy#y#I", &file, &path, &packed, &packed_size, &hashes, &hashes_size, &state);
    if (packed_size != STORED_ATTRIBUTES) Py_RETURN_FALSE;
    struct attributes a;
    memcpy(&a, packed, packed_size);
    struct facts facts = {.file = file,
                          .ino = a.ino,
                          .size = a.size,
                          .mtime = a.mtime,
                          .ctime = a.ctime,
                          .uid = a.uid,
                          .gid = a.gid,
                          .nlink = a.nlink,
                          .atime_seconds = a.atime / NANOS,
                          .mode = a.mode,
                          .state = state};
    for (uint64_t hash; hashes_size >= 8; hashes += 8, hashes_size -= 8) {
        memcpy(&hash, hashes, sizeof hash);
        facts.digest = digest_with(facts.digest, hash);
    }
    return PyBool_FromLong(!writer_offer(&writer, facts, path));
}

METHOD(set_offered) {
    unsigned long long file;
    int is_offered;
    PARSE("Kp", &file, &is_offered);
    struct record *record = writer_find(&writer, file);
    unsigned state = record ? record->facts.state : 0;
    if (record) writer_set_state(record, is_offered ? state | OFFERED : state & ~OFFERED);
    return PyBool_FromLong(state & OFFERED);
}

METHOD(is_offered) {
    unsigned long long file;
    PARSE("K", &file);
    struct record *record = writer_find(&writer, file);
    return PyBool_FromLong(record && record->facts.state & OFFERED);
}

METHOD(notes) {
    unsigned long long file;
    PARSE("K", &file);
    struct record *record = writer_find(&writer, file);
    return PyLong_FromLong(record ? record->notes : 0);
}

METHOD(remove) {
    unsigned long long file;
    PARSE("K", &file);
    struct record *record = writer_find(&writer, file);
    if (record) writer_remove(&writer, record);
    Py_RETURN_NONE;
}

METHOD(file_at) {
    unsigned at;
    PARSE("I", &at);
    bool fits = (size_t)at * UNIT + sizeof(struct record) <= writer.size;
    struct record *record = writer_at(&writer, at);
    bool is_record = fits && record->block.kind == RECORD_BLOCK;
    return PyLong_FromUnsignedLongLong(is_record ? record->facts.file : 0);
}

static double take_use(struct record *record) {
    uint32_t used = record && record->used ? atomic_exchange(&record->used, 0) : 0;
    if (!used) return 0;
    double ago = (double)(ticks_now(writer.header) - used) / TICKS_A_SECOND;
    return (double)nanos_on(CLOCK_REALTIME) / NANOS - ago;
}

METHOD(take_use) {
    unsigned long long file;
    PARSE("K", &file);
    return PyFloat_FromDouble(take_use(writer_find(&writer, file)));
}

METHOD(take_uses) {
    static bool is_in_pass;
    PARSE("");
    if (!is_in_pass && writer.loans_seen == writer.header->loans) Py_RETURN_NONE;
    if (!is_in_pass) writer.loans_seen = writer.header->loans;
    PyObject *uses = PyList_New(0);
    for (int n = 0; uses && n < RECORDS_A_CALL && PyList_GET_SIZE(uses) < USES_A_CALL; n++) {
        struct record *record = writer_next(&writer);
        is_in_pass = record;
        if (!record) break;
        double when = take_use(record);
        if (when && !append(uses, Py_BuildValue("Kd", record->facts.file, when))) Py_CLEAR(uses);
    }
    return uses;
}

/* None if later files have overwritten them. */
static PyObject *spooled_bytes(const struct hint *hint) {
    struct spooled bytes = hint->bytes;
    place spool = writer.header->spool;
    if (!bytes.length || bytes.length != hint->seen.size) Py_RETURN_NONE;
    if (!spool || bytes.offset >= SPOOL_BYTES || bytes.length > TABLE_CHUNK) Py_RETURN_NONE;
    const char *shared = ((struct spool *)writer_at(&writer, spool))->bytes + bytes.offset;
    PyObject *copy = PyBytes_FromStringAndSize(shared, bytes.length);
    if (!copy || hash_spooled(PyBytes_AS_STRING(copy), &hint->seen) == bytes.hash) return copy;
    Py_DECREF(copy);
    Py_RETURN_NONE;
}

/* The attributes are in the order of `Attrs` in model.py, with the kernel's device number. */
static PyObject *describe(const struct hint *hint) {
    const struct hinted_stat *seen = &hint->seen;
    return Py_BuildValue("iy#(KKLLKIIIIiKLi)N", hint->kind, hint->paths, (Py_ssize_t)hint->length,
                         seen->ino, seen->size, seen->mtime, seen->ctime, seen->device, seen->mode,
                         seen->nlink, seen->uid, seen->gid, 0, seen->blocks, seen->atime, 0,
                         spooled_bytes(hint));
}

/* A hint that is still incomplete at the next call is that of a process that was killed. */
METHOD(take_hints) {
    PARSE("");
    struct header *header = writer.header;
    uint64_t end = header->hints_posted;
    if (end - writer.hints_taken > HINTS) writer.hints_taken = end - HINTS;
    PyObject *hints = PyList_New(0);
    for (; hints && writer.hints_taken < end; writer.hints_taken++) {
        struct hint *shared = &header->hints[writer.hints_taken % HINTS], hint;
        uint64_t ticket = shared->ticket;
        if (ticket <= writer.hints_taken && writer.hint_awaited != writer.hints_taken + 1) {
            writer.hint_awaited = writer.hints_taken + 1;
            break;
        }
        memcpy(&hint, shared, sizeof hint);
        atomic_thread_fence(memory_order_acquire);
        if (ticket != writer.hints_taken + 1 || shared->ticket != ticket) continue;
        if (hint.length > sizeof hint.paths) continue;
        if (!append(hints, describe(&hint))) Py_CLEAR(hints);
    }
    return hints;
}

METHOD(counters) {
    PARSE("");
    PyObject *counts = PyList_New(COUNTERS);
    for (int n = 0; counts && n < COUNTERS; n++)
        set_item(&counts, n, PyLong_FromUnsignedLongLong(writer.header->counters[n]));
    return counts;
}

METHOD(take_sweep_request) {
    PARSE("");
    return PyBool_FromLong(atomic_exchange(&writer.header->awaits_sweep, 0));
}

METHOD(marks) {
    PARSE("");
    return PyBytes_FromStringAndSize((char *)writer.header->marks, sizeof writer.header->marks);
}

METHOD(clear_marks) {
    const char *before;
    Py_ssize_t size;
    PyObject *inodes;
    PARSE("y#O!", &before, &size, &PyList_Type, &inodes);
    if (size != sizeof writer.header->marks) return fail(EINVAL);
    bool is_busy[MARK_LINES] = {0};
    for (Py_ssize_t n = 0; n < PyList_GET_SIZE(inodes); n++) {
        uint64_t ino = PyLong_AsUnsignedLongLongMask(PyList_GET_ITEM(inodes, n));
        is_busy[hash_number(ino) % MARK_LINES] = true;
    }
    long left = 0;
    for (size_t n = 0; n < MARK_LINES * MARK_WAYS; n++) {
        _Atomic uint64_t *mark = &writer.header->marks[n / MARK_WAYS][n % MARK_WAYS];
        uint64_t seen;
        memcpy(&seen, before + n * sizeof seen, sizeof seen);
        if (seen && !is_busy[n / MARK_WAYS]) atomic_compare_exchange_strong(mark, &seen, 0);
        left += *mark != 0;
    }
    return PyErr_Occurred() ? NULL : PyLong_FromLong(left);
}

static PyMethodDef methods[] = {
    ENTRY(create),   ENTRY(take_over),          ENTRY(renew),     ENTRY(doubt_paths),
    ENTRY(offer),    ENTRY(set_offered),        ENTRY(notes),     ENTRY(remove),
    ENTRY(file_at),  ENTRY(take_use),           ENTRY(take_uses), ENTRY(take_hints),
    ENTRY(counters), ENTRY(take_sweep_request), ENTRY(marks),     ENTRY(clear_marks),
    ENTRY(is_offered),
    ENTRY(vouch),    ENTRY(begin_check),        ENTRY(needs_check), ENTRY(doubt_checks),
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_table", .m_size = -1,
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__table(void) { return PyModule_Create(&definition); }
