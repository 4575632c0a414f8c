/* The table of small files that are on their way, and the steps of the orders that move them. */
#include "small_files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../engine/hash.h"
#include "../engine/memory.h"
#include "../engine/paths.h"
#include "../index/delegations.h"

#define BUCKETS 1024
#define POOLED_FROM (32 << 10)

struct waiting_open { uint64_t unique; struct waiting_open *next; };

static bool (*answer)(uint64_t, const struct small_file *); /* set before the first open */
static atomic_uint listed;
/* It guards all below. No other lock is taken under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct small_file *buckets[BUCKETS];
static struct small_totals totals;
static unsigned orders_reading;
static int64_t reading_since;

void small_files_attach(bool (*how)(uint64_t, const struct small_file *)) { answer = how; }

static void count_time(int step) {
    LOCKED;
    int64_t now = nanos_on(CLOCK_MONOTONIC);
    if (orders_reading) totals.nanos += now - reading_since;
    reading_since = now;
    orders_reading += step;
}

struct small_totals small_files_take_totals(void) {
    count_time(0);
    LOCKED;
    struct small_totals taken = totals;
    totals = (struct small_totals){0};
    return taken;
}

static char *take_memory(size_t size) {
    return size < POOLED_FROM ? malloc(size + 1) : memory_take(size);
}

static void give_memory(char *data, size_t size) {
    if (size < POOLED_FROM) free(data);
    else memory_give(data, size);
}

struct small_file *small_file_new(const char *path) {
    struct small_file *file = calloc(1, sizeof *file + strlen(path) + 1);
    if (!file) return NULL;
    file->path = strcpy((char *)(file + 1), path);
    file->references = 1;
    return file;
}

void small_file_unref(struct small_file *file) {
    if (atomic_fetch_sub(&file->references, 1) > 1) return;
    give_memory(file->data, file->length);
    free(file);
}

static struct small_file **bucket_of(uint64_t node) { return &buckets[spread(node) % BUCKETS]; }

void small_file_list(struct small_file *file) {
    LOCKED;
    file->next = *bucket_of(file->node);
    *bucket_of(file->node) = file;
    file->is_listed = true;
    listed++;
}

static struct small_file *find(uint64_t node) {
    struct small_file *file = *bucket_of(node);
    while (file && file->node != node) file = file->next;
    return file;
}

bool small_file_is_listed(uint64_t node) {
    LOCKED;
    return find(node);
}

static void take_out(struct small_file *file) {
    LOCKED;
    if (!file->is_listed) return;
    struct small_file **at = bucket_of(file->node);
    while (*at != file) at = &(*at)->next;
    *at = file->next;
    file->is_listed = false;
    listed--;
}

void small_file_unlist(struct small_file *file) {
    take_out(file);
    small_file_fill(file, NULL); /* so that an order skips it */
    small_file_send_opens_on(file);
}

static void answer_open(uint64_t unique, const struct small_file *file) {
    if (!answer(unique, file)) return;
    LOCKED;
    totals.opens++;
    totals.open_bytes += file->version.size;
}

static void answer_all(struct waiting_open *open, const struct small_file *file) {
    for (struct waiting_open *next; open; open = next) {
        next = open->next;
        answer_open(open->unique, file);
        free(open);
    }
}

static struct waiting_open *take_opens(struct small_file *file) {
    LOCKED;
    struct waiting_open *opens = file->opens;
    file->opens = NULL;
    return opens;
}

void small_file_send_opens_on(struct small_file *file) { answer_all(take_opens(file), NULL); }

void small_file_add_open(struct small_file *file, uint64_t unique) {
    struct waiting_open *open = malloc(sizeof *open);
    pthread_mutex_lock(&lock);
    enum small_state state = file->state;
    bool waits = open && state < SMALL_ARRIVED;
    if (waits) {
        *open = (struct waiting_open){unique, file->opens};
        file->opens = open;
    }
    pthread_mutex_unlock(&lock);
    if (waits) return;
    free(open);
    answer_open(unique, state == SMALL_ARRIVED ? file : NULL);
}

static bool begin(struct small_file *file) {
    enum small_state waiting = SMALL_WAITING;
    return atomic_compare_exchange_strong(&file->state, &waiting, SMALL_READING);
}

/* It takes `data`. The opens have their handles before Python can see that it has arrived, so that
 * Python does not take it for closed. */
static void end(struct small_file *file, char *data) {
    pthread_mutex_lock(&lock);
    file->data = data;
    for (struct waiting_open *opens; (opens = file->opens);) {
        file->opens = NULL;
        pthread_mutex_unlock(&lock);
        answer_all(opens, data ? file : NULL);
        pthread_mutex_lock(&lock);
    }
    file->state = data ? SMALL_ARRIVED : SMALL_FAILED;
    pthread_mutex_unlock(&lock);
}

