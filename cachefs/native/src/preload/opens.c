/* The job opens the real file, which checks its rights and tells its version. Then:
 *
 *   to read, and cached whole     the cache file
 *   to read, large                the mount's file, which fetches and pins it
 *   to read, small                it stays, and the daemon is told to fetch it
 *   to read, and the job writes   where the writers are
 *   to write                      it stays, and the job's readers go back to it. But nothing can
 *                                 move a mapping, so a write in place beside readers goes through
 *                                 the mount, which keeps their cache file up to date.
 */
#include "opens.h"

#include "changes.h"
#include "lmdb.h"
#include "locks.h"

#define SETTLE_SECONDS 2 /* as in model.py */
#define HASHED_AT_ONCE (128 << 10)
#define HARMLESS_FLAGS (O_CLOEXEC | O_NOCTTY | O_NOFOLLOW | O_NONBLOCK | O_NOATIME | O_LARGEFILE)

/* An open that libc has made. */
struct opening {
    struct view *view;
    const char *relative;
    int fd, folder, flags;
    FILE *stream;
    int64_t began;
    struct stat found;
};

/* A shell's `exec 9< FILE; flock 9` locks in another process, which cannot put the shell's back. */
static bool is_for_a_shells_child(int flags) {
    static const char *const shells[] = {"sh",  "bash", "dash", "ash",  "zsh",
                                         "ksh", "mksh", "csh",  "tcsh", "fish"};
    const char *name = program_invocation_short_name;
    for (size_t n = 0; name && !(flags & O_CLOEXEC) && n < sizeof shells / sizeof *shells; n++)
        if (!strcmp(name + (*name == '-'), shells[n])) return true;
    return false;
}

static bool suits_a_cache_file(int flags) {
    return !(flags & ~HARMLESS_FLAGS) && !is_for_a_shells_child(flags);
}

static bool starts_as_program(int fd) { return starts_as(fd, "\177ELF") || starts_as(fd, "#!"); }

static bool starts_as_sqlite(int fd) { return starts_as(fd, "SQLite format 3"); }

/* A read-ahead that began here would go on under the daemon's reads, and fetch again what that has
 * just dropped from the client's pages. */
static bool peek_on_source(int fd, bool (*has_head)(int fd)) {
    SYS(fadvise64, fd, 0, 0, POSIX_FADV_RANDOM);
    bool has_it = has_head(fd);
    SYS(fadvise64, fd, 0, 0, POSIX_FADV_NORMAL);
    return has_it;
}

/* It may be run through its descriptor. */
static bool is_program(int fd, mode_t mode) { return mode & 0111 && starts_as_program(fd); }

static OWN_FRAME bool has_digest(int fd, const struct facts *facts) {
    SCRATCH(buffer);
    if (!buffer) return false;
    XXH3_state_t state;
    uint64_t digest = 0;
    for (uint64_t offset = 0; offset < facts->size;) {
        uint64_t end = facts->size - offset < TABLE_CHUNK ? facts->size : offset + TABLE_CHUNK;
        XXH3_64bits_reset(&state);
        while (offset < end) {
            size_t size = end - offset < HASHED_AT_ONCE ? end - offset : HASHED_AT_ONCE;
            long length = SYS(pread64, fd, buffer, size, offset);
            if (length <= 0) return false;
            XXH3_64bits_update(&state, buffer, length);
            offset += length;
        }
        digest = digest_with(digest, XXH3_64bits_digest(&state));
    }
    return digest == facts->digest;
}

/* Pins a cache file that is open as `fd`, and returns whether it may be handed out. */
static bool borrow(const struct finding *found, int fd) {
    struct record *record = found->record;
    const struct facts *facts = &found->facts;
    struct header *header = found->view->header;
    struct flock lock = {.l_type = F_RDLCK, .l_start = lock_offset(header, found->at), .l_len = 1};
    struct stat cached;
    if (!(record->notes & LENT)) record->notes |= LENT;
    if (SYS(fcntl, fd, F_OFD_SETLK, &lock) || SYS(fstat, fd, &cached)) return false;
    atomic_thread_fence(memory_order_seq_cst);
    if (record->sequence != found->sequence || has_writer(route_of(found->view, facts->ino)))
        return false;
    /* The seal: see cache/seals.py. */
    if (nanos_of(cached.st_mtim) <= nanos_of(cached.st_ctim)) return false;
    if ((uint64_t)cached.st_size != facts->size || (cached.st_mode & 0777) != 0600) return false;
    if (!(facts->state & HASHED || record->notes & MATCHED)) {
        if (!has_digest(fd, facts)) return false;
        record->notes |= MATCHED;
        header->counters[OWN_READ_BYTES] += facts->size;
    }
    note_lent(found, &cached);
    record->used = ticks_now(header);
    header->loans++;
    return true;
}

