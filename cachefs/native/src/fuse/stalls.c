/* Which threads wait for the cache disk, so that Python can take their requests if it hangs. */
#include "stalls.h"

#include <stdatomic.h>

#define TAKEN UINT64_MAX

/* Its thread writes `request` and `uses`, and Python `last_seen` and `age`. Whichever of the two
 * takes the serial number out of `use` owns the request. `lock` is held while Python takes it. */
static struct reader {
    _Alignas(64) _Atomic uint64_t use; /* its serial number, TAKEN, or 0 for none */
    struct fuse_in_header *request;
    uint64_t uses, last_seen;
    unsigned age;
} readers[MAX_READERS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static atomic_uint enrolled;
static atomic_bool suspended;
static _Thread_local struct reader *self;

void stalls_enrol(void) { self = &readers[enrolled++]; }

bool disk_is_usable(void) { return self && !suspended; }

bool disk_begin(struct fuse_in_header *request) {
    if (!disk_is_usable()) return false;
    self->request = request;
    self->use = ++self->uses;
    return true;
}

bool disk_end(void) {
    if (atomic_exchange(&self->use, 0) != TAKEN) return true;
    LOCKED; /* the request's buffer is in use until it has been handed over */
    return false;
}

unsigned stalls_age(void) {
    unsigned oldest = 0;
    for (struct reader *reader = readers; reader < readers + enrolled; reader++) {
        uint64_t use = reader->use;
        reader->age = use == TAKEN || (use && use == reader->last_seen) ? reader->age + 1 : 0;
        reader->last_seen = use;
        if (reader->age > oldest) oldest = reader->age;
    }
    return oldest;
}

void stalls_suspend(void (*hand_over)(struct fuse_in_header *)) {
    LOCKED;
    suspended = true;
    pthread_cond_broadcast(&changed);
    for (struct reader *reader = readers; reader < readers + enrolled; reader++) {
        uint64_t use = reader->use;
        if (use && use != TAKEN && atomic_compare_exchange_strong(&reader->use, &use, TAKEN))
            if (reader->request) hand_over(reader->request);
    }
}

void stalls_resume(void) { suspended = false; }

void stalls_await_suspension(void) {
    LOCKED;
    while (!suspended) pthread_cond_wait(&changed, &lock);
}
