/* The table of grants: which nodes the threads may answer for, and who has them open. */
#include "grants.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "journal.h"
#include "passes.h"
#include "shared.h"

/* Headers older than Linux 6.9 lack these. */
struct backing_map { int32_t fd; uint32_t flags; uint64_t padding; };
#define IOC_BACKING_OPEN _IOW(229, 1, struct backing_map)
#define IOC_BACKING_CLOSE _IOW(229, 2, uint32_t)

#define PASSED 32    /* it was passed through since Python last asked */
#define WITHDRAWN 64 /* its cache file must not be read */

#define CHUNK_SHIFT 20
#define CHUNK_READY 4 /* the bit in a chunk's state that says it may be served */
#define LATEST ((1ull << 40) - 1)
#define MAX_SLOTS (1u << 24)
#define MAX_CHANGING 32 /* more than Python has threads on the cache disk */
#define NAME_SIZE 48

enum { BY_NODE, BY_FILE };

/* One for each cached file that the kernel remembers, so every byte counts. */
struct grant {
    uint64_t key[2];
    struct grant *next[2];
    const void *attributes; /* shared */
    uint64_t used : 56;     /* the last close that Python has not collected, in Unix microseconds */
    uint64_t flags : 8;
    uint64_t until : 40; /* when the attributes expire, in milliseconds */
    uint64_t slot : 24;
    struct readers readers[]; /* one, on a shared mount */
};

