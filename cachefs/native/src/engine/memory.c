/* A list of spare blocks for each power of two. */
#include "memory.h"

#include <sys/mman.h>

#define LEAST_SHIFT 17
#define HUGE_PAGE (2 << 20)
#define HUGE_FROM (4 << 20)
#define MOST_SPARE (64 << 20)

struct spare { struct spare *next; };

/* It guards all below. No other lock is taken under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct spare *spares[64];
static size_t spare_bytes;
static bool keeps_spares;

static unsigned shift_of(size_t size) {
    return size <= 1 << LEAST_SHIFT ? LEAST_SHIFT : 64 - __builtin_clzll(size - 1);
}

static char *pop(unsigned shift) {
    LOCKED;
    struct spare *spare = spares[shift];
    if (!spare) return NULL;
    spares[shift] = spare->next;
    spare_bytes -= 1ull << shift;
    return (char *)spare;
}

static bool push(unsigned shift, struct spare *spare) {
    LOCKED;
    if (!keeps_spares || spare_bytes + (1ull << shift) > MOST_SPARE) return false;
    spare->next = spares[shift];
    spares[shift] = spare;
    spare_bytes += 1ull << shift;
    return true;
}

char *memory_take(size_t size) {
    size_t room = 1ull << shift_of(size);
    char *block = pop(shift_of(size));
    if (block) return block;
    block = mmap(NULL, room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED) return NULL;
    if (room >= HUGE_FROM) madvise(block, room, MADV_HUGEPAGE);
    if (room < HUGE_PAGE) madvise(block, room, MADV_NOHUGEPAGE); /* it would share one */
    return block;
}

void memory_give(char *block, size_t size) {
    if (block && !push(shift_of(size), (struct spare *)block)) munmap(block, 1ull << shift_of(size));
}

void memory_keep(bool keeps) {
    pthread_mutex_lock(&lock);
    keeps_spares = keeps;
    pthread_mutex_unlock(&lock);
    for (unsigned shift = 0; !keeps && shift < 64; shift++)
        for (char *block; (block = pop(shift));) munmap(block, 1ull << shift);
}

void memory_start_anew(void) { pthread_mutex_init(&lock, NULL); }
