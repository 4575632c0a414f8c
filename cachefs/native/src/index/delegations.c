/* The table of delegations: which nodes the threads may answer for, and who has them open.
 *
 * A read takes only the lock of its node's stripe, so reads of different files never meet. Whoever
 * changes what a read looks at takes `lock` and then that stripe's, or all of theirs to move an
 * array. Whoever else only looks takes `lock`. */
#include "delegations.h"

#include <stdatomic.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../journal/journal.h"
#include "access.h"
#include "chunk_maps.h"

#define PASSED 32    /* it was passed through since Python last asked */
#define WITHDRAWN 64 /* its cache file must not be read */

#define NO_FILE (1ull << 63) /* with its node, a permit's key: a chain of zeros would be long */

#define MAX_SLOTS (1u << 24)
#define STRIPES 32 /* it divides every count of buckets, so a bucket lies in one stripe */

enum { BY_NODE, BY_FILE };

/* One for each cached file that the kernel remembers, so every byte counts. Python makes and ends
 * it. The threads write `used` and the flag PASSED, use up a permit, and end a check. */
struct delegation {
    uint64_t key[2];
    struct delegation *next[2];
    union { uint64_t size, digest; }; /* the latter while it is UNCHECKED */
    uint64_t used; /* the last close that Python has not collected, in Unix microseconds */
    uint32_t flags, slot;
    struct readers readers[]; /* one, on a shared mount */
};

/* What a delegation needs only while it is open or held. A native handle has its number, and 0
 * means none. A read may write `descriptor` and `unread`. The array may move once no lock is held. */
struct slot {
    struct delegation *entry;
    struct descriptor *descriptor;
    enum reach reach;
    int64_t unread; /* bytes fetched for these opens and not read yet: reading them is no hit */
    uint32_t opens, next_free;
    int backing_id; /* set while the opens are passed through */
};

static struct stripe {
    _Alignas(64) pthread_mutex_t lock;
    uint64_t hits, hit_bytes, misses, miss_bytes;
} stripes[STRIPES] = {[0 ... STRIPES - 1] = {.lock = PTHREAD_MUTEX_INITIALIZER}};

/* It guards all below that is not atomic. The journal's lock may be taken under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct delegation **buckets[2];
static size_t bucket_count, entry_count, used_count, cursor;
static struct slot *slots;
static uint32_t slot_count, first_free;
static struct counters counters;
static atomic_uint descriptors, most_descriptors;
static bool any_passed;
static bool has_adopted; /* so `first_free` may lead to slots that are in use */
static _Atomic uint64_t withdrawals;
static struct descriptor *_Atomic unused; /* to be closed by a thread that may wait */

static struct stripe *stripe_of(uint64_t node) { return &stripes[spread(node) % STRIPES]; }

static pthread_mutex_t *lock_stripe(uint64_t node) {
    pthread_mutex_lock(&stripe_of(node)->lock);
    return &stripe_of(node)->lock;
}

/* Holds a node's stripe until the block ends. */
#define IN_STRIPE(node) __attribute__((cleanup(unlock))) pthread_mutex_t *stripe = lock_stripe(node)

/* For a caller who has one node's stripe. Reads of that node may pass meanwhile. */
static void lock_other_stripes(uint64_t node) {
    pthread_mutex_unlock(&stripe_of(node)->lock);
    for (size_t i = 0; i < STRIPES; i++) pthread_mutex_lock(&stripes[i].lock);
}

static void unlock_other_stripes(uint64_t node) {
    for (struct stripe *stripe = stripes; stripe < stripes + STRIPES; stripe++)
        if (stripe != stripe_of(node)) pthread_mutex_unlock(&stripe->lock);
}

/* Files are numbered in sequence. They keep that order, which is the ledger's too. */
static struct delegation **bucket(int index, uint64_t key) {
    return &buckets[index][(index == BY_FILE ? key : spread(key)) & (bucket_count - 1)];
}

static struct delegation *find_from(struct delegation *entry, int index, uint64_t key) {
    while (entry && entry->key[index] != key) entry = entry->next[index];
    return entry;
}

static struct delegation *find(int index, uint64_t key) {
    return bucket_count ? find_from(*bucket(index, key), index, key) : NULL;
}

#define EACH_OF_FILE(entry, file) \
    for (struct delegation *entry = find(BY_FILE, file); entry; \
         entry = find_from(entry->next[BY_FILE], BY_FILE, file))

