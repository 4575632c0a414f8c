/* The closer shares the daemon's table of descriptors, and waits to be the last that has it. */
#include "closer.h"

#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

/* The closer has a copy of its own. */
struct terms {
    pid_t daemon;
    int report;
};

/* It is a fork of a process with threads, so it makes system calls and nothing else. */
static int outlive(void *given) {
    const struct terms *terms = given;
    sigset_t all;
    sigfillset(&all);
    prctl(PR_SET_NAME, "cachefs-closer");
    prctl(PR_SET_PDEATHSIG, SIGHUP);
    /* The parent changes only once each of its threads has let go of the descriptors. */
    while (getppid() == terms->daemon) sigtimedwait(&all, NULL, &(struct timespec){.tv_sec = 1});
    return write(terms->report, "!", 1) != 1;
}

pid_t closer_start(int report) {
    /* Not CLONE_VM: the out-of-memory killer ends all that share its victim's memory. */
    static char stack[1 << 16] __attribute__((aligned(16)));
    struct terms terms = {getpid(), report};
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    pid_t pid = clone(outlive, stack + sizeof stack, CLONE_FILES | SIGCHLD, &terms);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return pid;
}
