/* The forms of the threads' own replies. */
#include "answers.h"

#include <sys/uio.h>

#define FOREVER (1u << 30) /* seconds */
#define BLOCK_SIZE (128 << 10)

bool reply(int device, uint64_t unique, int error, const void *body, size_t size) {
    struct fuse_out_header header = {sizeof header + size, -error, unique};
    struct iovec parts[] = {{&header, sizeof header}, {(void *)body, size}};
    /* The kernel refuses a reply only when the connection has ended. */
    (void)!writev(device, parts, 2);
    return true;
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

struct fuse_entry_out describe_entry(const struct answer *answer) {
    struct fuse_entry_out out = {.nodeid = answer->node, .attr = describe(answer->attributes)};
    split_timeout(answer->attr_seconds, (uint64_t *)&out.attr_valid, &out.attr_valid_nsec);
    split_timeout(answer->name_seconds, (uint64_t *)&out.entry_valid, &out.entry_valid_nsec);
    return out;
}

bool reply_with_node(int device, const struct fuse_in_header *in, const struct answer *answer) {
    if (in->opcode != FUSE_LOOKUP) {
        struct fuse_attr_out out = {.attr = describe(answer->attributes)};
        split_timeout(answer->attr_seconds, (uint64_t *)&out.attr_valid, &out.attr_valid_nsec);
        return reply(device, in->unique, 0, &out, sizeof out);
    }
    struct fuse_entry_out out = describe_entry(answer);
    return reply(device, in->unique, 0, &out, sizeof out);
}
