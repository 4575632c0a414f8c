/* The table of watched nodes. Replies and relays are sent with no lock held. */
#include "runs.h"

#include <string.h>
#include <sys/eventfd.h>
#include <sys/uio.h>
#include <unistd.h>

#include "../index/chunk_maps.h"
#include "../index/delegations.h"
#include "../journal/pending.h"
#include "fetch.h"

#define STRIPES 256
#define MAX_PARTS 2 /* a READ is no longer than a chunk */
/* Only Python can retry, time out, and see that a caller was killed. */
#define LONGEST_PARKING (NANOS / 2)

struct request { struct fuse_in_header in; struct fuse_read_in read; };

/* The bytes of a reply. It holds a reference to each block. */
struct answer {
    struct block *blocks[MAX_PARTS];
    struct iovec parts[MAX_PARTS];
    unsigned count;
    uint32_t size;
    bool is_cached;
};

/* The journal has a record of it. Whoever takes it off its list answers or relays it. */
struct parked { struct request request; struct answer answer; int64_t since; struct parked *next; };

/* Python makes and ends it. It owns its parked READs, and a reference to each run and the permit. */
struct watch {
    uint64_t node, size, ring_at;
    struct run *runs;
    struct parked *parked;
    struct permit *permit;
    struct reads reads;
    struct watch *next;
    bool is_stirred, has_rung;
    struct watch *next_stirred; /* `lock` guards it */
};

/* Its lock guards its watches and their runs. `first` may be tested for NULL without it. */
static struct stripe { _Alignas(64) pthread_mutex_t lock; struct watch *_Atomic first; } stripes[STRIPES] = {
    [0 ... STRIPES - 1] = {.lock = PTHREAD_MUTEX_INITIALIZER}};

/* It guards the next two, and may be taken under a stripe's. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct watch *stirred;
static bool python_sleeps = true;

static int device = -1, bell = -1; /* set before any request is read, as is `relay` */
static void (*relay)(struct fuse_in_header *);

static struct stripe *stripe_of(uint64_t node) { return &stripes[spread(node) % STRIPES]; }

#define LOCK_NODE(node) \
    __attribute__((cleanup(unlock))) pthread_mutex_t *held = &stripe_of(node)->lock; \
    pthread_mutex_lock(held)

static struct watch *find(uint64_t node) {
    struct watch *watch = stripe_of(node)->first;
    while (watch && watch->node != node) watch = watch->next;
    return watch;
}

void runs_attach(int fuse_device, void (*relay_to_python)(struct fuse_in_header *)) {
    device = fuse_device;
    relay = relay_to_python;
}

int watches_open(void) {
    if (bell < 0) bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return bell;
}

static void stir(struct watch *watch) {
    bool rings = !watch->has_rung && watch->reads.bytes >= watch->ring_at;
    watch->has_rung |= rings;
    if (!watch->is_stirred) {
        LOCKED;
        watch->is_stirred = true;
        watch->next_stirred = stirred;
        stirred = watch;
        rings |= python_sleeps;
        python_sleeps = false;
    }
    if (rings) eventfd_write(bell, 1);
}

/* Threads take a stream's reads out of order, so one may close the gap between two ranges. */
static struct range join_neighbours(struct reads *reads, struct range range) {
    unsigned kept = 0;
    for (unsigned i = 0; i < reads->count; i++) {
        struct range other = reads->ranges[i];
        if (other.offset + other.size == range.offset)
            range = (struct range){other.offset, other.size + range.size};
        else if (range.offset + range.size == other.offset) range.size += other.size;
        else reads->ranges[kept++] = other;
    }
    reads->count = kept;
    return range;
}

static void log_read(struct watch *watch, struct range range) {
    struct reads *reads = &watch->reads;
    reads->bytes += range.size;
    range = join_neighbours(reads, range);
    if (reads->count < MAX_RANGES) reads->ranges[reads->count++] = range;
    stir(watch);
}

