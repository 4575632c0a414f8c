/* Making, changing and freeing records, in steps that a reader may see and a crash may cut off. */
#include "writer.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define FIRST_BLOCK (sizeof(struct header) / UNIT)
#define FIRST_BUCKETS 1024
#define GROWTH (256 << 10)

/* A free block keeps the place of a record's `sequence` as it is, for readers that come late. */
struct free_block {
    struct block block;
    uint32_t sequence;
    place next;
};

static size_t units_for(size_t bytes) {
    bytes = bytes < sizeof(struct free_block) ? sizeof(struct free_block) : bytes;
    return (bytes + UNIT - 1) / UNIT;
}

static place place_of(const struct writer *writer, const void *block) {
    return ((const char *)block - (const char *)writer->header) / UNIT;
}

/* The room is allocated at once: a full tmpfs would answer a later touch with SIGBUS. */
static int grow(struct writer *writer, size_t size) {
    size += GROWTH - size % GROWTH;
    if (size / UNIT > UINT32_MAX) return EFBIG;
    if (fallocate(writer->fd, 0, writer->size, size - writer->size)) return errno;
    void *mapped = writer->header
                       ? mremap(writer->header, writer->size, size, MREMAP_MAYMOVE)
                       : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, writer->fd, 0);
    if (mapped == MAP_FAILED) return errno;
    writer->header = mapped;
    writer->size = size;
    return 0;
}

/* Records and paths never share a list, so that a place that was a record's stays one. */
static place *free_list(struct writer *writer, bool is_record, size_t units) {
    return &writer->free[is_record ? 0 : units];
}

static size_t path_units(const char *path) {
    size_t units = units_for(sizeof(struct path) + strlen(path) + 1);
    return units + (units == units_for(sizeof(struct record)));
}

/* Returns 0 if there is no room. Any pointer into the table is void afterwards. */
static place allocate(struct writer *writer, enum block_kind kind, size_t units) {
    place at = kind == FIXED_BLOCK ? 0 : *free_list(writer, kind == RECORD_BLOCK, units);
    if (at) {
        struct free_block *block = writer_at(writer, at);
        *free_list(writer, kind == RECORD_BLOCK, units) = block->next;
        block->block.kind = kind;
        return at;
    }
    at = writer->header->end;
    size_t end = ((size_t)at + units) * UNIT;
    if (end > writer->size && grow(writer, end)) return 0;
    *(struct block *)writer_at(writer, at) = (struct block){kind, units};
    writer->header->end = at + units;
    return at;
}

static void release(struct writer *writer, place at) {
    struct free_block *block = writer_at(writer, at);
    size_t units = block->block.units;
    place *list = free_list(writer, units == units_for(sizeof(struct record)), units);
    block->block.kind = FREE_BLOCK;
    block->next = *list;
    *list = at;
}

static const char *path_of(const struct writer *writer, const struct record *record) {
    return ((struct path *)writer_at(writer, record->facts.path))->text;
}

static _Atomic place *head(const struct writer *writer, enum chain chain, uint64_t hash) {
    struct buckets *buckets = writer_at(writer, writer->header->buckets);
    return &buckets->heads[hash & buckets->mask][chain];
}

static _Atomic place *head_for(const struct writer *writer, enum chain chain,
                               const struct record *record) {
    if (chain == BY_PATH) return head(writer, chain, hash_path(path_of(writer, record)));
    return head(writer, chain,
                hash_number(chain == BY_FILE ? record->facts.file : record->facts.ino));
}

static void link_in(struct writer *writer, struct record *record) {
    for (enum chain chain = 0; chain < CHAINS; chain++) {
        _Atomic place *first = head_for(writer, chain, record);
        record->next[chain] = *first;
        *first = place_of(writer, record);
    }
    writer->records++;
}

static void link_out(struct writer *writer, struct record *record) {
    for (enum chain chain = 0; chain < CHAINS; chain++) {
        _Atomic place *link = head_for(writer, chain, record);
        while (*link && *link != place_of(writer, record))
            link = &((struct record *)writer_at(writer, *link))->next[chain];
        if (*link) *link = record->next[chain];
    }
    writer->records--;
}

static struct record *record_from(const struct writer *writer, place *cursor) {
    while (*cursor < writer->header->end) {
        struct record *record = writer_at(writer, *cursor);
        *cursor += record->block.units;
        if (record->block.kind == RECORD_BLOCK && record->facts.path) return record;
    }
    return NULL;
}

static void link_all(struct writer *writer) {
    struct buckets *buckets = writer_at(writer, writer->header->buckets);
    memset(buckets->heads, 0, (buckets->mask + 1ull) * sizeof *buckets->heads);
    writer->records = 0;
    place cursor = FIRST_BLOCK;
    for (struct record *record; (record = record_from(writer, &cursor));) link_in(writer, record);
}

/* With no room for them, the chains only grow longer. */
static void add_buckets(struct writer *writer, size_t count) {
    size_t size = sizeof(struct buckets) + count * CHAINS * sizeof(place);
    place at = allocate(writer, FIXED_BLOCK, units_for(size));
    if (!at) return;
    ((struct buckets *)writer_at(writer, at))->mask = count - 1;
    writer->header->shape++;
    writer->header->buckets = at;
    link_all(writer);
    writer->header->shape++;
}

