/* Requests that wait while a worker asks the source about one name. */
#pragma once
#include "../index/nodes.h"

#define MAX_ROUND_TRIPS 8

/* What the source showed under a name, which the table does not have. */
struct finding {
    const struct question *question;
    const char *name;
    const struct attributes *attributes;
};
struct probe_times { double busy_seconds, round_trips[MAX_ROUND_TRIPS]; size_t count; };

/* False leaves the request to the caller. */
bool probe_begin(int device, const struct fuse_in_header *, const struct question *,
                 const question_text);
/* Whether an open in doubt gets a probe at once. Else Python hears of it first. */
bool probes_clear_doubts(void);
/* For a worker. Returns -1 unless the very folder of the question is at its path. */
int probes_open_folder(const struct question *, const char *path);
void probes_close_folder(int fd);

/* The rest is for Python. `above` is the folder that holds the source's root, which a user must
 * be able to enter. `bell` is an eventfd, which rings for findings. */
bool probes_attach(int source_root, const char *above, int bell);
void probes_allow(bool any, bool for_opens_in_doubt);
/* Each request then waits for `probes_resume`, which answers it from the table or relays it. */
void probes_each_finding(void (*visit)(void *, struct finding), void *);
void probes_resume(void);
/* Relays those that have waited so long. What their workers find is ignored. */
void probes_hand_over(double seconds);
/* Since the last call: for how long any was under way, and the latest that a server answered. */
struct probe_times probes_take_times(void);
