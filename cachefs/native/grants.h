#pragma once
#include "common.h"

/* What a grant allows besides reads, as in cache/grants.py. */
#define MAY_OPEN 1        /* answer read-only opens */
#define MAY_PASS 2        /* pass them through */
#define MAY_STAT 4        /* answer for the attributes */
#define MAY_SHARE_LOCK 8  /* answer a request for a shared flock */
#define HELD 16           /* Python has handles, so the cache file stays */

#define MAX_USES 256

struct counters {
    uint64_t hits, hit_bytes, misses, miss_bytes, passthrough_opens, cached_opens, cached_open_bytes;
};
struct use { uint64_t file; double time; };
struct grant_state { uint64_t file; uint32_t opens; bool passthrough; };
/* An open cache file, kept alive by its readers. */
struct descriptor {
    int fd;
    _Atomic int direct_fd; /* 0 until it is needed, and -1 if the disk has no O_DIRECT */
    unsigned references;
    struct descriptor *next_unused;
    _Atomic uint64_t served, next; /* bytes since its pages were dropped; where the last read ended */
};
/* How a grant stood when a read began. */
struct extent { uint64_t file, size, withdrawals; bool is_whole; };
/* A cache file that the kernel may pass reads through to. An id of 0 means that it refused. */
struct backing { uint64_t file; int id; };

/* Times are seconds on the monotonic clock. None of these waits for the disk. */
void grants_attach(int device, int data_folder, unsigned most_descriptors);
bool grant_set(uint64_t node, uint64_t file, const void *attributes, unsigned flags, double until,
               const uint8_t *chunks, size_t count);
bool grant_adopt(uint64_t node, uint64_t file, const void *attributes, uint64_t fh, int backing_id);
void grant_renew(uint64_t node, double until);
struct grant_state grant_end(uint64_t node);
bool grant_revoke(uint64_t file);
void grant_withdraw(uint64_t file);
void grants_note_changing(uint64_t file, bool is_changing);
void grants_doubt_until(double until);
struct grant_state grant_state(uint64_t node);
uint64_t grant_open(uint64_t node, bool for_python, struct backing *);
int grant_release(uint64_t fh);
void grant_describe(struct open_reply *, bool must_flush);
uint64_t grant_node(uint64_t fh);
bool grant_attributes(uint64_t node, unsigned flags, struct attributes *, double *seconds);
void grant_count_read(uint64_t node, uint32_t served);
void grant_end_read(struct descriptor *);
void grant_add_reader(uint64_t node, unsigned identity, double until);
bool grant_has_reader(uint64_t node, unsigned identity);
int64_t grant_count_fetched(uint64_t node, int64_t bytes);
double grant_take_use(uint64_t file);
int grants_take_uses(struct use[MAX_USES]);
void grants_each_open(void (*visit)(void *, uint64_t file), void *);
void grants_each_open_node(void (*visit)(void *, uint64_t node), void *);
void grants_take_passed(void (*visit)(void *, uint64_t file), void *);
struct counters grants_counters(void);
bool grants_have_unused(void);

/* These may wait for the disk, and hold no lock while they do. */
struct descriptor *grant_begin_read(uint64_t node, uint64_t offset, uint32_t *size,
                                    struct extent *);
bool grant_read_is_sound(const struct descriptor *, const struct extent *);
bool cache_file_is_sealed(uint64_t file);
void grants_close_unused(void);
bool backing_open(struct backing *);
void backing_close(int id);
int try_passthrough(int device, int fd);
