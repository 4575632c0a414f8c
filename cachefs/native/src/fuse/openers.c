/* Notes which processes open or make files, so that a signalled mount can wait for them. */
#include "openers.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define RECENT 1024
#define RENEW_SECONDS 4 /* no thread's id is used again so soon */

/* Any thread writes these, with no lock. Python reads `stamps`, which is shared memory. */
static _Atomic uint32_t *stamps; /* by pid: the second since boot, plus one */
static _Atomic uint64_t recent[RECENT];

int openers_attach(int table) {
    size_t size = MAX_PIDS * sizeof *stamps;
    void *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, table, 0);
    if (mapped == MAP_FAILED) return errno;
    stamps = mapped;
    return 0;
}

/* A request names a thread, which may end long before its process. */
static unsigned long process_of(uint32_t thread) {
    char text[512];
    snprintf(text, sizeof text, "/proc/%u/status", thread);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return thread;
    ssize_t size = read(fd, text, sizeof text - 1);
    close(fd);
    text[size > 0 ? size : 0] = 0;
    const char *field = strstr(text, "\nTgid:");
    return field ? strtoul(field + strlen("\nTgid:"), NULL, 10) : thread;
}

void openers_note(const struct fuse_in_header *in) {
    bool opens = in->opcode == FUSE_OPEN || in->opcode == FUSE_OPENDIR || in->opcode == OP_TMPFILE;
    if (!opens && in->opcode != FUSE_CREATE && in->opcode != FUSE_MKDIR) return;
    if (!stamps || !in->pid) return;
    uint32_t now = nanos_on(CLOCK_BOOTTIME) / NANOS;
    uint64_t key = (uint64_t)in->pid << 32 | now / RENEW_SECONDS;
    if (recent[in->pid % RECENT] == key) return;
    recent[in->pid % RECENT] = key;
    unsigned long process = process_of(in->pid);
    if (process < MAX_PIDS) stamps[process] = now + 1;
}
