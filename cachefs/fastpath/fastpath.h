/* The fast path: threads that read /dev/fuse, answer what Python has granted a lease for, and
 * relay the rest. They decide nothing. */
#pragma once
#define _GNU_SOURCE
#include <linux/fuse.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Headers older than Linux 6.9 lack these. */
#define OPEN_NOFLUSH (1u << 5)
#define OPEN_PASSTHROUGH (1u << 7)
struct open_reply { uint64_t fh; uint32_t flags; int32_t backing_id; };
struct backing_map { int32_t fd; uint32_t flags; uint64_t padding; };
#define IOC_BACKING_OPEN _IOW(229, 1, struct backing_map)
#define IOC_BACKING_CLOSE _IOW(229, 2, uint32_t)

/* A file handle is a number and these tags. A relayed read carries its caller's pid on top. */
#define FH_NUMBER ((1ull << 36) - 1)
#define FH_NATIVE (1ull << 36)
#define FH_READ_ONLY (1ull << 37)
#define FH_PASSTHROUGH (1ull << 38)
#define FH_PID_SHIFT 40

#define MAY_OPEN 1 /* answer read-only opens */
#define MAY_PASS 2 /* pass opens through */
#define HELD 4     /* Python has handles, which rules out passthrough */
#define UNSTAMPED 8 /* only the size is sure, so Python answers for the attributes */
#define PASSED 16   /* was passed through since Python last asked */
#define WITHDRAWN 32

#define CHUNK_SHIFT 20
#define CHUNK_READY 4 /* the bit in a chunk's state that says it may be served */
#define MAX_REQUEST ((1 << 20) + 4096)

/* Attrs.pack() in model.py. */
struct __attribute__((packed)) attributes {
    uint64_t ino, size;
    int64_t mtime, ctime;
    uint16_t dev, mode;
    uint32_t nlink, uid, gid, rdev;
    uint64_t blocks;
    int64_t atime;
};
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packed attributes are little-endian");

struct counters { uint64_t hits, hit_bytes, misses, miss_bytes, passthrough_opens; };
struct use { uint64_t file; double time; };
struct lease_state { uint64_t file; uint32_t opens; bool passthrough; };

/* An open cache file, kept alive by its readers. */
struct descriptor { int fd; unsigned references; };

/* Holds the file's `lock` until the function returns. */
static inline void unlock(pthread_mutex_t **held) { pthread_mutex_unlock(*held); }
#define LOCKED \
    __attribute__((cleanup(unlock))) pthread_mutex_t *held = (pthread_mutex_lock(&lock), &lock)

static inline uint64_t spread(uint64_t key) { return key * 0x9E3779B97F4A7C15ull >> 32; }

/* module.c. Attributes and names stay in Python's bytes objects, since a copy for each file would
 * add a seventh to the daemon's memory. This points `place` at the content of one, or at NULL, and
 * counts the references. So only calls that come from Python may reach it. */
void share(const void **place, const void *content);

/* leases.c. Each function takes the one lock. */
#define MAX_USES 256
void leases_attach(int device, int data_folder, unsigned most_descriptors);
int lease_grant(uint64_t node, uint64_t file, const void *attributes, unsigned flags,
                const uint8_t *chunks, size_t count);
bool lease_revoke(uint64_t file);
void lease_withdraw(uint64_t file);
void lease_forget(uint64_t node);
struct lease_state lease_state(uint64_t node);
uint64_t lease_open(uint64_t node, bool for_python);
void lease_release(uint64_t fh);
void lease_describe(struct open_reply *);
uint64_t lease_node(uint64_t fh);
bool lease_attributes(uint64_t node, unsigned flags, struct attributes *);
struct descriptor *lease_begin_read(uint64_t node, uint64_t offset, uint32_t *size);
void lease_end_read(struct descriptor *, uint64_t node, uint32_t served);
int64_t lease_owe(uint64_t node, int64_t bytes);
double lease_take_use(uint64_t file);
int leases_take_uses(struct use[MAX_USES]);
void leases_each_open(void (*visit)(void *, uint64_t file), void *);
void leases_take_passed(void (*visit)(void *, uint64_t file), void *);
struct counters leases_counters(void);
int try_passthrough(int device, int fd);

/* names.c. Its lock comes before that of the leases. */
#define MAX_BUSY_FOLDERS 4096
struct folder_use { uint64_t folder, lookups; };
void name_offer(uint64_t folder, const char *, uint64_t node, double until);
uint64_t name_take_back(uint64_t folder, const char *);
uint64_t name_look_up(uint64_t folder, const char *, struct attributes *, double *seconds);
size_t names_take_busy(struct folder_use[MAX_BUSY_FOLDERS]);

/* batch.c */
#define MAX_BATCH 64
struct whole_file {
    const char *path;
    char *data;
    size_t size;
    uint64_t ino;
    int64_t mtime, ctime;
    bool done;
};
void batch_read(int folder, struct whole_file *);
void batch_write(int folder, struct whole_file *);
#define LIST_BYTES (16 << 10)
struct listed { const char *name; struct attributes attributes; };
struct page { _Alignas(8) char raw[LIST_BYTES]; struct listed entries[LIST_BYTES / 24]; };
int batch_list(int folder, uint64_t device, uint16_t number, struct page *);

/* serve.c. `scratch` holds MAX_REQUEST bytes. */
bool serve(int device, const struct fuse_in_header *, char *scratch);

/* turns.c. A thread awaits its turn before it reads a request, and steps aside before it does
 * anything that may take long. */
void turn_await(int device, const struct fuse_in_header *hit); /* its last request, or NULL */
void turn_step_aside(void);
void turns_end(void);

/* escort.c. The only listener reports each quick request, and learns whether it is the escort. */
bool escort_extend(uint32_t pid);
void escort_break(void);
void *escort_watch(void *unused); /* a thread; it returns at once without the right to work */
void escorts_end(void);

/* relay.c */
struct payload { size_t size; char data[]; };
int relay_start(int device, int socket, int ended, int threads);
void relay_stop(void);