void runs_note_read(uint64_t node, struct range range) {
    if (!stripe_of(node)->first) return;
    LOCK_NODE(node);
    struct watch *watch = find(node);
    if (watch) log_read(watch, range);
}

/* Cut to the end of the file. */
static struct range range_of(const struct watch *watch, const struct fuse_read_in *read) {
    uint64_t left = read->offset < watch->size ? watch->size - read->offset : 0;
    return (struct range){read->offset, read->size < left ? read->size : left};
}

static struct run *run_at(const struct watch *watch, uint64_t offset) {
    struct run *run = watch->runs;
    while (run && offset - run->range.offset >= run->range.size) run = run->next;
    return run;
}

enum coverage { NOT_COVERED, ON_ITS_WAY, AT_HAND };

/* It fills the answer in if that is AT_HAND. */
static enum coverage look_for(const struct watch *watch, struct range range, struct answer *answer) {
    *answer = (struct answer){.size = range.size, .is_cached = true};
    enum coverage found = range.size ? AT_HAND : NOT_COVERED;
    for (uint64_t at = range.offset, end = at + range.size; at < end; answer->count++) {
        struct run *run = answer->count < MAX_PARTS ? run_at(watch, at) : NULL;
        if (!run) return NOT_COVERED;
        uint64_t run_end = run->range.offset + run->range.size;
        uint64_t stop = end < run_end ? end : run_end;
        if (!run->block || stop > run->held_from) found = ON_ITS_WAY;
        char *start = run->block ? run->block->data + (at - run->range.offset) : NULL;
        answer->blocks[answer->count] = run->block;
        answer->parts[answer->count] = (struct iovec){start, stop - at};
        answer->is_cached &= run->is_cached;
        at = stop;
    }
    for (unsigned i = 0; found == AT_HAND && i < answer->count; i++) block_share(answer->blocks[i]);
    return found;
}

static void send_answer(const struct fuse_in_header *in, const struct answer *answer) {
    struct fuse_out_header header = {sizeof header + answer->size, 0, in->unique};
    struct iovec parts[1 + MAX_PARTS] = {{&header, sizeof header}};
    memcpy(parts + 1, answer->parts, answer->count * sizeof *parts);
    if (answer->is_cached) delegation_count_read(in->nodeid, answer->size);
    else delegations_count_miss(in->nodeid, answer->size);
    (void)!writev(device, parts, 1 + answer->count);
    for (unsigned i = 0; i < answer->count; i++) block_drop(answer->blocks[i]);
}

/* Takes off the list what need not wait, or has waited since before `overdue`. The oldest is first. */
static struct parked *unpark(struct watch *watch, int64_t overdue) {
    struct parked *taken = NULL;
    for (struct parked **at = &watch->parked, *parked; (parked = *at);) {
        struct range range = range_of(watch, &parked->request.read);
        enum coverage found = look_for(watch, range, &parked->answer);
        if (found == ON_ITS_WAY && parked->since >= overdue) {
            at = &parked->next;
            continue;
        }
        if (found != AT_HAND) parked->answer.count = 0;
        *at = parked->next;
        parked->next = taken;
        taken = parked;
    }
    return taken;
}

static void send_on(struct parked *parked) {
    for (struct parked *next; parked; parked = next) {
        next = parked->next;
        if (parked->answer.count) {
            send_answer(&parked->request.in, &parked->answer);
            pending_end(parked->request.in.unique);
        } else {
            relay(&parked->request.in);
        }
        free(parked);
    }
}

static bool park(struct watch *watch, const struct fuse_in_header *in) {
    struct parked *parked = in->len <= sizeof(struct request) ? calloc(1, sizeof *parked) : NULL;
    if (!parked || !pending_begin(in)) {
        free(parked);
        return false;
    }
    memcpy(&parked->request, in, in->len);
    parked->since = nanos_on(CLOCK_MONOTONIC);
    parked->next = watch->parked;
    watch->parked = parked;
    watch->reads.has_waited = true;
    return true;
}

