/* A spool gathers writes in blocks. Each block that fills up goes to the cache disk at once, in an
 * order of its own, so the writer and the disk work side by side. */
#include "spool.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../index/cache_files.h"

/* Of one spool. It is held to the least while all together have `ALL_BLOCKS`. */
#define LEAST_BLOCKS 2
#define MOST_BLOCKS 20
#define ALL_BLOCKS 64
#define FULL_BYTES (512 << 10)
#define MOST_BYTES_A_PIECE (1 << 20)
#define KEEP_SIZE UINT64_MAX

struct piece { uint64_t offset, size; char data[]; };
/* The head of one of the engine's buffers. Pieces follow it, each aligned as it is. */
struct block { struct block *next; struct piece *last; };

struct spool {
    uint64_t file, start, end;
    atomic_uint references;
    struct block *open; /* it belongs to whoever adds, as does the next field */
    bool has_overflowed;
    /* `lock` guards these. */
    struct block *first, *last;
    unsigned blocks;
    bool is_ordered; /* an order will take the blocks that are queued */
    /* Held while blocks are written, which keeps them in order. It guards `error`. */
    pthread_mutex_t writing;
    int error;
};

struct store { struct order order; struct spool *spool; uint64_t size; };

/* It guards `all_blocks` too. No other lock is taken under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned all_blocks;

struct spool *spool_new(uint64_t file, uint64_t start, uint64_t end) {
    struct spool *spool = calloc(1, sizeof *spool);
    if (!spool) return NULL;
    *spool = (struct spool){.file = file, .start = start, .end = end, .references = 1};
    pthread_mutex_init(&spool->writing, NULL);
    return spool;
}

struct spool *spool_share(struct spool *spool) {
    spool->references++;
    return spool;
}

static struct block *take_block(struct spool *spool) {
    pthread_mutex_lock(&lock);
    bool may_take = spool->blocks < (all_blocks < ALL_BLOCKS ? MOST_BLOCKS : LEAST_BLOCKS);
    pthread_mutex_unlock(&lock);
    struct block *block = may_take ? (void *)buffer_take() : NULL;
    if (!block) return NULL;
    *block = (struct block){0};
    LOCKED;
    spool->blocks++;
    all_blocks++;
    return block;
}

static void give_block(struct spool *spool, struct block *block) {
    buffer_give((char *)block);
    LOCKED;
    spool->blocks--;
    all_blocks--;
}

static struct block *next_block(struct spool *spool) {
    LOCKED;
    struct block *block = spool->first;
    if (block) spool->first = block->next;
    else spool->is_ordered = false;
    return block;
}

void spool_let_go(struct spool *spool) {
    if (!spool || --spool->references) return;
    if (spool->open) give_block(spool, spool->open);
    for (struct block *block; (block = next_block(spool));) give_block(spool, block);
    pthread_mutex_destroy(&spool->writing);
    free(spool);
}

static struct piece *piece_after(const struct piece *piece) {
    return (void *)(piece->data + roundup(piece->size, _Alignof(struct piece)));
}

static int write_block(const struct change *change, const struct block *block) {
    int error = 0;
    for (const struct piece *piece = (void *)(block + 1); !error && piece <= block->last;
         piece = piece_after(piece))
        error = cache_file_write(change, piece->data, piece->size, piece->offset);
    return error;
}

static int resize(int fd, uint64_t size) {
    struct stat found;
    if (fstat(fd, &found)) return errno;
    return (uint64_t)found.st_size != size && ftruncate(fd, size) ? errno : 0;
}

/* The engine takes a step that lasts for a hang, so a stream's blocks each get their own. */
static enum lane store(struct order *order) {
    struct spool *spool = ((struct store *)order)->spool;
    uint64_t size = ((struct store *)order)->size;
    pthread_mutex_lock(&spool->writing);
    struct block *block = next_block(spool);
    bool resizes = size != KEEP_SIZE && !(block && block->next);
    if ((block || resizes) && !spool->error) {
        struct change change;
        spool->error = cache_file_begin_change(&change, spool->file);
        if (!spool->error) {
            if (block) spool->error = write_block(&change, block);
            if (resizes && !spool->error) spool->error = resize(change.fd, size);
            int error = cache_file_end_change(&change);
            if (!spool->error) spool->error = error;
        }
    }
    order->error = spool->error;
    pthread_mutex_unlock(&spool->writing);
    if (block) give_block(spool, block);
    return block && !resizes ? LANE_DISK : ORDER_DONE;
}

static void release(struct order *order) {
    spool_let_go(((struct store *)order)->spool);
    free(order);
}

static struct order *new_order(struct spool *spool, uint64_t size) {
    static const struct order_kind kind = {store, NULL, release};
    struct store *order = malloc(sizeof *order);
    if (order) *order = (struct store){{.kind = &kind}, spool_share(spool), size};
    return (struct order *)order;
}

/* Returns whether no order was under way. */
static bool queue_open_block(struct spool *spool) {
    LOCKED;
    if (spool->first) spool->last->next = spool->open;
    else spool->first = spool->open;
    spool->last = spool->open;
    spool->open = NULL;
    bool was_ordered = spool->is_ordered;
    spool->is_ordered = true;
    return !was_ordered;
}

/* If the order cannot run, the last one finds its blocks. */
static void send_open_block(struct spool *spool) {
    struct order *order = queue_open_block(spool) ? new_order(spool, KEEP_SIZE) : NULL;
    if (order) engine_submit(order, LANE_DISK);
}

static size_t used_bytes(const struct block *block) {
    return (char *)piece_after(block->last) - (char *)block;
}

static bool add_piece(struct spool *spool, uint64_t offset, const char *data, size_t size) {
    if (spool->open && used_bytes(spool->open) + sizeof(struct piece) + size > BUFFER_BYTES)
        send_open_block(spool);
    if (!spool->open) spool->open = take_block(spool);
    struct block *block = spool->open;
    if (!block) return false;
    if (!block->last || block->last->offset + block->last->size != offset) {
        block->last = block->last ? piece_after(block->last) : (void *)(block + 1);
        *block->last = (struct piece){offset, 0};
    }
    memcpy(block->last->data + block->last->size, data, size);
    block->last->size += size;
    if (used_bytes(block) >= FULL_BYTES) send_open_block(spool);
    return true;
}

bool spool_add(struct spool *spool, uint64_t offset, const char *data, size_t size) {
    uint64_t end = MIN(offset + size, spool->end);
    for (uint64_t at = MAX(offset, spool->start); at < end && !spool->has_overflowed;) {
        size_t length = MIN(end - at, MOST_BYTES_A_PIECE);
        spool->has_overflowed = !add_piece(spool, at, data + (at - offset), length);
        at += length;
    }
    return !spool->has_overflowed;
}

struct order *spool_finish(struct spool *spool, uint64_t size) {
    if (spool->open) queue_open_block(spool);
    return new_order(spool, size);
}
