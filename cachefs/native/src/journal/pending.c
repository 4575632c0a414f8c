/* The journal's records of what the kernel waits for, and of the handles that it holds. */
#include "pending.h"

#include <stdlib.h>

#include "journal.h"

/* The data of records, which Python reads too: see `Kind` in journal.py. */
struct opened { uint64_t unique, node; uint32_t uid, gid, pid; } __attribute__((packed));
struct intent { uint64_t size; double began; int32_t outcome; } __attribute__((packed));

static bool is_never_answered(const struct fuse_in_header *in) {
    return in->opcode == FUSE_FORGET || in->opcode == FUSE_BATCH_FORGET ||
           in->opcode == FUSE_INTERRUPT;
}

/* pyfuse3 does not tell a handler its request's id. These cannot be repeated blindly, so their
 * handlers look it up. The kernel sends one at a time for each node and caller. */
static bool has_ticket(const struct fuse_in_header *in) {
    switch (in->opcode) {
    case FUSE_CREATE:
    case FUSE_MKNOD:
    case FUSE_MKDIR:
    case FUSE_SYMLINK:
    case FUSE_LINK:
    case FUSE_UNLINK:
    case FUSE_RMDIR:
    case FUSE_RENAME:
    case FUSE_RENAME2:
    case FUSE_SETXATTR:
    case FUSE_REMOVEXATTR:
        return true;
    default:
        return false;
    }
}

static uint64_t ticket_of(const struct fuse_in_header *in) {
    return in->nodeid ^ (uint64_t)in->pid << 38;
}

bool pending_begin(const struct fuse_in_header *in) {
    if (is_never_answered(in)) return true;
    if (has_ticket(in) && !journal_put(TICKET, ticket_of(in), &in->unique, sizeof in->unique))
        return false;
    return journal_put(REQUEST, in->unique, in, in->len);
}

const struct fuse_in_header *pending_request(uint64_t unique) {
    size_t size;
    return journal_get(REQUEST, unique, &size);
}

void pending_answer(const struct fuse_in_header *in) {
    if (has_ticket(in)) journal_drop(TICKET, ticket_of(in));
}

void pending_end(uint64_t unique) {
    journal_drop(REQUEST, unique);
    journal_drop(INTENT, unique);
}

/* pyfuse3 checks XATTR_CREATE before a change begins. One that has begun would fail that. */
static void waive_checks(uint64_t unique) {
    size_t size;
    struct fuse_in_header *in = (void *)pending_request(unique);
    if (in->opcode == FUSE_SETXATTR && journal_get(INTENT, unique, &size))
        ((struct fuse_setxattr_in *)(in + 1))->flags = 0;
}

bool pending_collect(void) {
    for (unsigned index = 0; index < JOURNAL_BUFFERS; index++) {
        struct fuse_in_header *in = journal_buffer(index);
        /* Relaying changes the buffer, but only after it has made the record. */
        if (in->opcode && !pending_request(in->unique) && !pending_begin(in)) return false;
        in->opcode = 0;
    }
    size_t count;
    uint64_t *requests = journal_keys(REQUEST, &count);
    if (!requests) return false;
    while (count) waive_checks(requests[--count]);
    free(requests);
    return true;
}

void pending_append(uint64_t unique, uint64_t size_before) {
    journal_put(INTENT, unique, &(struct intent){.size = size_before}, sizeof(struct intent));
}

bool pending_create(uint64_t unique, double began) {
    return journal_put(INTENT, unique, &(struct intent){.began = began}, sizeof(struct intent));
}

void pending_undo(uint64_t unique) { journal_drop(INTENT, unique); }

void handle_opened(const struct fuse_in_header *in, uint64_t node, uint64_t fh) {
    struct opened opened = {in->unique, node, in->uid, in->gid, in->pid};
    journal_put(in->opcode == FUSE_OPENDIR ? OPEN_FOLDER : OPEN_FILE, fh, &opened, sizeof opened);
}

void handle_released(const struct fuse_in_header *in) {
    if (in->opcode != FUSE_RELEASE && in->opcode != FUSE_RELEASEDIR) return;
    uint64_t fh = ((const struct fuse_release_in *)(in + 1))->fh;
    journal_drop(in->opcode == FUSE_RELEASEDIR ? OPEN_FOLDER : OPEN_FILE, fh);
}
