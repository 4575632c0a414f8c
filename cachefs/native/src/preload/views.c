/* Finding the tables, and reading them while the daemon writes. */
#include "views.h"

#include <stdlib.h>

#define VARIABLE "CACHEFS_PRELOAD_" /* and 1, 2 and so on, as in cli/job/library.py */
#define FIRST_MAPPING_BITS 22
#define MAPPING_BITS 63u
#define LONGEST_CHAIN 4096 /* a chain that changes under its reader can form a loop */
#define TRIES 2000
#define PAUSE_NANOS 100000

struct view views[MOST_VIEWS];
_Atomic int view_count;
char *_Atomic spare_scratch;

/* See `name` in preload/table_file.py. Anybody could have put a symlink in that folder. */
static int open_table(const char *path) {
    struct stat link;
    int fd = open_file(path, O_RDWR | O_NOFOLLOW | O_NONBLOCK);
    if (fd != -ELOOP || SYS(newfstatat, AT_FDCWD, path, &link, AT_SYMLINK_NOFOLLOW)) return fd;
    return link.st_uid == SYS(geteuid, 0) ? open_file(path, O_RDWR | O_NONBLOCK) : fd;
}

/* A setting is "source" or "mount", the table's file and the folder, with a space between them. */
static bool attach(struct view *view, const char *setting) {
    const char *file = strchr(setting, ' ');
    const char *top = file ? strchr(++file, ' ') : NULL;
    if (!top || strlen(setting) >= PATH_BYTES) return false;
    memcpy(view->top, file, top - file);
    view->top[top - file] = 0;
    SCOPED int fd = open_table(view->top);
    struct stat found;
    if (fd < 0 || SYS(fstat, fd, &found) || found.st_uid != SYS(geteuid, 0)) return false;
    if ((size_t)found.st_size < sizeof(struct header)) return false;
    long mapped = SYS(mmap, 0, 1 << FIRST_MAPPING_BITS, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    struct header *header = (struct header *)mapped;
    if (mapped < 0 || header->magic != TABLE_MAGIC) return false;
    add_text(view->top, view->top, top + 1);
    view->header = header;
    view->mapping = mapped | FIRST_MAPPING_BITS;
    view->is_on_mount = starts_with(setting, "mount");
    bool is_at_point =
        !strcmp(header->mountpoint, view->top) || below(header->mountpoint, view->top);
    view->root = is_at_point ? header->mountpoint : header->source;
    header->counters[PROCESSES]++;
    header->counters[PROCESSES_ON_SOURCE] += !view->is_on_mount;
    return true;
}

void views_attach(void) {
    for (int number = 1; number <= MOST_VIEWS && sizeof(long) == 8; number++) {
        char name[48] = VARIABLE;
        add_number(name + strlen(name), number, 10);
        const char *setting = getenv(name);
        if (!setting) return;
        if (attach(&views[view_count], setting)) view_count++;
    }
}

bool view_is_usable(const struct view *view) {
    const struct header *header = view->header;
    return ticks_now(header) < header->deadline && SYS(geteuid, 0) == header->uid;
}

struct view *view_of(const char *path, const char **relative) {
    EACH_VIEW(view) {
        if (below(view->top, path) && (*relative = below(view->root, path))) return view;
    }
    return NULL;
}

struct view *view_of_spelling(int folder, const char *path, char buffer[PATH_BYTES],
                              const char **relative) {
    if (*path != '/') {
        bool is_known = folder == AT_FDCWD ? SYS(getcwd, buffer, PATH_BYTES) > 0
                                           : path_of_descriptor(folder, buffer);
        if (!is_known) return NULL;
        while (starts_with(path, "./")) path += 2;
        char *end = add_text(buffer, buffer + strlen(buffer), "/");
        return add_text(buffer, end, path) ? view_of(buffer, relative) : NULL;
    }
    EACH_VIEW(view) {
        const char *rest = below(view->header->source_as_typed, path);
        if (!rest || view->root != view->header->source) continue;
        char *end = add_text(buffer, add_text(buffer, buffer, view->root), "/");
        return add_text(buffer, end, rest) ? view_of(buffer, relative) : NULL;
    }
    return view_of(path, relative);
}

/* Earlier mappings stay, since other threads may be reading through them. */
static void *block_at(struct view *view, place at, size_t size) {
    size_t start = (size_t)at * UNIT;
    if (start < sizeof(struct header) || start + size > (size_t)view->header->end * UNIT)
        return NULL;
    uintptr_t mapping = view->mapping;
    unsigned bits = mapping & MAPPING_BITS;
    if ((start + size) >> bits) {
        while (((size_t)view->header->end * UNIT) >> bits) bits++;
        long wider = SYS(mremap, view->header, 0, 1ul << bits, MREMAP_MAYMOVE);
        if (wider < 0) return NULL;
        mapping = wider | bits;
        view->mapping = mapping;
    }
    return (char *)(mapping & ~(uintptr_t)MAPPING_BITS) + start;
}

bool read_record(struct view *view, place at, struct finding *found) {
    struct record *record = block_at(view, at, sizeof *record);
    for (int tries = 0; record && tries < TRIES; tries++) {
        *found = (struct finding){view, record, at, record->sequence, {0}};
        found->facts = record->facts;
        atomic_thread_fence(memory_order_acquire);
        if (!(found->sequence & 1) && found->sequence == record->sequence) return found->facts.path;
        pause_for(PAUSE_NANOS);
    }
    return false;
}

static bool search(struct view *view, enum chain chain, uint64_t hash, acceptor *accept,
                   const void *wish, struct finding *found) {
    place all = view->header->buckets;
    struct buckets *buckets = block_at(view, all, sizeof *buckets);
    if (!buckets) return false;
    size_t index = hash & buckets->mask;
    buckets = block_at(view, all, sizeof *buckets + (index + 1) * sizeof *buckets->heads);
    place at = buckets ? buckets->heads[index][chain] : 0;
    for (int steps = 0; at && steps < LONGEST_CHAIN && read_record(view, at, found); steps++) {
        if (accept(found, wish)) return true;
        at = found->record->next[chain];
    }
    return false;
}

/* A writer relies on a miss, so a search that the daemon has disturbed is made again. */
static bool find(struct view *view, enum chain chain, uint64_t hash, acceptor *accept,
                 const void *wish, struct finding *found) {
    const struct header *header = view->header;
    for (int tries = 0; tries < TRIES; tries++) {
        uint32_t shape = header->shape;
        if (search(view, chain, hash, accept, wish, found)) return true;
        if (shape == header->shape && !(shape & 1)) break;
        if (ticks_now(header) >= header->deadline) break;
        if (shape & 1) pause_for(PAUSE_NANOS);
    }
    return false;
}

struct query {
    uint64_t ino;
    const char *path;
    acceptor *accept;
    const void *wish;
};

static bool answers(const struct finding *found, const void *wish) {
    const struct query *query = wish;
    bool is_it = query->path ? has_path(found, query->path) : found->facts.ino == query->ino;
    return is_it && query->accept(found, query->wish);
}

bool find_by_inode(struct view *view, uint64_t ino, acceptor *accept, const void *wish,
                   struct finding *found) {
    struct query query = {ino, NULL, accept, wish};
    return find(view, BY_INODE, hash_number(ino), answers, &query, found);
}

bool find_by_path(struct view *view, const char *relative, acceptor *accept, const void *wish,
                  struct finding *found) {
    struct query query = {0, relative, accept, wish};
    return find(view, BY_PATH, hash_path(relative), answers, &query, found);
}

static const char *text_of(const struct finding *found, size_t *room) {
    struct path *path = block_at(found->view, found->facts.path, sizeof *path);
    size_t size = path ? (size_t)path->block.units * UNIT : 0;
    if (size <= sizeof *path || !(path = block_at(found->view, found->facts.path, size)))
        return NULL;
    *room = size - sizeof *path;
    return path->text;
}

static bool is_unchanged(const struct finding *found) {
    atomic_thread_fence(memory_order_acquire);
    return found->record->sequence == found->sequence;
}

bool has_path(const struct finding *found, const char *relative) {
    size_t room, size = strlen(relative) + 1;
    const char *text = text_of(found, &room);
    return text && size <= room && !memcmp(text, relative, size) && is_unchanged(found);
}

bool path_of_record(const struct finding *found, char path[PATH_BYTES]) {
    char *end = add_text(path, add_text(path, path, found->view->root), "/");
    for (struct finding now; end && read_record(found->view, found->at, &now);) {
        size_t room;
        const char *text = text_of(&now, &room);
        size_t length = text ? strnlen(text, room) : 0;
        if (!text || end + length >= path + PATH_BYTES) break;
        memcpy(end, text, length);
        end[length] = 0;
        if (is_unchanged(&now)) return true;
    }
    return false;
}

/* The same layout as in cache/store.py. The daemon keeps `data` short enough. */
int open_cache_file(const struct finding *found, int flags) {
    char path[strlen(found->view->header->data) + 64];
    char *end = add_text(path, add_text(path, path, found->view->header->data), "/");
    end = add_text(path, add_number(end, found->facts.file >> 12, 16), "/");
    add_text(path, add_number(end, found->facts.file, 16), ".chunks");
    return open_file(path, flags | O_RDONLY | O_NOATIME);
}

int open_on_mount(const struct view *view, const char *relative, int flags) {
    char path[strlen(view->header->mountpoint) + strlen(relative) + 2];
    char *end = add_text(path, add_text(path, path, view->header->mountpoint), "/");
    return add_text(path, end, relative) ? open_file(path, flags | O_NOFOLLOW) : -ENAMETOOLONG;
}

enum route route_of(const struct view *view, uint64_t ino) { return route_in(view->header, ino); }

/* A mark that has moved is not cleared by a sweep that began before. */
static uint64_t counted(uint64_t mark) { return (mark & ~MARK_COUNT) | ((mark + 4) & MARK_COUNT); }

enum route claim_route(const struct view *view, uint64_t ino, enum route wanted) {
    uint64_t hash = hash_number(ino);
    _Atomic uint64_t *line = view->header->marks[hash % MARK_LINES];
    for (;;) {
        _Atomic uint64_t *slot = NULL;
        uint64_t old = 0;
        for (int way = 0; way < MARK_WAYS && !old; way++) {
            uint64_t mark = line[way];
            if (is_mark_of(mark, hash)) old = mark;
            if (old || (!mark && !slot)) slot = &line[way];
        }
        view->header->awaits_sweep = true;
        if (!slot) break;
        enum route route = old && (old & MARK_ROUTE) != READS_MOUNT ? old & MARK_ROUTE : wanted;
        if (route == WRITES_MOUNT) view->header->has_mount_writers = true;
        uint64_t mark = counted((hash & MARK_KEY) | (old & MARK_COUNT) | route);
        bool leaves_readers = (old & MARK_ROUTE) == READS_MOUNT && route == WRITES_SOURCE;
        if (!atomic_compare_exchange_strong(slot, &old, mark)) continue;
        if (leaves_readers) view->header->alerts++;
        return route;
    }
    for (int way = 0; way < MARK_WAYS; way++) {
        uint64_t old = line[way];
        if (!old || !atomic_compare_exchange_strong(&line[way], &old, counted(old)))
            return claim_route(view, ino, wanted);
    }
    return WRITES_SOURCE;
}

void note_on_mount(const struct view *view, uint64_t ino, bool writes) {
    if (claim_route(view, ino, writes ? WRITES_MOUNT : READS_MOUNT) == WRITES_SOURCE)
        view->header->alerts++;
}

static void post(const struct view *view, const struct hint *hint) {
    uint64_t number = view->header->hints_posted++;
    struct hint *shared = &view->header->hints[number % HINTS];
    size_t start = offsetof(struct hint, seen);
    size_t end = offsetof(struct hint, paths) + hint->length;
    shared->ticket = 0;
    atomic_thread_fence(memory_order_release);
    memcpy((char *)shared + start, (const char *)hint + start, end - start);
    shared->ticket = number + 1;
}

static bool add_path(struct hint *hint, const char *path) {
    size_t start = hint->length ? hint->length + 1 : 0;
    size_t length = strlen(path);
    if (start + length >= sizeof hint->paths) return false;
    memcpy(hint->paths + start, path, length + 1);
    hint->length = start + length;
    return true;
}

bool post_hint(const struct view *view, enum hint_kind kind, const char *path, const char *second) {
    struct hint hint = {.kind = kind};
    if (!add_path(&hint, path) || (second && !add_path(&hint, second))) return false;
    post(view, &hint);
    return true;
}

/* The program's own reads then find the client's pages. The hash is taken in private memory,
 * because a process that was held up may still be writing to this part of the ring. */
static struct spooled spool_file(struct view *view, int fd, const struct hinted_stat *seen) {
    struct header *header = view->header;
    size_t size = seen->size;
    struct spooled bytes = {0};
    struct spool *spool =
        header->terms & TAKES_BYTES ? block_at(view, header->spool, sizeof *spool) : NULL;
    if (!spool || fd < 0 || size > TABLE_CHUNK) return bytes;
    SCRATCH(own);
    if (!own || SYS(pread64, fd, own, size, 0) != (long)size) return bytes;
    header->counters[OWN_READ_BYTES] += size;
    bytes.hash = hash_spooled(own, seen);
    bytes.offset = atomic_fetch_add(&header->spooled, size) % SPOOL_BYTES;
    bytes.length = size;
    memcpy(spool->bytes + bytes.offset, own, size);
    return bytes;
}

bool post_open(struct view *view, enum hint_kind kind, const char *path, const struct stat *found,
               int fd) {
    struct hint hint = {.kind = kind};
    if (!add_path(&hint, path)) return false;
    hint.seen = (struct hinted_stat){
        .ino = found->st_ino,
        .size = found->st_size,
        .device = found->st_dev,
        .blocks = found->st_blocks,
        .mtime = nanos_of(found->st_mtim),
        .ctime = nanos_of(found->st_ctim),
        .atime = nanos_of(found->st_atim),
        .mode = found->st_mode,
        .nlink = found->st_nlink,
        .uid = found->st_uid,
        .gid = found->st_gid,
    };
    hint.bytes = spool_file(view, fd, &hint.seen);
    post(view, &hint);
    return true;
}
