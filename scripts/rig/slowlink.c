/* The network and the server of the slow source: delays, faults, identities and their controls. */
#include "slowfs.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { NOBODY = 65534, MAX_GROUPS = 256, SECOND = 1000000000 };
enum kind { HANG, FAIL, FAIL_AFTER, SHORT, DENY, ALLOW };

struct rule {
    struct rule *next;
    int kind, ops;
    long long value; /* an errno or a uid */
    long long times; /* negative: no end */
    long long offset;
    char match[];
};

atomic_llong counters[COUNTERS];
bool squash_root;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t healed = PTHREAD_COND_INITIALIZER;
static struct rule *_Atomic rules;
static atomic_llong latency_ns, bytes_per_second;
static long long link_free_at;
static size_t root_length;

static struct timespec to_timespec(long long ns) {
    return (struct timespec){ns / SECOND, ns % SECOND};
}

static long long now(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return (long long)t.tv_sec * SECOND + t.tv_nsec;
}

static void sleep_until(long long ns) {
    struct timespec t = to_timespec(ns);
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &t, NULL) == EINTR) {}
}

void round_trip(void) {
    counters[CALLS]++;
    if (latency_ns) sleep_until(now(CLOCK_MONOTONIC) + latency_ns);
}

/* Each transfer books the link's next free slot, so a late wake-up costs no bandwidth. */
void transfer(size_t bytes) {
    long long rate = bytes_per_second;
    if (!rate) return;
    pthread_mutex_lock(&lock);
    long long start = now(CLOCK_MONOTONIC);
    if (start < link_free_at) start = link_free_at;
    long long done = link_free_at = start + (long long)bytes * SECOND / rate;
    pthread_mutex_unlock(&lock);
    sleep_until(done);
}

static size_t real_path(int fd, char path[PATH_MAX]) {
    ssize_t length = readlink(PATH(fd), path, PATH_MAX - 1);
    if (length < 0) length = 0;
    path[length] = 0;
    return length;
}

/* Rules see the path from the source's root, such as "/train/a.h5". */
static bool matches(const struct rule *rule, int fd, const char *name) {
    char path[2 * PATH_MAX];
    if (!*rule->match) return true;
    size_t length = real_path(fd, path);
    if (name) snprintf(path + length, PATH_MAX, "/%s", name);
    return length >= root_length && strstr(path + root_length, rule->match);
}

static struct rule *find(enum kind kind, const struct call *call) {
    for (struct rule *rule = rules; rule; rule = rule->next) {
        if (rule->kind != (int)kind || !rule->times || !(rule->ops >> call->op & 1)) continue;
        if (call->op == READ && call->end <= rule->offset) continue;
        bool personal = kind == DENY || kind == ALLOW;
        if (personal && rule->value != fuse_req_ctx(call->req)->uid) continue;
        /* As with modes, a lookup needs rights to the folder and none to the file. */
        const char *name = kind == DENY && call->op == LOOKUP ? NULL : call->name;
        if (matches(rule, call->fd, name)) return rule;
        if (call->target && matches(rule, call->target_fd, call->target)) return rule;
    }
    return NULL;
}

static int use_turn(struct rule *rule) {
    if (!rule) return 0;
    counters[FAULTS]++;
    if (rule->times > 0) rule->times--;
    return rule->value;
}

bool cuts_short(int fd, bool spend) {
    if (!rules) return false;
    pthread_mutex_lock(&lock);
    struct rule *rule = find(SHORT, &(struct call){.op = READ, .fd = fd, .end = 1});
    if (spend) use_turn(rule);
    pthread_mutex_unlock(&lock);
    return rule;
}

/* As on a hard NFS mount, only a fatal signal ends a wait. */
static bool caller_was_killed(fuse_req_t req) {
    if (!fuse_req_interrupted(req)) return false;
    char line[256];
    sprintf(line, "/proc/%d/status", fuse_req_ctx(req)->pid);
    FILE *status = fopen(line, "r");
    if (!status) return false;
    unsigned long long pending = 0;
    while (fgets(line, sizeof line, status) && sscanf(line, "SigPnd: %llx", &pending) != 1) {}
    fclose(status);
    return pending >> (SIGKILL - 1) & 1;
}

