/* Answering reads: from a run in memory, from the cache file, or else from the source. */
#include "reads.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/uio.h>
#include <unistd.h>

#include "../index/delegations.h"
#include "../transfer/runs.h"
#include "affinity.h"
#include "stalls.h"
#include "turns.h"

#define LONG_READ (32 << 10)
#define LARGE_FILE (8 << 20)
#define PAGE 4096
#define PIPES 4
#define PIPE_BYTES (256 << 10) /* a header and the longest read */
#define LEAST_DOUBLED (1 << 20)
#define DIRTY_SECONDS 30 /* vm.dirty_expire_centisecs, by default */
#define MOST_DOUBLED (32 << 20)
#define READ_AHEAD (16 << 20) /* more than a disk's */

static bool keeps_one_copy; /* set before the threads start */
static atomic_bool shedding;
/* Few, because a user's pipes share a small allowance of pages. The thread that clears `is_free`
 * owns the pipe until it sets that again. */
static struct pipe { atomic_bool is_free; int ends[2]; } pipes[PIPES];

void reads_keep_one_copy(void) { keeps_one_copy = true; }

/* One that cannot be made stays out of use. */
static void make_pipe(struct pipe *pipe) {
    if (pipe2(pipe->ends, O_CLOEXEC | O_NONBLOCK)) return;
    if (fcntl(pipe->ends[0], F_SETPIPE_SZ, PIPE_BYTES) >= 0) {
        pipe->is_free = true;
    } else {
        close(pipe->ends[0]);
        close(pipe->ends[1]);
    }
}

void reads_start(void) {
    for (struct pipe *pipe = pipes; pipe < pipes + PIPES; pipe++) make_pipe(pipe);
}

static void give_back(struct pipe *pipe, bool is_empty) {
    if (is_empty) {
        pipe->is_free = true;
    } else {
        close(pipe->ends[0]);
        close(pipe->ends[1]);
        make_pipe(pipe);
    }
}

/* The kernel then copies the bytes once, from the cache file's pages to the mount's. */
static struct pipe *fill_pipe(const struct fuse_out_header *header, int fd, loff_t offset) {
    struct pipe *pipe = pipes;
    while (pipe < pipes + PIPES && !atomic_exchange(&pipe->is_free, false)) pipe++;
    if (pipe == pipes + PIPES) return NULL;
    ssize_t left = header->len;
    ssize_t moved = write(pipe->ends[1], header, sizeof *header);
    while (moved > 0) {
        left -= moved;
        if (!left) return pipe;
        moved = splice(fd, &offset, pipe->ends[1], NULL, left, 0);
    }
    give_back(pipe, false);
    return NULL;
}

/* This leaves no second copy to drop. `scratch` is aligned. */
static bool read_direct(struct descriptor *file, char *scratch, const struct fuse_read_in *read) {
    if (!file->direct_fd) {
        char path[32];
        snprintf(path, sizeof path, "/proc/self/fd/%d", file->fd);
        int none = 0;
        int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOATIME | O_DIRECT);
        if (!atomic_compare_exchange_strong(&file->direct_fd, &none, fd) && fd >= 0) close(fd);
    }
    if (file->direct_fd <= 0 || read->offset % PAGE || read->size % PAGE) return false;
    turn_step_aside();
    return pread(file->direct_fd, scratch, read->size, read->offset) == read->size;
}

/* Its pages are likely to be dirty, so they could not be dropped. A try would only have the disk
 * write this file by itself, where the kernel writes many together. */
static bool is_fresh(int fd) {
    struct stat stat;
    return !fstat(fd, &stat) && nanos_on(CLOCK_REALTIME) / NANOS - stat.st_ctime < DIRTY_SECONDS;
}

/* The mount has the pages that it was given, so the cache file's are a second copy. Dropping them
 * all now and then is cheaper than read by read, and also frees folios that range several reads. */
