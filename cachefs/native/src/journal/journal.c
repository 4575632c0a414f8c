/* Records in shared memory, which outlive the daemon. docs/formats.md describes the layout.
 *
 * Only the records are shared. The index and the free lists are rebuilt from them, so no kill can
 * leave those broken. A record is never changed: it gets a successor, and then loses its kind. */
#include "journal.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define PAGE 4096
#define FIRST_SEGMENT (PAGE + JOURNAL_BUFFERS * (uint64_t)MAX_REQUEST)
#define SEGMENT (96ull << 20) /* the largest record is a lock file of 64 MiB */
#define MAX_SEGMENTS 1024
#define SMALL 1024
#define STEP 16
#define CLASSES (SMALL / STEP + 4 * 18)
#define LARGE (64 << 10)
#define SPARE_LARGE 2 /* of each size keep their pages */

/* In shared memory. `lock` guards it, apart from `data`, which is written before `kind` is set. */
struct record {
    uint32_t room, size; /* of all of it; of its data */
    union { uint64_t key; struct record *next_free; };
    uint64_t references, inherited;
    uint16_t serial;
    _Atomic uint16_t kind; /* 0: free */
    uint32_t unused;
    char data[];
};

struct journal_head *journal_head;

/* It guards all below, which is private to this process. No other lock is taken under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int memory = -1;
static char *segments[MAX_SEGMENTS];
static struct { struct record *first; size_t count; } free_lists[CLASSES];
/* Requests and handles come and go all the time, so they do not share a table with the nodes. */
static struct index { struct record **places; size_t size, count; } indexes[2];

static struct index *index_of(unsigned kind) { return &indexes[kind == NODE]; }

static size_t home(const struct index *index, unsigned kind, uint64_t key) {
    return spread((key ^ key >> 32) + ((uint64_t)kind << 24)) & (index->size - 1);
}

static struct record **find(struct index *index, unsigned kind, uint64_t key) {
    for (size_t at = home(index, kind, key);; at = (at + 1) & (index->size - 1)) {
        struct record *record = index->places[at];
        if (!record || (record->key == key && record->kind == kind)) return &index->places[at];
    }
}

static struct record *get(unsigned kind, uint64_t key) {
    return index_of(kind)->size ? *find(index_of(kind), kind, key) : NULL;
}

static bool make_place(struct index *index, size_t more) {
    struct index grown = {NULL, index->size ? index->size : 1024, index->count};
    while (2 * (index->count + more) > grown.size) grown.size *= 2;
    if (grown.size == index->size) return true;
    grown.places = calloc(grown.size, sizeof *grown.places);
    if (!grown.places) return false;
    for (size_t at = 0; at < index->size; at++) {
        struct record *record = index->places[at];
        if (record) *find(&grown, record->kind, record->key) = record;
    }
    free(index->places);
    *index = grown;
    return true;
}

static void clear_place(struct index *index, size_t gap) {
    size_t mask = index->size - 1;
    for (size_t at = (gap + 1) & mask; index->places[at]; at = (at + 1) & mask) {
        size_t wanted = home(index, index->places[at]->kind, index->places[at]->key);
        if (((at - wanted) & mask) >= ((at - gap) & mask)) {
            index->places[gap] = index->places[at];
            gap = at;
        }
    }
    index->places[gap] = NULL;
    index->count--;
}

/* Rounds `room` up: small ones to a step, others to a quarter of a power of two. */
static unsigned class_of(uint32_t *room) {
    if (*room <= SMALL) {
        *room = (*room + STEP - 1) / STEP * STEP;
        return *room / STEP - 1;
    }
    unsigned shift = 29 - __builtin_clz(*room - 1);
    unsigned quarters = ((*room - 1) >> shift) + 1;
    *room = quarters << shift;
    return SMALL / STEP + 4 * (shift - 8) + quarters - 5;
}

static void release(struct record *record) {
    uint32_t room = record->room;
    unsigned class = class_of(&room);
    atomic_store_explicit(&record->kind, 0, memory_order_release);
    atomic_signal_fence(memory_order_seq_cst);
    record->next_free = free_lists[class].first;
    free_lists[class].first = record;
    free_lists[class].count++;
    if (free_lists[class].count <= SPARE_LARGE || room < LARGE) return;
    uintptr_t start = ((uintptr_t)record->data + PAGE - 1) / PAGE * PAGE;
    madvise((void *)start, ((uintptr_t)record + room - start) / PAGE * PAGE, MADV_REMOVE);
}

static void *map(uint64_t offset, size_t size) {
    struct stat found;
    if (fstat(memory, &found)) return NULL;
    if ((uint64_t)found.st_size < offset + size && ftruncate(memory, offset + size)) return NULL;
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory, offset);
    if (start == MAP_FAILED) return NULL;
    madvise(start, size, MADV_DONTFORK);
    return start;
}

