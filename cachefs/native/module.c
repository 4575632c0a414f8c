/* The Python face of the front. _native.pyi describes it. */
#include "methods.h"

#include "batch.h"
#include "closer.h"
#include "grants.h"
#include "locks.h"
#include "names.h"
#include "openers.h"
#include "passes.h"
#include "reads.h"
#include "relay.h"
#include "stalls.h"
#include "streaks.h"

/* Sets a list's item, or drops the list if the item could not be made. */
static void put(PyObject **list, size_t index, PyObject *item) {
    if (item) PyList_SetItem(*list, index, item);
    else Py_CLEAR(*list);
}

METHOD(attach) {
    int device, data_folder, descriptors;
    PARSE("iii", &device, &data_folder, &descriptors);
    grants_attach(device, data_folder, descriptors);
    Py_RETURN_NONE;
}

METHOD(start) {
    int device, pyfuse3, extras, ended, processors;
    PARSE("iiiii", &device, &pyfuse3, &extras, &ended, &processors);
    errno = relay_start(device, pyfuse3, extras, ended, processors);
    if (errno) return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

METHOD(stop) {
    PARSE("");
    relay_stop();
    Py_RETURN_NONE;
}

METHOD(failure) {
    PARSE("");
    return PyLong_FromLong(relay_failure());
}

METHOD(send_barrier) {
    uint64_t token;
    bool sent;
    PARSE("K", &token);
    Py_BEGIN_ALLOW_THREADS
    sent = relay_barrier(token);
    Py_END_ALLOW_THREADS
    return sent ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

METHOD(stall_age) {
    PARSE("");
    return PyLong_FromUnsignedLong(stalls_age());
}

METHOD(keep_off_disk) {
    int off;
    PARSE("p", &off);
    off ? stalls_suspend(relay) : stalls_resume();
    Py_RETURN_NONE;
}

METHOD(grant) {
    uint64_t node, file;
    PyObject *packed;
    unsigned flags;
    double until;
    Py_buffer chunks;
    PARSE("KKSIdz*", &node, &file, &packed, &flags, &until, &chunks);
    const char *attributes = PyBytes_AS_STRING(packed);
    bool done = grant_set(node, file, attributes, flags, until, chunks.buf, chunks.len);
    PyBuffer_Release(&chunks);
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

METHOD(revoke) {
    uint64_t file;
    PARSE("K", &file);
    return PyBool_FromLong(grant_revoke(file));
}

METHOD(withdraw) {
    uint64_t file;
    PARSE("K", &file);
    grant_withdraw(file);
    Py_RETURN_NONE;
}

METHOD(note_changing) {
    uint64_t file;
    int is_changing;
    PARSE("Kp", &file, &is_changing);
    grants_note_changing(file, is_changing);
    Py_RETURN_NONE;
}

METHOD(doubt_until) {
    double until;
    PARSE("d", &until);
    grants_doubt_until(until);
    Py_RETURN_NONE;
}

static PyObject *build_state(struct grant_state state) {
    return Py_BuildValue("KIN", state.file, state.opens, PyBool_FromLong(state.passthrough));
}

METHOD(end) {
    uint64_t node;
    PARSE("K", &node);
    return build_state(grant_end(node));
}

METHOD(state) {
    uint64_t node;
    PARSE("K", &node);
    return build_state(grant_state(node));
}

static void drop_backing(PyObject *capsule) {
    struct backing *backing = PyCapsule_GetPointer(capsule, NULL);
    backing_close(backing->id), free(backing);
}

METHOD(open_backing) {
    struct backing found = {0}, *backing;
    PARSE("K", &found.file);
    Py_BEGIN_ALLOW_THREADS
    backing_open(&found);
    Py_END_ALLOW_THREADS
    if (!(backing = malloc(sizeof *backing))) return backing_close(found.id), PyErr_NoMemory();
    *backing = found;
    return PyCapsule_New(backing, NULL, drop_backing);
}

METHOD(open) {
    uint64_t node;
    PyObject *capsule;
    PARSE("KO", &node, &capsule);
    struct backing none = {0};
    struct backing *backing = capsule == Py_None ? &none : PyCapsule_GetPointer(capsule, NULL);
    return backing ? PyLong_FromUnsignedLongLong(grant_open(node, true, backing)) : NULL;
}

METHOD(close_unused) {
    PARSE("");
    if (!grants_have_unused()) Py_RETURN_NONE;
    Py_BEGIN_ALLOW_THREADS
    grants_close_unused();
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

METHOD(count_fetched) {
    uint64_t node;
    int64_t bytes;
    PARSE("KL", &node, &bytes);
    return PyLong_FromLongLong(grant_count_fetched(node, bytes));
}

METHOD(node_of) {
    uint64_t fh;
    PARSE("K", &fh);
    return PyLong_FromUnsignedLongLong(grant_node(fh));
}

/* Owns a write's bytes for as long as a view of them lives. */
struct owner { PyObject_HEAD struct payload payload; };

static int owner_lend(PyObject *self, Py_buffer *view, int flags) {
    struct payload *payload = &((struct owner *)self)->payload;
    return PyBuffer_FillInfo(view, self, payload->data, payload->size, true, flags);
}

static void owner_free(PyObject *self) {
    free(((struct owner *)self)->payload.data);
    PyObject_Free(self);
}

static PyTypeObject owner_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "_native.Payload",
    .tp_basicsize = sizeof(struct owner),
    .tp_dealloc = owner_free,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = owner_lend},
    .tp_flags = Py_TPFLAGS_DEFAULT,
};

static PyObject *view_of(struct payload payload) {
    struct owner *owner = PyObject_New(struct owner, &owner_type);
    if (!owner) return free(payload.data), NULL;
    owner->payload = payload;
    PyObject *view = PyMemoryView_FromObject((PyObject *)owner);
    Py_DECREF(owner);
    return view;
}

METHOD(take_payload) {
    const char *token;
    Py_ssize_t size;
    struct payload payload;
    PARSE("y#", &token, &size);
    if (size != sizeof payload) return PyErr_Format(PyExc_ValueError, "not a relayed write");
    memcpy(&payload, token, size);
    return Py_BuildValue("NINK", view_of(payload), payload.flags,
                         PyBool_FromLong(payload.from_mapping), payload.unique);
}

METHOD(begin_streak) {
    struct streak_terms terms;
    PARSE("KKIndd", &terms.fh, &terms.end, &terms.flags, &terms.most_bytes, &terms.seconds,
          &terms.idle_seconds);
    return PyLong_FromLong(streak_begin(terms));
}

METHOD(serve_streak) {
    int number, fd;
    ssize_t result;
    PARSE("ii", &number, &fd);
    Py_BEGIN_ALLOW_THREADS result = streak_serve(number, fd);
    Py_END_ALLOW_THREADS
    if (result < 0) return errno = -result, PyErr_SetFromErrno(PyExc_OSError);
    return PyLong_FromSsize_t(result);
}

METHOD(stop_streak) {
    int number;
    PARSE("i", &number);
    streak_stop(number);
    Py_RETURN_NONE;
}

METHOD(end_of_streak) {
    int number;
    PARSE("i", &number);
    return PyLong_FromUnsignedLongLong(streak_end(number));
}

METHOD(take_streak) {
    int number;
    struct payload *written;
    PARSE("i", &number);
    size_t count = streak_take(number, &written);
    PyObject *list = PyList_New(count);
    for (size_t i = 0; i < count; i++)
        if (list) put(&list, i, view_of(written[i]));
        else free(written[i].data);
    return list;
}

METHOD(finish_streak) {
    int number, error;
    PARSE("ii", &number, &error);
    streak_finish(number, error);
    Py_RETURN_NONE;
}

METHOD(claim_locks) {
    uint64_t number;
    PARSE("K", &number);
    PyObject *list = PyList_New(0);
    for (struct holder *holder = locks_claim(number), *next; holder; holder = next) {
        PyObject *item = list ? Py_BuildValue("KK", holder->owner, holder->fh) : NULL;
        if (!item || PyList_Append(list, item)) Py_CLEAR(list);
        Py_XDECREF(item);
        next = holder->next, free(holder);
    }
    return list;
}

METHOD(unclaim_locks) {
    uint64_t number;
    PARSE("K", &number);
    locks_unclaim(number);
    Py_RETURN_NONE;
}

METHOD(unwatch_closes) {
    uint64_t node;
    unsigned count;
    PARSE("KI", &node, &count);
    locks_unwatch(node, count);
    Py_RETURN_NONE;
}

METHOD(take_use) {
    uint64_t file;
    PARSE("K", &file);
    return PyFloat_FromDouble(grant_take_use(file));
}

METHOD(take_uses) {
    PARSE("");
    struct use uses[MAX_USES];
    int count = grants_take_uses(uses);
    if (count < 0) Py_RETURN_NONE;
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++)
        put(&list, i, Py_BuildValue("Kd", uses[i].file, uses[i].time));
    return list;
}

/* Runs under the table's lock, so it makes only integers, which never start the collector. */
static void append(void *list, uint64_t file) {
    PyObject *number = PyErr_Occurred() ? NULL : PyLong_FromUnsignedLongLong(file);
    if (number) PyList_Append(list, number);
    Py_XDECREF(number);
}

static PyObject *gather(void (*each)(void (*)(void *, uint64_t), void *)) {
    PyObject *list = PyList_New(0);
    if (list) each(append, list);
    if (PyErr_Occurred()) Py_CLEAR(list);
    return list;
}

METHOD(open_files) {
    PARSE("");
    return gather(grants_each_open);
}

METHOD(open_nodes) {
    PARSE("");
    return gather(grants_each_open_node);
}

METHOD(take_passed) {
    PARSE("");
    return gather(grants_take_passed);
}

METHOD(offer_names) {
    uint64_t folder, node;
    PyObject *names, *name;
    double until;
    PARSE("KO!d", &folder, &PyList_Type, &names, &until);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(names); i++) {
        if (!PyArg_ParseTuple(PyList_GET_ITEM(names, i), "SK", &name, &node)) return NULL;
        name_offer(folder, PyBytes_AS_STRING(name), node);
        grant_renew(node, until);
    }
    Py_RETURN_NONE;
}