static void shed(struct descriptor *file, uint64_t size, const struct fuse_read_in *read,
                 bool in_order) {
    uint64_t end = read->offset + read->size;
    uint64_t served = file->served += read->size;
    bool is_last = end == size && in_order;
    if (!is_last && served < MOST_DOUBLED && served < LEAST_DOUBLED + size / 16) return;
    if (size <= LEAST_DOUBLED && is_fresh(file->fd)) return;
    /* Starting the writeback of a fresh file can take long on a healthy disk, so this does not
     * count as a stall. That is safe for one thread. */
    if (atomic_exchange(&shedding, true)) return;
    file->served = 0;
    turn_step_aside();
    posix_fadvise(file->fd, 0, end == size ? 0 : end, POSIX_FADV_DONTNEED);
    if (end + READ_AHEAD < size) posix_fadvise(file->fd, end + READ_AHEAD, 0, POSIX_FADV_DONTNEED);
    shedding = false;
}

static bool serve_cached(int device, struct fuse_in_header *in, char *scratch) {
    struct fuse_read_in read = *(const struct fuse_read_in *)(in + 1);
    uint64_t node = in->nodeid;
    struct extent extent = {0};
    struct fuse_out_header header = {.unique = in->unique};
    if (!disk_begin(in)) return false;
    struct descriptor *file = delegation_begin_read(node, read.offset, &read.size, &extent);
    struct iovec parts[] = {{&header, sizeof header}, {scratch, read.size}};
    header.len = sizeof header + read.size;
    bool in_order = file && atomic_exchange(&file->next, read.offset + read.size) == read.offset;
    bool is_long = read.size >= LONG_READ;
    bool is_large = file && extent.size >= LARGE_FILE;
    /* A stream's reader and we each copy it, best on two processors. */
    if (is_large && is_long && in_order) affinity_end_run();
    bool direct = keeps_one_copy && is_large && extent.is_whole && !is_long && !in_order &&
                  read_direct(file, scratch, &read);
    bool whole = direct;
    struct pipe *piped = NULL;
    /* A short read of pages that are in memory is quick. Any other lets the next thread listen. */
    if (file && !whole && !is_long)
        whole = preadv2(file->fd, &parts[1], 1, read.offset, RWF_NOWAIT) == read.size;
    if (file && !whole) {
        turn_step_aside();
        piped = is_long ? fill_pipe(&header, file->fd, read.offset) : NULL;
        whole = piped || pread(file->fd, scratch, read.size, read.offset) == read.size;
    }
    whole = whole && delegation_read_is_sound(file, &extent);
    /* Python takes over after a short read, an error or damage, and turns to the source. */
    bool ours = disk_end();
    if (whole && ours) {
        delegation_count_read(node, read.size);
        runs_note_read(node, (struct range){read.offset, read.size});
    }
    if (piped) {
        whole = whole && ours && splice(piped->ends[0], NULL, device, NULL, header.len, 0) >= 0;
        give_back(piped, whole);
    }
    if (whole && ours && !piped) (void)!writev(device, parts, 2);
    if (whole && ours && keeps_one_copy && !direct) shed(file, extent.size, &read, in_order);
    if (file) delegation_end_read(file);
    return whole || !ours;
}

static void expect_no_quick_requests(void) {
    affinity_end_run();
    turn_step_aside();
}

/* For direct I/O, which alone names a lock owner, the kernel does not ask whether a file has grown.
 * Python does so for its own handles. */
static bool passes_the_end(const struct fuse_in_header *in) {
    const struct fuse_read_in *read = (const void *)(in + 1);
    if (read->fh & FH_NATIVE || !(read->read_flags & FUSE_READ_LOCKOWNER)) return false;
    return read->offset + read->size > delegation_size(in->nodeid);
}

/* Runs come first, because Python ends one only after its chunks are ready in the cache file. */
bool serve_read(int device, struct fuse_in_header *in, char *scratch) {
    if (!scratch || passes_the_end(in)) return false;
    if (!runs_serve(in, expect_no_quick_requests)) {
        if (serve_cached(device, in, scratch)) return true;
        if (!runs_fetch_directly(in)) return false;
    }
    expect_no_quick_requests();
    return true;
}