void small_file_fill(struct small_file *file, const char *data) {
    if (!begin(file)) return;
    char *copy = data ? take_memory(file->length) : NULL;
    if (copy) memcpy(copy, data, file->length);
    end(file, copy);
}

static int receive_fully(int socket, char *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t got = recv(socket, data + done, size - done, MSG_WAITALL);
        if (got > 0) done += got;
        else if (!got || errno != EINTR) return got ? errno : ECONNRESET;
    }
    return 0;
}

int small_file_receive(struct small_file *file, int socket, uint64_t digest) {
    char *data = take_memory(file->length);
    int error = data ? receive_fully(socket, data, file->length) : ENOMEM;
    if (!error && hash_of(data, file->length) != digest) error = EBADMSG;
    if (!error && begin(file)) end(file, data);
    else give_memory(data, file->length);
    return error;
}

void small_file_use(struct small_file *file, uint64_t *served, uint64_t *reached) {
    LOCKED;
    *served = file->served;
    *reached = file->reached;
}

static struct small_file *find_for_read(uint64_t node, uint64_t offset, uint32_t *size) {
    LOCKED;
    struct small_file *file = find(node);
    if (!file || !file->data || offset >= file->version.size) return NULL;
    if (*size > file->version.size - offset) *size = file->version.size - offset;
    file->served += *size;
    if (offset + *size > file->reached) file->reached = offset + *size;
    if (offset + *size > file->length) return NULL;
    file->references++;
    return file;
}

struct small_file *small_file_begin_read(uint64_t node, uint64_t offset, uint32_t *size) {
    struct small_file *file = listed ? find_for_read(node, offset, size) : NULL;
    if (!file || delegation_state(node).file == file->file) return file;
    small_file_unref(file);
    return NULL;
}

/* Returns how many bytes it got. */
static size_t read_fully(int fd, char *data, size_t size) {
    size_t done = 0;
    for (ssize_t got = 1; done < size && got > 0;) {
        got = pread(fd, data + done, size - done, done);
        if (got > 0) done += got;
    }
    return done;
}

static bool is_its_version(const struct statx *shown, const struct small_file *file) {
    struct attributes found;
    take_attributes(shown, 0, &found);
    if (file->traits & HAS_REAL_INODE && found.ino != file->version.ino) return false;
    return S_ISREG(found.mode) && found.size == file->version.size &&
           found.mtime == file->version.mtime && found.ctime == file->version.ctime;
}

static bool has_its_version_open(int fd, const struct small_file *file) {
    struct statx found;
    int freshness = file->traits & ASKS_FOR_STAMPS ? AT_STATX_FORCE_SYNC : AT_STATX_SYNC_AS_STAT;
    return !statx(fd, "", AT_EMPTY_PATH | freshness, STATX_BASIC_STATS, &found) &&
           is_its_version(&found, file);
}

/* CLOSE may bring no stamps: the file may be delegated, or open elsewhere on this machine. But a
 * read makes the client forget the atime, unless the server has delegated the times too. So once
 * the atime is gone, any statx that reports it again has stamps from after the read. */
static bool can_check_at_close(int fd, const struct small_file *file) {
    struct statx found;
    unsigned wanted = STATX_BASIC_STATS & ~STATX_ATIME; /* the client adds it if it knows it */
    return file->traits & CHECKS_AT_CLOSE &&
           !statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, wanted, &found) &&
           !(found.stx_mask & STATX_ATIME) && is_its_version(&found, file);
}

static bool has_closed_its_version(int root, const struct small_file *file) {
    struct statx found;
    int flags = AT_SYMLINK_NOFOLLOW | AT_NO_AUTOMOUNT;
    if (statx(root, file->path, flags, STATX_BASIC_STATS, &found)) return false;
    if (!(found.stx_mask & STATX_ATIME) && /* as on a mount with noatime */
        statx(root, file->path, flags | AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &found))
        return false;
    return is_its_version(&found, file);
}

/* The daemon may fork during a direct read. A store to a page then moves that page, and the read's
 * bytes land in the old one. So only memory that shares no page with other data will do. */
static bool reads_directly(const struct small_file *file) {
    return file->traits & READS_DIRECTLY && file->length >= POOLED_FROM;
}

/* An open with O_DIRECT asks an NFSv4 server for no delegation. The read may need that flag off. */
static int open_small(int root, const struct small_file *file) {
    int direct = file->traits & CHECKS_AT_CLOSE ? O_DIRECT : 0;
    int fd = open_beneath(root, file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY | direct);
    if (fd < 0 || !direct || reads_directly(file) || !fcntl(fd, F_SETFL, 0)) return fd;
    close(fd);
    return -1;
}