/* What a grant needs only while it is open or held. Slot 0 means none. */
struct slot {
    struct grant *grant;
    struct descriptor *descriptor;
    uint8_t *chunks; /* NULL: all are ready */
    size_t count;
    int64_t unread; /* bytes fetched for these opens and not read yet: reading them is no hit */
    uint32_t opens, next_free;
    int backing_id; /* set while the opens are passed through */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct grant **buckets[2];
static size_t bucket_count, grant_count, used_count, cursor;
static struct slot *slots;
static uint32_t slot_count, first_free;
static struct counters counters;
static int device = -1, data_folder = -1;
static unsigned descriptors, most_descriptors;
static bool any_passed;
static bool has_adopted; /* so `first_free` may lead to slots that are in use */
static uint64_t doubted_until;
static uint64_t changing[MAX_CHANGING]; /* the cache files that Python is changing, and zeros */
static _Atomic uint64_t withdrawals;
static struct descriptor *_Atomic unused; /* to be closed by a thread that may wait */

/* Files are numbered in sequence. They keep that order, which is the ledger's too. */
static struct grant **bucket(int index, uint64_t key) {
    return &buckets[index][(index == BY_FILE ? key : spread(key)) & (bucket_count - 1)];
}

static struct grant *find_from(struct grant *grant, int index, uint64_t key) {
    while (grant && grant->key[index] != key) grant = grant->next[index];
    return grant;
}

static struct grant *find(int index, uint64_t key) {
    return bucket_count ? find_from(*bucket(index, key), index, key) : NULL;
}

#define EACH_OF_FILE(grant, file) \
    for (struct grant *grant = find(BY_FILE, file); grant; \
         grant = find_from(grant->next[BY_FILE], BY_FILE, file))

static void link_in(struct grant *grant, int index) {
    struct grant **head = bucket(index, grant->key[index]);
    grant->next[index] = *head;
    *head = grant;
}

static void link_out(struct grant *grant, int index) {
    struct grant **at = bucket(index, grant->key[index]);
    while (*at != grant) at = &(*at)->next[index];
    *at = grant->next[index];
}

/* Short of memory, the old table stays: it is only slower. */
static void resize(size_t count) {
    struct grant **fresh = calloc(2 * count, sizeof *fresh), **old = buckets[BY_NODE];
    size_t old_count = bucket_count;
    if (!fresh) return;
    buckets[BY_NODE] = fresh, buckets[BY_FILE] = fresh + count, bucket_count = count;
    for (size_t i = 0; i < old_count; i++)
        for (struct grant *grant = old[i], *next; grant; grant = next) {
            next = grant->next[BY_NODE];
            link_in(grant, BY_NODE), link_in(grant, BY_FILE);
        }
    free(old);
}

static void unref(struct descriptor *descriptor) {
    if (!descriptor || --descriptor->references) return;
    descriptor->next_unused = atomic_exchange(&unused, descriptor);
    descriptors--;
}

static bool grow_slots(void) {
    uint32_t count = slot_count ? 2 * slot_count : 64;
    struct slot *grown = count > MAX_SLOTS ? NULL : realloc(slots, count * sizeof *slots);
    if (!grown) return false;
    slots = grown;
    for (uint32_t i = slot_count; i < count; i++)
        slots[i] = (struct slot){.next_free = first_free}, first_free = i;
    return slot_count = count, true;
}

static struct slot *occupy(struct grant *grant) {
    if (grant->slot) return &slots[grant->slot];
    if (has_adopted) {
        has_adopted = false, first_free = 0;
        for (uint32_t i = 1; i < slot_count; i++)
            if (!slots[i].grant) slots[i].next_free = first_free, first_free = i;
    }
    if (!first_free && !grow_slots()) return NULL;
    struct slot *slot = &slots[grant->slot = first_free];
    first_free = slot->next_free;
    *slot = (struct slot){.grant = grant};
    return slot;
}

static void vacate_if_idle(struct grant *grant) {
    if (!grant->slot) return;
    struct slot *slot = &slots[grant->slot];
    if (slot->opens || grant->flags & HELD) return;
    unref(slot->descriptor);
    slot->descriptor = NULL, slot->unread = 0;
    if (slot->chunks) return;
    *slot = (struct slot){.next_free = first_free};
    first_free = grant->slot, grant->slot = 0;
}

static uint32_t opens_of(const struct grant *grant) {
    return grant->slot ? slots[grant->slot].opens : 0;
}

static double take_use(struct grant *grant) {
    double used = grant->used * 1e-6;
    used_count -= used != 0, grant->used = 0;
    return used;
}

static void destroy(struct grant *grant) {
    grant->flags = 0;
    take_use(grant), share(&grant->attributes, NULL);
    if (grant->slot) free(slots[grant->slot].chunks), slots[grant->slot].chunks = NULL;
    vacate_if_idle(grant);
    link_out(grant, BY_NODE), link_out(grant, BY_FILE);
    free(grant);
    if (--grant_count < bucket_count / 8 && bucket_count > 1024) resize(bucket_count / 4);
}

/* The same layout as in cache/store.py. */
static const char *name_of(uint64_t file, char name[NAME_SIZE]) {
    snprintf(name, NAME_SIZE, "%" PRIx64 "/%" PRIx64 ".chunks", file >> 12, file);
    return name;
}

static int open_cache_file(uint64_t file) {
    char name[NAME_SIZE];
    return openat(data_folder, name_of(file, name), O_RDONLY | O_CLOEXEC | O_NOATIME);
}

static uint64_t *find_changing(uint64_t file) {
    for (uint64_t *at = changing; at < changing + MAX_CHANGING; at++)
        if (*at == file) return at;
    return NULL;
}

void grants_note_changing(uint64_t file, bool is_changing) {
    LOCKED;
    uint64_t *at = find_changing(file);
    if (!at) at = find_changing(0);
    if (at) *at = is_changing ? file : 0;
}

/* See cache/seals.py. A false alarm only sends the request to Python, which looks again. */
static bool is_sealed(uint64_t file, const struct stat *stat) {
    struct timespec mtime = stat->st_mtim, ctime = stat->st_ctim;
    if (mtime.tv_sec == ctime.tv_sec ? mtime.tv_nsec > ctime.tv_nsec : mtime.tv_sec > ctime.tv_sec)
        return true;
    LOCKED;
    return find_changing(file);
}

bool cache_file_is_sealed(uint64_t file) {
    char name[NAME_SIZE];
    struct stat stat;
    return !fstatat(data_folder, name_of(file, name), &stat, 0) && is_sealed(file, &stat);
}

static uint64_t milliseconds(double time) {
    return time <= 0 ? 0 : time * 1e3 < LATEST ? time * 1e3 : LATEST;
}

static struct grant_state state_of(const struct grant *grant) {
    if (!grant) return (struct grant_state){0};
    return (struct grant_state){grant->key[BY_FILE], opens_of(grant),
                                grant->slot && slots[grant->slot].backing_id};
}

void grants_attach(int fuse_device, int folder, unsigned most) {
    LOCKED;
    device = fuse_device, data_folder = folder, most_descriptors = most;
}

static struct grant *find_or_make(uint64_t node, uint64_t file) {
    struct grant *grant = find(BY_NODE, node);
    if (grant) return grant;
    if (grant_count >= 2 * bucket_count) resize(bucket_count ? 2 * bucket_count : 1024);
    size_t size = sizeof *grant + passes_are_required() * sizeof *grant->readers;
    if (!bucket_count || !(grant = calloc(1, size))) return NULL;
    grant->key[BY_NODE] = node, grant->key[BY_FILE] = file, grant_count++;
    return link_in(grant, BY_NODE), link_in(grant, BY_FILE), grant;
}

/* What a node's native handles read. */
static void note_native(const struct grant *grant) {
    uint64_t record[] = {grant->key[BY_FILE], slots[grant->slot].backing_id};
    journal_put(NATIVE, grant->key[BY_NODE], record, sizeof record);
}

/* Takes on a handle that an earlier daemon opened. Its reads go to Python until the next grant. */
bool grant_adopt(uint64_t node, uint64_t file, const void *attributes, uint64_t fh, int backing_id) {
    LOCKED;
    while ((fh & FH_NUMBER) >= slot_count)
        if (!grow_slots()) return false;
    struct grant *grant = find_or_make(node, file);
    if (!grant) return false;
    share(&grant->attributes, attributes);
    grant->flags = WITHDRAWN | (backing_id ? PASSED : 0), any_passed |= backing_id != 0;
    struct slot *slot = &slots[grant->slot = fh & FH_NUMBER];
    slot->grant = grant, slot->backing_id = backing_id, slot->opens++;
    return has_adopted = true;
}

/* Returns false when out of memory. */
bool grant_set(uint64_t node, uint64_t file, const void *attributes, unsigned flags, double until,
               const uint8_t *chunks, size_t count) {
    LOCKED;
    struct grant *grant = find_or_make(node, file);
    if (!grant) return false;
    struct slot *slot = grant->slot || chunks || flags & HELD ? occupy(grant) : NULL;
    uint8_t *copy = chunks ? malloc(count + 1) : NULL;
    if ((!slot && (chunks || flags & HELD)) || (chunks && !copy)) {
        free(copy);
        if (!opens_of(grant)) destroy(grant);
        return false;
    }
    if (grant->key[BY_FILE] != file) {
        link_out(grant, BY_FILE), grant->key[BY_FILE] = file, link_in(grant, BY_FILE);
        if (slot) unref(slot->descriptor), slot->descriptor = NULL;
        if (opens_of(grant)) note_native(grant);
    }
    if (passes_are_required() && grant->attributes &&
        memcmp(grant->attributes, attributes, offsetof(struct attributes, blocks)))
        grant->readers->identities = 0;
    share(&grant->attributes, attributes);
    grant->flags = flags | (grant->flags & PASSED);
    grant->until = milliseconds(until);
    if (!slot) return true;
    free(slot->chunks);
    slot->chunks = copy ? memcpy(copy, chunks, count) : NULL, slot->count = count;
    vacate_if_idle(grant);
    return true;
}

void grant_renew(uint64_t node, double until) {
    LOCKED;
    struct grant *grant = find(BY_NODE, node);
    if (grant) grant->until = milliseconds(until);
}

/* Ends all grants on a cache file, unless one is open. */
bool grant_revoke(uint64_t file) {
    LOCKED;
    EACH_OF_FILE(grant, file)
        if (opens_of(grant) || grant->flags & HELD) return false;
    for (struct grant *grant; (grant = find(BY_FILE, file));) destroy(grant);
    return true;
}

/* Sends every further open and read of a cache file to Python, open or not. */
void grant_withdraw(uint64_t file) {
    LOCKED;
    withdrawals++;
    EACH_OF_FILE(grant, file) grant->flags = (grant->flags & ~(MAY_OPEN | MAY_PASS)) | WITHDRAWN;
}

void grants_doubt_until(double until) {
    LOCKED;
    doubted_until = until > 0 ? milliseconds(until) + 1 : 0;
}

/* Its handles read on. Returns its state until now. */
struct grant_state grant_end(uint64_t node) {
    LOCKED;
    struct grant *grant = find(BY_NODE, node);
    struct grant_state state = state_of(grant);
    if (state.opens) grant->flags &= PASSED | WITHDRAWN;
    else if (grant) destroy(grant);
    return state;
}

struct grant_state grant_state(uint64_t node) {
    LOCKED;
    return state_of(find(BY_NODE, node));
}

/* Returns a handle, or 0. The kernel wants all opens of a node in one mode, on one backing id.
 * If that takes a backing, it names the file in an empty `backing`, to be called again with it
 * open. The caller closes an id that is still there afterwards. */
uint64_t grant_open(uint64_t node, bool for_python, struct backing *backing) {
    LOCKED;
    struct grant *grant = find(BY_NODE, node);
    if (!grant) return 0;
    if (!for_python && (!(grant->flags & MAY_OPEN) || grant->until < doubted_until)) return 0;
    bool first_to_pass = !opens_of(grant) && (grant->flags & (MAY_PASS | HELD)) == MAY_PASS;
    if (first_to_pass && !backing->file) backing->file = grant->key[BY_FILE];
    else if (!first_to_pass || backing->file == grant->key[BY_FILE]) {
        struct slot *slot = occupy(grant);
        if (!slot) return 0;
        if (first_to_pass) slot->backing_id = backing->id, backing->id = 0;
        if (!slot->opens++) note_native(grant);
        if (!for_python) {
            counters.cached_opens++;
            counters.cached_open_bytes += ((const struct attributes *)grant->attributes)->size;
        }
        uint64_t serial = ++journal_head->handle_serial;
        uint64_t fh = grant->slot | FH_NATIVE | FH_READ_ONLY | serial << FH_BITS;
        if (!slot->backing_id) return fh;
        counters.passthrough_opens++, grant->flags |= PASSED, any_passed = true;
        return fh | FH_PASSTHROUGH;
    }
    return 0;
}

/* Returns the backing id that the caller must close, or 0. */
int grant_release(uint64_t fh) {
    uint64_t now = nanos_on(CLOCK_REALTIME) / 1000;
    LOCKED;
    struct slot *slot = &slots[fh & FH_NUMBER];
    used_count += !slot->grant->used;
    slot->grant->used = now;
    if (--slot->opens) return 0;
    journal_drop(NATIVE, slot->grant->key[BY_NODE]);
    int id = slot->backing_id;
    slot->backing_id = 0;
    vacate_if_idle(slot->grant);
    return id;
}

/* Completes the reply to an open from its handle's tags. */
void grant_describe(struct open_reply *reply, bool must_flush) {
    if (reply->fh & FH_PASSTHROUGH) reply->flags = OPEN_PASSTHROUGH;
    if (reply->fh & FH_READ_ONLY && !must_flush) reply->flags |= OPEN_NOFLUSH;
    if (!(reply->fh & FH_PASSTHROUGH)) return;
    LOCKED;
    reply->backing_id = slots[native_part(reply->fh) & FH_NUMBER].backing_id;
    if (reply->fh & FH_NATIVE) return;
    reply->flags = FOPEN_DIRECT_IO | (reply->backing_id ? OPEN_PASSTHROUGH : 0);
}

uint64_t grant_node(uint64_t fh) {
    LOCKED;
    uint64_t number = fh & FH_NUMBER;
    return number < slot_count && slots[number].grant ? slots[number].grant->key[BY_NODE] : 0;
}

/* False unless the grant has these flags, and attributes that are valid for some `seconds`. */
bool grant_attributes(uint64_t node, unsigned flags, struct attributes *attributes,
                      double *seconds) {
    double now = nanos_on(CLOCK_MONOTONIC) * 1e-9;
    LOCKED;
    struct grant *grant = find(BY_NODE, node);
    if (!grant || flags & ~grant->flags || grant->until < doubted_until) return false;
    *attributes = *(const struct attributes *)grant->attributes;
    return (*seconds = grant->until * 1e-3 - now) > 0;
}

/* The slot that can serve this range, with `size` cut to the end of the file. */
static struct slot *covering(uint64_t node, uint64_t offset, uint32_t *size) {
    struct grant *grant = find(BY_NODE, node);
    if (!grant || !grant->slot || grant->flags & WITHDRAWN) return NULL;
    uint64_t end = ((const struct attributes *)grant->attributes)->size;
    if (offset >= end) return NULL;
    struct slot *slot = &slots[grant->slot];
    if (*size > end - offset) *size = end - offset;
    if (slot->chunks)
        for (uint64_t i = offset >> CHUNK_SHIFT; i << CHUNK_SHIFT < offset + *size; i++)
            if (i >= slot->count || !(slot->chunks[i] & CHUNK_READY)) return NULL;
    return slot;
}

/* The cache file opens at the first read: an open whose pages the kernel has never needs it. */
struct descriptor *grant_begin_read(uint64_t node, uint64_t offset, uint32_t *size,
                                    struct extent *extent) {
    LOCKED;
    struct slot *slot = covering(node, offset, size);
    if (!slot) return NULL;
    extent->size = ((const struct attributes *)slot->grant->attributes)->size;
    extent->is_whole = !slot->chunks;
    extent->file = slot->grant->key[BY_FILE];
    extent->withdrawals = withdrawals;
    if (slot->descriptor) return slot->descriptor->references++, slot->descriptor;

