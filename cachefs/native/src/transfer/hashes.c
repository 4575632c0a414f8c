/* Hashing the chunks that writes have left in a cache file. */
#include "hashes.h"

#include <errno.h>
#include <sys/param.h>
#include <unistd.h>

#include "../engine/hash.h"
#include "../index/cache_files.h"

#define CHUNK (1 << 20)

static int hash_each(struct hashing *self, int fd, char *buffer) {
    for (uint64_t at = self->start; at < self->end; at += CHUNK) {
        ssize_t wanted = MIN(CHUNK, self->end - at);
        ssize_t size = pread(fd, buffer, wanted, at);
        if (size != wanted) return size < 0 ? errno : EIO;
        self->hashes[self->count++] = hash_of(buffer, size);
    }
    return seal_check(fd);
}

enum lane hash_chunks(struct order *order) {
    struct hashing *self = (void *)order;
    int fd = cache_file_open(self->file);
    if (fd < 0) {
        order->error = errno;
        return ORDER_DONE;
    }
    char *buffer = buffer_take();
    order->error = buffer ? hash_each(self, fd, buffer) : ENOMEM;
    buffer_give(buffer);
    close(fd);
    return ORDER_DONE;
}
