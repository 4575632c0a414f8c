/* The names that Python has checked on the source. Each lasts as its node's delegation does. */
#include "names.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "access.h"
#include "bytes_refs.h"
#include "delegations.h"

/* One for each cached file that the kernel remembers, so every byte counts. Python makes and ends
 * it, and the threads write `lookups` and `lent`. `lock` guards it, and the tables below. */
struct name {
    struct name *next;
    uint64_t folder, node;
    const void *text; /* shared */
    uint32_t lookups; /* the kernel's references that Python has not heard of */
    uint32_t lent;    /* until when the kernel may keep it, in ticks */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct name **buckets;
static size_t bucket_count, name_count;
/* Lookups by folder. A collision only costs a count, and these are hints. */
static struct folder_use busy[MAX_BUSY_FOLDERS];

#define TICKS_A_SECOND 16
#define SENT_BACK 1024
static _Atomic uint32_t sent_back[SENT_BACK]; /* thread ids, plus 1 */

static uint32_t ticks_in(double seconds) {
    double ticks = (nanos_on(CLOCK_MONOTONIC) * 1e-9 + seconds) * TICKS_A_SECOND;
    return ticks < UINT32_MAX ? ticks : UINT32_MAX;
}

static struct name **find(uint64_t folder, const char *text) {
    uint64_t hash = folder;
    for (const char *c = text; *c; c++) hash = (hash ^ (uint8_t)*c) * 0x100000001B3ull;
    struct name **at = &buckets[spread(hash) & (bucket_count - 1)];
    while (*at && ((*at)->folder != folder || strcmp((*at)->text, text))) at = &(*at)->next;
    return at;
}

static void resize(size_t count) {
    struct name **fresh = calloc(count, sizeof *fresh);
    struct name **old = buckets;
    size_t old_count = bucket_count;
    if (!fresh) return;
    buckets = fresh;
    bucket_count = count;
    for (size_t i = 0; i < old_count; i++)
        for (struct name *name = old[i], *next; name; name = next) {
            next = name->next;
            name->next = NULL;
            *find(name->folder, name->text) = name;
        }
    free(old);
}

/* Python takes a name back before it offers it for another node. */
void name_offer(uint64_t folder, const char *text, uint64_t node) {
    LOCKED;
    if (name_count >= 2 * bucket_count) resize(bucket_count ? 2 * bucket_count : 1024);
    if (!bucket_count) return;
    struct name **at = find(folder, text);
    if (*at) return;
    struct name *name = malloc(sizeof *name);
    if (!name) return;
    *name = (struct name){.folder = folder, .node = node};
    share(&name->text, text);
    *at = name;
    name_count++;
}

/* Returns how many lookups were answered with it. The kernel may keep it for `seconds` more. */
uint64_t name_take_back(uint64_t folder, const char *text, double *seconds) {
    LOCKED;
    struct name **at = name_count ? find(folder, text) : NULL;
    struct name *name = at ? *at : NULL;
    if (!name) return 0;
    uint64_t lookups = name->lookups;
    *seconds = ((double)name->lent - ticks_in(0)) / TICKS_A_SECOND;
    *at = name->next;
    share(&name->text, NULL);
    free(name);
    name_count--;
    if (name_count < bucket_count / 8 && bucket_count > 1024) resize(bucket_count / 4);
    return lookups;
}

void names_relay_for(uint32_t thread) { sent_back[thread % SENT_BACK] = thread + 1; }

void names_note_open(uint32_t thread) {
    if (sent_back[thread % SENT_BACK] == thread + 1) sent_back[thread % SENT_BACK] = 0;
}

/* Only a file that the threads may open is answered for. */
static bool is_delegated(const struct fuse_in_header *in, uint64_t node,
                         struct attributes *attributes, double *seconds) {
    if (!access_is_checked())
        return delegation_attributes(node, MAY_OPEN | MAY_STAT, attributes, seconds);
    unsigned identity = caller_identity(in);
    if (identity && may_enter(identity, node, attributes)) {
        *seconds = 0;
        return true;
    }
    return identity && delegation_has_reader(node, identity) &&
           delegation_attributes(node, MAY_OPEN | MAY_STAT, attributes, seconds);
}

/* Returns the node, or 0. */
uint64_t name_look_up(const struct fuse_in_header *in, struct attributes *attributes,
                      double *seconds) {
    uint64_t folder = in->nodeid;
    if (sent_back[in->pid % SENT_BACK] == in->pid + 1) return 0;
    LOCKED;
    struct name *name = name_count ? *find(folder, (const char *)(in + 1)) : NULL;
    /* The kernel asks early for a call that would make the name. Only the source may refuse it. */
    if (!name || name->lent > ticks_in(0) || name->lookups == UINT32_MAX) return 0;
    if (!is_delegated(in, name->node, attributes, seconds)) return 0;
    if (!access_is_checked()) name->lent = ticks_in(*seconds);
    name->lookups++;
    if (S_ISDIR(attributes->mode)) return name->node;
    struct folder_use *use = &busy[spread(folder) % MAX_BUSY_FOLDERS];
    *use = (struct folder_use){folder, use->folder == folder ? use->lookups + 1 : 1};
    return name->node;
}

/* Also those whose time ended in the last second: the kernel's began a little later than ours. */
void names_each_lent(void (*visit)(void *, uint64_t), void *context) {
    uint32_t since = ticks_in(-1);
    LOCKED;
    for (size_t i = 0; i < bucket_count; i++)
        for (const struct name *name = buckets[i]; name; name = name->next)
            if (name->lent > since) visit(context, name->node);
}

size_t names_take_busy(struct folder_use uses[MAX_BUSY_FOLDERS]) {
    LOCKED;
    size_t count = 0;
    for (size_t i = 0; i < MAX_BUSY_FOLDERS; i++) {
        if (!busy[i].lookups) continue;
        uses[count++] = busy[i];
        busy[i].lookups = 0;
    }
    return count;
}
