/* Serving a lone caller on its own processor. Waking an idle processor can cost ten times as much
 * as a switch on a busy one, above all in a virtual machine, and each request needs two wake-ups.
 *
 * So during a long run of one caller's requests a follower thread sits next to it and listens
 * alone. It has the idle policy, or the kernel would wake the caller elsewhere. Only root could
 * leave that policy again, so the follower does nothing else. Any other work can starve it, so a
 * watcher, which takes no locks, frees it and calls a listener as soon as the run slows down. */
#include "affinity.h"

#include <fcntl.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SHORTEST_RUN 64 /* requests before the follower moves; each move in vain doubles it */
#define LONGEST_RUN 16384
#define ROUND_MICROS 2000
#define REQUESTS_A_ROUND 8 /* fewer end the run */
#define ROUNDS_TO_PAY 4
#define PROCESSOR_FIELD 39 /* of /proc/PID/stat */
#define IO_BEST_EFFORT (2 << 13 | 4) /* the idle policy would make its disk reads idle too */

static sem_t begun, placed;
static void (*call_listener)(void), (*interrupt_follower)(void);
static atomic_bool wanted, following, ended;
static atomic_int follower; /* its thread id */
static atomic_uint caller, run, run_to_begin = SHORTEST_RUN;

/* Returns -1 for a thread that we cannot see. */
static int processor_of(unsigned thread) {
    char text[1024];
    snprintf(text, sizeof text, "/proc/%u/stat", thread);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return -1;
    ssize_t size = read(fd, text, sizeof text - 1);
    close(fd);
    text[size < 0 ? 0 : size] = 0;
    char *at = strrchr(text, ')'); /* ends the second field, a name that may hold anything */
    for (int field = 2; at && field < PROCESSOR_FIELD; field++) at = strchr(at + 1, ' ');
    return at ? atoi(at) : -1;
}

static bool pin(int thread, int processor) {
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(processor, &only);
    return !sched_setaffinity(thread, sizeof only, &only);
}

/* Keeps the follower beside the caller while the run lasts. Returns for how many rounds. */
static unsigned follow(void) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) || CPU_COUNT(&allowed) < 2) return 0;
    unsigned rounds = 0;
    for (int at = -1; wanted && !ended; rounds++) {
        int there = processor_of(caller);
        if (there < 0 || !CPU_ISSET(there, &allowed)) break;
        if (there != at && !pin(follower, there)) break;
        at = there;
        if (!rounds) {
            following = true;
            sem_post(&placed);
        }
        unsigned before = run;
        usleep(ROUND_MICROS);
        if ((int)(run - before) < REQUESTS_A_ROUND) break;
    }
    following = false;
    call_listener();
    sched_setaffinity(follower, sizeof allowed, &allowed);
    interrupt_follower();
    return rounds;
}

void affinity_attach(void (*call)(void), void (*interrupt)(void)) {
    sem_init(&begun, 0, 0);
    sem_init(&placed, 0, 0);
    call_listener = call;
    interrupt_follower = interrupt;
}

void *affinity_watch(void *unused) {
    while (!ended) {
        if (sem_wait(&begun) || !wanted) continue;
        if (follow() >= ROUNDS_TO_PAY) run_to_begin = SHORTEST_RUN;
        else if (run_to_begin < LONGEST_RUN) run_to_begin *= 2;
        affinity_end_run();
    }
    return unused;
}

bool affinity_await_run(void) {
    if (!follower) {
        if (sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){0})) return false;
        syscall(SYS_ioprio_set, 1, 0, IO_BEST_EFFORT);
        follower = syscall(SYS_gettid);
    }
    while (!following && !ended) sem_wait(&placed);
    return !ended;
}

void affinity_note_request(uint32_t pid) {
    /* Requests that nobody waits for, such as a release, name no caller. */
    if (pid && atomic_exchange(&caller, pid) != pid) affinity_end_run();
    if (++run >= run_to_begin && follower && !atomic_exchange(&wanted, true)) sem_post(&begun);
}

void affinity_end_run(void) {
    run = 0;
    wanted = false;
    if (atomic_exchange(&following, false)) call_listener();
}

bool affinity_is_following(void) { return following; }

void affinity_stop(void) { ended = true; }
