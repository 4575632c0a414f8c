/* Listing a folder with its attributes. */
#pragma once
#include "../common.h"

/* An NFS client fits its calls to this, so less would take more of them than a direct listing. */
#define LIST_BYTES (64 << 10)

/* These belong to the calling thread, as does the memory that they point to. */
struct listed { const char *name; struct attributes attributes; };
struct page {
    _Alignas(8) char raw[LIST_BYTES];
    size_t start, end; /* of the part of `raw` that is yet to be examined */
    struct listed entries[LIST_BYTES / 24];
    bool is_plain; /* all were examined, and no name begins with a dot */
};

/* The next entries of a folder on `device`, which Python calls `number`. 0 at the end, or -1. */
int batch_list(int folder, uint64_t device, uint16_t number, struct page *);
