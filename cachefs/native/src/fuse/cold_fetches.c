/* Python hands out the permits, the ids and the memory ahead. So no reader waits for its loop. */
#include "cold_fetches.h"

#include <sys/eventfd.h>

#include "../index/delegations.h"
#include "../index/nodes.h"
#include "affinity.h"
#include "turns.h"

static int root, bell; /* set before the first id */

/* It guards all below. The locks of the delegations and the small files are taken under it, so
 * whoever sees that a permit was used finds its fetch in the list. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint64_t ids[MAX_COLD_FETCHES], ids_added, ids_used; /* a ring */
static struct cold_fetch begun[MAX_COLD_FETCHES];
static size_t begun_count;
static int64_t allowed_bytes, begun_bytes;
static bool is_watched;

int cold_fetches_start(int source_root) {
    root = source_root;
    bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return bell;
}

bool cold_fetches_add_id(uint64_t file) {
    LOCKED;
    if (ids_added - ids_used + begun_count == MAX_COLD_FETCHES) return false;
    ids[ids_added++ % MAX_COLD_FETCHES] = file;
    return true;
}

void cold_fetches_allow(int64_t bytes) {
    LOCKED;
    allowed_bytes = bytes;
}

size_t cold_fetches_take(struct cold_fetch fetches[MAX_COLD_FETCHES], bool is_watching) {
    LOCKED;
    size_t count = begun_count;
    for (size_t i = 0; i < count; i++) fetches[i] = begun[i];
    allowed_bytes -= begun_bytes;
    begun_count = begun_bytes = 0;
    is_watched = is_watching || count;
    return count;
}

static bool has_means(void) { return ids_used < ids_added && begun_bytes < allowed_bytes; }

static bool is_allowed(void) {
    LOCKED;
    return has_means();
}

/* On success the list has a reference of its own. */
static bool use_permit(struct small_file *file, double now) {
    LOCKED;
    if (!has_means()) return false;
    file->file = ids[ids_used % MAX_COLD_FETCHES];
    unsigned flags = delegation_use_permit(file->node, file->file, file->length);
    if (!flags) return false;
    ids_used++;
    file->traits = flags >> TRAITS_SHIFT;
    file->references++;
    small_file_list(file);
    begun[begun_count++] = (struct cold_fetch){file, now};
    begun_bytes += file->length + FETCH_OVERHEAD_BYTES;
    if (!is_watched) eventfd_write(bell, 1);
    is_watched = true;
    return true;
}

bool cold_fetch_begin(const struct fuse_in_header *in) {
    struct attributes version;
    char path[PATH_MAX];
    if (!(delegation_flags(in->nodeid) & MAY_FETCH) || !is_allowed()) return false;
    if (!node_prepare_fetch(in->nodeid, &version, path) || version.size > MOST_SMALL_BYTES)
        return false;
    struct small_file *file = small_file_new(path);
    if (!file) return false;
    file->node = in->nodeid;
    file->version = version;
    file->length = version.size;
    bool has_begun = use_permit(file, nodes_now());
    if (has_begun) {
        affinity_end_run();
        small_file_add_open(file, in->unique);
        struct order *order = small_file_order(file, root);
        if (order) turn_submit(order, LANE_FETCH);
        else small_file_fill(file, NULL);
    }
    small_file_unref(file);
    return has_begun;
}
