/* The table of whole cached files, which a daemon shares with the preload library of its jobs.
 *
 * It is one file in memory: a header, and then blocks that only the daemon makes and frees. Any
 * process of the job may be killed at any step, so none of them ever holds a lock in it.
 *
 * A process that is handed a cache file read-locks one byte of it, far past its end. That lock
 * belongs to the open file, so it lasts through dup, fork, exec and mmap. It pins the file, and its
 * offset names the record. The two sides meet as in Dekker's algorithm: the library locks and then
 * reads the record again, and the daemon withdraws the record and then looks for a lock.
 */
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#define TABLE_MAGIC 0x3362617473666863ull /* it changes with the layout */
#define UNIT 8                            /* a `place` counts these from the table's start */
#define PATH_BYTES 4096
#define TABLE_CHUNK (1 << 20)
#define TICKS_A_SECOND 100
#define MOST_DISKS 16
#define MOUNT_FOLDERS 16384

typedef uint32_t place;

/* What the daemon says of a record, as in native/table.py. */
#define OFFERED 1   /* it may be handed out */
#define HASHED 2    /* this mount has checked its bytes; else `digest` must match first */
#define IMMUTABLE 4 /* it matches --immutable */

/* What libraries note on a record, as in native/table.py. */
#define LENT 1       /* it may have been handed out */
#define MATCHED 2    /* its bytes had the digest */
#define WRITTEN 4    /* the job opened it to write while it was held: its readers must go back */
#define MIRRORED 8   /* that writer goes through the mount, for the sake of mappings */
#define REMOVED 16   /* the job itself took its name away */
#define REWRITTEN 32 /* the source has other bytes now, and its readers keep these */
#define EMPTIED 64   /* a writer has just seen this version, and is about to truncate it */
#define OUTDATED 128 /* such a writer has seen another */

/* The daemon writes these, between two steps of the record's `sequence`. */
struct facts {
    uint64_t file, ino, size;
    int64_t mtime, ctime;
    uint64_t digest;
    place path;
    uint32_t uid, gid, nlink, atime_seconds;
    uint16_t mode, state;
};

enum block_kind { FREE_BLOCK, RECORD_BLOCK, PATH_BLOCK, FIXED_BLOCK };
struct block {
    uint32_t kind : 2, units : 30;
};

/* Each record is in three hash chains. Only the daemon follows the last. */
enum chain { BY_INODE, BY_PATH, BY_FILE, CHAINS };

struct record {
    struct block block;
    _Atomic uint32_t sequence; /* odd while `facts` change */
    struct facts facts;
    _Atomic place next[CHAINS];
    /* Libraries write the rest. */
    _Atomic uint32_t notes;
    _Atomic uint64_t cache_ino;
    _Atomic uint32_t device;
    _Atomic uint32_t used, checked; /* ticks: the last open, and the last look at the source */
    _Atomic uint32_t vouched;       /* when it was last found at its path: see `is_vouched` */
};
/* In `vouched`, with a count: the daemon is asking the source, and no job has changed it since. */
#define BEING_CHECKED 0x80000000u
struct path {
    struct block block;
    char text[];
}; /* from the source's root */
struct buckets {
    struct block block;
    uint32_t mask;
    _Atomic place heads[][CHAINS];
};

/* A mark says which way the job's handles on an inode go, so that all writers go the same way. It
 * is a key, a count of opens and a route. Libraries make marks, and the daemon clears them. */
enum route { NO_ROUTE, WRITES_SOURCE, WRITES_MOUNT, READS_MOUNT };
#define MARK_LINES 4096
#define MARK_WAYS 8
#define MARK_ROUTE 3ull
#define MARK_COUNT 0x3FFFCull
#define MARK_KEY (~(MARK_COUNT | MARK_ROUTE))

/* What libraries tell the daemon, as in native/table.py. The oldest are lost if it falls behind. */
enum hint_kind {
    WANTED,
    OPENED_ON_MOUNT,
    READ_PAST,
    LEADS_OUTSIDE,
    MOVED,
    DROPPED,
    IN_THE_WAY,
    ASKED_OF_IMMUTABLE
};
#define HINTS 2048
struct hint {
    _Atomic uint64_t ticket; /* one more than its number, once it is complete */
    struct hinted_stat {
        uint64_t ino, size, device, blocks;
        int64_t mtime, ctime, atime;
        uint32_t mode, nlink, uid, gid;
    } seen;
    struct spooled {
        uint64_t hash;
        uint32_t offset, length;
    } bytes;
    uint16_t kind, length;
    char paths[412]; /* MOVED has two, with a NUL between them */
};

/* The bytes of a small file that a job reads from the source go round a ring, so that the source
 * need not send them again. Nobody waits for room in it: their hash tells if they are still there.
 */
#define SPOOL_BYTES (32 << 20)
struct spool {
    struct block block;
    uint32_t unused;
    char bytes[SPOOL_BYTES + TABLE_CHUNK];
};

/* In the order of `Counts` in native/table.py. */
enum counter {
    PROCESSES,
    PROCESSES_ON_SOURCE,
    LENT_OPENS,
    LENT_BYTES,
    CHECK_NANOS,
    OWN_READ_BYTES,
    DIRECT_BYTES,
    LEFT_COLD,
    LEFT_WRITTEN,
    LEFT_CHANGING,
    LEFT_OTHER,
    COUNTERS
};

