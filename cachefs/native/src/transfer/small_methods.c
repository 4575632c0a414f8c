/* What Python calls for small files. _native.pyi has the signatures. */
#include "../methods.h"

#include "small_files.h"

static const char name[] = "small file";

static void drop(PyObject *capsule) {
    struct small_file *file = PyCapsule_GetPointer(capsule, name);
    small_file_unlist(file);
    small_file_unref(file);
}

PyObject *wrap_small_file(struct small_file *file) {
    PyObject *capsule = PyCapsule_New(file, name, drop);
    if (capsule) return capsule;
    small_file_unlist(file);
    small_file_unref(file);
    return NULL;
}

static int parse_file(PyObject *capsule, void *file) {
    *(void **)file = PyCapsule_GetPointer(capsule, name);
    return *(void **)file != NULL;
}

METHOD(new_small_file) {
    const char *path, *packed;
    Py_ssize_t packed_size, length;
    unsigned traits;
    uint64_t node, number;
    struct attributes version;
    PARSE("yy#nIKK", &path, &packed, &packed_size, &length, &traits, &node, &number);
    if (packed_size != sizeof version) return PyErr_Format(PyExc_ValueError, "no attributes");
    memcpy(&version, packed, sizeof version);
    if (version.size > MOST_SMALL_BYTES || (size_t)length > version.size)
        return PyErr_Format(PyExc_ValueError, "not a small file");
    struct small_file *file = small_file_new(path);
    if (!file) return PyErr_NoMemory();
    file->node = node;
    file->file = number;
    file->version = version;
    file->length = length;
    file->traits = traits;
    if (node) small_file_list(file);
    return wrap_small_file(file);
}

METHOD(end_small_file) {
    struct small_file *file;
    PARSE("O&", parse_file, &file);
    small_file_unlist(file);
    Py_RETURN_NONE;
}

METHOD(small_file_state) {
    struct small_file *file;
    PARSE("O&", parse_file, &file);
    return PyLong_FromLong(file->state);
}

METHOD(small_file_use) {
    struct small_file *file;
    uint64_t served, reached;
    PARSE("O&", parse_file, &file);
    small_file_use(file, &served, &reached);
    return Py_BuildValue("KK", served, reached);
}

METHOD(small_file_bytes) {
    struct small_file *file;
    PARSE("O&", parse_file, &file);
    if (file->state != SMALL_ARRIVED) Py_RETURN_NONE;
    return PyBytes_FromStringAndSize(file->data, file->length);
}

METHOD(fill_small_file) {
    struct small_file *file;
    const char *data;
    Py_ssize_t size;
    PARSE("O&z#", parse_file, &file, &data, &size);
    small_file_fill(file, (size_t)size == file->length ? data : NULL);
    Py_RETURN_NONE;
}

METHOD(add_small_open) {
    struct small_file *file;
    uint64_t unique;
    PARSE("O&K", parse_file, &file, &unique);
    small_file_add_open(file, unique);
    Py_RETURN_NONE;
}

METHOD(send_small_opens_on) {
    struct small_file *file;
    PARSE("O&", parse_file, &file);
    small_file_send_opens_on(file);
    Py_RETURN_NONE;
}

METHOD(take_small_totals) {
    PARSE("");
    struct small_totals t = small_files_take_totals();
    return Py_BuildValue("KdKK", t.bytes, t.nanos * 1e-9, t.opens, t.open_bytes);
}

static struct small_order *new_order(const struct order_kind *kind, PyObject *files) {
    size_t count = PyList_GET_SIZE(files);
    struct small_order *self = calloc(1, sizeof *self + count * sizeof *self->items);
    if (!self) return (void *)PyErr_NoMemory();
    for (size_t i = 0; i < count; i++) {
        if (parse_file(PyList_GET_ITEM(files, i), &self->items[i].file)) continue;
        free(self);
        return NULL;
    }
    for (size_t i = 0; i < count; i++) self->items[i].file->references++;
    self->order.kind = kind;
    self->count = count;
    return self;
}