static void link_in(struct delegation *entry, int index) {
    struct delegation **head = bucket(index, entry->key[index]);
    entry->next[index] = *head;
    *head = entry;
}

static void link_out(struct delegation *entry, int index) {
    struct delegation **at = bucket(index, entry->key[index]);
    while (*at != entry) at = &(*at)->next[index];
    *at = entry->next[index];
}

/* Short of memory, the old table stays: it is only slower. */
static void resize(size_t count, uint64_t held_node) {
    struct delegation **fresh = calloc(2 * count, sizeof *fresh);
    struct delegation **old = buckets[BY_NODE];
    size_t old_count = bucket_count;
    if (!fresh) return;
    lock_other_stripes(held_node);
    buckets[BY_NODE] = fresh;
    buckets[BY_FILE] = fresh + count;
    bucket_count = count;
    for (size_t i = 0; i < old_count; i++)
        for (struct delegation *entry = old[i], *next; entry; entry = next) {
            next = entry->next[BY_NODE];
            link_in(entry, BY_NODE);
            link_in(entry, BY_FILE);
        }
    unlock_other_stripes(held_node);
    free(old);
}

static void unref(struct descriptor *descriptor) {
    if (!descriptor || atomic_fetch_sub(&descriptor->references, 1) > 1) return;
    descriptors--;
    descriptor->next_unused = unused;
    while (!atomic_compare_exchange_weak(&unused, &descriptor->next_unused, descriptor)) continue;
}

static bool grow_slots(uint64_t held_node) {
    uint32_t count = slot_count ? 2 * slot_count : 64;
    lock_other_stripes(held_node);
    struct slot *grown = count > MAX_SLOTS ? NULL : realloc(slots, count * sizeof *slots);
    if (grown) slots = grown;
    unlock_other_stripes(held_node);
    if (!grown) return false;
    for (uint32_t i = slot_count; i < count; i++) {
        slots[i] = (struct slot){.next_free = first_free};
        first_free = i;
    }
    slot_count = count;
    return true;
}

static struct slot *occupy(struct delegation *entry) {
    if (entry->slot) return &slots[entry->slot];
    if (has_adopted) {
        has_adopted = false;
        first_free = 0;
        for (uint32_t i = 1; i < slot_count; i++) {
            if (slots[i].entry) continue;
            slots[i].next_free = first_free;
            first_free = i;
        }
    }
    if (!first_free && !grow_slots(entry->key[BY_NODE])) return NULL;
    entry->slot = first_free;
    struct slot *slot = &slots[entry->slot];
    first_free = slot->next_free;
    *slot = (struct slot){.entry = entry};
    return slot;
}

static void vacate_if_idle(struct delegation *entry) {
    if (!entry->slot) return;
    struct slot *slot = &slots[entry->slot];
    if (slot->opens || entry->flags & HELD) return;
    unref(slot->descriptor);
    slot->descriptor = NULL;
    slot->unread = 0;
    if (slot->reach != ALL_CHUNKS) return;
    *slot = (struct slot){.next_free = first_free};
    first_free = entry->slot;
    entry->slot = 0;
}

static uint32_t opens_of(const struct delegation *entry) {
    return entry->slot ? slots[entry->slot].opens : 0;
}

static double take_use(struct delegation *entry) {
    double used = entry->used * 1e-6;
    used_count -= used != 0;
    entry->used = 0;
    return used;
}

static void destroy(struct delegation *entry) {
    uint64_t node = entry->key[BY_NODE];
    entry->flags = 0;
    take_use(entry);
    if (entry->slot) slots[entry->slot].reach = ALL_CHUNKS;
    vacate_if_idle(entry);
    link_out(entry, BY_NODE);
    link_out(entry, BY_FILE);
    free(entry);
    entry_count--;
    if (entry_count < bucket_count / 8 && bucket_count > 1024) resize(bucket_count / 4, node);
}

static struct delegation_state state_of(const struct delegation *entry) {
    if (!entry || entry->flags & MAY_FETCH) return (struct delegation_state){0};
    return (struct delegation_state){entry->key[BY_FILE], opens_of(entry),
                                entry->slot && slots[entry->slot].backing_id};
}

void delegations_limit_descriptors(unsigned most) { most_descriptors = most; }