/* The header's `terms`, as in native/table.py. */
#define MISSES_USE_MOUNT 1 /* small ones too: a peer or the ledger may have them */
#define OPENS_BY_PATH 2    /* some records are immutable, or announced. It stays once it is set. */
#define TAKES_BYTES 4      /* a small miss is likely to be stored */
#define OPENS_HOLD_NAMES 8 /* the source refuses to replace or remove a file that is open */

struct header {
    /* The daemon sets these before any library comes. */
    uint64_t magic;
    uint32_t tag; /* tells this table's locks from all others */
    uint32_t uid;
    int64_t began; /* on the monotonic clock */
    uint64_t source_device, mount_device;
    char source[PATH_BYTES], source_as_typed[PATH_BYTES], mountpoint[PATH_BYTES], data[PATH_BYTES];
    /* The daemon writes these. */
    _Atomic place end, buckets, spool;
    _Atomic uint32_t shape; /* odd while a record leaves a chain */
    _Atomic uint32_t terms, ttl;
    _Atomic uint32_t deadline;   /* past this tick, nothing is diverted */
    _Atomic int32_t clock_ahead; /* seconds, of the source's server */
    /* Both sides write these. */
    _Atomic uint32_t epoch;  /* rises when any path may have come to lead elsewhere */
    _Atomic uint32_t alerts; /* rises when some process must put descriptors back */
    _Atomic uint32_t moved;  /* the tick of the job's last rename */
    _Atomic uint32_t doubted; /* the tick up to which the daemon's checks do not count */
    _Atomic uint32_t awaits_sweep;
    _Atomic uint32_t has_mount_writers; /* or has had */
    _Atomic uint32_t restamped; /* the tick of its last change by name to a file on the mount */
    _Atomic uint32_t block_size;
    _Atomic uint64_t cache_devices[MOST_DISKS];
    _Alignas(64) _Atomic uint64_t counters[COUNTERS];
    _Alignas(64) _Atomic uint64_t hints_posted, spooled;
    _Atomic uint64_t loans;
    _Atomic uint8_t mount_folders[MOUNT_FOLDERS]; /* by hash: the daemon may hold files in them */
    _Alignas(64) _Atomic uint64_t marks[MARK_LINES][MARK_WAYS];
    struct hint hints[HINTS];
};

static inline uint64_t hash_number(uint64_t number) { return XXH3_64bits(&number, sizeof number); }
static inline uint64_t hash_path(const char *path) { return XXH3_64bits(path, strlen(path)); }

/* It covers the attributes, since a process that was held up may overwrite half of a later hint. */
static inline uint64_t hash_spooled(const char *bytes, const struct hinted_stat *seen) {
    return XXH3_64bits_withSeed(bytes, seen->size, XXH3_64bits(seen, sizeof *seen));
}

/* A file's digest starts at 0, and takes in the hash of each chunk. */
static inline uint64_t digest_with(uint64_t digest, uint64_t hash) {
    return XXH3_64bits_withSeed(&hash, sizeof hash, digest);
}

static inline int64_t lock_offset(const struct header *header, place record) {
    return (int64_t)header->tag << 32 | record;
}

static inline int64_t clock_nanos(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000ll + time.tv_nsec;
}

/* Never 0, which stands for no time. */
static inline uint32_t ticks_now(const struct header *header) {
    return (clock_nanos(CLOCK_MONOTONIC_COARSE) - header->began) / (1000000000 / TICKS_A_SECOND) +
           1;
}

/* Whether a record's path is sure to lead to it for `ticks` more. An immutable one keeps the epoch
 * in which that was seen. Another keeps the tick at which the daemon asked, for half a TTL. */
static inline bool is_vouched(const struct header *header, unsigned state, uint32_t vouched,
                              uint32_t ticks) {
    if (state & IMMUTABLE) return vouched == header->epoch;
    return vouched > header->doubted && !(vouched & BEING_CHECKED) &&
           ticks_now(header) + ticks - vouched < header->ttl / 2;
}

/* A lock's holder and a new job must see all that was done before. */
static inline void doubt_checks(struct header *header) {
    uint32_t now = ticks_now(header), old = header->doubted;
    while (old < now && !atomic_compare_exchange_weak(&header->doubted, &old, now)) {
    }
}

static inline bool is_mark_of(uint64_t mark, uint64_t hash) {
    return mark && !((mark ^ hash) & MARK_KEY);
}

/* A writer that finds its line full leaves no mark, so a full line stands for any file's. */
static inline enum route route_in(const struct header *header, uint64_t ino) {
    uint64_t hash = hash_number(ino);
    enum route otherwise = WRITES_SOURCE;
    for (int way = 0; way < MARK_WAYS; way++) {
        uint64_t mark = header->marks[hash % MARK_LINES][way];
        if (is_mark_of(mark, hash)) return mark & MARK_ROUTE;
        if (!mark) otherwise = NO_ROUTE;
    }
    return otherwise;
}

static inline bool has_writer(enum route route) {
    return route == WRITES_SOURCE || route == WRITES_MOUNT;
}
