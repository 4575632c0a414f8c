/* A socket to Python that never blocks its sender. */
#pragma once
#include "../common.h"

/* Any user's socket takes a message of this size. */
#define MAX_MESSAGE (128 << 10)

struct queued;
/* Any thread sends, and one drains. `lock` guards `closed` and the queue, which owns its items. */
struct channel {
    int socket;
    bool closed;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct queued *head, **tail;
};

void channel_open(struct channel *, int socket);
bool channel_send(struct channel *, const void *data, size_t size); /* false: out of memory */
int channel_drain(struct channel *); /* returns 0 once it is closed, or the errno that broke it */
void channel_close(struct channel *);
