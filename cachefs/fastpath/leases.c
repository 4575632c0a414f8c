/* The table of leases: which nodes the threads may answer for, and who has them open. */
#include "fastpath.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum { BY_NODE, BY_FILE };

/* One for each cached file that the kernel remembers, so every byte counts. */
struct lease {
    uint64_t key[2];
    struct lease *next[2];
    const void *attributes; /* shared */
    double used; /* the last close that Python has not collected */
    uint32_t slot, flags;
};

/* What a lease needs only while it is open or held. Slot 0 means none. */
struct slot {
    struct lease *lease;
    struct descriptor *descriptor;
    uint8_t *chunks; /* NULL: all are ready */
    size_t count;
    int64_t debt; /* bytes fetched for these opens and not read yet: reading them is no hit */
    uint32_t opens, next_free;
    int backing_id; /* set while the opens are passed through */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct lease **buckets[2];
static size_t bucket_count, lease_count, used_count, cursor;
static struct slot *slots;
static uint32_t slot_count, first_free;
static struct counters counters;
static int device = -1, data_folder = -1;
static unsigned descriptors, most_descriptors;
static bool any_passed;

/* Files are numbered in sequence. They keep that order, which is the ledger's too. */
static struct lease **bucket(int index, uint64_t key) {
    return &buckets[index][(index == BY_FILE ? key : spread(key)) & (bucket_count - 1)];
}

static struct lease *find_from(struct lease *lease, int index, uint64_t key) {
    while (lease && lease->key[index] != key) lease = lease->next[index];
    return lease;
}

static struct lease *find(int index, uint64_t key) {
    return bucket_count ? find_from(*bucket(index, key), index, key) : NULL;
}

#define EACH_OF_FILE(lease, file) \
    for (struct lease *lease = find(BY_FILE, file); lease; \
         lease = find_from(lease->next[BY_FILE], BY_FILE, file))

static void link_in(struct lease *lease, int index) {
    struct lease **head = bucket(index, lease->key[index]);
    lease->next[index] = *head;
    *head = lease;
}

static void link_out(struct lease *lease, int index) {
    struct lease **at = bucket(index, lease->key[index]);
    while (*at != lease) at = &(*at)->next[index];
    *at = lease->next[index];
}

/* Short of memory, the old table stays: it is only slower. */
static void resize(size_t count) {
    struct lease **fresh = calloc(2 * count, sizeof *fresh), **old = buckets[BY_NODE];
    size_t old_count = bucket_count;
    if (!fresh) return;
    buckets[BY_NODE] = fresh, buckets[BY_FILE] = fresh + count, bucket_count = count;
    for (size_t i = 0; i < old_count; i++)
        for (struct lease *lease = old[i], *next; lease; lease = next) {
            next = lease->next[BY_NODE];
            link_in(lease, BY_NODE), link_in(lease, BY_FILE);
        }
    free(old);
}

static void unref(struct descriptor *descriptor) {
    if (!descriptor || --descriptor->references) return;
    close(descriptor->fd), free(descriptor), descriptors--;
}

static struct slot *occupy(struct lease *lease) {
    if (lease->slot) return &slots[lease->slot];
    if (!first_free) {
        uint32_t count = slot_count ? 2 * slot_count : 64;
        struct slot *grown = realloc(slots, count * sizeof *slots);
        if (!grown) return NULL;
        slots = grown;
        for (uint32_t i = slot_count; i < count; i++)
            slots[i] = (struct slot){.next_free = first_free}, first_free = i;
        slot_count = count;
    }
    struct slot *slot = &slots[lease->slot = first_free];
    first_free = slot->next_free;
    *slot = (struct slot){.lease = lease};
    return slot;
}

static void vacate_if_idle(struct lease *lease) {
    if (!lease->slot) return;
    struct slot *slot = &slots[lease->slot];
    if (slot->opens || lease->flags & HELD) return;
    unref(slot->descriptor);
    slot->descriptor = NULL, slot->debt = 0;
    if (slot->chunks) return;
    *slot = (struct slot){.next_free = first_free};
    first_free = lease->slot, lease->slot = 0;
}

static uint32_t opens_of(const struct lease *lease) {
    return lease->slot ? slots[lease->slot].opens : 0;
}

static double take_use(struct lease *lease) {
    double used = lease->used;
    used_count -= used != 0, lease->used = 0;
    return used;
}

static void destroy(struct lease *lease) {
    lease->flags = 0;
    take_use(lease), share(&lease->attributes, NULL);
    if (lease->slot) free(slots[lease->slot].chunks), slots[lease->slot].chunks = NULL;
    vacate_if_idle(lease);
    link_out(lease, BY_NODE), link_out(lease, BY_FILE);
    free(lease);
    if (--lease_count < bucket_count / 8 && bucket_count > 1024) resize(bucket_count / 4);
}

/* The same layout as in storage/store.py. */
static int open_cache_file(uint64_t file) {
    char name[48];
    snprintf(name, sizeof name, "%" PRIx64 "/%" PRIx64 ".chunks", file >> 12, file);
    return openat(data_folder, name, O_RDONLY | O_CLOEXEC | O_NOATIME);
}

static int register_backing(uint64_t file) {
    struct backing_map map = {.fd = open_cache_file(file)};
    if (map.fd < 0) return -1;
    int id = ioctl(device, IOC_BACKING_OPEN, &map);
    close(map.fd);
    return id < 0 ? 0 : id;
}

void leases_attach(int fuse_device, int folder, unsigned most) {
    LOCKED;
    device = fuse_device, data_folder = folder, most_descriptors = most;
}

/* Returns whether the node is passed through right now, or -1 when out of memory. */
int lease_grant(uint64_t node, uint64_t file, const void *attributes, unsigned flags,
                const uint8_t *chunks, size_t count) {
    LOCKED;
    struct lease *lease = find(BY_NODE, node);
    if (!lease) {
        if (lease_count >= 2 * bucket_count) resize(bucket_count ? 2 * bucket_count : 1024);
        if (!bucket_count || !(lease = calloc(1, sizeof *lease))) return -1;
        lease->key[BY_NODE] = node, lease->key[BY_FILE] = file, lease_count++;
        link_in(lease, BY_NODE), link_in(lease, BY_FILE);
    }
    struct slot *slot = lease->slot || chunks || flags & HELD ? occupy(lease) : NULL;
    uint8_t *copy = chunks ? malloc(count + 1) : NULL;
    if ((!slot && (chunks || flags & HELD)) || (chunks && !copy)) {
        free(copy);
        if (!opens_of(lease)) destroy(lease);
        return -1;
    }
    if (lease->key[BY_FILE] != file) {
        link_out(lease, BY_FILE), lease->key[BY_FILE] = file, link_in(lease, BY_FILE);
        if (slot) unref(slot->descriptor), slot->descriptor = NULL;
    }
    share(&lease->attributes, attributes);
    lease->flags = flags | (lease->flags & PASSED);
    if (!slot) return 0;
    free(slot->chunks);
    slot->chunks = copy ? memcpy(copy, chunks, count) : NULL, slot->count = count;
    bool passthrough = slot->backing_id;
    vacate_if_idle(lease);
    return passthrough;
}

/* Ends all leases on a cache file, unless one is open. */
bool lease_revoke(uint64_t file) {
    LOCKED;
    EACH_OF_FILE(lease, file)
        if (opens_of(lease) || lease->flags & HELD) return false;
    for (struct lease *lease; (lease = find(BY_FILE, file));) destroy(lease);
    return true;
}

/* Sends every further open and read of a cache file to Python, open or not. */
void lease_withdraw(uint64_t file) {
    LOCKED;
    EACH_OF_FILE(lease, file) lease->flags = (lease->flags & ~(MAY_OPEN | MAY_PASS)) | WITHDRAWN;
}

void lease_forget(uint64_t node) {
    LOCKED;
    struct lease *lease = find(BY_NODE, node);
    if (lease && opens_of(lease)) lease->flags &= PASSED | UNSTAMPED;
    else if (lease) destroy(lease);
}

struct lease_state lease_state(uint64_t node) {
    LOCKED;
    struct lease *lease = find(BY_NODE, node);
    if (!lease) return (struct lease_state){0};
    return (struct lease_state){lease->key[BY_FILE], opens_of(lease),
                                lease->slot && slots[lease->slot].backing_id};
}

/* Returns a handle, or 0. The kernel wants all opens of a node in one mode, on one backing id. */
uint64_t lease_open(uint64_t node, bool for_python) {
    LOCKED;
    struct lease *lease = find(BY_NODE, node);
    if (!lease || !(for_python || lease->flags & MAY_OPEN)) return 0;
    struct slot *slot = occupy(lease);
    if (!slot) return 0;
    if (!slot->opens && (lease->flags & (MAY_PASS | HELD)) == MAY_PASS) {
        int id = register_backing(lease->key[BY_FILE]);
        if (id < 0) return vacate_if_idle(lease), 0;
        slot->backing_id = id;
    }
    slot->opens++;
    if (!slot->backing_id) return lease->slot | FH_NATIVE | FH_READ_ONLY;
    counters.passthrough_opens++, lease->flags |= PASSED, any_passed = true;
    return lease->slot | FH_NATIVE | FH_READ_ONLY | FH_PASSTHROUGH;
}

void lease_release(uint64_t fh) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    LOCKED;
    struct slot *slot = &slots[fh & FH_NUMBER];
    used_count += !slot->lease->used;
    slot->lease->used = now.tv_sec + now.tv_nsec * 1e-9;
    if (--slot->opens) return;
    if (slot->backing_id) ioctl(device, IOC_BACKING_CLOSE, &slot->backing_id);
    slot->backing_id = 0;
    vacate_if_idle(slot->lease);
}

