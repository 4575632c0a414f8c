/* The fast path's part in locks: it keeps the shared flocks that delegations allow, and knows
 * which closes may end a lock of Python's. */
#include "locks.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "../journal/journal.h"

#define BUCKETS 4096

/* It guards all below but `watches`. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct holder *holders[BUCKETS]; /* by owner */
static size_t holder_count;
/* A collision in these only sends Python a request that it did not need. */
static unsigned claims[BUCKETS];
static atomic_uint watches[BUCKETS];

static struct holder **find(uint64_t owner) {
    struct holder **at = &holders[spread(owner) % BUCKETS];
    while (*at && (*at)->owner != owner) at = &(*at)->next;
    return at;
}

bool locks_share(uint64_t number, uint64_t owner, uint64_t fh) {
    LOCKED;
    if (claims[spread(number) % BUCKETS]) return false;
    struct holder **at = find(owner);
    if (!*at) {
        *at = malloc(sizeof **at);
        if (!*at) return false;
        **at = (struct holder){NULL, number, owner, fh};
        holder_count++;
    }
    journal_put(SHARED_FLOCK, owner, (uint64_t[]){number, fh}, 2 * sizeof fh);
    return true;
}

bool locks_unshare(uint64_t owner) {
    LOCKED;
    struct holder **at = find(owner);
    struct holder *holder = *at;
    if (!holder) return false;
    *at = holder->next;
    holder_count--;
    journal_drop(SHARED_FLOCK, owner);
    free(holder);
    return true;
}

struct holder *locks_claim(uint64_t number) {
    LOCKED;
    claims[spread(number) % BUCKETS]++;
    struct holder *taken = NULL;
    for (size_t i = 0; holder_count && i < BUCKETS; i++) {
        struct holder **at = &holders[i];
        while (*at) {
            struct holder *holder = *at;
            if (holder->number != number) {
                at = &holder->next;
                continue;
            }
            *at = holder->next;
            holder->next = taken;
            taken = holder;
            holder_count--;
        }
    }
    return taken;
}

void locks_unclaim(uint64_t number) {
    LOCKED;
    claims[spread(number) % BUCKETS]--;
}

void locks_watch(uint64_t node) { watches[spread(node) % BUCKETS]++; }

void locks_unwatch(uint64_t node, unsigned count) { watches[spread(node) % BUCKETS] -= count; }

bool locks_are_watched(uint64_t node) { return watches[spread(node) % BUCKETS]; }
