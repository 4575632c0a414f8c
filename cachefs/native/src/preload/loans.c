/* What becomes of a loan while it is open.
 *
 * Its cache file keeps one version. If the source's file grows, or the job writes to it, the real
 * file is put back in its place. Only a reader at the file's end can miss an append, so only a read
 * there, or a stat, ever asks the source: once for each TTL.
 */
#include "loans.h"

#include <sys/file.h>

#define REMEMBERED 256
#define KNOWN_NUMBERS 65536
#define COMPARED_AT_ONCE (128 << 10)
/* A reader that meets the end again after this long waits for more. Others only make sure. */
#define POLL_TICKS 2
#define MOVE_TRIES 100
#define MOVE_PAUSE_NANOS 10000000
#define KEPT_FLAGS (O_NONBLOCK | O_DIRECT)

/* Any thread writes these. They only save looks: `places` guesses a cache file's record, and `uses`
 * has what last happened to a descriptor's number, in the ticks of the first view. */
static _Atomic place places[REMEMBERED];
static struct {
    _Atomic uint32_t opened, at_end, alerts, was_spooled, locking;
} uses[KNOWN_NUMBERS];
#define USE(fd) uses[(unsigned)(fd) % KNOWN_NUMBERS]

static bool is_cache_device(const struct header *header, uint64_t device) {
    for (int n = 0; n < MOST_DISKS && header->cache_devices[n]; n++)
        if (header->cache_devices[n] == device) return true;
    return false;
}

static bool is_beside_source(const struct view *view, uint64_t device) {
    return !view->is_on_mount && device == view->header->mount_device;
}

bool may_be_loan(uint64_t device) {
    EACH_VIEW(view) {
        if (is_cache_device(view->header, device) || is_beside_source(view, device)) return true;
    }
    return false;
}

void note_lent(const struct finding *found, const struct stat *cache_file) {
    _Atomic uint64_t *devices = found->view->header->cache_devices;
    for (int n = 0; n < MOST_DISKS && devices[n] != cache_file->st_dev; n++) {
        uint64_t old = 0;
        atomic_compare_exchange_strong(&devices[n], &old, cache_file->st_dev);
        if (devices[n] == cache_file->st_dev) break;
    }
    found->record->cache_ino = cache_file->st_ino;
    places[cache_file->st_ino % REMEMBERED] = found->at;
}

/* It only makes the next use look again, since the child of a vfork writes its parent's `uses`. */
void forget_use(int fd) {
    USE(fd).alerts = 0;
    USE(fd).opened = 0;
    USE(fd).at_end = 0;
    USE(fd).was_spooled = false;
}

void note_opened(int fd) {
    forget_use(fd);
    if (fd >= KNOWN_NUMBERS) return;
    USE(fd).opened = ticks_now(views->header);
    USE(fd).locking = NEVER_LOCKED;
}

void note_progress(int fd) {
    if (USE(fd).at_end) USE(fd).at_end = 0;
    if (USE(fd).was_spooled) USE(fd).was_spooled = false;
}

void note_spooled(int fd) { USE(fd).was_spooled = true; }
bool was_spooled(int fd) { return USE(fd).was_spooled; }

static bool is_record_of(struct view *view, place at, uint64_t cache_ino, struct finding *found) {
    return read_record(view, at, found) && found->record->block.kind == RECORD_BLOCK &&
           found->record->cache_ino == cache_ino;
}

/* With several tables or disks, an inode number alone could be another file's. */
static bool can_guess(const struct view *view) {
    return view_count == 1 && !view->header->cache_devices[1];
}

static bool find_record(struct view *view, int fd, uint64_t cache_ino, struct finding *found) {
    _Atomic place *guess = &places[cache_ino % REMEMBERED];
    bool is_guessed = can_guess(view) && is_record_of(view, *guess, cache_ino, found);
    /* If a cleaner has deleted the cache file, another may have got its number since. */
    if (is_guessed && ticks_now(view->header) - found->record->checked < POLL_TICKS) return true;
    struct flock lock = {
        .l_type = F_WRLCK, .l_start = lock_offset(view->header, 0), .l_len = 1ll << 32};
    if (SYS(fcntl, fd, F_GETLK, &lock) || lock.l_type != F_RDLCK || lock.l_len != 1) return false;
    *guess = (place)lock.l_start;
    return is_record_of(view, (place)lock.l_start, cache_ino, found);
}