static struct record *record_at(uint64_t offset) {
    uint64_t number = offset / SEGMENT;
    if (number >= MAX_SEGMENTS) {
        errno = ENOMEM;
        return NULL;
    }
    if (!segments[number]) segments[number] = map(FIRST_SEGMENT + number * SEGMENT, SEGMENT);
    return segments[number] ? (void *)(segments[number] + offset % SEGMENT) : NULL;
}

static uint64_t next_segment(uint64_t offset) { return (offset / SEGMENT + 1) * SEGMENT; }

static struct record *allocate(size_t size) {
    if (size > SEGMENT / 4 * 3) return NULL;
    uint32_t room = sizeof(struct record) + size;
    unsigned class = class_of(&room);
    struct record *record = free_lists[class].first;
    if (record) {
        free_lists[class].first = record->next_free;
        free_lists[class].count--;
        return record;
    }
    uint64_t start = journal_head->end;
    record = record_at(start);
    if (!record) return NULL;
    /* A room of 0 ends a segment, and there is always a place for it. */
    if (start + room + sizeof *record > next_segment(start)) {
        record->room = 0;
        start = next_segment(start);
        record = record_at(start);
    }
    if (!record) return NULL;
    record->room = room;
    atomic_signal_fence(memory_order_seq_cst);
    journal_head->end = start + room;
    return record;
}

/* A kill between a successor's arrival and its predecessor's end has left both. */
static bool take_in(struct record *record) {
    if (!record->kind) {
        release(record);
        return true;
    }
    struct index *index = index_of(record->kind);
    if (!make_place(index, 1)) return false;
    struct record **place = find(index, record->kind, record->key);
    struct record *other = *place;
    record->inherited = (int64_t)record->references > 0 ? record->references : 0;
    if (other && other->serial == (uint16_t)(record->serial + 1)) {
        release(record);
        return true;
    }
    if (other) release(other);
    *place = record;
    index->count += !other;
    return true;
}

int journal_open(int fd) {
    LOCKED;
    memory = fd;
    journal_head = map(0, FIRST_SEGMENT);
    if (!journal_head) return errno;
    if (!make_place(index_of(NODE), journal_head->end / (SMALL / 4))) return ENOMEM;
    for (uint64_t at = 0; at < journal_head->end;) {
        struct record *record = record_at(at);
        if (!record) return errno;
        if (record->room && !take_in(record)) return ENOMEM;
        at = record->room ? at + record->room : next_segment(at);
    }
    return 0;
}

struct fuse_in_header *journal_buffer(unsigned index) {
    return (void *)((char *)journal_head + PAGE + index * (uint64_t)MAX_REQUEST);
}

bool journal_put(unsigned kind, uint64_t key, const void *data, size_t size) {
    LOCKED;
    struct index *index = index_of(kind);
    struct record *record = allocate(size);
    if (record) {
        /* Nobody else can reach it yet, so a long copy need not hold up the others. */
        if (size > SMALL) pthread_mutex_unlock(&lock);
        memcpy(record->data, data, size);
        if (size > SMALL) pthread_mutex_lock(&lock);
    }
    if (!record || !make_place(index, 1)) {
        if (record) release(record);
        journal_head->has_gaps = true;
        return false;
    }
    struct record **place = find(index, kind, key);
    struct record *old = *place;
    record->key = key;
    record->size = size;
    record->serial = old ? old->serial + 1 : 0;
    record->references = old ? old->references : 0;
    record->inherited = old ? old->inherited : 0;
    atomic_store_explicit(&record->kind, kind, memory_order_release);
    if (old) release(old);
    *place = record;
    index->count += !old;
    return true;
}

void journal_drop(unsigned kind, uint64_t key) {
    LOCKED;
    struct index *index = index_of(kind);
    if (!index->size) return;
    struct record **place = find(index, kind, key);
    struct record *record = *place;
    if (!record) return;
    clear_place(index, place - index->places);
    release(record);
}

const void *journal_get(unsigned kind, uint64_t key, size_t *size) {
    LOCKED;
    struct record *record = get(kind, key);
    if (!record) return NULL;
    *size = record->size;
    return record->data;
}

uint64_t *journal_keys(unsigned kind, size_t *count) {
    LOCKED;
    struct index *index = index_of(kind);
    uint64_t *keys = malloc((index->count + 1) * sizeof *keys);
    *count = 0;
    for (size_t at = 0; keys && at < index->size; at++)
        if (index->places[at] && index->places[at]->kind == kind)
            keys[(*count)++] = index->places[at]->key;
    return keys;
}

int64_t journal_count(uint64_t node, int64_t change) {
    LOCKED;
    struct record *record = get(NODE, node);
    if (!record) return 0;
    record->references += change;
    return record->references;
}

uint64_t journal_inherited(uint64_t node) {
    LOCKED;
    struct record *record = get(NODE, node);
    return record ? record->inherited : 0;
}
