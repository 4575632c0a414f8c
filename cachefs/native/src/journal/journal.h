/* Records in shared memory, which outlive the daemon. */
#pragma once
#include "../common.h"

#define JOURNAL_BUFFERS 40

/* The fast path's kinds of record, as in journal.py. */
enum { REQUEST = 1, INTENT, TICKET, OPEN_FILE, OPEN_FOLDER, NATIVE, BACKING, SHARED_FLOCK, NODE };
enum { CHUNKS = 22 };

/* In shared memory. The journal's lock guards `end`, and the delegations' `handle_serial`. */
struct journal_head {
    uint64_t end;           /* of the last record */
    uint64_t handle_serial; /* of the last native handle */
    _Atomic uint32_t last_backing;
    _Atomic uint32_t has_gaps; /* a record found no room */
};
extern struct journal_head *journal_head;

int journal_open(int fd); /* returns 0 or an errno */
/* Where a thread reads requests, so that none is ever in private memory alone. */
struct fuse_in_header *journal_buffer(unsigned index);

/* Each is all or nothing, wherever the process is killed. */
bool journal_put(unsigned kind, uint64_t key, const void *data, size_t size);
void journal_drop(unsigned kind, uint64_t key);
/* The bytes stay where they are until that record is put again or dropped. */
const void *journal_get(unsigned kind, uint64_t key, size_t *size);
/* The caller frees the keys. NULL: out of memory. */
uint64_t *journal_keys(unsigned kind, size_t *count);

/* The kernel's references to a node: those that it has, and those that it had at `journal_open`. */
int64_t journal_count(uint64_t node, int64_t change); /* returns the new count */
uint64_t journal_inherited(uint64_t node);
