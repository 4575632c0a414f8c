/* The requests that the threads answer without Python. */
#include "serve.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "../engine/hash.h"
#include "../index/access.h"
#include "../index/capabilities.h"
#include "../index/delegations.h"
#include "../index/locks.h"
#include "../index/nodes.h"
#include "../journal/pending.h"
#include "../index/answers.h"
#include "../transfer/small_files.h"
#include "probes.h"
#include "reads.h"
#include "stalls.h"
#include "turns.h"

#define OPEN_TO_EXECUTE 0x20

bool serve_allowed_open(int device, struct fuse_in_header *in) {
    uint64_t number;
    if (!node_is_sure(in->nodeid, false, &number)) return false;
    /* We see no read of a passed-through handle, so its cache file is checked at each open: here
     * if it joins other handles, and in `backing_open` if it is the first. */
    struct delegation_state state = delegation_state(in->nodeid);
    if (state.passthrough) {
        if (!disk_begin(in)) return false;
        bool is_sealed = cache_file_is_sealed(state.file);
        if (!disk_end()) return true;
        if (!is_sealed) return false;
    }
    struct backing backing = {0};
    struct open_reply out = {delegation_open(in->nodeid, false, &backing), FOPEN_KEEP_CACHE, 0};
    if (!out.fh && backing.file && disk_begin(in)) {
        bool opened = backing_open(&backing);
        bool ours = disk_end();
        if (opened && ours) out.fh = delegation_open(in->nodeid, false, &backing);
        backing_close(backing.id);
        if (!ours) return true;
    }
    if (!out.fh) return false;
    delegation_describe(&out, locks_are_watched(in->nodeid));
    handle_opened(in, in->nodeid, out.fh);
    return reply(device, in->unique, 0, &out, sizeof out);
}

bool serve_open_by_probe(int device, const struct fuse_in_header *in) {
    struct question question;
    question_text text;
    return nodes_ask_to_open(in, &question, text) && probe_begin(device, in, &question, text);
}

/* For the first open of a small file that Python has delegated with its hash. */
static bool serve_unchecked_open(int device, struct fuse_in_header *in, char *scratch) {
    struct unchecked stored = delegation_unchecked(in->nodeid);
    uint64_t size = stored.file ? node_size(in->nodeid) : 0;
    if (!stored.file || size > MOST_SMALL_BYTES || !disk_begin(in)) return false;
    turn_step_aside();
    bool has_matched = !small_file_read_stored(stored.file, scratch, size) &&
                       (!size || hash_of(scratch, size) == stored.digest);
    if (!disk_end()) return true;
    delegation_end_check(in->nodeid, stored, size, has_matched);
    return serve_allowed_open(device, in);
}

static bool serve_open(int device, struct fuse_in_header *in, char *scratch) {
    const struct fuse_open_in *request = (const void *)(in + 1);
    if (request->flags & (O_ACCMODE | O_TRUNC | OPEN_TO_EXECUTE) || !disk_is_usable()) return false;
    if (!access_is_checked())
        return serve_allowed_open(device, in) || serve_unchecked_open(device, in, scratch) ||
               (probes_clear_doubts() && serve_open_by_probe(device, in));
    unsigned identity = caller_identity(in);
    if (!identity || request->flags & O_APPEND) return false;
    if (delegation_has_reader(in->nodeid, identity)) return serve_allowed_open(device, in);
    return serve_open_by_probe(device, in);
}

static bool serve_release(int device, const struct fuse_in_header *in) {
    uint64_t fh = ((const struct fuse_release_in *)(in + 1))->fh;
    if (!(fh & FH_READ_ONLY)) capabilities_forget(in->nodeid);
    if (native_part(fh)) backing_close(delegation_release(native_part(fh)));
    return fh & FH_NATIVE && reply(device, in->unique, 0, NULL, 0);
}

/* A request that is replayed has a record already, which a probe could not keep for itself. */
static bool serve_node(int device, const struct fuse_in_header *in, bool is_replayed) {
    struct answer answer;
    struct question question;
    question_text text;
    enum verdict verdict = in->opcode == FUSE_LOOKUP
                               ? nodes_look_up(in, &answer, &question, text)
                               : nodes_stat(in->nodeid, &answer, &question, text);
    if (verdict == ANSWERED) return reply_with_node(device, in, &answer);
    return verdict == ASK_SOURCE && !is_replayed && probe_begin(device, in, &question, text);
}

static void note_forgets(const struct fuse_batch_forget_in *batch) {
    const struct fuse_forget_one *forgets = (const void *)(batch + 1);
    for (uint32_t i = 0; i < batch->count; i++)
        node_note_forget(forgets[i].nodeid, forgets[i].nlookup);
}

static bool serve_flock(int device, const struct fuse_in_header *in) {
    const struct fuse_lk_in *request = (const void *)(in + 1);
    uint64_t number;
    if (!(request->lk_flags & FUSE_LK_FLOCK)) return false;
    if (request->lk.type == F_UNLCK)
        return locks_unshare(request->owner) && reply(device, in->unique, 0, NULL, 0);
    if (request->lk.type != F_RDLCK || !(request->fh & FH_READ_ONLY)) return false;
    if (!(delegation_flags(in->nodeid) & MAY_SHARE_LOCK)) return false;
    if (!node_is_sure(in->nodeid, true, &number)) return false;
    if (!locks_share(number, request->owner, request->fh)) return false;
    return reply(device, in->unique, 0, NULL, 0);
}

static bool serve_getxattr(int device, const struct fuse_in_header *in) {
    const struct fuse_getxattr_in *request = (const void *)(in + 1);
    const char *name = (const char *)(request + 1);
    return !strcmp(name, "security.capability") &&
           capabilities_are_absent(in->nodeid, request->size) &&
           reply(device, in->unique, ENODATA, NULL, 0);
}

static bool answer(int device, struct fuse_in_header *in, char *scratch) {
    const char *body = (const char *)(in + 1);
    switch (in->opcode) {
    case FUSE_READ:
        return serve_read(device, in, scratch);
    case FUSE_OPEN:
        return !thread_is_relayed(in->pid) && serve_open(device, in, scratch);
    case FUSE_LOOKUP:
    case FUSE_GETATTR:
        return serve_node(device, in, !scratch);
    case FUSE_FORGET:
        node_note_forget(in->nodeid, ((const struct fuse_forget_in *)body)->nlookup);
        return false;
    case FUSE_BATCH_FORGET:
        note_forgets((const void *)body);
        return false;
    case FUSE_RELEASE:
        return serve_release(device, in);
    case FUSE_SETLK:
    case FUSE_SETLKW:
        return serve_flock(device, in);
    case FUSE_FLUSH:
        return ((const struct fuse_flush_in *)body)->fh & FH_READ_ONLY &&
               reply(device, in->unique, 0, NULL, 0);
    case FUSE_GETXATTR:
        return serve_getxattr(device, in);
    case FUSE_SETXATTR:
        capabilities_forget(in->nodeid);
        return false;
    case FUSE_WRITE:
        capabilities_note_none(in->nodeid);
        return false;
    case FUSE_IOCTL: /* Python's open() asks each file whether it is a terminal */
        return reply(device, in->unique, ENOTTY, NULL, 0);
    default:
        return false;
    }
}

bool serve(int device, struct fuse_in_header *in, char *scratch) {
    if (!answer(device, in, scratch)) return false;
    if (delegations_have_unused() && disk_begin(NULL)) {
        delegations_close_unused();
        disk_end();
    }
    return true;
}