static int meet_rules(struct call *call, bool *allowed) {
    int error = 0;
    pthread_mutex_lock(&lock);
    use_turn(find(HANG, call));
    while (!error && find(HANG, call)) {
        struct timespec soon = to_timespec(now(CLOCK_REALTIME) + SECOND / 5);
        pthread_cond_timedwait(&healed, &lock, &soon);
        if (caller_was_killed(call->req)) error = EINTR;
    }
    if (!error) error = use_turn(find(FAIL, call));
    if (!error && find(DENY, call)) error = EACCES, counters[FAULTS]++;
    if (!error) call->late_error = use_turn(find(FAIL_AFTER, call));
    *allowed = find(ALLOW, call);
    pthread_mutex_unlock(&lock);
    return error;
}

static void become_caller(fuse_req_t req, bool allowed) {
    static __thread bool plain_root;
    const struct fuse_ctx *caller = fuse_req_ctx(req);
    uid_t uid = allowed ? 0 : caller->uid;
    gid_t gid = caller->gid, groups[MAX_GROUPS];
    int count = 0;
    if (uid)
        count = fuse_req_getgroups(req, MAX_GROUPS, groups);
    else if (squash_root && !allowed)
        uid = gid = NOBODY;
    if (plain_root && !uid && !gid) return;
    plain_root = !uid && !gid;
    if (geteuid()) return;
    /* libc's setgroups would change every thread. */
    syscall(SYS_setgroups, count < 0 ? 0 : count > MAX_GROUPS ? MAX_GROUPS : count, groups);
    setfsgid(gid);
    setfsuid(uid);
}

bool admit(struct call *call) {
    bool allowed = false;
    call->name = stored_name(call->fd, call->name, call->spellings[0]);
    call->target = stored_name(call->target_fd, call->target, call->spellings[1]);
    int error = call->fd < 0 ? ESTALE : rules ? meet_rules(call, &allowed) : 0;
    if (!call->no_trip) round_trip();
    if (error)
        fuse_reply_err(call->req, error);
    else if (call->op != READ && call->op != GETATTR && call->op != FLUSH)
        become_caller(call->req, allowed); /* those need no rights, and reading groups is slow */
    return !error;
}

static void run(const char *command) {
    struct rule new = {0};
    long long latency, rate;
    int used;
    if (sscanf(command, "link %lld %lld", &latency, &rate) == 2) {
        latency_ns = latency;
        bytes_per_second = rate;
        link_free_at = 0;
    } else if (sscanf(command, "rule %d %d %lld %lld %lld%n", &new.kind, &new.ops, &new.value,
                      &new.times, &new.offset, &used) == 5) {
        const char *match = command + used + 1;
        struct rule *rule = malloc(sizeof new + strlen(match) + 1);
        new.next = rules;
        *rule = new;
        strcpy(rule->match, match);
        rules = rule;
    } else if (sscanf(command, "heal %d", &new.ops) == 1) {
        for (struct rule *rule = rules; rule; rule = rule->next) rule->ops &= ~new.ops;
        for (struct rule *rule; (rule = rules) && !rule->ops; free(rule)) rules = rule->next;
        pthread_cond_broadcast(&healed);
    } else if (!strcmp(command, "reset")) {
        for (int i = 0; i < OPEN_FILES; i++) counters[i] = 0;
    }
}

void *obey(void *backing_fd) {
    char root[PATH_MAX], *command = NULL;
    size_t room;
    root_length = real_path(*(int *)backing_fd, root);
    while (getdelim(&command, &room, 0, stdin) > 0) {
        pthread_mutex_lock(&lock);
        run(command);
        pthread_mutex_unlock(&lock);
        for (int i = 0; i < COUNTERS; i++) printf("%lld ", (long long)counters[i]);
        puts("");
        fflush(stdout);
    }
    _exit(0);
}