static void count_loan(const struct finding *found) {
    found->view->header->counters[LENT_OPENS]++;
    found->view->header->counters[LENT_BYTES] += found->facts.size;
}

static bool is_offered(const struct finding *found) {
    return found->facts.state & OFFERED &&
           !(found->record->notes & (WRITTEN | REMOVED | REWRITTEN));
}

/* A mount knows of locks that no library has seen, so it is asked unless the file is immutable. */
static bool needs_no_source(const struct finding *found, const void *unused) {
    (void)unused;
    unsigned state = found->facts.state;
    return is_offered(found) && (state & IMMUTABLE || !found->view->is_on_mount) &&
           is_vouched(found->view->header, state, found->record->vouched, 0);
}

/* Another thread's first lock has missed the new descriptor, and waits for the swap to end. */
static void heed_new_lock(uint64_t ino) {
    if (has_range_lock(ino)) put_back_all(ino);
}

static OWN_FRAME int borrow_by_path(int folder, const char *path, int flags) {
    char buffer[PATH_BYTES];
    const char *relative;
    struct finding found;
    struct view *view = view_of_spelling(folder, path, buffer, &relative);
    if (!view || !view_is_usable(view)) return -1;
    if (!find_by_path(view, relative, needs_no_source, NULL, &found)) return -1;
    SWAPPING(found.facts.ino);
    int fd = has_range_lock(found.facts.ino) ? -1 : open_cache_file(&found, flags & O_NONBLOCK);
    if (fd < 0 || is_program(fd, found.facts.mode) || !borrow(&found, fd)) {
        close_file(&fd);
        return -1;
    }
    if (!(flags & O_CLOEXEC)) SYS(fcntl, fd, F_SETFD, 0);
    uint32_t vouched = found.record->vouched;
    if (found.facts.state & IMMUTABLE) found.record->checked = ticks_now(view->header);
    else if (!(vouched & BEING_CHECKED)) found.record->checked = vouched;
    count_loan(&found);
    note_opened(fd);
    heed_new_lock(found.facts.ino);
    return fd;
}

/* A crash handler reads these, on a stack with little room. */
static bool is_of_the_system(const char *path) {
    const char *unused;
    bool is_special =
        starts_with(path, "/proc/") || starts_with(path, "/sys/") || starts_with(path, "/dev/");
    return is_special && !strstr(path, "/fd/") && !view_of(path, &unused);
}

static bool is_same_version(const struct stat *one, const struct stat *other) {
    return one->st_ino == other->st_ino && one->st_size == other->st_size &&
           nanos_of(one->st_mtim) == nanos_of(other->st_mtim) &&
           nanos_of(one->st_ctim) == nanos_of(other->st_ctim);
}

/* The path tells two devices' files apart, and is the way back. Any of its hard links will do. */
static bool is_copy_of(const struct finding *found, const void *wish) {
    const struct opening *opening = wish;
    const struct stat *real = &opening->found;
    if (!is_offered(found) || !has_stamps(&found->facts, real)) return false;
    bool is_link = real->st_nlink > 1 && real->st_dev == found->view->header->source_device;
    return is_link || has_path(found, opening->relative);
}

static bool take_place_of(const struct opening *opening, int by) {
    int cloexec = opening->flags & O_CLOEXEC;
    return SYS(dup3, by, opening->fd, cloexec) >= 0;
}

enum outcome { LENT_IT, NOT_CACHED, UNUSABLE, MUST_STAY };

