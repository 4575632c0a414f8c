/* Opening cache files, checking their seals, and registering them for passthrough. */
#pragma once
#include "seals.h"

/* A cache file that the kernel may pass reads through to. An id of 0 means that it refused.
 * Whoever opened it closes it, unless `delegation_open` has taken the id. */
struct backing { uint64_t file; int id; };

void cache_files_attach(int device);
void cache_files_use_folder(int data_folder);
void backing_close(int id);

/* These may wait for the disk, and hold no lock while they do. */
int cache_file_open(uint64_t file);
int cache_file_create(uint64_t file); /* ENOENT if Python has not made its shard */
bool cache_file_is_sealed(uint64_t file);
/* A change is made in this order. They return 0 or an errno. */
int cache_file_begin_change(struct change *, uint64_t file);
int cache_file_write(const struct change *, const char *data, size_t size, uint64_t offset);
int cache_file_end_change(struct change *);
bool backing_open(struct backing *);
int try_passthrough(int device, int fd);