static struct delegation *find_or_make(uint64_t node, uint64_t file) {
    struct delegation *entry = find(BY_NODE, node);
    if (entry) return entry;
    if (entry_count >= 2 * bucket_count) resize(bucket_count ? 2 * bucket_count : 1024, node);
    size_t size = sizeof *entry + access_is_checked() * sizeof *entry->readers;
    entry = bucket_count ? calloc(1, size) : NULL;
    if (!entry) return NULL;
    entry->key[BY_NODE] = node;
    entry->key[BY_FILE] = file;
    entry_count++;
    link_in(entry, BY_NODE);
    link_in(entry, BY_FILE);
    return entry;
}

/* What a node's native handles read. */
static void note_native(const struct delegation *entry) {
    uint64_t record[] = {entry->key[BY_FILE], slots[entry->slot].backing_id};
    journal_put(NATIVE, entry->key[BY_NODE], record, sizeof record);
}

/* Takes on a handle that an earlier daemon opened. Python answers its reads until it delegates. */
bool delegation_adopt(uint64_t node, uint64_t file, const struct attributes *attributes,
                      uint64_t fh, int backing_id) {
    LOCKED;
    IN_STRIPE(node);
    while ((fh & FH_NUMBER) >= slot_count)
        if (!grow_slots(node)) return false;
    struct delegation *entry = find_or_make(node, file);
    if (!entry) return false;
    entry->size = attributes->size;
    entry->flags = WITHDRAWN | (backing_id ? PASSED : 0);
    any_passed |= backing_id != 0;
    entry->slot = fh & FH_NUMBER;
    struct slot *slot = &slots[entry->slot];
    slot->entry = entry;
    slot->backing_id = backing_id;
    slot->opens++;
    has_adopted = true;
    return true;
}

static void rekey(struct delegation *entry, uint64_t file) {
    link_out(entry, BY_FILE);
    entry->key[BY_FILE] = file;
    link_in(entry, BY_FILE);
}

static bool set_ahead(uint64_t node, uint64_t file, unsigned flags, uint64_t digest) {
    LOCKED;
    IN_STRIPE(node);
    struct delegation *entry = find(BY_NODE, node) ? NULL : find_or_make(node, file);
    if (!entry) return false;
    entry->flags = flags | MAY_STAT;
    entry->digest = digest;
    return true;
}

bool delegation_permit_fetch(uint64_t node, unsigned traits) {
    return set_ahead(node, NO_FILE | node, MAY_FETCH | traits << TRAITS_SHIFT, 0);
}

bool delegation_set_unchecked(uint64_t node, uint64_t file, uint64_t digest) {
    return set_ahead(node, file, UNCHECKED, digest);
}

void delegation_end_permit(uint64_t node) {
    LOCKED;
    IN_STRIPE(node);
    struct delegation *entry = find(BY_NODE, node);
    if (entry && entry->flags & MAY_FETCH) destroy(entry);
}

unsigned delegation_use_permit(uint64_t node, uint64_t file, uint64_t size) {
    LOCKED;
    IN_STRIPE(node);
    struct delegation *entry = find(BY_NODE, node);
    if (!entry || !(entry->flags & MAY_FETCH)) return 0;
    unsigned flags = entry->flags;
    rekey(entry, file);
    entry->flags = MAY_STAT;
    entry->size = size;
    return flags;
}

static bool is_unchecked(const struct delegation *entry) {
    return entry && (entry->flags & (UNCHECKED | WITHDRAWN)) == UNCHECKED;
}

struct unchecked delegation_unchecked(uint64_t node) {
    LOCKED;
    struct delegation *entry = find(BY_NODE, node);
    if (!is_unchecked(entry)) return (struct unchecked){0};
    return (struct unchecked){entry->key[BY_FILE], entry->digest};
}

void delegation_end_check(uint64_t node, struct unchecked checked, uint64_t size,
                          bool has_matched) {
    LOCKED;
    IN_STRIPE(node);
    struct delegation *entry = find(BY_NODE, node);
    if (!is_unchecked(entry) || entry->key[BY_FILE] != checked.file) return;
    if (entry->digest != checked.digest) return;
    entry->flags = MAY_OPEN | MAY_STAT;
    entry->size = size;
    if (!has_matched) destroy(entry);
}

