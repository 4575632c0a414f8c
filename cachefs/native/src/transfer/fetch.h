/* The orders that move runs of chunks: from the source to memory, and on to the cache file. */
#pragma once
#include "runs.h"

/* The engine's rules apply. It holds a reference to `block`, and to `run` if it has one. */
struct move {
    struct order order;
    struct block *block;
    uint64_t offset;
    size_t done;
    uint64_t digests[MAX_BLOCK_CHUNKS];
    /* Of a fetch. */
    struct run *run;
    struct permit *permit;
    int64_t began;
    int fd;
    struct stamps version;
    bool checks_version, is_that_version;
    /* Of a store, or a check. */
    uint64_t file;
    bool may_be_sparse;
    uint32_t holes; /* a bit for each chunk */
};

/* Steps for LANE_FETCH, LANE_DISK and LANE_DISK. */
enum lane fetch_step(struct order *);
enum lane store_step(struct order *);
enum lane reread_step(struct order *);
void move_release(struct order *);

/* Takes the references to both, and ends the run once its READ is answered or relayed. */
void fetch_under(struct permit *, struct run *);
uint64_t fetched_byte_count(void);
