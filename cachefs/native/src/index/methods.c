/* What Python calls in the index. _native.pyi has the signatures. */
#include "../methods.h"

#include <dirent.h>

#include "access.h"
#include "chunk_maps.h"
#include "delegations.h"
#include "locks.h"
#include "node.h"
#include "nodes.h"

METHOD(attach) {
    int device, descriptors;
    PARSE("ii", &device, &descriptors);
    cache_files_attach(device);
    delegations_limit_descriptors(descriptors);
    Py_RETURN_NONE;
}

METHOD(delegate) {
    uint64_t node, file;
    PyObject *packed;
    unsigned flags;
    int reach;
    PARSE("KKSIi", &node, &file, &packed, &flags, &reach);
    const void *attributes = PyBytes_AS_STRING(packed);
    bool done = delegation_set(node, file, attributes, flags, reach);
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

METHOD(permit_fetch) {
    uint64_t node;
    unsigned traits;
    PARSE("KI", &node, &traits);
    return PyBool_FromLong(delegation_permit_fetch(node, traits));
}

METHOD(end_fetch_permit) {
    uint64_t node;
    PARSE("K", &node);
    delegation_end_permit(node);
    Py_RETURN_NONE;
}

METHOD(delegate_unchecked) {
    uint64_t node, file, digest;
    PARSE("KKK", &node, &file, &digest);
    return PyBool_FromLong(delegation_set_unchecked(node, file, digest));
}

METHOD(patch_chunks) {
    uint64_t node, file;
    Py_ssize_t count, start, size;
    const uint8_t *states;
    PARSE("KKnny#", &node, &file, &count, &start, &states, &size);
    if (start < 0 || start + size > count) return PyErr_Format(PyExc_ValueError, "no such chunks");
    return PyBool_FromLong(chunk_map_patch(node, file, count, start, states, size));
}

METHOD(drop_chunks) {
    uint64_t node;
    PARSE("K", &node);
    chunk_map_drop(node);
    Py_RETURN_NONE;
}

METHOD(revoke) {
    uint64_t file;
    PARSE("K", &file);
    return PyBool_FromLong(delegation_revoke(file));
}

METHOD(withdraw) {
    uint64_t file;
    PARSE("K", &file);
    delegation_withdraw(file);
    Py_RETURN_NONE;
}

METHOD(use_folder) {
    int data_folder;
    PARSE("i", &data_folder);
    cache_files_use_folder(data_folder);
    Py_RETURN_NONE;
}

static PyObject *call_on_fd(PyObject *args, int (*call)(int)) {
    int fd, error;
    PARSE("i", &fd);
    Py_BEGIN_ALLOW_THREADS
    error = call(fd);
    Py_END_ALLOW_THREADS
    return PyLong_FromLong(error);
}

METHOD(seal) { return call_on_fd(args, seal); }
METHOD(check_seal) { return call_on_fd(args, seal_check); }

METHOD(list_names) {
    const char *path;
    struct dirent **entries;
    int count;
    PARSE("y", &path);
    Py_BEGIN_ALLOW_THREADS
    count = scandir(path, &entries, NULL, NULL);
    Py_END_ALLOW_THREADS
    if (count < 0) return PyErr_SetFromErrnoWithFilename(PyExc_OSError, path);
    PyObject *names = PyList_New(count);
    for (int i = 0; i < count; i++) {
        if (names) set_item(&names, i, PyUnicode_DecodeFSDefault(entries[i]->d_name));
        free(entries[i]);
    }
    free(entries);
    return names;
}

METHOD(begin_change) {
    int fd, error;
    PARSE("i", &fd);
    struct change *change = malloc(sizeof *change);
    PyObject *capsule = change ? PyCapsule_New(change, NULL, NULL) : PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    error = capsule ? seal_begin_change(change, fd) : ENOMEM;
    Py_END_ALLOW_THREADS
    if (!error) return capsule;
    Py_XDECREF(capsule);
    free(change);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

METHOD(end_change) {
    PyObject *capsule;
    int error;
    PARSE("O", &capsule);
    struct change *change = PyCapsule_GetPointer(capsule, NULL);
    if (!change) return NULL;
    Py_BEGIN_ALLOW_THREADS
    error = seal_end_change(change);
    Py_END_ALLOW_THREADS
    free(change);
    return PyLong_FromLong(error);
}

static PyObject *build_state(struct delegation_state state) {
    return Py_BuildValue("KIN", state.file, state.opens, PyBool_FromLong(state.passthrough));
}

METHOD(recall) {
    uint64_t node;
    PARSE("K", &node);
    return build_state(delegation_recall(node));
}

METHOD(delegation) {
    uint64_t node;
    PARSE("K", &node);
    return build_state(delegation_state(node));
}

static void drop_backing(PyObject *capsule) {
    struct backing *backing = PyCapsule_GetPointer(capsule, NULL);
    backing_close(backing->id);
    free(backing);
}

METHOD(open_backing) {
    struct backing found = {0};
    struct backing *backing;
    PARSE("K", &found.file);
    Py_BEGIN_ALLOW_THREADS
    backing_open(&found);
    Py_END_ALLOW_THREADS
    backing = malloc(sizeof *backing);
    if (!backing) {
        backing_close(found.id);
        return PyErr_NoMemory();
    }
    *backing = found;
    return PyCapsule_New(backing, NULL, drop_backing);
}

METHOD(close_backing) {
    int id;
    PARSE("i", &id);
    backing_close(id);
    Py_RETURN_NONE;
}

METHOD(try_passthrough) {
    int device, fd;
    PARSE("ii", &device, &fd);
    return PyLong_FromLong(try_passthrough(device, fd));
}

METHOD(open) {
    uint64_t node;
    PyObject *capsule;
    PARSE("KO", &node, &capsule);
    struct backing none = {0};
    struct backing *backing = capsule == Py_None ? &none : PyCapsule_GetPointer(capsule, NULL);
    return backing ? PyLong_FromUnsignedLongLong(delegation_open(node, true, backing)) : NULL;
}

METHOD(adopt_handle) {
    uint64_t node, file, fh;
    PyObject *packed;
    int backing_id;
    PARSE("KKSKi", &node, &file, &packed, &fh, &backing_id);
    bool done = delegation_adopt(node, file, (void *)PyBytes_AS_STRING(packed), fh, backing_id);
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

METHOD(close_unused) {
    PARSE("");
    if (!delegations_have_unused()) Py_RETURN_NONE;
    Py_BEGIN_ALLOW_THREADS
    delegations_close_unused();
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

METHOD(count_fetched) {
    uint64_t node;
    int64_t bytes;
    PARSE("KL", &node, &bytes);
    return PyLong_FromLongLong(delegation_count_fetched(node, bytes));
}

METHOD(node_of) {
    uint64_t fh;
    PARSE("K", &fh);
    return PyLong_FromUnsignedLongLong(delegation_node(fh));
}

METHOD(counters) {
    PARSE("");
    struct counters c = delegations_counters();
    return Py_BuildValue("KKKKKKK", c.hits, c.hit_bytes, c.misses, c.miss_bytes,
                         c.passthrough_opens, c.cached_opens, c.cached_open_bytes);
}

METHOD(take_use) {
    uint64_t file;
    PARSE("K", &file);
    return PyFloat_FromDouble(delegation_take_use(file));
}

METHOD(take_uses) {
    PARSE("");
    struct use uses[MAX_USES];
    int count = delegations_take_uses(uses);
    if (count < 0) Py_RETURN_NONE;
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++)
        set_item(&list, i, Py_BuildValue("Kd", uses[i].file, uses[i].time));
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
    return gather(delegations_each_open);
}

METHOD(open_nodes) {
    PARSE("");
    return gather(delegations_each_open_node);
}

METHOD(take_passed) {
    PARSE("");
    return gather(delegations_take_passed);
}

METHOD(serve_nodes) {
    struct node_set *table;
    PARSE("O!", &node_set_type, &table);
    nodes_serve(table);
    Py_RETURN_NONE;
}

METHOD(set_terms) {
    struct terms terms;
    PARSE("dddd", &terms.ttl, &terms.doubted_before, &terms.vouch_seconds, &terms.clock_offset);
    nodes_set_terms(terms);
    Py_RETURN_NONE;
}

METHOD(relay_thread) {
    unsigned thread;
    int is_relayed;
    PARSE("Ip", &thread, &is_relayed);
    thread_set_relayed(thread, is_relayed);
    Py_RETURN_NONE;
}

METHOD(take_busy_folders) {
    PARSE("");
    struct folder_use uses[MAX_BUSY_FOLDERS];
    size_t count = nodes_take_busy(uses);
    PyObject *list = PyList_New(count);
    for (size_t i = 0; list && i < count; i++)
        set_item(&list, i, Py_BuildValue("KII", uses[i].folder, uses[i].hits, uses[i].misses));
    return list;
}

METHOD(require_passes) {
    PARSE("");
    access_require_checks();
    Py_RETURN_NONE;
}

METHOD(clear_passes) {
    PARSE("");
    access_clear();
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
    double until;
    PARSE("IKd", &identity, &folder, &until);
    allow_to_enter(access_right(identity, until), folder);
    Py_RETURN_NONE;
}

METHOD(add_reader) {
    uint64_t node;
    unsigned identity;
    double until;
    PARSE("KId", &node, &identity, &until);
    delegation_add_reader(node, access_right(identity, until), NULL);
    Py_RETURN_NONE;
}

METHOD(define_identity) {
    unsigned identity;
    struct identity who;
    PARSE("IO&", &identity, parse_identity, &who);
    identity_define(identity, who);
    Py_RETURN_NONE;
}

METHOD(last_reader) {
    uint64_t node;
    struct identity who;
    PARSE("K", &node);
    if (!delegation_last_reader(node, &who)) Py_RETURN_NONE;
    PyObject *groups = PyList_New(who.count);
    for (size_t i = 0; groups && i < who.count; i++)
        set_item(&groups, i, PyLong_FromUnsignedLong(who.groups[i]));
    free(who.groups);
    return Py_BuildValue("IIN", who.uid, who.gid, groups);
}

METHOD(share_lock) {
    uint64_t number, owner, fh;
    PARSE("KKK", &number, &owner, &fh);
    return PyBool_FromLong(locks_share(number, owner, fh));
}

METHOD(claim_locks) {
    uint64_t number;
    PARSE("K", &number);
    PyObject *list = PyList_New(0);
    for (struct holder *holder = locks_claim(number), *next; holder; holder = next) {
        PyObject *item = list ? Py_BuildValue("KK", holder->owner, holder->fh) : NULL;
        if (!item || PyList_Append(list, item)) Py_CLEAR(list);
        Py_XDECREF(item);
        next = holder->next;
        free(holder);
    }
    return list;
}

METHOD(unclaim_locks) {
    uint64_t number;
    PARSE("K", &number);
    locks_unclaim(number);
    Py_RETURN_NONE;
}

METHOD(watch_closes) {
    uint64_t node;
    PARSE("K", &node);
    locks_watch(node);
    Py_RETURN_NONE;
}

METHOD(unwatch_closes) {
    uint64_t node;
    unsigned count;
    PARSE("KI", &node, &count);
    locks_unwatch(node, count);
    Py_RETURN_NONE;
}

PyMethodDef index_methods[] = {
    ENTRY(define_identity), ENTRY(last_reader),
    ENTRY(attach), ENTRY(delegate), ENTRY(revoke), ENTRY(withdraw), ENTRY(use_folder),
    ENTRY(permit_fetch), ENTRY(end_fetch_permit), ENTRY(delegate_unchecked),
    ENTRY(patch_chunks), ENTRY(drop_chunks), ENTRY(list_names),
    ENTRY(seal), ENTRY(check_seal), ENTRY(begin_change), ENTRY(end_change),
    ENTRY(recall), ENTRY(delegation), ENTRY(open_backing), ENTRY(close_backing),
    ENTRY(try_passthrough), ENTRY(open), ENTRY(adopt_handle), ENTRY(close_unused),
    ENTRY(count_fetched), ENTRY(node_of), ENTRY(counters), ENTRY(take_use), ENTRY(take_uses),
    ENTRY(open_files), ENTRY(open_nodes), ENTRY(take_passed), ENTRY(serve_nodes),
    ENTRY(set_terms), ENTRY(relay_thread), ENTRY(take_busy_folders),
    ENTRY(require_passes), ENTRY(clear_passes), ENTRY(bind_caller), ENTRY(let_enter),
    ENTRY(add_reader), ENTRY(share_lock), ENTRY(claim_locks), ENTRY(unclaim_locks),
    ENTRY(watch_closes), ENTRY(unwatch_closes), {0},
};
