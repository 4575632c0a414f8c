/* The READs of a file that is not wholly cached.
 *
 * Python *watches* such a node, and lists the *runs* of its bytes that are on their way. A READ of
 * a run is answered from memory, and is parked until the run has arrived. Python hears of the
 * reads afterwards, in batches. It gets the request itself whenever anything goes wrong or slowly.
 */
#pragma once
#include "../engine/engine.h"
#include "blocks.h"

#define MAX_RANGES 64

struct stamps { uint64_t size; int64_t mtime, ctime; };
struct range { uint64_t offset, size; };

/* The lock of its node guards what follows `is_cached`. */
struct run {
    atomic_uint references;
    uint64_t node;
    struct range range;
    bool is_cached;       /* or is going to be */
    uint64_t held_from;   /* a READ that goes beyond this waits for `run_end` */
    struct block *block;  /* NULL until it has arrived */
    bool is_stopped;
    struct run *next;
};

/* Lets the fast path fetch just the bytes of a READ that no run has. It ends at `until`, or at an
 * error, and Python gets its completion once the last such fetch has. It is constant. */
struct permit {
    struct order order;
    atomic_uint references;
    int fd;
    struct stamps version;
    int64_t until;
};

/* What has happened on a watched node since Python last asked. */
struct reads {
    struct range ranges[MAX_RANGES]; /* neighbours are joined, and those that do not fit left out */
    unsigned count, uncached;
    uint64_t bytes;
    int64_t fetch_nanos;
    bool has_waited;
};

void runs_attach(int device, void (*relay)(struct fuse_in_header *));

/* For the fast path. Each returns whether it has taken the request. */
bool runs_serve(const struct fuse_in_header *, void (*before_reply)(void));
bool runs_fetch_directly(const struct fuse_in_header *);
void runs_note_read(uint64_t node, struct range); /* of one that was served from the cache file */

/* For Python. An eventfd rings for `watches_take_stirred`: at once if that had found nothing, and
 * else when `ring_at` bytes of one node have been read. */
int watches_open(void);
size_t watches_take_stirred(uint64_t *nodes, size_t most);
bool watch_begin(uint64_t node, uint64_t size); /* false: out of memory */
void watch_end(uint64_t node);
void watch_ring_at(uint64_t node, uint64_t bytes);
void watch_take_reads(uint64_t node, struct reads *);
void watch_permit(uint64_t node, struct permit *); /* or NULL. It takes the reference. */

/* It is listed if its node is watched. NULL: out of memory. */
struct run *run_begin(uint64_t node, struct range, bool is_cached, uint64_t held_from);
void run_arrive(struct run *, struct block *);
bool run_stop(struct run *); /* false if it has arrived */
bool run_is_stopped(struct run *);
void run_end(struct run *); /* any thread may call it again */
void run_let_through(struct run *);
void run_drop(struct run *);

/* For fetch.c, at the end of a fetch under a permit. */
void permit_note_fetch(struct permit *, const struct run *, bool has_failed, int64_t nanos);