/* Completes the reply to an open from its handle's tags. */
void lease_describe(struct open_reply *reply) {
    if (reply->fh & FH_READ_ONLY) reply->flags |= OPEN_NOFLUSH;
    if (!(reply->fh & FH_PASSTHROUGH)) return;
    LOCKED;
    reply->flags = OPEN_PASSTHROUGH | OPEN_NOFLUSH;
    reply->backing_id = slots[reply->fh & FH_NUMBER].backing_id;
}

uint64_t lease_node(uint64_t fh) {
    LOCKED;
    uint64_t number = fh & FH_NUMBER;
    return number < slot_count && slots[number].lease ? slots[number].lease->key[BY_NODE] : 0;
}

/* False unless the lease has attributes, and these flags. */
bool lease_attributes(uint64_t node, unsigned flags, struct attributes *attributes) {
    LOCKED;
    struct lease *lease = find(BY_NODE, node);
    if (!lease || lease->flags & UNSTAMPED || flags & ~lease->flags) return false;
    *attributes = *(const struct attributes *)lease->attributes;
    return true;
}

/* The slot that can serve this range, with `size` cut to the end of the file. */
static struct slot *covering(uint64_t node, uint64_t offset, uint32_t *size) {
    struct lease *lease = find(BY_NODE, node);
    if (!lease || !lease->slot || lease->flags & WITHDRAWN) return NULL;
    uint64_t end = ((const struct attributes *)lease->attributes)->size;
    if (offset >= end) return NULL;
    struct slot *slot = &slots[lease->slot];
    if (*size > end - offset) *size = end - offset;
    if (slot->chunks)
        for (uint64_t i = offset >> CHUNK_SHIFT; i << CHUNK_SHIFT < offset + *size; i++)
            if (i >= slot->count || !(slot->chunks[i] & CHUNK_READY)) return NULL;
    return slot;
}