bool find_loan_as(int fd, struct identity identity, struct loan *loan) {
    if (!S_ISREG(identity.mode)) return false;
    EACH_VIEW(view) {
        *loan = (struct loan){.found.view = view, .fd = fd, .ino = identity.ino};
        if (is_beside_source(view, identity.device)) return SYS(fcntl, fd, F_GETSIG) >= ON_MOUNT;
        if (!is_cache_device(view->header, identity.device) || (identity.mode & 0777) != 0600)
            continue;
        if (!find_record(view, fd, identity.ino, &loan->found)) continue;
        loan->ino = loan->found.facts.ino;
        loan->is_cache_file = true;
        return true;
    }
    return false;
}

bool find_loan(int fd, struct loan *loan) {
    struct identity identity;
    return view_count && identify(fd, &identity) && find_loan_as(fd, identity, loan);
}

/* The descriptor's number, if a name is that of one of this process's own. */
static int descriptor_named(const char *name) {
    char own[48] = "/proc/";
    add_number(own + strlen(own), SYS(getpid, 0), 10);
    const char *rest = NULL;
    const char *folders[] = {"/dev", "/proc/self", "/proc/thread-self", own};
    for (size_t n = 0; n < sizeof folders / sizeof *folders && !rest; n++)
        rest = below(folders[n], name);
    if (rest && !strcmp(rest, "stdin")) return 0;
    if (!rest || !(rest = below("fd", rest)) || !*rest || strlen(rest) > 9) return -1;
    int fd = 0;
    for (; *rest >= '0' && *rest <= '9'; rest++) fd = 10 * fd + *rest - '0';
    return *rest ? -1 : fd;
}

bool find_loan_behind(const char *name, char path[PATH_BYTES]) {
    struct identity identity;
    if (!identify_at(AT_FDCWD, name, 0, &identity)) return false;
    if (!S_ISREG(identity.mode) || !may_be_loan(identity.device)) return false;
    int fd = descriptor_named(name);
    SCOPED int other = fd < 0 ? open_file(name, O_RDONLY) : -1;
    struct loan loan;
    if (!find_loan_as(fd < 0 ? other : fd, identity, &loan)) return false;
    if (!real_path(&loan, path)) return true;
    *path = 0; /* which leads nowhere */
    return loan.is_cache_file;
}

static bool is_at(const struct loan *loan, const char *path, struct stat *found) {
    return !SYS(newfstatat, AT_FDCWD, path, found, AT_SYMLINK_NOFOLLOW) &&
           found->st_ino == loan->ino;
}

/* A log that was rotated has another name in its folder. */
static bool find_beside(const struct loan *loan, char path[PATH_BYTES], struct stat *found) {
    char *name = strrchr(path, '/') + 1;
    *name = 0;
    SCOPED int folder = open_file(path, O_RDONLY | O_DIRECTORY);
    struct listing listing = {.fd = folder};
    for (const struct entry *entry; folder >= 0 && (entry = next_entry(&listing));)
        if (entry->ino == loan->ino)
            return add_text(path, name, entry->name) && is_at(loan, path, found);
    return false;
}

static OWN_FRAME bool path_beneath(const struct loan *loan, char path[PATH_BYTES]) {
    const struct view *view = loan->found.view;
    if (!path_of_descriptor(loan->fd, path)) return false;
    const char *rest = below(view->header->mountpoint, path);
    size_t top = strlen(view->root);
    if (!rest || top + 1 + strlen(rest) >= PATH_BYTES) return false;
    memmove(path + top, rest - 1, strlen(rest) + 2);
    memcpy(path, view->root, top);
    return true;
}

enum location { GONE, IN_PLACE, RENAMED };

/* No descriptor keeps the real file alive, so a new one may have been given its inode number. */
static enum location locate(const struct loan *loan, char path[PATH_BYTES], struct stat *found) {
    if (loan->is_cache_file && loan->found.record->notes & REMOVED) return GONE;
    if (!(loan->is_cache_file ? path_of_record(&loan->found, path) : path_beneath(loan, path)))
        return GONE;
    if (is_at(loan, path, found)) return IN_PLACE;
    return find_beside(loan, path, found) ? RENAMED : GONE;
}

/* If the job has just moved it, the daemon is about to put the new path in the record. */
static enum location await_location(const struct loan *loan, char path[PATH_BYTES],
                                    struct stat *found) {
    enum location where = locate(loan, path, found);
    const struct header *header = loan->found.view->header;
    for (int tries = 0; !where && loan->is_cache_file && tries < MOVE_TRIES; tries++) {
        bool may_be_moving = header->moved && ticks_now(header) - header->moved < TICKS_A_SECOND;
        if (!may_be_moving || loan->found.record->notes & REMOVED) break;
        pause_for(MOVE_PAUSE_NANOS);
        where = locate(loan, path, found);
    }
    return where;
}

