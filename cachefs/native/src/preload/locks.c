#include "locks.h"

#include <sys/file.h>

#define FILTER_BITS 65536
#define SWAP_COUNTS 64
#define SWAP_TRIES 10000
#define SWAP_PAUSE_NANOS 200000

/* A Bloom filter that any thread sets. A false match only keeps a file on the source. */
static _Atomic uint64_t locked[FILTER_BITS / 64];

bool has_range_lock(uint64_t ino) {
    uint64_t bit = hash_number(ino) % FILTER_BITS;
    return locked[bit / 64] >> bit % 64 & 1;
}

/* How many of this process's threads may be swapping a descriptor, by its inode's hash. */
static _Atomic unsigned swaps[SWAP_COUNTS];

_Atomic unsigned *begin_swap(uint64_t ino) {
    _Atomic unsigned *count = &swaps[hash_number(ino) % SWAP_COUNTS];
    ++*count;
    return count;
}

void end_swap(_Atomic unsigned **count) {
    unsigned old = **count;
    while (old && !atomic_compare_exchange_weak(*count, &old, old - 1)) continue;
}

/* A count that stays was inherited at a fork, from a thread that this process does not have. */
static void await_swaps(uint64_t ino) {
    _Atomic unsigned *count = &swaps[hash_number(ino) % SWAP_COUNTS];
    for (int tries = 0; *count; tries++) {
        if (tries == SWAP_TRIES) *count = 0;
        pause_for(SWAP_PAUSE_NANOS);
    }
}

static _Atomic bool has_locked;

bool may_lock_beside_mount_writers(void) {
    EACH_VIEW(view) {
        if (has_locked && !view->is_on_mount && view->header->has_mount_writers) return true;
    }
    return false;
}

/* No name leads to it any more, so the job's own holders are the only ones to exclude. */
static bool was_removed(const struct loan *loan) {
    return loan->is_cache_file && loan->found.record->notes & REMOVED;
}

static bool may_have_loans(uint64_t ino) {
    struct finding found;
    EACH_VIEW(view) {
        if (route_of(view, ino) || find_by_inode(view, ino, is_held, NULL, &found)) return true;
    }
    return false;
}

/* Putting a descriptor back closes one of the real file, which ends the process's locks on that.
 * So all of them go back before its first lock. */
static int put_back_for_lock(int fd, uint64_t ino) {
    struct loan loan;
    SWAPPING(ino);
    int error = find_loan(fd, &loan) ? put_back(&loan) : 0; /* unless another thread just has */
    has_locked = true;
    if (!has_range_lock(ino)) {
        uint64_t bit = hash_number(ino) % FILTER_BITS;
        locked[bit / 64] |= 1ull << bit % 64;
        if (may_have_loans(ino)) put_back_all(ino);
    }
    /* The mount takes the lock on the file that it has open, wherever that is now. */
    return error && loan.is_cache_file && !was_removed(&loan) ? error : 0;
}

int before_range_lock(int fd) {
    struct identity identity;
    struct loan loan;
    if (!view_count || !identify(fd, &identity) || !S_ISREG(identity.mode)) return 0;
    bool is_loan = find_loan_as(fd, identity, &loan);
    uint64_t ino = is_loan ? loan.ino : identity.ino;
    int error = is_loan || !has_range_lock(ino) ? put_back_for_lock(fd, ino) : 0;
    note_range_lock(fd);
    await_swaps(ino);
    return error;
}

struct attempt {
    int fd, operation, *error;
};

/* The server may have given the inode number of a file that the job removed to a new one. */
static bool is_another_file(const struct finding *found, int fd) {
    struct stat real;
    if ((found->record->notes & (REMOVED | WRITTEN)) != REMOVED) return false;
    return !SYS(fstat, fd, &real) && real.st_nlink && nanos_of(real.st_mtim) != found->facts.mtime;
}

static bool is_refused(const struct finding *found, const void *wish) {
    const struct attempt *attempt = wish;
    if (is_another_file(found, attempt->fd)) return false;
    SCOPED int fd = found->record->notes & LENT ? open_cache_file(found, 0) : -1;
    *attempt->error = fd < 0 ? 0 : SYS(flock, fd, attempt->operation);
    return *attempt->error;
}

/* HDF5 takes a shared flock at each open. As on the mount, that one stays within this node: it is
 * taken on the cache file, where the job's exclusive locks look for it. */
static bool stays_here(const struct loan *loan, int kind) {
    enum route route = route_of(loan->found.view, loan->ino);
    if (kind == LOCK_UN) return true;
    return kind == LOCK_SH && (route == NO_ROUTE || route == READS_MOUNT) &&
           starts_as(loan->fd, "\211HDF\r\n\032\n");
}

/* The mount passes it on to the source. The job's writers must come there too, to be seen. */
static void before_flock_on_mount(const struct loan *loan, int kind) {
    bool is_kept = !stays_here(loan, kind);
    enum label movable = kind == LOCK_SH ? SHARES_LOCK_ON_MOUNT : ON_MOUNT;
    SYS(fcntl, loan->fd, F_SETSIG, is_kept ? LOCKED_ON_MOUNT : movable);
    if (is_kept) claim_route(loan->found.view, loan->ino, WRITES_MOUNT);
    else forget_use(loan->fd);
}

int before_flock(int fd, int operation) {
    struct identity identity;
    struct loan loan;
    struct finding found;
    int kind = operation & ~LOCK_NB, error = 0;
    catch_up(fd); /* once it has the lock, it cannot follow a writer to the source */
    if (!view_count || !identify(fd, &identity) || !S_ISREG(identity.mode)) return 0;
    bool is_loan = find_loan_as(fd, identity, &loan);
    if (is_loan && !loan.is_cache_file) before_flock_on_mount(&loan, kind);
    if (is_loan && loan.is_cache_file) {
        bool is_local = stays_here(&loan, kind);
        SYS(fcntl, fd, F_SETSIG, is_local && kind == LOCK_SH ? SHARES_LOCK : UNLABELLED);
        if (is_local) return 0;
        SYS(flock, fd, LOCK_UN);
        error = put_back(&loan);
        if (error) return was_removed(&loan) ? 0 : error;
        if (!identify(fd, &identity)) return 0;
    }
    EACH_VIEW(view) {
        bool is_of_source = identity.device == view->header->source_device ||
                            identity.device == view->header->mount_device;
        if (kind == LOCK_EX && is_of_source && !error)
            find_by_inode(view, identity.ino, is_refused,
                          &(struct attempt){fd, operation, &error}, &found);
    }
    return error;
}

int after_lock(int result, int fd) {
    struct identity identity;
    if (result || !any_opens_by_path() || !identify(fd, &identity)) return result;
    EACH_VIEW(view) {
        struct header *header = view->header;
        if (identity.device == header->source_device || identity.device == header->mount_device)
            doubt_checks(header);
    }
    return 0;
}