/* Returns false when out of memory. */
bool delegation_set(uint64_t node, uint64_t file, const struct attributes *attributes,
                    unsigned flags, enum reach reach) {
    LOCKED;
    IN_STRIPE(node);
    struct delegation *entry = find_or_make(node, file);
    if (!entry) return false;
    bool needs_slot = entry->slot || reach != ALL_CHUNKS || flags & HELD;
    struct slot *slot = needs_slot ? occupy(entry) : NULL;
    if (needs_slot && !slot) {
        if (!opens_of(entry)) destroy(entry);
        return false;
    }
    if (entry->key[BY_FILE] != file) {
        rekey(entry, file);
        if (slot) {
            unref(slot->descriptor);
            slot->descriptor = NULL;
        }
        if (opens_of(entry)) note_native(entry);
    }
    if (access_is_checked()) readers_note_version(entry->readers, attributes);
    entry->size = attributes->size;
    entry->flags = flags | (entry->flags & PASSED);
    if (!slot) return true;
    slot->reach = reach;
    vacate_if_idle(entry);
    return true;
}

/* Ends all delegations on a cache file, unless one is open. */
bool delegation_revoke(uint64_t file) {
    LOCKED;
    EACH_OF_FILE(entry, file)
        if (opens_of(entry) || entry->flags & HELD) return false;
    for (struct delegation *entry; (entry = find(BY_FILE, file));) {
        IN_STRIPE(entry->key[BY_NODE]);
        destroy(entry);
    }
    return true;
}

/* Sends every further open and read of a cache file to Python, open or not. */
void delegation_withdraw(uint64_t file) {
    LOCKED;
    EACH_OF_FILE(entry, file) {
        IN_STRIPE(entry->key[BY_NODE]);
        entry->flags = (entry->flags & ~(MAY_OPEN | MAY_PASS)) | WITHDRAWN;
    }
    withdrawals++; /* last, so that every read that began before sees it move */
}

/* Its handles read on. Returns its state until now. */
struct delegation_state delegation_recall(uint64_t node) {
    LOCKED;
    IN_STRIPE(node);
    struct delegation *entry = find(BY_NODE, node);
    struct delegation_state state = state_of(entry);
    if (state.opens) entry->flags &= PASSED | WITHDRAWN;
    else if (entry) destroy(entry);
    return state;
}

struct delegation_state delegation_state(uint64_t node) {
    LOCKED;
    return state_of(find(BY_NODE, node));
}

static uint64_t open_handle(struct delegation *entry, bool for_python, struct backing *backing) {
    bool first_to_pass = !opens_of(entry) && (entry->flags & (MAY_PASS | HELD)) == MAY_PASS;
    if (first_to_pass && !backing->file) {
        backing->file = entry->key[BY_FILE];
        return 0;
    }
    if (first_to_pass && backing->file != entry->key[BY_FILE]) return 0;
    struct slot *slot = occupy(entry);
    if (!slot) return 0;
    if (first_to_pass) {
        slot->backing_id = backing->id;
        backing->id = 0;
    }
    slot->opens++;
    if (slot->opens == 1) note_native(entry);
    if (!for_python) {
        counters.cached_opens++;
        counters.cached_open_bytes += entry->size;
    }
    uint64_t serial = ++journal_head->handle_serial;
    uint64_t fh = entry->slot | FH_NATIVE | FH_READ_ONLY | serial << FH_BITS;
    if (!slot->backing_id) return fh;
    counters.passthrough_opens++;
    entry->flags |= PASSED;
    any_passed = true;
    return fh | FH_PASSTHROUGH;
}

/* Returns a handle, or 0. The kernel wants all opens of a node in one mode, on one backing id.
 * If that takes a backing, it names the file in an empty `backing`, to be called again with it
 * open. The caller closes an id that is still there afterwards. */
uint64_t delegation_open(uint64_t node, bool for_python, struct backing *backing) {
    LOCKED;
    IN_STRIPE(node);
    struct delegation *entry = find(BY_NODE, node);
    if (!entry || entry->flags & (MAY_FETCH | UNCHECKED)) return 0;
    if (!for_python && !(entry->flags & MAY_OPEN)) return 0;
    return open_handle(entry, for_python, backing);
}

/* The same for a file that was fetched for this open, and is not in its cache file yet. */
uint64_t delegation_open_fetched(uint64_t node, uint64_t file) {
    LOCKED;
    IN_STRIPE(node);
    struct delegation *entry = find(BY_NODE, node);
    if (!entry || entry->key[BY_FILE] != file) return 0;
    if ((entry->flags & (MAY_STAT | MAY_PASS | WITHDRAWN | UNCHECKED)) != MAY_STAT) return 0;
    return open_handle(entry, true, &(struct backing){0});
}

