/* Which chunks of a file in use are ready. The map is a record of the journal, and is changed in
 * place. So the fast path and the next daemon read the same one, and a change costs its own size. */
#pragma once
#include "../common.h"

/* A chunk's state, as in cache/entry.py. */
#define CHUNK_STORED 2
#define CHUNK_READY 4  /* a bit, as is the next */
#define CHUNK_HIDDEN 8

/* False if it needs all `count` states, having no map of this cache file that is large enough. */
bool chunk_map_patch(uint64_t node, uint64_t file, size_t count, size_t start, const uint8_t *states,
                     size_t size);
void chunk_map_drop(uint64_t node);
bool chunks_are_ready(uint64_t node, uint64_t file, uint64_t offset, uint64_t size);
/* Whether a range has a chunk that is not ready, and none that only needs to be hashed. */
bool chunks_need_the_source(uint64_t node, uint64_t offset, uint64_t size);
