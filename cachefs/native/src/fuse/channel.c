/* A socket to Python, with a queue for what it has no room for: a reader of /dev/fuse must never
 * wait for Python. The kernel's limit on requests in flight bounds the queue. */
#include "channel.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

struct queued { struct queued *next; size_t size; char data[]; };

void channel_open(struct channel *channel, int socket) {
    *channel = (struct channel){.socket = socket, .tail = &channel->head};
    pthread_mutex_init(&channel->lock, NULL);
    pthread_cond_init(&channel->changed, NULL);
}

bool channel_send(struct channel *channel, const void *data, size_t size) {
    pthread_mutex_lock(&channel->lock);
    bool sent = !channel->head &&
                send(channel->socket, data, size, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0;
    struct queued *item = sent ? NULL : malloc(sizeof *item + size);
    if (item) {
        *item = (struct queued){NULL, size};
        memcpy(item->data, data, size);
        *channel->tail = item;
        channel->tail = &item->next;
        pthread_cond_signal(&channel->changed);
    }
    pthread_mutex_unlock(&channel->lock);
    return sent || item;
}

int channel_drain(struct channel *channel) {
    int error = 0;
    pthread_mutex_lock(&channel->lock);
    while (!channel->closed && !error) {
        struct queued *item = channel->head;
        if (!item) {
            pthread_cond_wait(&channel->changed, &channel->lock);
            continue;
        }
        pthread_mutex_unlock(&channel->lock);
        bool sent = send(channel->socket, item->data, item->size, MSG_NOSIGNAL) >= 0;
        if (!sent && (errno == ENOBUFS || errno == ENOMEM)) usleep(1000);
        else if (!sent && errno != EINTR) error = errno;
        pthread_mutex_lock(&channel->lock);
        if (!sent) continue;
        channel->head = item->next;
        if (!channel->head) channel->tail = &channel->head;
        free(item);
    }
    pthread_mutex_unlock(&channel->lock);
    return error;
}

void channel_close(struct channel *channel) {
    pthread_mutex_lock(&channel->lock);
    channel->closed = true;
    pthread_cond_signal(&channel->changed);
    pthread_mutex_unlock(&channel->lock);
}
