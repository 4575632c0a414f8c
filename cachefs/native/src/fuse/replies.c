/* What pyfuse3 cannot say in a reply: passthrough, and an inode number other than the node's id. */
#include "replies.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "../index/capabilities.h"
#include "../index/delegations.h"
#include "../index/locks.h"
#include "../journal/journal.h"
#include "../journal/pending.h"
#include "relay.h"

/* Python sends the number to show as the generation, for which we have no other use. */
static uint64_t give_node(struct fuse_entry_out *entry, bool is_counted) {
    if (entry->generation) entry->attr.ino = entry->generation;
    entry->generation = 0;
    if (entry->nodeid && is_counted) journal_count(entry->nodeid, 1);
    return entry->attr.ino;
}

static void give_handle(const struct fuse_in_header *in, uint64_t node, struct open_reply *reply) {
    if (in->opcode != FUSE_OPENDIR) delegation_describe(reply, locks_are_watched(node));
    handle_opened(in, node, reply->fh);
}

static bool is_dots(const struct fuse_dirent *entry) {
    return entry->namelen <= 2 && !memcmp(entry->name, "..", entry->namelen);
}

static void complete(const struct fuse_in_header *in, char *body, const char *end) {
    struct fuse_entry_out *entry = (void *)body;
    switch (in->opcode) {
    case FUSE_OPEN:
    case FUSE_OPENDIR:
        return give_handle(in, in->nodeid, (void *)body);
    case FUSE_CREATE:
        if (!(((struct open_reply *)(entry + 1))->fh & FH_READ_ONLY))
            capabilities_note_none(entry->nodeid);
        give_handle(in, entry->nodeid, (void *)(entry + 1));
        /* fall through */
    case FUSE_LOOKUP:
    case FUSE_MKNOD:
    case FUSE_MKDIR:
    case FUSE_SYMLINK:
    case FUSE_LINK:
        return (void)give_node(entry, true);
    case FUSE_READDIRPLUS:
        while (body < end) {
            struct fuse_direntplus *listed = (void *)body;
            listed->dirent.ino = give_node(&listed->entry_out, !is_dots(&listed->dirent));
            body += FUSE_DIRENTPLUS_SIZE(listed);
        }
    }
}

/* The kernel never releases a handle that it was not given. */
static void release_unseen(struct fuse_in_header in, const struct fuse_out_header *out) {
    const struct fuse_entry_out *entry = (const void *)(out + 1);
    const struct open_reply *opened = (const void *)entry;
    if (in.opcode == FUSE_CREATE) {
        in.nodeid = entry->nodeid;
        opened = (const void *)(entry + 1);
    } else if (in.opcode != FUSE_OPEN && in.opcode != FUSE_OPENDIR) {
        return;
    }
    struct { struct fuse_in_header in; struct fuse_release_in body; } release = {in, {0}};
    release.in.opcode = in.opcode == FUSE_OPENDIR ? FUSE_RELEASEDIR : FUSE_RELEASE;
    release.in.len = sizeof release;
    release.body.fh = opened->fh;
    handle_released(&release.in);
    if (pending_begin(&release.in)) relay_again(in.unique);
}

void reply_deliver(int device, struct fuse_out_header *out) {
    const struct fuse_in_header *in = pending_request(out->unique);
    /* The kernel would refuse the reply, and its caller would wait for ever. */
    if (out->error <= -FIRST_KERNEL_ERRNO) out->error = -EIO;
    if (in && !out->error) complete(in, (char *)(out + 1), (char *)out + out->len);
    if (in) pending_answer(in);
    /* ENOENT: fuse/overdue.py has failed the request meanwhile. */
    bool is_late = write(device, out, out->len) < 0 && errno == ENOENT && in && !out->error;
    struct fuse_in_header request = is_late ? *in : (struct fuse_in_header){0};
    pending_end(out->unique);
    if (is_late) release_unseen(request, out);
}
