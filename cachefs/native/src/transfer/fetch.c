/* A run is read a chunk at a time, and one look at the stamps after the last vouches for all. */
#include "fetch.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../engine/hash.h"
#include "../engine/paths.h"
#include "../index/cache_files.h"

static _Atomic uint64_t fetched_bytes;

static size_t chunk_at(const struct move *move, size_t start) {
    return move->block->size - start < CHUNK ? move->block->size - start : CHUNK;
}

/* Fewer bytes only at the end of the file, or -1. */
static ssize_t read_fully(int fd, char *into, size_t size, off_t offset) {
    size_t done = 0;
    while (done < size) {
        ssize_t count = pread(fd, into + done, size - done, offset + done);
        if (count < 0) return -1;
        if (!count) break;
        done += count;
    }
    return done;
}

static int check_version(struct move *move) {
    struct statx raw;
    move->is_that_version = !move->checks_version;
    if (!move->checks_version) return 0;
    if (statx(move->fd, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &raw))
        return errno;
    struct attributes found;
    take_attributes(&raw, 0, &found);
    move->is_that_version = found.size == move->version.size &&
                            found.mtime == move->version.mtime && found.ctime == move->version.ctime;
    return 0;
}

enum lane fetch_step(struct order *order) {
    struct move *move = (struct move *)order;
    size_t start = move->done;
    size_t size = chunk_at(move, start);
    char *data = move->block->data + start;
    if (run_is_stopped(move->run)) return ORDER_DONE;
    ssize_t count = read_fully(move->fd, data, size, move->offset + start);
    if (count < 0) {
        order->error = errno;
        return ORDER_DONE;
    }
    move->done += count;
    fetched_bytes += count;
    /* Of a run that is not stored, Python keeps only the ends as evidence of what was read. */
    bool is_an_end = !start || start + size == move->block->size;
    if (!move->permit && (move->run->is_cached || is_an_end))
        move->digests[start / CHUNK] = hash_of(data, count);
    if ((size_t)count == size && move->done < move->block->size) return LANE_FETCH;
    order->error = check_version(move);
    if (move->is_that_version && move->done == move->block->size) run_arrive(move->run, move->block);
    /* The mount holds these bytes now, or a retry must not find the same short pages. */
    posix_fadvise(move->fd, move->offset, move->block->size, POSIX_FADV_DONTNEED);
    return ORDER_DONE;
}

static bool is_zeros(const char *data, size_t size) {
    return !data[0] && !memcmp(data, data + 1, size - 1);
}

static bool is_hole(int fd, off_t offset, size_t size) {
    off_t data = lseek(fd, offset, SEEK_DATA);
    return data < 0 ? errno == ENXIO : data >= offset + (off_t)size;
}

/* These take a chunk at a time too, or a disk that is only slow would seem to hang. */
static enum lane go_on(struct move *move, size_t size) {
    move->done += size;
    return move->order.error || move->done == move->block->size ? ORDER_DONE : LANE_DISK;
}

enum lane store_step(struct order *order) {
    struct move *move = (struct move *)order;
    const char *data = move->block->data + move->done;
    size_t size = chunk_at(move, move->done);
    off_t offset = move->offset + move->done;
    struct change change;
    order->error = cache_file_begin_change(&change, move->file);
    if (order->error) return ORDER_DONE;
    if (move->may_be_sparse && is_zeros(data, size) && is_hole(change.fd, offset, size))
        move->holes |= 1u << move->done / CHUNK;
    else order->error = cache_file_write(&change, data, size, offset);
    int error = cache_file_end_change(&change);
    if (!order->error) order->error = error;
    return go_on(move, size);
}

enum lane reread_step(struct order *order) {
    struct move *move = (struct move *)order;
    char *data = move->block->data + move->done;
    size_t size = chunk_at(move, move->done);
    int fd = cache_file_open(move->file);
    ssize_t count = fd < 0 ? -1 : read_fully(fd, data, size, move->offset + move->done);
    if (count == (ssize_t)size) order->error = seal_check(fd);
    else order->error = count < 0 ? errno : EIO;
    if (fd >= 0) close(fd);
    if (!order->error) move->digests[move->done / CHUNK] = hash_of(data, size);
    return go_on(move, size);
}

void move_release(struct order *order) {
    struct move *move = (struct move *)order;
    block_drop(move->block);
    if (move->run) run_drop(move->run);
    free(move);
}

static void end_direct(struct permit *permit, struct run *run, bool has_failed, int64_t nanos) {
    permit_note_fetch(permit, run, has_failed, nanos);
    run_end(run);
}

static void release_direct(struct order *order) {
    struct move *move = (struct move *)order;
    bool has_arrived = move->is_that_version && move->done == move->block->size;
    end_direct(move->permit, move->run, !has_arrived, nanos_on(CLOCK_MONOTONIC) - move->began);
    move_release(order);
}

void fetch_under(struct permit *permit, struct run *run) {
    static const struct order_kind direct = {fetch_step, NULL, release_direct};
    struct move *move = calloc(1, sizeof *move);
    struct block *block = block_new(run->range.size);
    if (!move || !block || !identity_copy(&move->order.who, &permit->order.who)) {
        free(move);
        block_drop(block);
        end_direct(permit, run, true, 0);
        return run_drop(run);
    }
    move->order.kind = &direct;
    move->block = block;
    move->offset = run->range.offset;
    move->run = run;
    move->permit = permit;
    move->began = nanos_on(CLOCK_MONOTONIC);
    move->fd = permit->fd;
    move->version = permit->version;
    move->checks_version = true;
    engine_submit(&move->order, LANE_FETCH);
}

uint64_t fetched_byte_count(void) { return fetched_bytes; }
