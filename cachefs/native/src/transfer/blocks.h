/* File data in memory, with several owners. */
#pragma once
#include <stdatomic.h>
#include <stdlib.h>

#include "../engine/memory.h"

#define CHUNK (1 << 20)
#define MAX_BLOCK_CHUNKS 16

/* One thread fills it. Nobody writes it once it has arrived in a run. */
struct block { atomic_uint references; size_t size; char *data; };

static inline struct block *block_new(size_t size) {
    struct block *block = malloc(sizeof *block);
    char *data = block ? memory_take(size) : NULL;
    if (data) *block = (struct block){1, size, data};
    else free(block);
    return data ? block : NULL;
}

static inline struct block *block_share(struct block *block) {
    block->references++;
    return block;
}

static inline void block_drop(struct block *block) {
    if (!block || --block->references) return;
    memory_give(block->data, block->size);
    free(block);
}
