/* The requests that the threads answer without Python. */
#include "serve.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "../index/access.h"
#include "../index/capabilities.h"
#include "../index/delegations.h"
#include "../index/locks.h"
#include "../index/names.h"
#include "../journal/journal.h"
#include "../journal/pending.h"
#include "reads.h"
#include "stalls.h"

#define FOREVER (1u << 30) /* seconds */
#define OPEN_TO_EXECUTE 0x20
#define BLOCK_SIZE (128 << 10)

static bool reply(int device, uint64_t unique, int error, const void *body, size_t size) {
    struct fuse_out_header header = {sizeof header + size, -error, unique};
    struct iovec parts[] = {{&header, sizeof header}, {(void *)body, size}};
    /* The kernel refuses a reply only when the connection has ended. */
    (void)!writev(device, parts, 2);
    return true;
}

static bool is_allowed(const struct fuse_in_header *in, uint32_t flags) {
    if (!access_is_checked()) return true;
    unsigned identity = caller_identity(in);
    return identity && !(flags & O_APPEND) && delegation_has_reader(in->nodeid, identity);
}

static bool serve_open(int device, struct fuse_in_header *in) {
    const struct fuse_open_in *request = (const void *)(in + 1);
    if (request->flags & (O_ACCMODE | O_TRUNC | OPEN_TO_EXECUTE) || !disk_is_usable()) return false;
    if (!is_allowed(in, request->flags)) return false;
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

static bool serve_release(int device, const struct fuse_in_header *in) {
    uint64_t fh = ((const struct fuse_release_in *)(in + 1))->fh;
    if (!(fh & FH_READ_ONLY)) capabilities_forget(in->nodeid);
    if (native_part(fh)) backing_close(delegation_release(native_part(fh)));
    return fh & FH_NATIVE && reply(device, in->unique, 0, NULL, 0);
}

static void split_time(int64_t time, uint64_t *seconds, uint32_t *nanos) {
    *nanos = (time % NANOS + NANOS) % NANOS;
    *seconds = time / NANOS - (time % NANOS < 0);
}

static void split_timeout(double left, uint64_t *seconds, uint32_t *nanos) {
    split_time((left < FOREVER ? left : FOREVER) * NANOS, seconds, nanos);
}

static struct fuse_attr describe(struct attributes a) {
    struct fuse_attr attr = {.ino = a.ino, .size = a.size, .blocks = a.blocks, .mode = a.mode,
                             .nlink = a.nlink, .uid = a.uid, .gid = a.gid, .blksize = BLOCK_SIZE};
    split_time(a.atime, (uint64_t *)&attr.atime, &attr.atimensec);
    split_time(a.mtime, (uint64_t *)&attr.mtime, &attr.mtimensec);
    split_time(a.ctime, (uint64_t *)&attr.ctime, &attr.ctimensec);
    return attr;
}

static bool serve_getattr(int device, const struct fuse_in_header *in) {
    struct attributes attributes;
    double seconds;
    if (!delegation_attributes(in->nodeid, MAY_STAT, &attributes, &seconds)) return false;
    struct fuse_attr_out out = {.attr = describe(attributes)};
    split_timeout(seconds, (uint64_t *)&out.attr_valid, &out.attr_valid_nsec);
    return reply(device, in->unique, 0, &out, sizeof out);
}

static bool serve_lookup(int device, const struct fuse_in_header *in) {
    struct attributes attributes;
    double seconds;
    uint64_t node = name_look_up(in, &attributes, &seconds);
    if (!node) return false;
    journal_count(node, 1);
    struct fuse_entry_out out = {.nodeid = node, .attr = describe(attributes)};
    split_timeout(seconds, (uint64_t *)&out.attr_valid, &out.attr_valid_nsec);
    /* The kernel's names are common to all users. */
    if (!access_is_checked()) {
        out.entry_valid = out.attr_valid;
        out.entry_valid_nsec = out.attr_valid_nsec;
    }
    return reply(device, in->unique, 0, &out, sizeof out);
}

static bool serve_flock(int device, const struct fuse_in_header *in) {
    const struct fuse_lk_in *request = (const void *)(in + 1);
    struct attributes attributes;
    double seconds;
    if (!(request->lk_flags & FUSE_LK_FLOCK)) return false;
    if (request->lk.type == F_UNLCK)
        return locks_unshare(request->owner) && reply(device, in->unique, 0, NULL, 0);
    if (request->lk.type != F_RDLCK || !(request->fh & FH_READ_ONLY)) return false;
    if (!delegation_attributes(in->nodeid, MAY_SHARE_LOCK, &attributes, &seconds)) return false;
    if (!locks_share(attributes.ino, request->owner, request->fh)) return false;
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
        names_note_open(in->pid);
        return serve_open(device, in);
    case FUSE_LOOKUP:
        return serve_lookup(device, in);
    case FUSE_GETATTR:
        return serve_getattr(device, in);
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