static PyObject *report_bytes(struct order *order) {
    return PyLong_FromUnsignedLongLong(((struct small_order *)order)->bytes);
}

static PyObject *report_items(struct order *order) {
    struct small_order *self = (void *)order;
    PyObject *list = PyList_New(self->count);
    for (size_t i = 0; list && i < self->count; i++) {
        struct small_item *item = &self->items[i];
        size_t length = item->file->length;
        Py_ssize_t size = length < sizeof item->head ? length : sizeof item->head;
        set_item(&list, i, Py_BuildValue("iKy#", item->error, item->digest, item->head, size));
    }
    return list;
}

static const struct order_kind reading = {small_order_read, report_bytes, small_order_release};
static const struct order_kind storing = {small_order_store, report_items, small_order_release};
static const struct order_kind hashing = {small_order_hash, report_items, small_order_release};

METHOD(read_small_files) {
    struct identity who;
    int root, is_awaited;
    const char *above;
    PyObject *files;
    PARSE("O&iyO!p", parse_identity, &who, &root, &above, &PyList_Type, &files, &is_awaited);
    char *copy = *above ? strdup(above) : NULL;
    struct small_order *self = *above && !copy ? (void *)PyErr_NoMemory() : new_order(&reading, files);
    if (!self) {
        free(copy);
        free(who.groups);
        return NULL;
    }
    self->order.who = who;
    self->root = root;
    self->above = copy;
    if (is_awaited)
        return PyLong_FromUnsignedLongLong(engine_submit_for_python(&self->order, LANE_FETCH));
    engine_submit(&self->order, LANE_FETCH);
    return PyLong_FromLong(0);
}

/* One call takes them all: after each, its thread would wait for the interpreter's lock. */
METHOD(receive_small_files) {
    int socket;
    PyObject *files;
    const char *digests;
    Py_ssize_t size;
    PARSE("iO!y#", &socket, &PyList_Type, &files, &digests, &size);
    if ((size_t)size != PyList_GET_SIZE(files) * sizeof(uint64_t))
        return PyErr_Format(PyExc_ValueError, "not a hash for each file");
    struct small_order *self = new_order(NULL, files);
    if (!self) return NULL;
    Py_BEGIN_ALLOW_THREADS
    int broken = 0;
    for (struct small_item *item = self->items; item < self->items + self->count; item++) {
        memcpy(&item->digest, digests + (item - self->items) * sizeof(uint64_t), sizeof(uint64_t));
        item->error = broken ? broken : small_file_receive(item->file, socket, item->digest);
        if (item->error != EBADMSG) broken = item->error;
    }
    Py_END_ALLOW_THREADS
    PyObject *errors = PyList_New(self->count);
    for (size_t i = 0; errors && i < self->count; i++)
        set_item(&errors, i, PyLong_FromLong(self->items[i].error));
    small_order_release(&self->order);
    return errors;
}

static PyObject *submit_to_disk(const struct order_kind *kind, PyObject *args) {
    PyObject *files;
    PARSE("O!", &PyList_Type, &files);
    struct small_order *self = new_order(kind, files);
    if (!self) return NULL;
    return PyLong_FromUnsignedLongLong(engine_submit_for_python(&self->order, LANE_DISK));
}

METHOD(store_small_files) { return submit_to_disk(&storing, args); }
METHOD(hash_small_files) { return submit_to_disk(&hashing, args); }

PyMethodDef small_methods[] = {
    ENTRY(new_small_file), ENTRY(end_small_file), ENTRY(small_file_state), ENTRY(small_file_use),
    ENTRY(small_file_bytes), ENTRY(fill_small_file), ENTRY(add_small_open),
    ENTRY(send_small_opens_on), ENTRY(take_small_totals), ENTRY(read_small_files),
    ENTRY(receive_small_files), ENTRY(store_small_files), ENTRY(hash_small_files), {0},
};