static enum coverage take(const struct fuse_in_header *in, struct answer *answer) {
    LOCK_NODE(in->nodeid);
    struct watch *watch = find(in->nodeid);
    if (!watch) return NOT_COVERED;
    struct range range = range_of(watch, (const void *)(in + 1));
    enum coverage found = look_for(watch, range, answer);
    if (found == NOT_COVERED || (found == ON_ITS_WAY && !park(watch, in))) return NOT_COVERED;
    watch->reads.uncached += !answer->is_cached;
    log_read(watch, range);
    return found;
}

bool runs_serve(const struct fuse_in_header *in, void (*before_reply)(void)) {
    struct answer answer;
    enum coverage found = stripe_of(in->nodeid)->first ? take(in, &answer) : NOT_COVERED;
    if (found == AT_HAND) {
        before_reply();
        send_answer(in, &answer);
    }
    return found != NOT_COVERED;
}

static struct run *new_run(uint64_t node, struct range range, bool is_cached, uint64_t held_from) {
    struct run *run = malloc(sizeof *run);
    if (run) *run = (struct run){1, node, range, is_cached, held_from, NULL, false, NULL};
    return run;
}

static void list(struct watch *watch, struct run *run) {
    run->references++;
    run->next = watch->runs;
    watch->runs = run;
}

/* With a reference to the permit, and a run on which the READ is parked. */
static struct run *begin_direct(const struct fuse_in_header *in, struct permit **permit) {
    LOCK_NODE(in->nodeid);
    struct watch *watch = find(in->nodeid);
    if (!watch || !watch->permit || watch->permit->until < nanos_on(CLOCK_MONOTONIC)) return NULL;
    struct range range = range_of(watch, (const void *)(in + 1));
    if (!range.size || !chunks_need_the_source(in->nodeid, range.offset, range.size)) return NULL;
    struct run *run = new_run(in->nodeid, range, false, UINT64_MAX);
    if (!run || !park(watch, in)) {
        free(run);
        return NULL;
    }
    list(watch, run);
    *permit = watch->permit;
    watch->permit->references++;
    watch->reads.uncached++;
    log_read(watch, range);
    return run;
}

bool runs_fetch_directly(const struct fuse_in_header *in) {
    struct permit *permit;
    struct run *run = stripe_of(in->nodeid)->first ? begin_direct(in, &permit) : NULL;
    if (run) fetch_under(permit, run);
    return run;
}

static void permit_drop(struct permit *permit) {
    if (permit && !--permit->references) engine_finish(&permit->order);
}

void permit_note_fetch(struct permit *permit, const struct run *run, bool has_failed,
                       int64_t nanos) {
    LOCK_NODE(run->node);
    struct watch *watch = find(run->node);
    if (watch && has_failed && watch->permit == permit) {
        watch->permit = NULL;
        permit->references--;
    } else if (watch && !has_failed) {
        watch->reads.fetch_nanos += nanos;
        stir(watch);
    }
    permit_drop(permit);
}

void watch_permit(uint64_t node, struct permit *permit) {
    LOCK_NODE(node);
    struct watch *watch = find(node);
    permit_drop(watch ? watch->permit : permit);
    if (!watch) return;
    watch->permit = permit;
    if (permit) stir(watch);
}

bool watch_begin(uint64_t node, uint64_t size) {
    struct watch *watch = calloc(1, sizeof *watch);
    if (!watch) return false;
    LOCK_NODE(node);
    watch->node = node;
    watch->size = size;
    watch->ring_at = UINT64_MAX;
    watch->next = stripe_of(node)->first;
    stripe_of(node)->first = watch;
    return true;
}

static void calm(struct watch *watch) {
    LOCKED;
    struct watch **at = &stirred;
    while (*at && *at != watch) at = &(*at)->next_stirred;
    if (*at) *at = watch->next_stirred;
}

static struct watch *unlist(uint64_t node) {
    LOCK_NODE(node);
    struct watch *watch = find(node);
    struct watch *before = stripe_of(node)->first;
    if (!watch) return NULL;
    if (before == watch) stripe_of(node)->first = watch->next;
    while (before != watch && before->next != watch) before = before->next;
    if (before != watch) before->next = watch->next;
    if (watch->is_stirred) calm(watch);
    return watch;
}

