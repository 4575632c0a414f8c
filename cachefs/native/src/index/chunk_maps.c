/* A kill during a patch leaves each chunk with its old state or its new one, and both are true. */
#include "chunk_maps.h"

#include <stdlib.h>
#include <string.h>

#include "../journal/journal.h"

#define CHUNK_SHIFT 20
#define STRIPES 256

/* In the journal, with room for the file to grow. Python alone writes it. */
struct map { uint64_t file, count; uint8_t states[]; };

/* `lock` guards the maps of its nodes. It may be taken under the delegations' locks, and the
 * journal's under it. The map that was found last is at hand, so that reads need not take that. */
static struct stripe {
    _Alignas(64) pthread_mutex_t lock;
    uint64_t node; /* or 0 */
    const struct map *map;
} stripes[STRIPES] = {[0 ... STRIPES - 1] = {.lock = PTHREAD_MUTEX_INITIALIZER}};

static struct stripe *stripe_of(uint64_t node) { return &stripes[spread(node) % STRIPES]; }

/* Holds a node's stripe until the block ends. */
#define IN_STRIPE(node) \
    __attribute__((cleanup(unlock))) pthread_mutex_t *held = \
        (pthread_mutex_lock(&stripe_of(node)->lock), &stripe_of(node)->lock)

static bool make(uint64_t node, uint64_t file, size_t count, const uint8_t *states) {
    size_t size = sizeof(struct map) + count + count / 4 + 1;
    struct map *map = calloc(1, size);
    if (!map) return false;
    *map = (struct map){file, count};
    memcpy(map->states, states, count);
    bool is_made = journal_put(CHUNKS, node, map, size);
    free(map);
    return is_made;
}

bool chunk_map_patch(uint64_t node, uint64_t file, size_t count, size_t start, const uint8_t *states,
                     size_t size) {
    IN_STRIPE(node);
    size_t room;
    struct map *map = (struct map *)journal_get(CHUNKS, node, &room);
    if (map && map->file == file && sizeof *map + count <= room) {
        memcpy(map->states + start, states, size);
        map->count = count;
        return true;
    }
    if (size < count) return false;
    stripe_of(node)->node = 0;
    if (!make(node, file, count, states)) journal_drop(CHUNKS, node);
    return true;
}

void chunk_map_drop(uint64_t node) {
    IN_STRIPE(node);
    stripe_of(node)->node = 0;
    journal_drop(CHUNKS, node);
}

static const struct map *map_of(uint64_t node) {
    struct stripe *stripe = stripe_of(node);
    size_t room;
    if (stripe->node != node) stripe->map = journal_get(CHUNKS, node, &room);
    stripe->node = node;
    return stripe->map;
}

static uint8_t state_at(const struct map *map, uint64_t index) {
    return map && index < map->count ? map->states[index] : 0;
}

bool chunks_are_ready(uint64_t node, uint64_t file, uint64_t offset, uint64_t size) {
    IN_STRIPE(node);
    const struct map *map = map_of(node);
    if (!map || map->file != file) return false;
    for (uint64_t i = offset >> CHUNK_SHIFT; i << CHUNK_SHIFT < offset + size; i++)
        if ((state_at(map, i) & (CHUNK_READY | CHUNK_HIDDEN)) != CHUNK_READY) return false;
    return true;
}

bool chunks_need_the_source(uint64_t node, uint64_t offset, uint64_t size) {
    IN_STRIPE(node);
    const struct map *map = map_of(node);
    bool lacks_one = false;
    for (uint64_t i = offset >> CHUNK_SHIFT; i << CHUNK_SHIFT < offset + size; i++) {
        uint8_t state = state_at(map, i);
        if (state == CHUNK_STORED || state & CHUNK_HIDDEN) return false;
        lacks_one |= !(state & CHUNK_READY);
    }
    return lacks_one;
}