static enum outcome lend(const struct opening *opening, uint32_t epoch) {
    struct view *view = opening->view;
    struct finding found;
    if (!find_by_inode(view, opening->found.st_ino, is_copy_of, opening, &found)) return NOT_CACHED;
    if (!suits_a_cache_file(opening->flags)) return UNUSABLE;
    int64_t waited = clock_nanos(CLOCK_MONOTONIC) - opening->began;
    SCOPED int cached = open_cache_file(&found, opening->flags & O_NONBLOCK);
    if (cached >= 0 && is_program(cached, found.facts.mode)) return MUST_STAY;
    if (cached < 0 || !borrow(&found, cached) || !take_place_of(opening, cached)) return UNUSABLE;
    found.record->checked = ticks_now(view->header);
    bool is_news = found.facts.state & IMMUTABLE && has_path(&found, opening->relative) &&
                   atomic_exchange(&found.record->vouched, epoch) != epoch;
    if (view->is_on_mount) return LENT_IT; /* the mount has counted the open */
    found.record->device = opening->found.st_dev;
    if (!view->header->block_size) view->header->block_size = opening->found.st_blksize;
    count_loan(&found);
    if (!(found.facts.state & IMMUTABLE)) view->header->counters[CHECK_NANOS] += waited;
    if (is_news) post_hint(view, ASKED_OF_IMMUTABLE, opening->relative, NULL);
    return LENT_IT;
}

/* The mount's descriptor of the same file, or a negative number. */
static int reopen_on_mount(const struct opening *opening, bool must_match) {
    const struct header *header = opening->view->header;
    /* The mount has other inode numbers for the files of another device. */
    if (opening->found.st_dev != header->source_device) return -1;
    int flags = opening->flags & ~(O_CREAT | O_EXCL);
    *mount_folder_of(opening->view, opening->relative) = true;
    int fd = open_on_mount(opening->view, opening->relative, flags & ~O_TRUNC);
    struct stat found;
    bool is_same = fd >= 0 && !SYS(fstat, fd, &found) && found.st_dev == header->mount_device &&
                   found.st_ino == opening->found.st_ino;
    if (is_same && must_match) is_same = is_same_version(&found, &opening->found);
    if (is_same && flags & O_TRUNC) is_same = !SYS(ftruncate, fd, 0);
    if (is_same && !SYS(fcntl, fd, F_SETSIG, ON_MOUNT)) return fd;
    close_file(&fd);
    return -1;
}

/* A swap would close a descriptor of the file, which ends the process's locks on it. So where the
 * job's writers are on the mount, a process with such a lock there opens nothing else. */
static OWN_FRAME int open_beside_lock(int folder, const char *path, int flags) {
    char buffer[PATH_BYTES];
    struct identity identity;
    struct opening opening = {.flags = flags};
    int named = SYS(openat, folder, path, O_PATH | O_CLOEXEC | (flags & O_NOFOLLOW));
    bool is_locked = identify(named, &identity) && S_ISREG(identity.mode) &&
                     has_range_lock(identity.ino) && path_of_descriptor(named, buffer);
    close_file(&named);
    struct view *view = opening.view = is_locked ? view_of(buffer, &opening.relative) : NULL;
    if (!view || view->is_on_mount || !view_is_usable(view)) return -1;
    if (route_of(view, identity.ino) != WRITES_MOUNT) return -1;
    if (has_open_locker(identity.ino, view->header->source_device, HAS_LOCKED)) return -1;
    opening.found = (struct stat){.st_dev = identity.device, .st_ino = identity.ino};
    int fd = reopen_on_mount(&opening, false);
    if (fd < 0) return -1;
    if (!(flags & O_CLOEXEC)) SYS(fcntl, fd, F_SETFD, 0);
    note_opened(fd);
    note_on_mount(view, identity.ino, true);
    if (flags & O_ACCMODE) alert_readers(view, identity.ino, fd, WRITTEN | MIRRORED);
    return fd;
}

int open_by_path(int folder, const char *path, int flags) {
    bool may_borrow = any_opens_by_path() && suits_a_cache_file(flags);
    bool may_lock = may_lock_beside_mount_writers() && !(flags & (O_EXCL | O_PATH | O_DIRECTORY));
    if (!(may_borrow || may_lock) || is_of_the_system(path)) return -1;
    int fd = may_borrow ? borrow_by_path(folder, path, flags) : -1;
    return fd < 0 && may_lock ? open_beside_lock(folder, path, flags) : fd;
}

static bool read_on_mount(const struct opening *opening, enum route route) {
    SCOPED int fd = reopen_on_mount(opening, route != WRITES_MOUNT);
    if (fd < 0 || route_of(opening->view, opening->found.st_ino) == WRITES_SOURCE) return false;
    if (!take_place_of(opening, fd)) return false;
    note_on_mount(opening->view, opening->found.st_ino, false);
    post_open(opening->view, OPENED_ON_MOUNT, opening->relative, &opening->found, -1);
    return true;
}

