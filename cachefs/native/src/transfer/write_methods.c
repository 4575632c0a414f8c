/* What Python calls for writes. _native.pyi has the signatures. */
#include "../methods.h"

#include "writes.h"

#define SPOOL "spool"
#define DELEGATION "write delegation"

/* The interpreter's lock guards `owners`: the engine, and a capsule if it takes requests. */
struct owned { struct write_delegation delegation; Py_buffer data; int owners; };

static void drop_spool(PyObject *capsule) { spool_let_go(PyCapsule_GetPointer(capsule, SPOOL)); }

static int parse_spool(PyObject *object, void *spool) {
    *(void **)spool = object == Py_None ? NULL : PyCapsule_GetPointer(object, SPOOL);
    return !PyErr_Occurred();
}

METHOD(new_spool) {
    uint64_t file, start, end;
    PARSE("KKK", &file, &start, &end);
    struct spool *spool = spool_new(file, start, end);
    PyObject *capsule = spool ? PyCapsule_New(spool, SPOOL, drop_spool) : PyErr_NoMemory();
    if (!capsule) spool_let_go(spool);
    return capsule;
}

METHOD(add_to_spool) {
    struct spool *spool;
    uint64_t offset;
    Py_buffer data;
    PARSE("O&Ky*", parse_spool, &spool, &offset, &data);
    bool is_taken = spool_add(spool, offset, data.buf, data.len);
    PyBuffer_Release(&data);
    return PyBool_FromLong(is_taken);
}

METHOD(finish_spool) {
    struct spool *spool;
    uint64_t size;
    PARSE("O&K", parse_spool, &spool, &size);
    struct order *order = spool_finish(spool, size);
    if (!order) return PyErr_NoMemory();
    return PyLong_FromUnsignedLongLong(engine_submit_for_python(order, LANE_DISK));
}

static PyObject *report(struct order *order) {
    struct write_delegation *self = (void *)order;
    const struct write_report *r = &self->report;
    PyObject *spans = PyList_New(r->count);
    for (size_t i = 0; spans && i < r->count; i++)
        set_item(&spans, i, Py_BuildValue("KKi", r->spans[i].start, r->spans[i].end,
                                          r->spans[i].is_stored));
    const char *found = r->has_stamps || r->has_changed ? (const char *)&r->found : NULL;
    return Py_BuildValue("NKK(KK)iiiiy#dy#K(KK)K", spans, (uint64_t)self->size, r->bytes,
                         r->last.start, r->last.end, r->error, r->has_changed, r->has_strayed,
                         r->is_flushed, found, (Py_ssize_t)sizeof r->found, r->stat_nanos * 1e-9,
                         r->head, (Py_ssize_t)r->head_size, r->unanswered, r->handed_back[0],
                         r->handed_back[1], r->release);
}

static void disown(struct owned *owned) {
    if (!--owned->owners) free(owned);
}

static void release(struct order *order) {
    struct owned *owned = (void *)order;
    spool_let_go(owned->delegation.spool);
    free(owned->delegation.report.spans);
    PyBuffer_Release(&owned->data);
    disown(owned);
}

/* The engine owns it. `common` is (who, fd, spool, terms). */
static struct owned *new_delegation(PyObject *common) {
    static const struct order_kind kind = {NULL, report, release};
    struct write_delegation self = {.order.kind = &kind};
    const char *known;
    Py_ssize_t size;
    int has_stamps, checks, appends, syncs;
    double seconds;
    if (!PyArg_ParseTuple(common, "O&iO&(y#ppppd)", parse_identity, &self.order.who, &self.fd,
                          parse_spool, &self.spool, &known, &size, &has_stamps, &checks, &appends,
                          &syncs, &seconds))
        return NULL;
    struct owned *owned = size == sizeof self.terms.known ? malloc(sizeof *owned) : NULL;
    if (!owned) {
        free(self.order.who.groups);
        return (void *)PyErr_NoMemory();
    }
    self.terms = (struct write_terms){{0}, has_stamps, checks, appends, syncs, seconds * NANOS};
    memcpy(&self.terms.known, known, size);
    if (self.spool) spool_share(self.spool);
    *owned = (struct owned){.delegation = self, .owners = 1};
    return owned;
}

METHOD(write_one) {
    PyObject *common;
    uint64_t offset;
    Py_buffer data;
    PARSE("O!Ky*", &PyTuple_Type, &common, &offset, &data);
    struct owned *owned = new_delegation(common);
    if (!owned) {
        PyBuffer_Release(&data);
        return NULL;
    }
    struct write_delegation *self = &owned->delegation;
    owned->data = data;
    self->only.data = data.buf;
    self->only.size = data.len;
    self->only.offset = offset;
    uint64_t ticket = engine_reserve(&self->order);
    writes_make_one(self);
    return PyLong_FromUnsignedLongLong(ticket);
}

static void drop_delegation(PyObject *capsule) {
    disown(PyCapsule_GetPointer(capsule, DELEGATION));
}

static int parse_delegation(PyObject *object, void *delegation) {
    *(void **)delegation = PyCapsule_GetPointer(object, DELEGATION);
    return !PyErr_Occurred();
}

METHOD(delegate_writes) {
    PyObject *common;
    struct write_requests requests = {0};
    int sets_times, closes;
    const char *magics;
    Py_ssize_t size;
    PARSE("O!(KKKKKppy#)", &PyTuple_Type, &common, &requests.node, &requests.fh, &requests.start,
          &requests.end, &requests.shown_ino, &sets_times, &closes, &magics, &size);
    if (size > MAGIC_BYTES - 2) return PyErr_Format(PyExc_ValueError, "the magics are too long");
    requests.sets_times = sets_times;
    requests.closes = closes;
    memcpy(requests.magics, magics, size);
    struct owned *owned = new_delegation(common);
    if (!owned) return NULL;
    struct write_delegation *self = &owned->delegation;
    PyObject *capsule = PyCapsule_New(owned, DELEGATION, drop_delegation);
    if (!capsule) {
        engine_release(&self->order);
        return NULL;
    }
    owned->owners++;
    self->requests = requests;
    uint64_t ticket = engine_reserve(&self->order);
    writes_delegate(self);
    return Py_BuildValue("NK", capsule, ticket);
}

METHOD(recall_writes) {
    struct write_delegation *self;
    PARSE("O&", parse_delegation, &self);
    writes_recall(self);
    Py_RETURN_NONE;
}

METHOD(delegated_size) {
    struct write_delegation *self;
    PARSE("O&", parse_delegation, &self);
    return PyLong_FromUnsignedLongLong(self->size);
}

METHOD(answer_write) {
    uint64_t unique;
    int error;
    uint32_t size;
    PARSE("KiI", &unique, &error, &size);
    writes_answer(unique, error, size);
    Py_RETURN_NONE;
}

METHOD(answer_release) {
    uint64_t unique;
    PARSE("K", &unique);
    writes_answer_release(unique);
    Py_RETURN_NONE;
}

PyMethodDef write_methods[] = {
    ENTRY(new_spool), ENTRY(add_to_spool), ENTRY(finish_spool), ENTRY(write_one),
    ENTRY(delegate_writes), ENTRY(recall_writes), ENTRY(delegated_size), ENTRY(answer_write),
    ENTRY(answer_release), {0},
};