/* The cache file opens at the first read: an open whose pages the kernel has never needs it. */
struct descriptor *lease_begin_read(uint64_t node, uint64_t offset, uint32_t *size) {
    LOCKED;
    struct slot *slot = covering(node, offset, size);
    if (!slot) return NULL;
    if (slot->descriptor) return slot->descriptor->references++, slot->descriptor;

    uint64_t file = slot->lease->key[BY_FILE];
    pthread_mutex_unlock(&lock);
    struct descriptor *opened = malloc(sizeof *opened);
    if (opened) *opened = (struct descriptor){open_cache_file(file), 1};
    pthread_mutex_lock(&lock);
    if (!opened || opened->fd < 0) return free(opened), NULL;
    descriptors++;
    slot = covering(node, offset, size);
    if (!slot || slot->lease->key[BY_FILE] != file) return unref(opened), NULL;
    /* Past the limit each read opens the file anew, which is slower but never fails. */
    if (!slot->descriptor && descriptors <= most_descriptors)
        slot->descriptor = opened, opened->references++;
    return opened;
}

static int64_t owe(uint64_t node, int64_t bytes) {
    struct lease *lease = find(BY_NODE, node);
    if (!lease || !lease->slot) return 0;
    int64_t before = slots[lease->slot].debt;
    slots[lease->slot].debt = before + bytes > 0 ? before + bytes : 0;
    return before;
}