static void count_left(const struct opening *opening, enum counter why) {
    struct header *header = opening->view->header;
    header->counters[why]++;
    if (why == LEFT_WRITTEN) header->awaits_sweep = true;
    header->counters[DIRECT_BYTES] += opening->found.st_size;
    if (why != LEFT_COLD) post_hint(opening->view, READ_PAST, opening->relative, NULL);
}

static bool is_changing(const struct opening *opening) {
    int64_t now =
        clock_nanos(CLOCK_REALTIME_COARSE) + opening->view->header->clock_ahead * 1000000000ll;
    int64_t age = now - nanos_of(opening->found.st_ctim);
    return age < SETTLE_SECONDS * 1000000000ll && age > -SETTLE_SECONDS * 1000000000ll;
}

/* On SMB every file is executable. */
static bool is_program_on_source(const struct opening *opening) {
    return opening->found.st_mode & 0111 && peek_on_source(opening->fd, starts_as_program);
}

static void place_miss(const struct opening *opening, enum outcome outcome) {
    struct view *view = opening->view;
    enum route route = route_of(view, opening->found.st_ino);
    if (route == WRITES_SOURCE) return count_left(opening, LEFT_WRITTEN);
    if (route != WRITES_MOUNT && is_changing(opening)) return count_left(opening, LEFT_CHANGING);
    bool uses_mount = outcome == UNUSABLE || route == WRITES_MOUNT ||
                      opening->found.st_size > TABLE_CHUNK ||
                      view->header->terms & MISSES_USE_MOUNT;
    if (outcome == MUST_STAY || (uses_mount && is_program_on_source(opening)))
        return count_left(opening, LEFT_OTHER);
    if (uses_mount && read_on_mount(opening, route)) return;
    int spooled = opening->flags & O_DIRECT ? -1 : opening->fd;
    /* libc asks for a stream's attributes as it makes the buffer. See `stat_unread`. */
    if (opening->stream) setvbuf(opening->stream, NULL, _IOFBF, 0);
    note_spooled(opening->fd);
    if (post_open(view, WANTED, opening->relative, &opening->found, spooled))
        return count_left(opening, LEFT_COLD);
    if (uses_mount || !read_on_mount(opening, route)) count_left(opening, LEFT_OTHER);
}

/* Sets where the file really is. A symlink may have led out of the source, or into it. */
static bool find_view(struct opening *opening, const char *path, char buffer[PATH_BYTES]) {
    const char *spelt;
    if (!path_of_descriptor(opening->fd, buffer)) return false;
    opening->view = view_of(buffer, &opening->relative);
    if (opening->view) return true;
    struct view *named = view_of_spelling(opening->folder, path, buffer, &spelt);
    if (named && !strstr(spelt, "..")) post_hint(named, LEADS_OUTSIDE, spelt, NULL);
    return false;
}

/* Only an open that went the way that its view says is the library's business. */
static bool is_ours(const struct opening *opening, uint64_t device) {
    return opening->view->is_on_mount == (device == opening->view->header->mount_device);
}

static OWN_FRAME void place_reader(struct opening *opening, const char *path) {
    char buffer[PATH_BYTES];
    struct finding found;
    const struct stat *real = &opening->found;
    /* The usual hit is under the path that was asked for, which saves the look at /proc. */
    opening->view = view_of(path, &opening->relative);
    bool is_spelt = opening->view;
    if (!is_spelt && !find_view(opening, path, buffer)) return;
    struct view *view = opening->view;
    uint32_t epoch = view->header->epoch;
    if (SYS(fstat, opening->fd, &opening->found) || !S_ISREG(real->st_mode) || !real->st_size)
        return;
    if (is_spelt &&
        (real->st_nlink > 1 || !find_by_inode(view, real->st_ino, is_copy_of, opening, &found)))
        if (!find_view(opening, path, buffer) || opening->view != view) return;
    if (!is_ours(opening, real->st_dev)) return;
    /* The close of the real descriptor would end the process's locks on the file. */
    SWAPPING(real->st_ino);
    bool may_divert = view_is_usable(view) && !has_range_lock(real->st_ino);
    enum outcome outcome = may_divert ? lend(opening, epoch) : MUST_STAY;
    if (outcome != LENT_IT && !view->is_on_mount) place_miss(opening, outcome);
    if (may_divert) heed_new_lock(real->st_ino);
}