void writer_add_spool(struct writer *writer) {
    if (writer->header->spool) return;
    place at = allocate(writer, FIXED_BLOCK, units_for(sizeof(struct spool)));
    writer->header->spool = at;
}

int writer_create(struct writer *writer, int fd) {
    *writer = (struct writer){.fd = fd, .cursor = FIRST_BLOCK};
    int error = grow(writer, sizeof(struct header) + FIRST_BUCKETS * 2 * CHAINS * sizeof(place));
    if (error) return error;
    writer->header->end = FIRST_BLOCK;
    writer->header->epoch = 1;
    writer->header->began = clock_nanos(CLOCK_MONOTONIC_COARSE);
    add_buckets(writer, FIRST_BUCKETS);
    return 0;
}

/* Open descriptors need their records, so those stay. None is offered until the ledger says so. */
int writer_take_over(struct writer *writer, int fd) {
    struct stat found;
    *writer = (struct writer){.fd = fd, .cursor = FIRST_BLOCK};
    if (fstat(fd, &found)) return errno;
    int error = grow(writer, found.st_size - 1);
    if (error) return error;
    struct header *header = writer->header;
    if (header->magic != TABLE_MAGIC) return EPROTO;
    header->shape |= 1;
    for (place at = FIRST_BLOCK; at < header->end;) {
        struct record *record = writer_at(writer, at);
        if (record->block.kind == FREE_BLOCK) {
            release(writer, at);
        } else if (record->block.kind == RECORD_BLOCK) {
            if (record->sequence & 1) record->facts.path = 0;
            record->sequence |= 1;
            record->facts.state &= ~OFFERED;
            record->sequence++;
        }
        at += record->block.units;
    }
    link_all(writer);
    header->shape++;
    writer->hints_taken = header->hints_posted;
    return 0;
}

struct record *writer_find(const struct writer *writer, uint64_t file) {
    for (place at = *head(writer, BY_FILE, hash_number(file)); at;) {
        struct record *record = writer_at(writer, at);
        if (record->facts.file == file) return record;
        at = record->next[BY_FILE];
    }
    return NULL;
}

struct record *writer_find_offered(const struct writer *writer, const char *path) {
    for (place at = *head(writer, BY_PATH, hash_path(path)); at;) {
        struct record *record = writer_at(writer, at);
        if (record->facts.state & OFFERED && !strcmp(path_of(writer, record), path)) return record;
        at = record->next[BY_PATH];
    }
    return NULL;
}

static void set_facts(struct record *record, const struct facts *facts) {
    record->sequence++;
    atomic_thread_fence(memory_order_release);
    record->facts = *facts;
    record->sequence++;
}

void writer_set_state(struct record *record, unsigned state) {
    struct facts facts = record->facts;
    facts.state = state;
    set_facts(record, &facts);
}

static int add(struct writer *writer, const struct facts *facts) {
    place at = allocate(writer, RECORD_BLOCK, units_for(sizeof(struct record)));
    if (!at) return ENOSPC;
    struct record *record = writer_at(writer, at);
    record->notes = 0;
    record->cache_ino = 0;
    record->used = 0;
    record->checked = 0;
    record->vouched = 0;
    set_facts(record, facts);
    link_in(writer, record);
    size_t count = ((struct buckets *)writer_at(writer, writer->header->buckets))->mask + 1ull;
    if (writer->records > 2 * count) add_buckets(writer, 4 * count);
    return 0;
}

static void rename_record(struct writer *writer, struct record *record, const struct facts *facts) {
    place old = record->facts.path;
    writer->header->shape++;
    link_out(writer, record);
    record->vouched = 0;
    set_facts(record, facts);
    link_in(writer, record);
    writer->header->shape++;
    release(writer, old);
}

int writer_offer(struct writer *writer, struct facts facts, const char *path) {
    if (strlen(path) >= PATH_BYTES - 2 * UNIT) return ENAMETOOLONG;
    struct record *record = writer_find(writer, facts.file);
    if (record) record->notes &= ~MATCHED;
    if (record && record->facts.ino == facts.ino && !strcmp(path_of(writer, record), path)) {
        facts.path = record->facts.path;
        if (facts.ctime != record->facts.ctime) record->vouched = 0;
        if (memcmp(&facts, &record->facts, sizeof facts)) set_facts(record, &facts);
        return 0;
    }
    facts.path = allocate(writer, PATH_BLOCK, path_units(path));
    if (!facts.path) return ENOSPC;
    strcpy(((struct path *)writer_at(writer, facts.path))->text, path);
    if ((record = writer_find(writer, facts.file))) {
        rename_record(writer, record, &facts);
        return 0;
    }
    int error = add(writer, &facts);
    if (error) release(writer, facts.path);
    return error;
}

void writer_remove(struct writer *writer, struct record *record) {
    place path = record->facts.path;
    writer->header->shape++;
    link_out(writer, record);
    record->cache_ino = 0;
    set_facts(record, &(struct facts){0});
    writer->header->shape++;
    release(writer, path);
    release(writer, place_of(writer, record));
}

struct record *writer_next(struct writer *writer) {
    struct record *record = record_from(writer, &writer->cursor);
    if (!record) writer->cursor = FIRST_BLOCK;
    return record;
}
