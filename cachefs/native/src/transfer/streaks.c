/* Appends that go from /dev/fuse to the source with no trip through Python. The thread that writes
 * them is Python's, so it has the writer's identity, and a source that hangs holds up no reader. */
#include "streaks.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "../journal/pending.h"

#define LARGE_WRITE (128 << 10) /* as in source_file.py */

/* `lock` guards it. While a write is in hand, `next` and `strayed` belong to the thread in
 * `streak_serve`, and then to `streak_finish`. It owns the data in `next` and `written`. */
static struct streak {
    bool in_use, takes_more;
    struct streak_terms terms;
    int64_t deadline;
    pthread_cond_t changed;
    struct payload next, *written; /* a write is in hand if `next.data` is set */
    size_t count, bytes, strayed;
} streaks[MAX_STREAKS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int device = -1;

void streaks_attach(int fuse_device) {
    pthread_condattr_t clock;
    pthread_condattr_init(&clock);
    pthread_condattr_setclock(&clock, CLOCK_MONOTONIC);
    for (int i = 0; i < MAX_STREAKS; i++) pthread_cond_init(&streaks[i].changed, &clock);
    device = fuse_device;
}

static void reply(uint64_t unique, int error, uint32_t size) {
    struct { struct fuse_out_header header; struct fuse_write_out body; } out = {
        {error ? sizeof out.header : sizeof out, -error, unique}, {size, 0}};
    (void)!write(device, &out, out.header.len);
    pending_end(unique);
}

int streak_begin(struct streak_terms terms) {
    LOCKED;
    for (struct streak *streak = streaks; streak < streaks + MAX_STREAKS; streak++) {
        if (streak->in_use) continue;
        streak->written = malloc(MAX_STREAK_WRITES * sizeof *streak->written);
        if (!streak->written) break;
        streak->in_use = streak->takes_more = true;
        streak->terms = terms;
        streak->deadline = nanos_on(CLOCK_MONOTONIC) + terms.seconds * NANOS;
        streak->count = streak->bytes = streak->strayed = 0;
        return streak - streaks;
    }
    return -1;
}

static struct streak *hand_over(const struct fuse_write_in *request, struct payload payload) {
    LOCKED;
    for (struct streak *streak = streaks; streak < streaks + MAX_STREAKS; streak++) {
        const struct streak_terms *terms = &streak->terms;
        if (!streak->takes_more || streak->next.data || terms->fh != request->fh) continue;
        if (terms->end != request->offset || terms->flags != payload.flags) break;
        if (payload.from_mapping) break;
        streak->next = payload;
        return streak;
    }
    return NULL;
}

bool streak_offer(const struct fuse_write_in *request, struct payload payload) {
    struct streak *streak = hand_over(request, payload);
    if (streak) pthread_cond_signal(&streak->changed);
    return streak;
}

/* A write that it has taken is made even if the streak was stopped since. */
static bool await_write(struct streak *streak) {
    LOCKED;
    int64_t until = nanos_on(CLOCK_MONOTONIC) + streak->terms.idle_seconds * NANOS;
    if (until > streak->deadline) until = streak->deadline;
    struct timespec limit = {until / NANOS, until % NANOS};
    for (int error = 0; !error && streak->takes_more && !streak->next.data;)
        error = pthread_cond_timedwait(&streak->changed, &lock, &limit);
    if (!streak->next.data) streak->takes_more = false;
    return streak->next.data;
}

/* Before the reply, at which the next write may come, and after which a lookup must show it. */
static void note_written(struct streak *streak, size_t size) {
    LOCKED;
    streak->next.size = size;
    streak->written[streak->count++] = streak->next;
    streak->next.data = NULL;
    streak->terms.end += size;
    streak->bytes += size;
    if (streak->count == MAX_STREAK_WRITES || streak->bytes >= streak->terms.most_bytes ||
        nanos_on(CLOCK_MONOTONIC) >= streak->deadline)
        streak->takes_more = false;
}

/* With O_APPEND the source picks the offset. */
static ssize_t put(int fd, const struct payload *payload, off_t *offset) {
    bool appends = payload->flags & O_APPEND;
    ssize_t size;
    do size = appends ? write(fd, payload->data, payload->size)
                      : pwrite(fd, payload->data, payload->size, *offset);
    while (size < 0 && errno == EINTR);
    if (size <= 0 || !appends) return size;
    off_t end = lseek(fd, 0, SEEK_CUR);
    if (end < 0) return -1;
    *offset = end - size;
    return size;
}

ssize_t streak_serve(int number, int fd) {
    struct streak *streak = &streaks[number];
    while (await_write(streak)) {
        uint64_t unique = streak->next.unique;
        off_t expected = streak->terms.end;
        off_t offset = expected;
        if (streak->next.flags & O_APPEND) pending_append(unique, expected);
        ssize_t size = put(fd, &streak->next, &offset);
        if (size < 0) return -errno;
        if (offset != expected) {
            streak->strayed = size;
            return size;
        }
        note_written(streak, size);
        reply(unique, 0, size);
        /* The mount and the cache file hold these pages too. */
        if (size >= LARGE_WRITE) posix_fadvise(fd, offset, size, POSIX_FADV_DONTNEED);
    }
    return 0;
}

void streak_stop(int number) {
    LOCKED;
    streaks[number].takes_more = false;
    pthread_cond_signal(&streaks[number].changed);
}

uint64_t streak_end(int number) {
    LOCKED;
    return streaks[number].terms.end;
}

size_t streak_take(int number, struct payload **written) {
    LOCKED;
    size_t count = streaks[number].count;
    *written = streaks[number].written;
    streaks[number].count = 0;
    return count;
}

void streak_finish(int number, int error) {
    struct streak *streak = &streaks[number];
    streak_stop(number);
    if (error <= 0 || error >= FIRST_KERNEL_ERRNO) error = EIO;
    if (streak->next.data) reply(streak->next.unique, streak->strayed ? 0 : error, streak->strayed);
    LOCKED;
    while (streak->count) free(streak->written[--streak->count].data);
    free(streak->written);
    free(streak->next.data);
    streak->next.data = NULL;
    streak->in_use = false;
}
