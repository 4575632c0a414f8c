/* What Python calls to fetch runs of chunks. _native.pyi has the signatures. */
#include "../methods.h"

#include "fetch.h"

#define NODES_AT_ONCE 256

/* Owns a reference to a block, for as long as a view of it lives. */
struct lender { PyObject_HEAD struct block *block; };

static int lend(PyObject *self, Py_buffer *view, int flags) {
    struct block *block = ((struct lender *)self)->block;
    return PyBuffer_FillInfo(view, self, block->data, block->size, false, flags);
}

static void free_lender(PyObject *self) {
    block_drop(((struct lender *)self)->block);
    PyObject_Free(self);
}

static PyTypeObject block_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "_native.Block",
    .tp_basicsize = sizeof(struct lender),
    .tp_dealloc = free_lender,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = lend},
    .tp_flags = Py_TPFLAGS_DEFAULT,
};

METHOD(new_block) {
    Py_ssize_t size;
    PARSE("n", &size);
    if (size <= 0 || size > MAX_BLOCK_CHUNKS * CHUNK)
        return PyErr_Format(PyExc_ValueError, "a block cannot have %zd bytes", size);
    struct lender *lender = PyType_Ready(&block_type) ? NULL : PyObject_New(struct lender, &block_type);
    if (!lender) return NULL;
    lender->block = block_new(size);
    PyObject *view = lender->block ? PyMemoryView_FromObject((PyObject *)lender) : PyErr_NoMemory();
    Py_DECREF(lender);
    return view;
}

/* For "O&": from a view of all of a block. */
static int parse_block(PyObject *view, void *block) {
    PyObject *base = PyMemoryView_Check(view) ? PyMemoryView_GET_BASE(view) : NULL;
    struct block *found = base && Py_IS_TYPE(base, &block_type) ? ((struct lender *)base)->block : NULL;
    bool is_all = found && (size_t)PyMemoryView_GET_BUFFER(view)->len == found->size;
    if (!is_all) PyErr_Format(PyExc_TypeError, "not a block");
    *(struct block **)block = found;
    return is_all;
}

static void free_run(PyObject *capsule) {
    struct run *run = PyCapsule_GetPointer(capsule, "run");
    run_end(run);
    run_drop(run);
}

static int parse_run(PyObject *capsule, void *run) {
    *(struct run **)run = PyCapsule_GetPointer(capsule, "run");
    return *(struct run **)run != NULL;
}

static bool fits(const struct run *run, const struct block *block) {
    if (block->size != run->range.size) PyErr_Format(PyExc_ValueError, "not the size of the run");
    return block->size == run->range.size;
}

METHOD(begin_run) {
    uint64_t node, held_from;
    struct range range;
    int is_cached;
    PARSE("KKKpK", &node, &range.offset, &range.size, &is_cached, &held_from);
    struct run *run = run_begin(node, range, is_cached, held_from);
    return run ? PyCapsule_New(run, "run", free_run) : PyErr_NoMemory();
}

METHOD(deliver_run) {
    struct run *run;
    struct block *block;
    PARSE("O&O&", parse_run, &run, parse_block, &block);
    if (!fits(run, block)) return NULL;
    run_arrive(run, block);
    Py_RETURN_NONE;
}

METHOD(stop_run) {
    struct run *run;
    PARSE("O&", parse_run, &run);
    return PyBool_FromLong(run_stop(run));
}

METHOD(let_run_through) {
    struct run *run;
    PARSE("O&", parse_run, &run);
    run_let_through(run);
    Py_RETURN_NONE;
}

METHOD(end_run) {
    struct run *run;
    PARSE("O&", parse_run, &run);
    run_end(run);
    Py_RETURN_NONE;
}

static PyObject *digests_of(const struct move *move) {
    PyObject *list = PyList_New((move->done + CHUNK - 1) / CHUNK);
    for (size_t i = 0; list && i * CHUNK < move->done; i++)
        set_item(&list, i, PyLong_FromUnsignedLongLong(move->digests[i]));
    return list;
}

static PyObject *report_fetch(struct order *order) {
    struct move *move = (struct move *)order;
    return Py_BuildValue("nNN", move->done, PyBool_FromLong(move->is_that_version), digests_of(move));
}

static PyObject *report_store(struct order *order) {
    return PyLong_FromUnsignedLong(((struct move *)order)->holes);
}

static PyObject *report_reread(struct order *order) { return digests_of((struct move *)order); }

static PyObject *submit(struct move terms, enum lane lane) {
    struct move *move = malloc(sizeof *move);
    if (!move) {
        free(terms.order.who.groups);
        return PyErr_NoMemory();
    }
    *move = terms;
    block_share(move->block);
    if (move->run) move->run->references++;
    return PyLong_FromUnsignedLongLong(engine_submit_for_python(&move->order, lane));
}