int real_path(const struct loan *loan, char path[PATH_BYTES]) {
    struct stat found;
    const struct facts *facts = &loan->found.facts;
    enum location where = await_location(loan, path, &found);
    if (where != RENAMED || !loan->is_cache_file || loan->found.record->notes & WRITTEN)
        return where ? 0 : -ESTALE;
    return (uint64_t)found.st_size == facts->size && nanos_of(found.st_mtim) == facts->mtime
               ? 0
               : -ESTALE;
}

static void each_descriptor(void (*visit)(int fd, const void *), const void *wish) {
    SCOPED int folder = open_file("/proc/self/fd", O_RDONLY | O_DIRECTORY);
    struct listing listing = {.fd = folder};
    for (const struct entry *entry; folder >= 0 && (entry = next_entry(&listing));) {
        int fd = 0;
        for (const char *digit = entry->name; *digit; digit++) fd = 10 * fd + *digit - '0';
        if (*entry->name != '.' && fd != folder) visit(fd, wish);
    }
}

void note_range_lock(int fd) { USE(fd).locking = HOLDS_LOCK; }

void note_range_unlock(int fd) {
    if (fd < KNOWN_NUMBERS) USE(fd).locking = HAS_LOCKED;
}

struct lockers {
    uint64_t ino, device;
    enum locking least;
    bool *is_found;
};

static void find_locker(int fd, const void *wish) {
    const struct lockers *lockers = wish;
    struct identity identity;
    if (fd < KNOWN_NUMBERS && USE(fd).locking < lockers->least) return;
    if (!identify(fd, &identity) || identity.ino != lockers->ino) return;
    *lockers->is_found |= lockers->device == ANY_DEVICE || identity.device == lockers->device;
}

bool has_open_locker(uint64_t ino, uint64_t device, enum locking least) {
    bool is_found = false;
    each_descriptor(find_locker, &(struct lockers){ino, device, least, &is_found});
    return is_found;
}

