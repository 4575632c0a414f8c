/* The closer shares the daemon's table of descriptors, and waits to be the last that has it. */
#include "closer.h"

#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

/* The closer has a copy of its own. */
struct terms {
    pid_t daemon;
    int report;
    char threads[32]; /* the daemon's folder of them in /proc */
};

/* The folder has two links, and one for each thread. The first stays until it is waited for. */
static bool has_later_threads(const struct terms *terms) {
    struct stat folder;
    return !stat(terms->threads, &folder) && folder.st_nlink > 3;
}

/* It is a fork of a process with threads, so it makes system calls and nothing else. */
static int outlive(void *given) {
    const struct terms *terms = given;
    sigset_t all;
    sigfillset(&all);
    prctl(PR_SET_NAME, "cachefs-closer");
    prctl(PR_SET_PDEATHSIG, SIGHUP);
    while (getppid() == terms->daemon) sigtimedwait(&all, NULL, &(struct timespec){.tv_sec = 1});
    /* The parent changes once all its threads have begun to exit. Some may still have the table. */
    while (has_later_threads(terms)) nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    return write(terms->report, "!", 1) != 1;
}

pid_t closer_start(int report) {
    /* Not CLONE_VM: the out-of-memory killer ends all that share its victim's memory. */
    static char stack[1 << 16] __attribute__((aligned(16)));
    struct terms terms = {.daemon = getpid(), .report = report};
    snprintf(terms.threads, sizeof terms.threads, "/proc/%d/task", terms.daemon);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    pid_t pid = clone(outlive, stack + sizeof stack, CLONE_FILES | SIGCHLD, &terms);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return pid;
}
