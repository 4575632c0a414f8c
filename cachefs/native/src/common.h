/* The fast path: threads that read /dev/fuse, answer what Python has delegated, and relay the rest.
 * They decide nothing. A folder includes only the headers of those above it:
 *
 *   journal/   what outlives the daemon
 *   engine/    workers that wait for the source, peers and the cache disk
 *   index/     what the threads may answer by themselves
 *   transfer/  moving bytes to and from the source
 *   fuse/      the threads
 *
 * In each, methods.c holds what Python calls. Locks are taken in the order stalls, nodes,
 * delegations, journal.
 */
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <linux/fuse.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

/* Headers older than Linux 6.9 lack these. */
#define OP_COPY_FILE_RANGE 47
#define OP_TMPFILE 51
#define OPEN_NOFLUSH (1u << 5)
#define OPEN_PASSTHROUGH (1u << 7)
struct open_reply { uint64_t fh; uint32_t flags; int32_t backing_id; };

/* A file handle is a number and these tags. Above them a native handle has a serial number, whose
 * place the caller's pid takes in a relayed read. */
#define FH_NUMBER ((1ull << 32) - 1)
#define FH_NATIVE (1ull << 32)
#define FH_READ_ONLY (1ull << 33)
#define FH_PASSTHROUGH (1ull << 34)
#define FH_BITS 35

/* A write-only handle of a node that is passed through must be passed through too, though direct
 * I/O then sends us its writes. It has the number of a native handle in place of a serial. */
static inline uint64_t native_part(uint64_t fh) {
    if (fh & FH_NATIVE) return fh;
    return fh & FH_PASSTHROUGH ? fh >> FH_BITS | FH_NATIVE : 0;
}

#define MAX_REQUEST ((1 << 20) + 4096)
#define MAX_PIDS (1 << 22)
#define NANOS 1000000000
#define FIRST_KERNEL_ERRNO 512

/* Attrs.pack() in model.py. */
struct __attribute__((packed)) attributes {
    uint64_t ino, size;
    int64_t mtime, ctime;
    uint16_t dev, mode;
    uint32_t nlink, uid, gid, rdev;
    uint64_t blocks;
    int64_t atime, birth;
};
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packed attributes are little-endian");

/* Holds the file's `lock` until the block ends. */
static inline void unlock(pthread_mutex_t **held) { pthread_mutex_unlock(*held); }
#define LOCKED \
    __attribute__((cleanup(unlock))) pthread_mutex_t *held = (pthread_mutex_lock(&lock), &lock)

static inline uint64_t spread(uint64_t key) { return key * 0x9E3779B97F4A7C15ull >> 32; }

static inline int64_t nanos_on(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (int64_t)time.tv_sec * NANOS + time.tv_nsec;
}
