/* Opening cache files, checking their seals, and registering them for passthrough. */
#pragma once
#include "../common.h"

/* A cache file that the kernel may pass reads through to. An id of 0 means that it refused.
 * Whoever opened it closes it, unless `delegation_open` has taken the id. */
struct backing { uint64_t file; int id; };

void cache_files_attach(int device, int data_folder);
void cache_file_note_changing(uint64_t file, bool is_changing);
void backing_close(int id);

/* These may wait for the disk, and hold no lock while they do. */
int cache_file_open(uint64_t file);
bool cache_file_is_sealed(uint64_t file);
bool cache_file_fd_is_sealed(uint64_t file, int fd);
bool backing_open(struct backing *);
int try_passthrough(int device, int fd);
