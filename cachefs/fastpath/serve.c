/* The requests that the threads answer without Python. */
#include "fastpath.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#define FOREVER (1u << 30) /* seconds: a file node's attributes never go stale */
#define BLOCK_SIZE (128 << 10)
#define NANOS 1000000000

static bool reply(int device, uint64_t unique, int error, const void *body, size_t size) {
    struct fuse_out_header header = {sizeof header + size, -error, unique};
    struct iovec parts[] = {{&header, sizeof header}, {(void *)body, size}};
    /* The kernel refuses a reply only when the connection has ended. */
    (void)!writev(device, parts, 2);
    return true;
}

/* A short read of pages that are in memory is quick. Any other lets the next thread listen. */
static bool read_whole(int fd, char *scratch, size_t size, off_t offset) {
    struct iovec part = {scratch, size};
    if (size < BLOCK_SIZE && preadv2(fd, &part, 1, offset, RWF_NOWAIT) == (ssize_t)size) return true;
    turn_step_aside();
    return pread(fd, scratch, size, offset) == (ssize_t)size;
}

static bool serve_read(int device, const struct fuse_in_header *in, char *scratch) {
    struct fuse_read_in request = *(const struct fuse_read_in *)(in + 1);
    struct descriptor *file = lease_begin_read(in->nodeid, request.offset, &request.size);
    if (!file) return false;
    /* Python takes over after a short read or an error, and turns to the source. */
    bool whole = read_whole(file->fd, scratch, request.size, request.offset);
    lease_end_read(file, in->nodeid, whole ? request.size : 0);
    return whole && reply(device, in->unique, 0, scratch, request.size);
}

static bool serve_open(int device, const struct fuse_in_header *in) {
    const struct fuse_open_in *request = (const void *)(in + 1);
    if (request->flags & (O_ACCMODE | O_TRUNC)) return false;
    struct open_reply out = {lease_open(in->nodeid, false), FOPEN_KEEP_CACHE, 0};
    if (!out.fh) return false;
    lease_describe(&out);
    return reply(device, in->unique, 0, &out, sizeof out);
}

static void split_time(int64_t time, uint64_t *seconds, uint32_t *nanos) {
    *nanos = (time % NANOS + NANOS) % NANOS;
    *seconds = time / NANOS - (time % NANOS < 0);
}

static struct fuse_attr describe(uint64_t node, struct attributes a) {
    struct fuse_attr attr = {.ino = node, .size = a.size, .blocks = a.blocks, .mode = a.mode,
                             .nlink = a.nlink, .uid = a.uid, .gid = a.gid, .blksize = BLOCK_SIZE};
    split_time(a.atime, (uint64_t *)&attr.atime, &attr.atimensec);
    split_time(a.mtime, (uint64_t *)&attr.mtime, &attr.mtimensec);
    split_time(a.ctime, (uint64_t *)&attr.ctime, &attr.ctimensec);
    return attr;
}

static bool serve_getattr(int device, const struct fuse_in_header *in) {
    struct attributes attributes;
    if (!lease_attributes(in->nodeid, 0, &attributes)) return false;
    struct fuse_attr_out out = {.attr_valid = FOREVER, .attr = describe(in->nodeid, attributes)};
    return reply(device, in->unique, 0, &out, sizeof out);
}

static bool serve_lookup(int device, const struct fuse_in_header *in) {
    struct attributes attributes;
    double seconds;
    uint64_t node = name_look_up(in->nodeid, (const char *)(in + 1), &attributes, &seconds);
    if (!node) return false;
    struct fuse_entry_out out = {.nodeid = node, .attr_valid = FOREVER};
    out.attr = describe(node, attributes);
    split_time((seconds < FOREVER ? seconds : FOREVER) * NANOS, (uint64_t *)&out.entry_valid,
               &out.entry_valid_nsec);
    return reply(device, in->unique, 0, &out, sizeof out);
}

bool serve(int device, const struct fuse_in_header *in, char *scratch) {
    const char *body = (const char *)(in + 1);
    switch (in->opcode) {
    case FUSE_READ:
        return serve_read(device, in, scratch);
    case FUSE_OPEN:
        return serve_open(device, in);
    case FUSE_LOOKUP:
        return serve_lookup(device, in);
    case FUSE_GETATTR:
        return serve_getattr(device, in);
    case FUSE_RELEASE: {
        uint64_t fh = ((const struct fuse_release_in *)body)->fh;
        if (!(fh & FH_NATIVE)) return false;
        lease_release(fh);
        return reply(device, in->unique, 0, NULL, 0);
    }
    case FUSE_FLUSH:
        return ((const struct fuse_flush_in *)body)->fh & FH_READ_ONLY &&
               reply(device, in->unique, 0, NULL, 0);
    case FUSE_GETXATTR: /* the kernel asks before each write; a nosuid mount has none */
        return !strcmp(body + sizeof(struct fuse_getxattr_in), "security.capability") &&
               reply(device, in->unique, ENODATA, NULL, 0);
    case FUSE_IOCTL: /* Python's open() asks each file whether it is a terminal */
        return reply(device, in->unique, ENOTTY, NULL, 0);
    case FUSE_INTERRUPT: /* any signal sends one; Python watches for SIGKILL instead */
        return true;
    default:
        return false;
    }
}