/* Returns the backing id that the caller must close, or 0. */
int delegation_release(uint64_t fh) {
    uint64_t now = nanos_on(CLOCK_REALTIME) / 1000;
    LOCKED;
    struct slot *slot = &slots[fh & FH_NUMBER];
    IN_STRIPE(slot->entry->key[BY_NODE]);
    used_count += !slot->entry->used;
    slot->entry->used = now;
    slot->opens--;
    if (slot->opens) return 0;
    journal_drop(NATIVE, slot->entry->key[BY_NODE]);
    int id = slot->backing_id;
    slot->backing_id = 0;
    vacate_if_idle(slot->entry);
    return id;
}

/* Completes the reply to an open from its handle's tags. */
void delegation_describe(struct open_reply *reply, bool must_flush) {
    if (reply->fh & FH_PASSTHROUGH) reply->flags = OPEN_PASSTHROUGH;
    if (reply->fh & FH_READ_ONLY && !must_flush) reply->flags |= OPEN_NOFLUSH;
    if (!(reply->fh & FH_PASSTHROUGH)) return;
    LOCKED;
    reply->backing_id = slots[native_part(reply->fh) & FH_NUMBER].backing_id;
    if (reply->fh & FH_NATIVE) return;
    reply->flags = FOPEN_DIRECT_IO | (reply->backing_id ? OPEN_PASSTHROUGH : 0);
}

uint64_t delegation_node(uint64_t fh) {
    LOCKED;
    uint64_t number = fh & FH_NUMBER;
    return number < slot_count && slots[number].entry ? slots[number].entry->key[BY_NODE] : 0;
}

unsigned delegation_flags(uint64_t node) {
    LOCKED;
    struct delegation *entry = find(BY_NODE, node);
    return entry ? entry->flags : 0;
}

uint64_t delegation_size(uint64_t node) {
    IN_STRIPE(node);
    struct delegation *entry = find(BY_NODE, node);
    return entry ? entry->size : 0;
}

/* The slot that can serve this range, with `size` cut to the end of the file. */
static struct slot *covering(uint64_t node, uint64_t offset, uint32_t *size) {
    struct delegation *entry = find(BY_NODE, node);
    if (!entry || !entry->slot || entry->flags & WITHDRAWN) return NULL;
    uint64_t end = entry->size;
    if (offset >= end) return NULL;
    struct slot *slot = &slots[entry->slot];
    if (*size > end - offset) *size = end - offset;
    if (slot->reach == NO_CHUNKS) return NULL;
    if (slot->reach == READY_CHUNKS && !chunks_are_ready(node, entry->key[BY_FILE], offset, *size))
        return NULL;
    return slot;
}

/* The cache file opens at the first read: an open whose pages the kernel has never needs it. */
struct descriptor *delegation_begin_read(uint64_t node, uint64_t offset, uint32_t *size,
                                         struct extent *extent) {
    IN_STRIPE(node);
    struct slot *slot = covering(node, offset, size);
    if (!slot) return NULL;
    extent->size = slot->entry->size;
    extent->is_whole = slot->reach == ALL_CHUNKS;
    extent->file = slot->entry->key[BY_FILE];
    extent->withdrawals = withdrawals;
    if (slot->descriptor) {
        slot->descriptor->references++;
        return slot->descriptor;
    }

    uint64_t file = slot->entry->key[BY_FILE];
    pthread_mutex_unlock(stripe);
    struct descriptor *opened = malloc(sizeof *opened);
    if (opened) *opened = (struct descriptor){.fd = cache_file_open(file), .references = 1};
    pthread_mutex_lock(stripe);
    if (!opened || opened->fd < 0) {
        free(opened);
        return NULL;
    }
    descriptors++;
    slot = covering(node, offset, size);
    if (!slot || slot->entry->key[BY_FILE] != file) {
        unref(opened);
        return NULL;
    }
    /* Past the limit each read opens the file anew, which is slower but never fails. */
    if (!slot->descriptor && descriptors <= most_descriptors) {
        slot->descriptor = opened;
        opened->references++;
    }
    return opened;
}

/* Asked after the bytes were read. Python withdraws a file before it renews a broken seal. */
bool delegation_read_is_sound(const struct descriptor *descriptor, const struct extent *extent) {
    return !seal_check(descriptor->fd) && withdrawals == extent->withdrawals;
}

static int64_t count_fetched(uint64_t node, int64_t bytes) {
    struct delegation *entry = find(BY_NODE, node);
    if (!entry || !entry->slot) return 0;
    int64_t before = slots[entry->slot].unread;
    slots[entry->slot].unread = before + bytes > 0 ? before + bytes : 0;
    return before;
}