/* The stamps come after the bytes, so they show any change that the read may have met. The close
 * comes before the reply: NFS cannot remove a file that is open. Python reports a failure, when an
 * ordinary open meets it again. */
static char *fetch(struct small_order *self, const struct small_file *file) {
    int fd = open_small(self->root, file);
    if (fd < 0) return NULL;
    char *data = take_memory(file->length);
    size_t got = 0;
    if (data && reads_directly(file) && !fcntl(fd, F_SETFL, O_DIRECT)) {
        got = read_fully(fd, data, file->length);
    } else if (data && file->length) {
        if (file->traits & READS_DIRECTLY) posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
        posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
        got = read_fully(fd, data, file->length);
        posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    }
    self->bytes += got;
    bool is_right = data && got == file->length;
    bool checks_at_close = is_right && can_check_at_close(fd, file);
    if (is_right && !checks_at_close) is_right = has_its_version_open(fd, file);
    close(fd);
    if (checks_at_close) is_right = has_closed_its_version(self->root, file);
    if (is_right) return data;
    give_memory(data, file->length);
    return NULL;
}

static void count_bytes(struct small_order *self) {
    LOCKED;
    totals.bytes += self->bytes;
    self->bytes = 0;
}

enum lane small_order_read(struct order *order) {
    struct small_order *self = (void *)order;
    struct stat above;
    bool may_enter = !self->above || !stat(self->above, &above) || errno == ENOENT;
    for (size_t i = 0; i < self->count; i++) {
        struct small_file *file = self->items[i].file;
        if (!begin(file)) continue;
        if (!order->ticket) count_time(1);
        char *data = may_enter ? fetch(self, file) : NULL;
        if (!order->ticket) count_time(-1);
        if (!order->ticket) count_bytes(self);
        end(file, data);
    }
    return ORDER_DONE;
}

static void describe(struct small_item *item, const char *data) {
    size_t size = item->file->length;
    item->digest = hash_of(data, size);
    memcpy(item->head, data, size < sizeof item->head ? size : sizeof item->head);
}

static int store(const struct small_file *file) {
    int fd = cache_file_create(file->file);
    if (fd < 0) return errno;
    int error = 0;
    for (size_t done = 0; done < file->length && !error;) {
        ssize_t put = write(fd, file->data + done, file->length - done);
        if (put > 0) done += put;
        else error = put ? errno : EIO;
    }
    if (!error) error = seal(fd);
    return close(fd) && !error ? errno : error;
}

enum lane small_order_store(struct order *order) {
    struct small_order *self = (void *)order;
    for (struct small_item *item = self->items; item < self->items + self->count; item++) {
        const struct small_file *file = item->file;
        bool is_whole = file->state == SMALL_ARRIVED && file->length == file->version.size;
        if (is_whole) describe(item, file->data);
        item->error = is_whole ? store(file) : EINVAL;
    }
    return ORDER_DONE;
}

int small_file_read_stored(uint64_t file, char *buffer, size_t size) {
    int fd = cache_file_open(file);
    if (fd < 0) return errno;
    struct stat stat;
    bool is_whole = read_fully(fd, buffer, size) == size && !fstat(fd, &stat) &&
                    (size_t)stat.st_size == size && is_sealed(&stat);
    close(fd);
    return is_whole ? 0 : EIO;
}

enum lane small_order_hash(struct order *order) {
    struct small_order *self = (void *)order;
    char *buffer = buffer_take();
    for (struct small_item *item = self->items; item < self->items + self->count; item++) {
        const struct small_file *file = item->file;
        item->error = buffer ? small_file_read_stored(file->file, buffer, file->length) : ENOMEM;
        if (!item->error) describe(item, buffer);
    }
    buffer_give(buffer);
    return ORDER_DONE;
}

struct order *small_file_order(struct small_file *file, int root) {
    static const struct order_kind kind = {small_order_read, NULL, small_order_release};
    struct small_order *self = calloc(1, sizeof *self + sizeof *self->items);
    if (!self) return NULL;
    self->order.kind = &kind;
    self->root = root;
    self->count = 1;
    self->items[0].file = file;
    file->references++;
    return &self->order;
}

void small_order_release(struct order *order) {
    struct small_order *self = (void *)order;
    for (size_t i = 0; i < self->count; i++) {
        if (!order->ticket) small_file_fill(self->items[i].file, NULL); /* if it could not run */
        small_file_unref(self->items[i].file);
    }
    free(self->above);
    free(self);
}