METHOD(take_back_name) {
    uint64_t folder;
    const char *name;
    PARSE("Ky", &folder, &name);
    double seconds = 0;
    uint64_t lookups = name_take_back(folder, name, &seconds);
    return Py_BuildValue("Kd", lookups, seconds);
}

METHOD(lent_nodes) {
    PARSE("");
    return gather(names_each_lent);
}

METHOD(relay_lookups) {
    unsigned thread;
    PARSE("I", &thread);
    names_relay_for(thread);
    Py_RETURN_NONE;
}

METHOD(keep_one_copy) {
    PARSE("");
    reads_keep_one_copy();
    Py_RETURN_NONE;
}

METHOD(note_openers) {
    int table;
    PARSE("i", &table);
    if ((errno = openers_attach(table))) return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

METHOD(require_passes) {
    PARSE("");
    passes_require();
    Py_RETURN_NONE;
}

METHOD(clear_passes) {
    PARSE("");
    passes_clear();
    Py_RETURN_NONE;
}

METHOD(bind_caller) {
    unsigned thread, uid, gid, identity;
    double until;
    PARSE("IIIId", &thread, &uid, &gid, &identity, &until);
    caller_bind(thread, uid, gid, identity, until);
    Py_RETURN_NONE;
}

METHOD(let_enter) {
    unsigned identity;
    uint64_t folder;
    PyObject *packed;
    double until;
    PARSE("IKSd", &identity, &folder, &packed, &until);
    pass_to_enter(identity, folder, PyBytes_AS_STRING(packed), until);
    Py_RETURN_NONE;
}

METHOD(add_reader) {
    uint64_t node;
    unsigned identity;
    double until;
    PARSE("KId", &node, &identity, &until);
    grant_add_reader(node, identity, until);
    Py_RETURN_NONE;
}

METHOD(take_busy_folders) {
    PARSE("");
    struct folder_use uses[MAX_BUSY_FOLDERS];
    size_t count = names_take_busy(uses);
    PyObject *list = PyList_New(count);
    for (size_t i = 0; list && i < count; i++)
        put(&list, i, Py_BuildValue("KK", uses[i].folder, uses[i].lookups));
    return list;
}

/* Each item is (path, size) to read, or (path, bytes) to write. */
static PyObject *run_batch(PyObject *args, bool writing) {
    int folder;
    PyObject *items;
    PARSE("iO!", &folder, &PyTuple_Type, &items);
    Py_ssize_t count = PyTuple_GET_SIZE(items);
    if (count > MAX_BATCH) return PyErr_Format(PyExc_ValueError, "the batch is too long");
    struct whole_file files[MAX_BATCH] = {0};
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        PyObject *second, *data = NULL;
        if (PyArg_ParseTuple(PyTuple_GET_ITEM(items, i), "yO", &files[i].path, &second))
            data = writing ? PyBytes_FromObject(second)
                           : PyBytes_FromStringAndSize(NULL, PyLong_AsSsize_t(second));
        if (data) files[i].data = PyBytes_AS_STRING(data), files[i].size = PyBytes_GET_SIZE(data);
        put(&list, i, data);
    }
    if (!list) return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < count; i++) (writing ? batch_write : batch_read)(folder, &files[i]);
    Py_END_ALLOW_THREADS
    for (Py_ssize_t i = 0; list && i < count; i++) {
        struct whole_file *f = &files[i];
        PyObject *data = PyList_GET_ITEM(list, i);
        put(&list, i, writing   ? PyBool_FromLong(f->done)
                      : f->done ? Py_BuildValue("OKLL", data, f->ino, f->mtime, f->ctime)
                                : Py_NewRef(Py_None));
    }
    return list;
}