int64_t delegation_count_fetched(uint64_t node, int64_t bytes) {
    IN_STRIPE(node);
    return count_fetched(node, bytes);
}

void delegation_end_read(struct descriptor *descriptor) { unref(descriptor); }

void delegation_add_reader(uint64_t node, struct right right, const struct attributes *version) {
    LOCKED;
    struct delegation *entry = find(BY_NODE, node);
    if (entry && access_is_checked()) readers_add(entry->readers, right, version);
}

bool delegation_last_reader(uint64_t node, struct identity *who) {
    LOCKED;
    struct delegation *entry = find(BY_NODE, node);
    return entry && access_is_checked() && readers_last(entry->readers, who);
}

bool delegation_has_reader(uint64_t node, unsigned identity) {
    LOCKED;
    struct delegation *entry = find(BY_NODE, node);
    return entry && access_is_checked() && readers_have(entry->readers, identity);
}

void delegation_count_read(uint64_t node, uint32_t served) {
    IN_STRIPE(node);
    if (count_fetched(node, -(int64_t)served)) {
        stripe_of(node)->misses++;
        stripe_of(node)->miss_bytes += served;
    } else {
        stripe_of(node)->hits++;
        stripe_of(node)->hit_bytes += served;
    }
}

void delegations_count_miss(uint64_t node, uint32_t served) {
    IN_STRIPE(node);
    stripe_of(node)->misses++;
    stripe_of(node)->miss_bytes += served;
}

double delegation_take_use(uint64_t file) {
    LOCKED;
    double latest = 0;
    EACH_OF_FILE(entry, file) {
        double used = take_use(entry);
        if (used > latest) latest = used;
    }
    return latest;
}

/* Goes on where the last call stopped, through a bounded part of the table. -1: none is left. */
int delegations_take_uses(struct use uses[MAX_USES]) {
    LOCKED;
    if (!used_count) return -1;
    int count = 0;
    for (int seen = 0; seen < 16 * MAX_USES && count < MAX_USES; seen++) {
        struct delegation *entry = buckets[BY_FILE][cursor++ & (bucket_count - 1)];
        for (; entry && count < MAX_USES; entry = entry->next[BY_FILE])
            if (entry->used) uses[count++] = (struct use){entry->key[BY_FILE], take_use(entry)};
    }
    return count;
}

/* Visits a cache file once for each of its handles. */
void delegations_each_open(void (*visit)(void *, uint64_t), void *context) {
    LOCKED;
    for (uint32_t i = 1; i < slot_count; i++)
        for (uint32_t n = slots[i].opens; n; n--) visit(context, slots[i].entry->key[BY_FILE]);
}

void delegations_each_open_node(void (*visit)(void *, uint64_t), void *context) {
    LOCKED;
    for (uint32_t i = 1; i < slot_count; i++)
        if (slots[i].opens) visit(context, slots[i].entry->key[BY_NODE]);
}

void delegations_take_passed(void (*visit)(void *, uint64_t), void *context) {
    LOCKED;
    for (size_t i = 0; any_passed && i < bucket_count; i++)
        for (struct delegation *entry = buckets[BY_NODE][i]; entry; entry = entry->next[BY_NODE]) {
            if (!(entry->flags & PASSED)) continue;
            visit(context, entry->key[BY_FILE]);
            IN_STRIPE(entry->key[BY_NODE]);
            entry->flags &= ~PASSED;
        }
    any_passed = false;
}

struct counters delegations_counters(void) {
    LOCKED;
    struct counters sum = counters;
    for (struct stripe *stripe = stripes; stripe < stripes + STRIPES; stripe++) {
        pthread_mutex_lock(&stripe->lock);
        sum.hits += stripe->hits;
        sum.hit_bytes += stripe->hit_bytes;
        sum.misses += stripe->misses;
        sum.miss_bytes += stripe->miss_bytes;
        pthread_mutex_unlock(&stripe->lock);
    }
    return sum;
}

bool delegations_have_unused(void) { return unused; }

void delegations_close_unused(void) {
    struct descriptor *descriptor = atomic_exchange(&unused, NULL);
    for (struct descriptor *next; descriptor; descriptor = next) {
        if (descriptor->direct_fd > 0) close(descriptor->direct_fd);
        next = descriptor->next_unused;
        close(descriptor->fd);
        free(descriptor);
    }
}