METHOD(fetch_run) {
    static const struct order_kind kind = {fetch_step, report_fetch, move_release};
    struct move move = {.order.kind = &kind};
    struct stamps *version = &move.version;
    int checks;
    PARSE("O&O&p(KKK)iO&", parse_run, &move.run, parse_block, &move.block, &checks, &version->size,
          &version->mtime, &version->ctime, &move.fd, parse_identity, &move.order.who);
    if (!fits(move.run, move.block)) {
        free(move.order.who.groups);
        return NULL;
    }
    move.checks_version = checks;
    move.offset = move.run->range.offset;
    return submit(move, LANE_FETCH);
}

METHOD(store_block) {
    static const struct order_kind kind = {store_step, report_store, move_release};
    struct move move = {.order.kind = &kind};
    int may_be_sparse;
    PARSE("O&KKp", parse_block, &move.block, &move.file, &move.offset, &may_be_sparse);
    move.may_be_sparse = may_be_sparse;
    return submit(move, LANE_DISK);
}

METHOD(reread_block) {
    static const struct order_kind kind = {reread_step, report_reread, move_release};
    struct move move = {.order.kind = &kind};
    PARSE("O&KK", parse_block, &move.block, &move.file, &move.offset);
    return submit(move, LANE_DISK);
}

METHOD(open_watches) {
    PARSE("");
    int bell = watches_open();
    return bell < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(bell);
}

METHOD(take_stirred) {
    uint64_t nodes[NODES_AT_ONCE];
    PARSE("");
    size_t count = watches_take_stirred(nodes, NODES_AT_ONCE);
    PyObject *list = PyList_New(count);
    for (size_t i = 0; list && i < count; i++) set_item(&list, i, PyLong_FromUnsignedLongLong(nodes[i]));
    return list;
}

METHOD(begin_watch) {
    uint64_t node, size;
    PARSE("KK", &node, &size);
    return watch_begin(node, size) ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

METHOD(end_watch) {
    uint64_t node;
    PARSE("K", &node);
    watch_end(node);
    Py_RETURN_NONE;
}

METHOD(ring_at) {
    uint64_t node, bytes;
    PARSE("KK", &node, &bytes);
    watch_ring_at(node, bytes);
    Py_RETURN_NONE;
}

METHOD(take_reads) {
    uint64_t node;
    struct reads reads;
    PARSE("K", &node);
    watch_take_reads(node, &reads);
    PyObject *ranges = PyList_New(reads.count);
    for (size_t i = 0; ranges && i < reads.count; i++)
        set_item(&ranges, i, Py_BuildValue("KK", reads.ranges[i].offset, reads.ranges[i].size));
    return Py_BuildValue("NKINd", ranges, reads.bytes, reads.uncached,
                         PyBool_FromLong(reads.has_waited), reads.fetch_nanos * 1e-9);
}

static void release_permit(struct order *order) { free(order); }

METHOD(permit) {
    static const struct order_kind kind = {NULL, NULL, release_permit};
    struct permit terms = {.order.kind = &kind, .references = 1};
    struct stamps *version = &terms.version;
    uint64_t node;
    double seconds;
    PARSE("Kd(KKK)iO&", &node, &seconds, &version->size, &version->mtime, &version->ctime,
          &terms.fd, parse_identity, &terms.order.who);
    struct permit *permit = malloc(sizeof *permit);
    if (!permit) {
        free(terms.order.who.groups);
        return PyErr_NoMemory();
    }
    memcpy(permit, &terms, sizeof terms);
    permit->until = nanos_on(CLOCK_MONOTONIC) + seconds * NANOS;
    uint64_t ticket = engine_reserve(&permit->order);
    watch_permit(node, permit);
    return PyLong_FromUnsignedLongLong(ticket);
}

METHOD(revoke_permit) {
    uint64_t node;
    PARSE("K", &node);
    watch_permit(node, NULL);
    Py_RETURN_NONE;
}

METHOD(bytes_fetched) {
    PARSE("");
    return PyLong_FromUnsignedLongLong(fetched_byte_count());
}

PyMethodDef fetch_methods[] = {
    ENTRY(new_block), ENTRY(begin_run), ENTRY(deliver_run), ENTRY(stop_run), ENTRY(let_run_through),
    ENTRY(end_run), ENTRY(fetch_run), ENTRY(store_block), ENTRY(reread_block), ENTRY(open_watches),
    ENTRY(take_stirred), ENTRY(begin_watch), ENTRY(end_watch), ENTRY(ring_at), ENTRY(take_reads),
    ENTRY(permit), ENTRY(revoke_permit), ENTRY(bytes_fetched), {0},
};