int64_t lease_owe(uint64_t node, int64_t bytes) {
    LOCKED;
    return owe(node, bytes);
}

void lease_end_read(struct descriptor *descriptor, uint64_t node, uint32_t served) {
    LOCKED;
    unref(descriptor);
    if (!served) return;
    if (owe(node, -(int64_t)served)) counters.misses++, counters.miss_bytes += served;
    else counters.hits++, counters.hit_bytes += served;
}

double lease_take_use(uint64_t file) {
    LOCKED;
    double latest = 0;
    EACH_OF_FILE(lease, file) {
        double used = take_use(lease);
        if (used > latest) latest = used;
    }
    return latest;
}

/* Goes on where the last call stopped, through a bounded part of the table. -1: none is left. */
int leases_take_uses(struct use uses[MAX_USES]) {
    LOCKED;
    if (!used_count) return -1;
    int count = 0;
    for (int seen = 0; seen < 16 * MAX_USES && count < MAX_USES; seen++) {
        struct lease *lease = buckets[BY_FILE][cursor++ & (bucket_count - 1)];
        for (; lease && count < MAX_USES; lease = lease->next[BY_FILE])
            if (lease->used) uses[count++] = (struct use){lease->key[BY_FILE], take_use(lease)};
    }
    return count;
}

/* Visits a cache file once for each of its handles. */
void leases_each_open(void (*visit)(void *, uint64_t), void *context) {
    LOCKED;
    for (uint32_t i = 1; i < slot_count; i++)
        for (uint32_t n = slots[i].opens; n; n--) visit(context, slots[i].lease->key[BY_FILE]);
}

void leases_take_passed(void (*visit)(void *, uint64_t), void *context) {
    LOCKED;
    for (size_t i = 0; any_passed && i < bucket_count; i++)
        for (struct lease *lease = buckets[BY_NODE][i]; lease; lease = lease->next[BY_NODE])
            if (lease->flags & PASSED) visit(context, lease->key[BY_FILE]), lease->flags &= ~PASSED;
    any_passed = false;
}

struct counters leases_counters(void) {
    LOCKED;
    return counters;
}

/* Returns 0, or the errno with which the kernel refuses to pass reads through to this file. */
int try_passthrough(int fuse_device, int fd) {
    int id = ioctl(fuse_device, IOC_BACKING_OPEN, &(struct backing_map){.fd = fd});
    return id < 0 ? errno : (ioctl(fuse_device, IOC_BACKING_CLOSE, &id), 0);
}
