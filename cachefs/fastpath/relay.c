/* The threads: they carry requests from /dev/fuse to pyfuse3's socket, and its replies back. */
#include "fastpath.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_THREADS 35
#define WAKE_SIGNAL (SIGRTMIN + 1)
/* The kernel's request ids are even. An odd one marks an open, whose reply we complete. */
#define OPEN_MARK 1

struct queued { struct queued *next; size_t size; char data[]; };

static int device, python, ended, thread_count;
static pthread_t threads[MAX_THREADS];
static atomic_bool stopping;

/* Requests that the socket had no room for: a reader of /dev/fuse must never wait for Python.
 * The kernel's limit on requests in flight bounds the queue. */
static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t queue_changed = PTHREAD_COND_INITIALIZER;
static struct queued *head, **tail = &head;

static bool send_to_python(const void *data, size_t size) {
    pthread_mutex_lock(&queue_lock);
    bool sent = !head && send(python, data, size, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0;
    struct queued *item = sent ? NULL : malloc(sizeof *item + size);
    if (item) {
        *item = (struct queued){NULL, size};
        memcpy(item->data, data, size);
        *tail = item, tail = &item->next;
        pthread_cond_signal(&queue_changed);
    }
    pthread_mutex_unlock(&queue_lock);
    return sent || item;
}

static void *drain_queue(void *unused) {
    pthread_mutex_lock(&queue_lock);
    while (head || !stopping) {
        struct queued *item = head;
        if (!item) {
            pthread_cond_wait(&queue_changed, &queue_lock);
            continue;
        }
        pthread_mutex_unlock(&queue_lock);
        while (!stopping && send(python, item->data, item->size, MSG_NOSIGNAL) < 0) usleep(1000);
        pthread_mutex_lock(&queue_lock);
        if (!(head = item->next)) tail = &head;
        free(item);
    }
    pthread_mutex_unlock(&queue_lock);
    return unused;
}

/* A write of 1 MB does not fit a plain user's socket, so Python gets a pointer in its place. */
static bool relay_write(struct fuse_in_header *in) {
    turn_step_aside();
    struct fuse_write_in *request = (void *)(in + 1);
    struct payload *payload = malloc(sizeof *payload + request->size);
    if (!payload) return false;
    payload->size = request->size;
    memcpy(payload->data, request + 1, request->size);
    memcpy(request + 1, &payload, request->size = sizeof payload);
    in->len = sizeof *in + sizeof *request + sizeof payload;
    return send_to_python(in, in->len) || (free(payload), false);
}

static bool relay(struct fuse_in_header *in) {
    if (in->opcode == FUSE_WRITE) return relay_write(in);
    if (in->opcode == FUSE_OPEN) in->unique |= OPEN_MARK;
    /* pyfuse3 does not tell these handlers who called. */
    if (in->opcode == FUSE_READ || in->opcode == FUSE_READDIRPLUS)
        ((struct fuse_read_in *)(in + 1))->fh |= (uint64_t)in->pid << FH_PID_SHIFT;
    return send_to_python(in, in->len);
}

static void *read_requests(void *buffer) {
    struct fuse_in_header *in = buffer;
    for (bool hit = false; turn_await(device, hit ? in : NULL), !stopping;) {
        hit = false;
        if (read(device, buffer, MAX_REQUEST) < 0) {
            if (errno == ENODEV || errno == ECONNABORTED) break;
        } else if (!(hit = serve(device, in, (char *)buffer + 4096)) && !relay(in)) {
            struct fuse_out_header out = {sizeof out, -ENOMEM, in->unique & ~OPEN_MARK};
            (void)!write(device, &out, sizeof out);
        }
    }
    eventfd_write(ended, 1);
    free(buffer);
    return NULL;
}

static void *carry_replies(void *buffer) {
    struct fuse_out_header *out = buffer;
    while (!stopping) {
        ssize_t size = recv(python, buffer, MAX_REQUEST, 0);
        if (size == 0) break;
        if (size < 0) continue;
        if (out->unique & OPEN_MARK && !out->error) lease_describe((void *)(out + 1));
        out->unique &= ~OPEN_MARK;
        (void)!write(device, buffer, size);
    }
    free(buffer);
    return NULL;
}

static int spawn(void *(*run)(void *), size_t buffer_size) {
    void *buffer = buffer_size ? aligned_alloc(4096, buffer_size) : NULL;
    if (buffer_size && !buffer) return ENOMEM;
    int error = pthread_create(&threads[thread_count], NULL, run, buffer);
    if (error) free(buffer);
    else pthread_setname_np(threads[thread_count++], "cachefs-fast");
    return error;
}

static void wake(int signal) { (void)signal; }

int relay_start(int fuse_device, int socket, int event, int readers) {
    device = fuse_device, python = socket, ended = event;
    sigaction(WAKE_SIGNAL, &(struct sigaction){.sa_handler = wake}, NULL);
    int error = spawn(drain_queue, 0);
    if (!error) error = spawn(carry_replies, MAX_REQUEST);
    if (!error) error = spawn(escort_watch, 0);
    while (!error && readers-- && thread_count < MAX_THREADS)
        error = spawn(read_requests, MAX_REQUEST);
    return error;
}

void relay_stop(void) {
    pthread_mutex_lock(&queue_lock);
    stopping = true;
    pthread_cond_signal(&queue_changed);
    pthread_mutex_unlock(&queue_lock);
    turns_end(), escorts_end();
    /* A thread may be about to block when the signal comes, so send it until the thread ends. */
    for (; thread_count; thread_count--)
        while (pthread_tryjoin_np(threads[thread_count - 1], NULL))
            pthread_kill(threads[thread_count - 1], WAKE_SIGNAL), usleep(200);
}
