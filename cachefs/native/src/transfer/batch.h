/* Listing, reading and writing many small files in one call. */
#pragma once
#include "../common.h"

#define MAX_BATCH 64
#define LIST_BYTES (16 << 10)

/* These belong to the calling thread, as does the memory that they point to. */
struct whole_file {
    const char *path;
    char *data;
    size_t size;
    uint64_t ino;
    int64_t mtime, ctime;
    bool done;
};
struct listed { const char *name; struct attributes attributes; };
struct page { _Alignas(8) char raw[LIST_BYTES]; struct listed entries[LIST_BYTES / 24]; };

void batch_read(int folder, struct whole_file *);
void batch_write(int folder, struct whole_file *);
int batch_list(int folder, uint64_t device, uint16_t number, struct page *);
