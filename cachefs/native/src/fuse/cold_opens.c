/* A request through pyfuse3 costs more than fetching a small file does. So a read-only open waits
 * in a list, and the worker that has fetched its file answers it. */
#include "cold_opens.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/uio.h>
#include <unistd.h>

#include "../index/access.h"
#include "../index/delegations.h"
#include "../index/nodes.h"
#include "../journal/pending.h"
#include "../transfer/small_files.h"
#include "cold_fetches.h"
#include "probes.h"
#include "relay.h"
#include "replies.h"
#include "serve.h"
#include "stalls.h"
#include "turns.h"

#define OPEN_TO_EXECUTE 0x20
#define LONG_READ (32 << 10)

struct open_request { struct fuse_in_header in; struct fuse_open_in open; };

static int device, bell;
static atomic_bool is_started; /* the two above are set */
static atomic_bool is_logging;
static _Atomic uint64_t log_end, opened[OPEN_LOG];
static uint64_t log_start; /* the interpreter's lock guards it */
/* It guards the list. No other lock is taken under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct cold_open list[MAX_COLD_OPENS];
static size_t count;

static void give_handle(uint64_t unique, uint64_t fh) {
    struct { struct fuse_out_header out; struct open_reply body; } reply = {
        {sizeof reply, 0, unique}, {fh, FOPEN_KEEP_CACHE, 0}};
    reply_deliver(device, &reply.out);
}

static bool answer(uint64_t unique, const struct small_file *file) {
    uint64_t fh = file ? delegation_open_fetched(file->node, file->file) : 0;
    if (!fh) {
        cold_open_send_on(unique);
        return false;
    }
    delegation_count_fetched(file->node, file->length);
    give_handle(unique, fh);
    return true;
}

void cold_open_send_on(uint64_t unique) {
    const struct fuse_in_header *in = pending_request(unique);
    if (!in) return;
    struct open_request request = *(const struct open_request *)in;
    /* Any other open needs a look at the cache disk, or at its caller's rights. */
    uint64_t number;
    bool is_plain = !access_is_checked() && !delegation_state(in->nodeid).passthrough &&
                    node_is_sure(in->nodeid, false, &number);
    uint64_t fh = is_plain ? delegation_open(in->nodeid, false, &(struct backing){0}) : 0;
    if (fh) give_handle(unique, fh);
    else if (!serve_open_by_probe(device, &request.in)) relay(&request.in);
}

void cold_opens_attach(int fuse_device) { device = fuse_device; }

int cold_opens_start(void) {
    bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    small_files_attach(answer);
    is_started = bell >= 0;
    return bell;
}

static bool serve_read(const struct fuse_in_header *in) {
    struct fuse_read_in read = *(const struct fuse_read_in *)(in + 1);
    struct small_file *file = small_file_begin_read(in->nodeid, read.offset, &read.size);
    if (!file) return false;
    struct fuse_out_header header = {sizeof header + read.size, 0, in->unique};
    struct iovec parts[] = {{&header, sizeof header}, {file->data + read.offset, read.size}};
    if (read.size >= LONG_READ) turn_step_aside();
    delegation_count_read(in->nodeid, read.size);
    (void)!writev(device, parts, 2);
    small_file_unref(file);
    return true;
}

bool cold_opens_serve(const struct fuse_in_header *in) {
    if (in->opcode == FUSE_OPEN && is_logging) opened[log_end++ % OPEN_LOG] = in->nodeid;
    return in->opcode == FUSE_READ && is_started && serve_read(in);
}

/* It is not cached, or on its way. Or it is only in doubt, and Python hears of it before a probe. */
static bool may_be_plain(uint64_t node) {
    if (!delegation_state(node).file || small_file_is_listed(node)) return true;
    return !access_is_checked() && !probes_clear_doubts() && disk_is_usable() &&
           (delegation_flags(node) & (MAY_OPEN | MAY_PASS)) == MAY_OPEN;
}

bool cold_opens_offer(const struct fuse_in_header *in) {
    if (in->opcode != FUSE_OPEN || in->len != sizeof(struct open_request) || !is_started)
        return false;
    uint32_t flags = ((const struct open_request *)in)->open.flags;
    if (flags & (O_ACCMODE | O_TRUNC | O_APPEND | OPEN_TO_EXECUTE)) return false;
    if (thread_is_relayed(in->pid)) return false;
    if (!may_be_plain(in->nodeid)) return false;
    if (!pending_begin(in)) return false;
    if (cold_fetch_begin(in)) return true;
    pthread_mutex_lock(&lock);
    size_t place = count;
    if (place < MAX_COLD_OPENS)
        list[count++] = (struct cold_open){in->unique, in->nodeid, in->pid, in->uid, in->gid};
    pthread_mutex_unlock(&lock);
    if (!place) eventfd_write(bell, 1);
    return place < MAX_COLD_OPENS;
}

size_t cold_opens_take(struct cold_open opens[MAX_COLD_OPENS]) {
    eventfd_t rings;
    eventfd_read(bell, &rings);
    LOCKED;
    size_t taken = count;
    memcpy(opens, list, taken * sizeof *list);
    count = 0;
    return taken;
}

void open_log_keep(bool keeps) {
    if (!is_logging) log_start = log_end;
    is_logging = keeps;
}

size_t open_log_take(uint64_t nodes[OPEN_LOG]) {
    uint64_t end = log_end;
    size_t taken = 0;
    if (end - log_start > OPEN_LOG) log_start = end - OPEN_LOG;
    while (log_start < end) nodes[taken++] = opened[log_start++ % OPEN_LOG];
    return taken;
}
