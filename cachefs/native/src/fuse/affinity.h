/* Serving a lone caller on its own processor. */
#pragma once
#include "../common.h"

/* `call` wakes an ordinary listener, and `interrupt` ends the follower's wait for a request. */
void affinity_attach(void (*call)(void), void (*interrupt)(void));
void affinity_note_request(uint32_t pid); /* one that the threads answered */
void affinity_end_run(void);
bool affinity_is_following(void);
bool affinity_await_run(void);      /* for the follower; false if it must not work */
void *affinity_watch(void *unused); /* a thread */
void affinity_stop(void);