    uint64_t file = slot->grant->key[BY_FILE];
    pthread_mutex_unlock(&lock);
    struct descriptor *opened = malloc(sizeof *opened);
    if (opened) *opened = (struct descriptor){.fd = open_cache_file(file), .references = 1};
    pthread_mutex_lock(&lock);
    if (!opened || opened->fd < 0) return free(opened), NULL;
    descriptors++;
    slot = covering(node, offset, size);
    if (!slot || slot->grant->key[BY_FILE] != file) return unref(opened), NULL;
    /* Past the limit each read opens the file anew, which is slower but never fails. */
    if (!slot->descriptor && descriptors <= most_descriptors)
        slot->descriptor = opened, opened->references++;
    return opened;
}

/* Asked after the bytes were read. Python withdraws a file before it renews a broken seal. */
bool grant_read_is_sound(const struct descriptor *descriptor, const struct extent *extent) {
    struct stat stat;
    return !fstat(descriptor->fd, &stat) && is_sealed(extent->file, &stat) &&
           withdrawals == extent->withdrawals;
}

static int64_t count_fetched(uint64_t node, int64_t bytes) {
    struct grant *grant = find(BY_NODE, node);
    if (!grant || !grant->slot) return 0;
    int64_t before = slots[grant->slot].unread;
    slots[grant->slot].unread = before + bytes > 0 ? before + bytes : 0;
    return before;
}

int64_t grant_count_fetched(uint64_t node, int64_t bytes) {
    LOCKED;
    return count_fetched(node, bytes);
}

void grant_end_read(struct descriptor *descriptor) {
    LOCKED;
    unref(descriptor);
}

void grant_add_reader(uint64_t node, unsigned identity, double until) {
    LOCKED;
    struct grant *grant = find(BY_NODE, node);
    if (grant && passes_are_required()) readers_add(grant->readers, identity, until);
}

bool grant_has_reader(uint64_t node, unsigned identity) {
    LOCKED;
    struct grant *grant = find(BY_NODE, node);
    return grant && passes_are_required() && readers_have(grant->readers, identity);
}

void grant_count_read(uint64_t node, uint32_t served) {
    LOCKED;
    if (count_fetched(node, -(int64_t)served)) counters.misses++, counters.miss_bytes += served;
    else counters.hits++, counters.hit_bytes += served;
}

double grant_take_use(uint64_t file) {
    LOCKED;
    double latest = 0;
    EACH_OF_FILE(grant, file) {
        double used = take_use(grant);
        if (used > latest) latest = used;
    }
    return latest;
}

/* Goes on where the last call stopped, through a bounded part of the table. -1: none is left. */
int grants_take_uses(struct use uses[MAX_USES]) {
    LOCKED;
    if (!used_count) return -1;
    int count = 0;
    for (int seen = 0; seen < 16 * MAX_USES && count < MAX_USES; seen++) {
        struct grant *grant = buckets[BY_FILE][cursor++ & (bucket_count - 1)];
        for (; grant && count < MAX_USES; grant = grant->next[BY_FILE])
            if (grant->used) uses[count++] = (struct use){grant->key[BY_FILE], take_use(grant)};
    }
    return count;
}

/* Visits a cache file once for each of its handles. */
void grants_each_open(void (*visit)(void *, uint64_t), void *context) {
    LOCKED;
    for (uint32_t i = 1; i < slot_count; i++)
        for (uint32_t n = slots[i].opens; n; n--) visit(context, slots[i].grant->key[BY_FILE]);
}

void grants_each_open_node(void (*visit)(void *, uint64_t), void *context) {
    LOCKED;
    for (uint32_t i = 1; i < slot_count; i++)
        if (slots[i].opens) visit(context, slots[i].grant->key[BY_NODE]);
}

void grants_take_passed(void (*visit)(void *, uint64_t), void *context) {
    LOCKED;
    for (size_t i = 0; any_passed && i < bucket_count; i++)
        for (struct grant *grant = buckets[BY_NODE][i]; grant; grant = grant->next[BY_NODE])
            if (grant->flags & PASSED) visit(context, grant->key[BY_FILE]), grant->flags &= ~PASSED;
    any_passed = false;
}

struct counters grants_counters(void) {
    LOCKED;
    return counters;
}

bool grants_have_unused(void) { return unused; }

void grants_close_unused(void) {
    pthread_mutex_lock(&lock);
    struct descriptor *descriptor = atomic_exchange(&unused, NULL);
    pthread_mutex_unlock(&lock);
    for (struct descriptor *next; descriptor; descriptor = next) {
        if (descriptor->direct_fd > 0) close(descriptor->direct_fd);
        next = descriptor->next_unused, close(descriptor->fd), free(descriptor);
    }
}

/* Returns false if the cache file cannot be opened, or another program has changed it. */
bool backing_open(struct backing *backing) {
    struct backing_map map = {.fd = open_cache_file(backing->file)};
    struct stat stat;
    if (map.fd < 0) return false;
    if (fstat(map.fd, &stat) || !is_sealed(backing->file, &stat)) return close(map.fd), false;
    int id = ioctl(device, IOC_BACKING_OPEN, &map);
    if (id > 0) journal_put(BACKING, id, "", 0), journal_head->last_backing = id;
    close(map.fd);
    backing->id = id < 0 ? 0 : id;
    return true;
}

void backing_close(int id) {
    if (id) ioctl(device, IOC_BACKING_CLOSE, &id), journal_drop(BACKING, id);
}

/* Returns 0, or the errno with which the kernel refuses to pass reads through to this file. */
int try_passthrough(int fuse_device, int fd) {
    int id = ioctl(fuse_device, IOC_BACKING_OPEN, &(struct backing_map){.fd = fd});
    if (id > 0 && !journal_head->last_backing) journal_head->last_backing = id;
    return id < 0 ? errno : (ioctl(fuse_device, IOC_BACKING_CLOSE, &id), 0);
}
