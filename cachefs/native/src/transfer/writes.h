/* Every write goes this way: to the source, then its reply, then to the cache file.
 *
 * Python opens a *write delegation* on a descriptor of the source. It covers either one write that
 * Python has in hand and answers itself, or all that one handle sends until Python recalls it.
 * Python hears of them once, at its end.
 */
#pragma once
#include "spool.h"

#define HEAD_BYTES 16 /* as in cache/entry.py */
#define MAGIC_BYTES 32

/* A write as Python gets it. `flags` are those of the caller's file, with O_SYNC for this call.
 * The receiver frees `data`. */
struct payload { char *data; uint64_t unique; uint32_t size, flags; bool from_mapping; };

/* `Terms` in native/writes.py explains each. */
struct write_terms {
    struct attributes known;
    bool has_stamps, checks, appends, syncs;
    int64_t stat_nanos;
};
/* `Requests` in native/writes.py explains each. */
struct write_requests {
    uint64_t node, fh, start, end, shown_ino;
    bool sets_times, closes;
    char magics[MAGIC_BYTES]; /* strings, and then an empty one */
};

struct span { uint64_t start, end; bool is_stored; };

/* `Report` in native/writes.py explains each. */
struct write_report {
    struct span *spans;
    size_t count;
    uint64_t bytes;
    struct span last;
    int error;
    bool has_stamps, has_changed, has_strayed, is_flushed;
    struct attributes found;
    int64_t stat_nanos;
    char head[HEAD_BYTES];
    size_t head_size;
    uint64_t unanswered, handed_back[2], release;
};

/* It is an order that has no step of its own, and is done when the delegation ends. Its submitter
 * zeroes it, sets the fields up to `size`, and frees `report.spans`. */
struct write_delegation {
    struct order order;
    int fd;
    struct spool *spool; /* or NULL */
    struct write_terms terms;
    struct write_requests requests;
    struct { const char *data; size_t size; uint64_t offset; } only; /* if Python has it in hand */
    _Atomic uint64_t size; /* of the file, with each write that is answered */
    /* These belong to the worker while `is_busy`, and to Python at the end. */
    struct write_report report;
    uint64_t current; /* the request */
    /* The lock in writes.c guards these. */
    bool takes_more, is_busy;
    uint64_t waiting; /* a request that came before the last one's bytes were spooled */
    struct write_delegation *next;
};

/* `change_source` starts each request of a delegation that closes, and may wait for it. */
void writes_attach(int device, void (*change_source)(struct order *));
/* Neither blocks. The order must have its ticket. */
void writes_make_one(struct write_delegation *);
void writes_delegate(struct write_delegation *);
/* It ends once the request in hand is done. Any number of calls may follow. */
void writes_recall(struct write_delegation *);

/* For a request that has its record. Returns whether a delegation has taken it. */
bool writes_offer(const struct fuse_in_header *);
/* To a request that a report left unanswered. */
void writes_answer(uint64_t unique, int error, uint32_t size);
void writes_answer_release(uint64_t unique);
