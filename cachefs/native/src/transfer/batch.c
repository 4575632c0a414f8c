/* Listing a folder with its attributes. In Python, handing the interpreter's lock around at each of
 * these system calls costs several times what the calls do. */
#include "batch.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../engine/paths.h"

/* Attributes that came with the names are taken at once, before the client drops them. Where each
 * costs a call, the request that waits for the page would time out. */
#define EXAMINE_NANOS 100000000

/* An entry that is not plain gets only its inode number and kind, and Python examines it. */
static struct attributes describe(int folder, const struct dirent64 *entry, uint64_t device,
                                  uint16_t number, bool *is_plain) {
    struct attributes found;
    *is_plain &= *entry->d_name != '.';
    if (!examine(folder, entry->d_name, 0, device, number, &found)) return found;
    *is_plain = false;
    return (struct attributes){.ino = entry->d_ino,
                               .mode = entry->d_type == DT_DIR ? S_IFDIR : S_IFREG};
}

int batch_list(int folder, uint64_t device, uint16_t number, struct page *page) {
    int count = 0;
    page->is_plain = true;
    while (!count) {
        if (page->start == page->end) {
            long size = syscall(SYS_getdents64, folder, page->raw, sizeof page->raw);
            if (size <= 0) return size;
            page->start = 0;
            page->end = size;
        }
        int64_t deadline = nanos_on(CLOCK_MONOTONIC) + EXAMINE_NANOS;
        do {
            const struct dirent64 *entry = (const void *)(page->raw + page->start);
            page->start += entry->d_reclen;
            if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, ".."))
                page->entries[count++] = (struct listed){
                    entry->d_name, describe(folder, entry, device, number, &page->is_plain)};
        } while (page->start < page->end && nanos_on(CLOCK_MONOTONIC) < deadline);
    }
    return count;
}
