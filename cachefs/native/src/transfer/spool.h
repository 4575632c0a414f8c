/* Bytes that the source has taken, on their way to a cache file. */
#pragma once
#include "../engine/engine.h"

struct spool;

/* For the bytes from `start` to `end` of a cache file. NULL: out of memory. */
struct spool *spool_new(uint64_t file, uint64_t start, uint64_t end);
struct spool *spool_share(struct spool *);
void spool_let_go(struct spool *);

/* Copies what lies in its range, and never waits for the disk. False if the disk is too far
 * behind: it then takes no more. Only one thread at a time may add. */
bool spool_add(struct spool *, uint64_t offset, const char *data, size_t size);
/* An order for LANE_DISK that writes the rest, and gives the cache file this size. It fails if any
 * write has. NULL: out of memory. */
struct order *spool_finish(struct spool *, uint64_t size);