static bool is_held_as_it_is(const struct finding *found, const void *real) {
    return has_stamps(&found->facts, real) && is_held(found, NULL);
}

static bool needs_mirroring(struct opening *opening, uint64_t ino, enum route route) {
    struct finding found;
    if (opening->flags & (O_TRUNC | O_APPEND) || route == WRITES_SOURCE) return false;
    if (route != READS_MOUNT && !find_by_inode(opening->view, ino, is_lent, NULL, &found))
        return false;
    if (SYS(fstat, opening->fd, &opening->found)) return false;
    if (route != READS_MOUNT &&
        !find_by_inode(opening->view, ino, is_held_as_it_is, &opening->found, &found))
        return false;
    /* Its readers have locks, which have put them back. In WAL mode those are on another file. */
    return !peek_on_source(opening->fd, starts_as_sqlite);
}

/* Returns whether the descriptor is the mount's now. */
static bool route_writer(struct opening *opening, enum route before, uint64_t database) {
    struct view *view = opening->view;
    uint64_t ino = opening->found.st_ino;
    SWAPPING(ino);
    /* LMDB's locks are held by a writer, so none can be lost unless the source has one of those. */
    bool may_lose_lock =
        !database && has_range_lock(ino) && has_open_locker(ino, ANY_DEVICE, HAS_LOCKED);
    bool may_divert = !may_lose_lock && view_is_usable(view);
    bool wants_mount = may_divert && before != WRITES_SOURCE;
    if (wants_mount && before != WRITES_MOUNT)
        wants_mount = database ? lock_file_suits_mount(view, opening->fd, database)
                               : needs_mirroring(opening, ino, before);
    bool must_match = before != WRITES_MOUNT && !database;
    SCOPED int first = wants_mount ? reopen_on_mount(opening, must_match) : -1;
    if (claim_route(view, ino, first < 0 ? WRITES_SOURCE : WRITES_MOUNT) != WRITES_MOUNT)
        return false;
    /* Another writer has just chosen the mount. */
    SCOPED int late = may_divert && !wants_mount ? reopen_on_mount(opening, false) : -1;
    if ((first < 0 && late < 0) || !take_place_of(opening, first < 0 ? late : first)) return false;
    note_on_mount(view, ino, true);
    return true;
}

static OWN_FRAME void place_writer(struct opening *opening) {
    char buffer[PATH_BYTES];
    struct identity identity;
    if (!identify(opening->fd, &identity) || !S_ISREG(identity.mode)) return;
    if (!path_of_descriptor(opening->fd, buffer)) return;
    struct view *view = opening->view = view_of(buffer, &opening->relative);
    if (!view || !is_ours(opening, identity.device)) return;
    enum route before = route_of(view, identity.ino);
    unsigned notes = opening->flags & O_TRUNC ? WRITTEN | EMPTIED : WRITTEN;
    if (view->is_on_mount) {
        claim_route(view, identity.ino, WRITES_MOUNT);
        return alert_readers(view, identity.ino, opening->fd, notes | MIRRORED);
    }
    opening->found = (struct stat){.st_dev = identity.device, .st_ino = identity.ino};
    uint64_t database = database_of(buffer, opening->flags);
    bool is_mirrored = route_writer(opening, before, database);
    alert_readers(view, identity.ino, opening->fd, is_mirrored ? notes | MIRRORED : notes);
    if (database) join_lock_file(view, database, is_mirrored);
    if (is_mirrored || opening->flags & O_EXCL) return;
    if (opening->flags & O_TRUNC) {
        struct finding found;
        if (find_by_inode(view, identity.ino, is_lent, NULL, &found))
            post_hint(view, DROPPED, opening->relative, NULL);
    } else if ((opening->flags & (O_ACCMODE | O_APPEND)) == O_RDWR &&
               !SYS(fstat, opening->fd, &opening->found)) {
        if (opening->found.st_size) count_left(opening, LEFT_WRITTEN);
    }
}

void divert(int fd, FILE *stream, int folder, const char *path, int flags, int64_t began) {
    note_opened(fd);
    if (flags & (O_PATH | O_DIRECTORY) || is_of_the_system(path)) return;
    struct opening opening = {
        .fd = fd, .folder = folder, .flags = flags, .stream = stream, .began = began};
    if ((flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC) place_writer(&opening);
    else if (!(flags & O_CREAT)) place_reader(&opening, path);
}
