/* The table of delegations. Each lets the threads answer for one node from one cache file. */
#pragma once
#include "access.h"
#include "cache_files.h"

/* What a delegation allows besides reads, as in native/index.py. */
#define MAY_OPEN 1        /* answer read-only opens */
#define MAY_PASS 2        /* pass them through */
#define MAY_STAT 4        /* answer for the attributes */
#define MAY_SHARE_LOCK 8  /* answer a request for a shared flock */
#define HELD 16           /* Python has handles, so the cache file stays */
/* A small file that nobody has open can be delegated ahead, in one of two ways. */
#define MAY_FETCH 128 /* it has no cache file, and its next open may fetch it */
#define UNCHECKED 256 /* its next open may use its cache file, if that has the right hash */
#define TRAITS_SHIFT 9 /* with MAY_FETCH, those of transfer/small_files.h are above this */

/* Which chunks it may read. Those that are ready are in the node's chunk map. */
enum reach { ALL_CHUNKS, READY_CHUNKS, NO_CHUNKS };

#define MAX_USES 256

/* Callers get copies of these three. */
struct counters {
    uint64_t hits, hit_bytes, misses, miss_bytes;
    uint64_t passthrough_opens, cached_opens, cached_open_bytes;
};
struct use { uint64_t file; double time; };
struct delegation_state { uint64_t file; uint32_t opens; bool passthrough; };
/* An open cache file, which its slot and each read in flight hold a reference to. Whoever drops
 * the last writes `next_unused`. */
struct descriptor {
    int fd;
    _Atomic int direct_fd; /* 0 until it is needed, and -1 if the disk has no O_DIRECT */
    _Atomic unsigned references;
    struct descriptor *next_unused;
    _Atomic uint64_t served; /* bytes since its pages were dropped */
    _Atomic uint64_t next;   /* where the last read ended */
};
/* How a delegation stood when a read began. */
struct extent { uint64_t file, size, withdrawals; bool is_whole; };

/* Times are seconds on the monotonic clock. None of these waits for the disk. */
void delegations_limit_descriptors(unsigned most);
bool delegation_set(uint64_t node, uint64_t file, const struct attributes *, unsigned flags,
                    enum reach);
/* These do nothing, and return false, for a node that has a delegation. */
bool delegation_permit_fetch(uint64_t node, unsigned traits);
bool delegation_set_unchecked(uint64_t node, uint64_t file, uint64_t digest);
void delegation_end_permit(uint64_t node);
/* From a permit to a file that is on its way. Returns the permit's flags, or 0 if there is none. */
unsigned delegation_use_permit(uint64_t node, uint64_t file, uint64_t size);
/* The cache file and its hash, or a `file` of 0. */
struct unchecked { uint64_t file, digest; } delegation_unchecked(uint64_t node);
void delegation_end_check(uint64_t node, struct unchecked, uint64_t size, bool has_matched);
bool delegation_adopt(uint64_t node, uint64_t file, const struct attributes *, uint64_t fh,
                      int backing_id);
struct delegation_state delegation_recall(uint64_t node);
bool delegation_revoke(uint64_t file);
void delegation_withdraw(uint64_t file);
struct delegation_state delegation_state(uint64_t node);
uint64_t delegation_open(uint64_t node, bool for_python, struct backing *);
uint64_t delegation_open_fetched(uint64_t node, uint64_t file);
int delegation_release(uint64_t fh);
void delegation_describe(struct open_reply *, bool must_flush);
uint64_t delegation_node(uint64_t fh);
unsigned delegation_flags(uint64_t node);
uint64_t delegation_size(uint64_t node);
void delegation_count_read(uint64_t node, uint32_t served);
void delegations_count_miss(uint64_t node, uint32_t served);
void delegation_end_read(struct descriptor *);
void delegation_add_reader(uint64_t node, struct right, const struct attributes *);
bool delegation_last_reader(uint64_t node, struct identity *);
bool delegation_has_reader(uint64_t node, unsigned identity);
int64_t delegation_count_fetched(uint64_t node, int64_t bytes);
double delegation_take_use(uint64_t file);
int delegations_take_uses(struct use[MAX_USES]);
void delegations_each_open(void (*visit)(void *, uint64_t file), void *);
void delegations_each_open_node(void (*visit)(void *, uint64_t node), void *);
void delegations_take_passed(void (*visit)(void *, uint64_t file), void *);
struct counters delegations_counters(void);
bool delegations_have_unused(void);

/* These may wait for the disk, and hold no lock while they do. */
struct descriptor *delegation_begin_read(uint64_t node, uint64_t offset, uint32_t *size,
                                         struct extent *);
bool delegation_read_is_sound(const struct descriptor *, const struct extent *);
void delegations_close_unused(void);