METHOD(read_files) { return run_batch(args, false); }
METHOD(write_files) { return run_batch(args, true); }

METHOD(list_folder) {
    int folder, count;
    uint64_t device;
    uint16_t number;
    PARSE("iKH", &folder, &device, &number);
    struct page *page = malloc(sizeof *page);
    if (!page) return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    count = batch_list(folder, device, number, page);
    Py_END_ALLOW_THREADS
    PyObject *list = count < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        struct listed *entry = &page->entries[i];
        Py_ssize_t size = sizeof entry->attributes;
        put(&list, i, Py_BuildValue("yy#", entry->name, &entry->attributes, size));
    }
    free(page);
    return list;
}

METHOD(counters) {
    PARSE("");
    struct counters c = grants_counters();
    return Py_BuildValue("KKKKKKK", c.hits, c.hit_bytes, c.misses, c.miss_bytes, c.passthrough_opens,
                         c.cached_opens, c.cached_open_bytes);
}

METHOD(try_passthrough) {
    int device, fd;
    PARSE("ii", &device, &fd);
    return PyLong_FromLong(try_passthrough(device, fd));
}

METHOD(start_closer) {
    int report;
    PARSE("i", &report);
    pid_t pid = closer_start(report);
    return pid < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(pid);
}

static PyMethodDef methods[] = {
    ENTRY(start), ENTRY(stop), ENTRY(failure), ENTRY(send_barrier), ENTRY(stall_age),
    ENTRY(keep_off_disk), ENTRY(grant), ENTRY(revoke), ENTRY(withdraw), ENTRY(end),
    ENTRY(state), ENTRY(open_backing), ENTRY(open), ENTRY(close_unused), ENTRY(count_fetched),
    ENTRY(node_of), ENTRY(take_payload), ENTRY(claim_locks), ENTRY(unclaim_locks),
    ENTRY(begin_streak), ENTRY(serve_streak), ENTRY(stop_streak), ENTRY(end_of_streak),
    ENTRY(take_streak), ENTRY(finish_streak),
    ENTRY(unwatch_closes), ENTRY(take_use), ENTRY(take_uses), ENTRY(open_files),
    ENTRY(open_nodes), ENTRY(take_passed), ENTRY(offer_names), ENTRY(take_back_name),
    ENTRY(take_busy_folders), ENTRY(read_files), ENTRY(write_files), ENTRY(list_folder),
    ENTRY(note_openers), ENTRY(start_closer), ENTRY(lent_nodes),
    ENTRY(counters), ENTRY(try_passthrough), ENTRY(doubt_until), ENTRY(keep_one_copy),
    ENTRY(require_passes), ENTRY(clear_passes), ENTRY(bind_caller), ENTRY(let_enter),
    ENTRY(add_reader),
    ENTRY(relay_lookups),
    ENTRY(attach), ENTRY(note_changing), {0},
};

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1,
                                 .m_methods = methods};
    PyObject *made = PyType_Ready(&owner_type) ? NULL : PyModule_Create(&module);
    if (made && PyModule_AddFunctions(made, journal_methods)) Py_CLEAR(made);
    return made;
}