static void replace(int fd, int by) {
    SYS(dup3, by, fd, SYS(fcntl, fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
}

/* The descriptors of one open file are told by the thread that has just named itself its owner. */
struct copies {
    int original, by;
    struct f_owner_ex owner;
};

static void replace_copy(int fd, const void *wish) {
    const struct copies *copies = wish;
    struct f_owner_ex owner;
    struct identity its, ours;
    if (fd == copies->original || SYS(fcntl, fd, F_GETOWN_EX, &owner)) return;
    if (owner.type != F_OWNER_TID || owner.pid != copies->owner.pid) return;
    if (!identify(fd, &its) || !identify(copies->original, &ours)) return;
    if (its.device == ours.device && its.ino == ours.ino) replace(fd, copies->by);
}

/* Where the job's other handles on it are, if a writer goes through the mount. */
static int open_real(const struct loan *loan, const char *path) {
    const struct view *view = loan->found.view;
    int flags = O_RDONLY | (SYS(fcntl, loan->fd, F_GETFL) & KEPT_FLAGS);
    bool uses_mount = !view->is_on_mount && route_of(view, loan->ino) == WRITES_MOUNT;
    int fd = uses_mount ? open_on_mount(view, below(view->root, path), flags) : -1;
    if (fd >= 0) SYS(fcntl, fd, F_SETSIG, ON_MOUNT);
    else fd = open_file(path, flags | O_NOFOLLOW);
    struct identity identity;
    if (fd < 0 || (identify(fd, &identity) && identity.ino == loan->ino)) return fd;
    close_file(&fd);
    return -ESTALE;
}

static void swap(const struct loan *loan, int real) {
    struct loan now; /* another thread that reads it may have been faster */
    if (!find_loan(loan->fd, &now) || now.ino != loan->ino ||
        now.is_cache_file != loan->is_cache_file)
        return;
    long label = SYS(fcntl, loan->fd, F_GETSIG);
    bool is_to_mount = SYS(fcntl, real, F_GETSIG) == ON_MOUNT;
    if (label == SHARES_LOCK || label == SHARES_LOCK_ON_MOUNT) {
        SYS(flock, real, LOCK_SH | LOCK_NB);
        if (is_to_mount) SYS(fcntl, real, F_SETSIG, SHARES_LOCK_ON_MOUNT);
    }
    struct copies copies = {loan->fd, real, {F_OWNER_TID, SYS(gettid, 0)}};
    SYS(lseek, real, SYS(lseek, loan->fd, 0, SEEK_CUR), SEEK_SET);
    if (!SYS(fcntl, loan->fd, F_SETOWN_EX, &copies.owner)) each_descriptor(replace_copy, &copies);
    SYS(fcntl, loan->fd, F_SETOWN, 0); /* other processes may keep it */
    replace(loan->fd, real);
    if (is_to_mount) note_on_mount(loan->found.view, loan->ino, false);
}

/* One on the mount stays if it can write, or if writers do: its locks and pages are theirs. It also
 * stays while it has an flock, which could not be moved without a gap. */
static bool stays_on_mount(const struct loan *loan) {
    if (loan->is_cache_file) return false;
    if (SYS(fcntl, loan->fd, F_GETSIG) == LOCKED_ON_MOUNT) return true;
    bool may_write = (SYS(fcntl, loan->fd, F_GETFL) & O_ACCMODE) != O_RDONLY;
    return may_write || route_of(loan->found.view, loan->ino) == WRITES_MOUNT;
}

OWN_FRAME int put_back(const struct loan *loan) {
    char path[PATH_BYTES];
    if (stays_on_mount(loan)) return 0;
    /* One of an older version stayed when the process took its lock, which a swap would now end. */
    bool is_left_over = loan->is_cache_file && loan->found.record->notes & REWRITTEN;
    if (is_left_over && has_open_locker(loan->ino, ANY_DEVICE, HOLDS_LOCK)) return -ESTALE;
    int error = real_path(loan, path);
    SCOPED int real = error ? error : open_real(loan, path);
    if (real < 0) return real;
    swap(loan, real);
    return 0;
}

/* 1 if the real file begins with all bytes of the cache file, else 0 or a negative errno. */
static int begins_alike(int cached, int real) {
    SCRATCH(both);
    if (!both) return -ENOMEM;
    char *ours = both, *theirs = both + COMPARED_AT_ONCE;
    for (long offset = 0;;) {
        long length = SYS(pread64, cached, ours, COMPARED_AT_ONCE, offset);
        if (length <= 0) return length ? length : 1;
        length = SYS(pread64, real, theirs, length, offset);
        if (length <= 0) return length;
        if (memcmp(ours, theirs, length)) return 0;
        offset += length;
    }
}

/* Returns 1 if it was put back, and 0 if its reader would then have had parts of two versions. */
static int put_back_if_alike(const struct loan *loan, const char *path) {
    struct stat before, after;
    SCOPED int real = open_real(loan, path);
    if (real < 0) return real;
    if (SYS(fstat, real, &before)) return -ESTALE;
    int verdict = has_stamps(&loan->found.facts, &before) ? 1 : begins_alike(loan->fd, real);
    if (!verdict) loan->found.record->notes |= REWRITTEN;
    if (verdict <= 0) return verdict;
    if (SYS(fstat, real, &after) || after.st_size < before.st_size) return 0;
    swap(loan, real);
    return 1;
}

static bool is_written(const struct loan *loan) {
    if (!loan->is_cache_file) return route_of(loan->found.view, loan->ino) == WRITES_SOURCE;
    return (loan->found.record->notes & (WRITTEN | REWRITTEN)) == WRITTEN;
}

OWN_FRAME void put_back_if_unchanged(const struct loan *loan) {
    if (!loan->is_cache_file || is_written(loan)) {
        put_back(loan);
        return;
    }
    /* Another look would close the real file, and so end the locks that were taken since. */
    if (loan->found.record->notes & REWRITTEN) return;
    char path[PATH_BYTES];
    struct stat found;
    if (await_location(loan, path, &found)) put_back_if_alike(loan, path);
}

static void put_back_if_of(int fd, const void *ino) {
    struct loan loan;
    if (find_loan(fd, &loan) && loan.ino == *(const uint64_t *)ino) put_back_if_unchanged(&loan);
}

void put_back_all(uint64_t ino) { each_descriptor(put_back_if_of, &ino); }

void heed_alerts(int fd, uint32_t alerts) {
    struct loan loan;
    bool is_known = fd >= 0 && fd < KNOWN_NUMBERS;
    if (is_known && USE(fd).alerts == alerts) return;
    int error = find_loan(fd, &loan) && is_written(&loan) ? put_back(&loan) : 0;
    if (is_known && (!error || error == -ESTALE)) USE(fd).alerts = alerts;
}

bool is_lent(const struct finding *found, const void *unused) {
    (void)unused;
    return found->record->notes & LENT;
}

bool is_held(const struct finding *found, const void *unused) {
    if (!is_lent(found, unused)) return false;
    SCOPED int fd = open_cache_file(found, O_NONBLOCK);
    struct flock lock = {
        .l_type = F_WRLCK, .l_start = lock_offset(found->view->header, found->at), .l_len = 1};
    return fd < 0 || SYS(fcntl, fd, F_OFD_GETLK, &lock) || lock.l_type != F_UNLCK;
}

bool starts_as(int fd, const char *magic) {
    char head[16];
    long length = strlen(magic);
    return SYS(pread64, fd, head, length, 0) == length && !memcmp(head, magic, length);
}

/* A reader that takes a file once has had one whole version. One that polls would miss a line. */
static bool is_polling(int fd) {
    uint32_t since = USE(fd).at_end;
    return since && ticks_now(views->header) - since >= POLL_TICKS;
}

enum change { UNCHANGED, RESTAMPED, PUT_BACK };

static OWN_FRAME int ask_source(const struct loan *loan, struct stat *found) {
    const struct facts *facts = &loan->found.facts;
    char path[PATH_BYTES];
    uint32_t now = ticks_now(loan->found.view->header);
    if (!(is_polling(loan->fd) ? await_location : locate)(loan, path, found)) return -ESTALE;
    if (has_stamps(facts, found)) {
        loan->found.record->checked = now;
        return UNCHANGED;
    }
    if ((uint64_t)found->st_size == facts->size) return RESTAMPED;
    int verdict = (uint64_t)found->st_size > facts->size ? put_back_if_alike(loan, path) : 0;
    return verdict > 0 ? PUT_BACK : verdict;
}

/* Asks the source, if that is due. `found` is set for RESTAMPED. A negative errno if it is lost. */
static int follow(const struct loan *loan, struct stat *found) {
    const struct record *record = loan->found.record;
    const struct header *header = loan->found.view->header;
    if (is_written(loan) && !put_back(loan)) return PUT_BACK;
    if (record->notes & (REMOVED | REWRITTEN)) return UNCHANGED;
    uint32_t checked = record->checked;
    bool is_fresh =
        ticks_now(header) - checked < header->ttl / 2 || loan->found.facts.state & IMMUTABLE;
    return checked && is_fresh ? UNCHANGED : ask_source(loan, found);
}

int follow_at_end(int fd) {
    struct loan loan;
    struct stat found;
    if (!view_count) return 0;
    uint32_t now = ticks_now(views->header);
    if (!USE(fd).at_end) USE(fd).at_end = now;
    if (USE(fd).opened && now - USE(fd).opened < POLL_TICKS) return 0;
    if (!find_loan(fd, &loan) || !loan.is_cache_file) return 0;
    int change = follow(&loan, &found);
    return change < 0 && is_polling(fd) ? change : change == PUT_BACK;
}

static struct timespec time_of(int64_t nanos) {
    int64_t rest = (nanos % 1000000000 + 1000000000) % 1000000000;
    return (struct timespec){(nanos - rest) / 1000000000, rest};
}

void describe_facts(const struct finding *found, struct stat *out) {
    const struct facts *facts = &found->facts;
    const struct header *header = found->view->header;
    uint64_t device = found->record->device ? found->record->device : header->source_device;
    out->st_dev = found->view->is_on_mount ? header->mount_device : device;
    out->st_ino = facts->ino;
    out->st_mode = facts->mode;
    out->st_nlink = facts->nlink - (facts->nlink && found->record->notes & REMOVED);
    out->st_uid = facts->uid;
    out->st_gid = facts->gid;
    out->st_atim = (struct timespec){facts->atime_seconds, 0};
    out->st_mtim = time_of(facts->mtime);
    out->st_ctim = time_of(facts->ctime);
    if (header->block_size) out->st_blksize = header->block_size;
}

/* Another size would be that of a version which the descriptor may not read. */
static OWN_FRAME void describe_on_mount(const struct loan *loan, struct stat *out) {
    const struct header *header = loan->found.view->header;
    char path[PATH_BYTES];
    struct stat found;
    out->st_dev = header->source_device;
    bool lags = header->restamped && (ticks_now(header) - header->restamped) / 2 <= header->ttl;
    if (lags && locate(loan, path, &found) && found.st_size == out->st_size) *out = found;
}

int describe(const struct loan *loan, struct stat *out) {
    if (!loan->is_cache_file) {
        describe_on_mount(loan, out);
        return 0;
    }
    struct stat found;
    int change = follow(loan, &found);
    if (change < 0 && is_polling(loan->fd)) return change;
    if (change == PUT_BACK) {
        int error = SYS(fstat, loan->fd, out);
        if (is_beside_source(loan->found.view, out->st_dev))
            out->st_dev = loan->found.view->header->source_device;
        return error;
    }
    if (change == RESTAMPED) *out = found;
    else describe_facts(&loan->found, out);
    return 0;
}