void watch_end(uint64_t node) {
    struct watch *watch = unlist(node);
    if (!watch) return;
    for (struct run *run = watch->runs, *next; run; run = next) {
        next = run->next;
        run_drop(run);
    }
    watch->runs = NULL;
    send_on(unpark(watch, 0));
    permit_drop(watch->permit);
    free(watch);
}

void watch_ring_at(uint64_t node, uint64_t bytes) {
    LOCK_NODE(node);
    struct watch *watch = find(node);
    if (watch) watch->ring_at = bytes;
}

static struct watch *pop_stirred(void) {
    LOCKED;
    struct watch *watch = stirred;
    if (watch) stirred = watch->next_stirred;
    return watch;
}

static bool fall_asleep(void) {
    LOCKED;
    python_sleeps = !stirred;
    return python_sleeps;
}

size_t watches_take_stirred(uint64_t *nodes, size_t most) {
    eventfd_t rings;
    eventfd_read(bell, &rings);
    if (fall_asleep()) return 0;
    size_t count = 0;
    for (struct watch *watch; count < most && (watch = pop_stirred());) {
        LOCK_NODE(watch->node);
        watch->is_stirred = false;
        nodes[count++] = watch->node;
    }
    if (count == most) eventfd_write(bell, 1);
    return count;
}

static struct parked *take_reads(uint64_t node, struct reads *reads) {
    int64_t now = nanos_on(CLOCK_MONOTONIC);
    LOCK_NODE(node);
    struct watch *watch = find(node);
    *reads = watch ? watch->reads : (struct reads){0};
    if (!watch) return NULL;
    watch->reads = (struct reads){0};
    watch->has_rung = false;
    if (watch->permit && watch->permit->until < now) {
        permit_drop(watch->permit);
        watch->permit = NULL;
    }
    struct parked *overdue = unpark(watch, now - LONGEST_PARKING);
    if (watch->parked || watch->permit) stir(watch);
    return overdue;
}

void watch_take_reads(uint64_t node, struct reads *reads) { send_on(take_reads(node, reads)); }

struct run *run_begin(uint64_t node, struct range range, bool is_cached, uint64_t held_from) {
    struct run *run = new_run(node, range, is_cached, held_from);
    LOCK_NODE(node);
    struct watch *watch = find(node);
    if (run && watch) list(watch, run);
    return run;
}

static struct parked *arrive(struct run *run, struct block *block) {
    LOCK_NODE(run->node);
    struct watch *watch = find(run->node);
    if (!run->block) run->block = block_share(block);
    return watch ? unpark(watch, 0) : NULL;
}

void run_arrive(struct run *run, struct block *block) { send_on(arrive(run, block)); }

bool run_stop(struct run *run) {
    LOCK_NODE(run->node);
    run->is_stopped = !run->block;
    return run->is_stopped;
}

bool run_is_stopped(struct run *run) {
    LOCK_NODE(run->node);
    return run->is_stopped;
}

static struct parked *let_through(struct run *run) {
    LOCK_NODE(run->node);
    struct watch *watch = find(run->node);
    run->held_from = UINT64_MAX;
    return watch ? unpark(watch, 0) : NULL;
}

void run_let_through(struct run *run) { send_on(let_through(run)); }

static struct parked *end(struct run *run) {
    LOCK_NODE(run->node);
    struct watch *watch = find(run->node);
    if (!watch) return NULL;
    struct run **at = &watch->runs;
    while (*at && *at != run) at = &(*at)->next;
    if (!*at) return NULL;
    *at = run->next;
    run->references--; /* its caller has another */
    return unpark(watch, 0);
}

void run_end(struct run *run) { send_on(end(run)); }

void run_drop(struct run *run) {
    if (--run->references) return;
    block_drop(run->block);
    free(run);
}
