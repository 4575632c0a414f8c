/* The daemon's side of the table. One thread at a time may call: methods.c holds Python's lock. */
#pragma once
#include "table.h"

#define MOST_PATH_UNITS (PATH_BYTES / UNIT + 1)

struct writer {
    int fd;
    struct header *header; /* the mapping, which moves as the table grows */
    size_t size;           /* of the file and the mapping */
    size_t records;
    place free[MOST_PATH_UNITS + 1]; /* lists of free blocks, by their size */
    place cursor;                    /* of the pass that collects uses */
    uint64_t loans_seen, hints_taken, hint_awaited;
};

static inline void *writer_at(const struct writer *writer, place at) {
    return (char *)writer->header + (size_t)at * UNIT;
}

/* These return 0 or an errno. */
int writer_create(struct writer *, int fd);
int writer_take_over(struct writer *, int fd);
int writer_offer(struct writer *, struct facts, const char *path);
/* With no room for it, there is none. */
void writer_add_spool(struct writer *);

struct record *writer_find(const struct writer *, uint64_t file);
struct record *writer_find_offered(const struct writer *, const char *path);
void writer_set_state(struct record *, unsigned state);
void writer_remove(struct writer *, struct record *);
/* The next record of a pass over all of them, or NULL at its end. */
struct record *writer_next(struct writer *);
