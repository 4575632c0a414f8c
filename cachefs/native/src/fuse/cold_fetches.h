/* Opens that fetch a small file on Python's permit. Python hears of them afterwards. */
#pragma once
#include "../transfer/small_files.h"

#define MAX_COLD_FETCHES 512 /* as in native/small_files.py */
#define FETCH_OVERHEAD_BYTES 4096 /* as in transfer/small_files.py */

/* It has a reference to its file. `began` is on Python's clock. */
struct cold_fetch { struct small_file *file; double began; };

/* Returns an eventfd that is readable when Python has asked to be told of fetches, or -1. */
int cold_fetches_start(int source_root);
/* An id for the cache file of a later fetch. False if it has too many, with those not yet taken. */
bool cold_fetches_add_id(uint64_t file);
/* How much memory the fetches may take that Python has not heard of. */
void cold_fetches_allow(int64_t bytes);
/* Unless there are any or Python `is_watching`, the next one rings the bell. */
size_t cold_fetches_take(struct cold_fetch[MAX_COLD_FETCHES], bool is_watching);

/* For a read-only open that is pending. True if the fetch is to answer it. */
bool cold_fetch_begin(const struct fuse_in_header *);
