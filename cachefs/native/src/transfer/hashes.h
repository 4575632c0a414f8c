/* An order for LANE_DISK that hashes the chunks from `start` to `end` of a cache file. */
#pragma once
#include "../engine/engine.h"

#define MOST_HASHES 16 /* as in native/writes.py */

struct hashing {
    struct order order;
    uint64_t file, start, end;
    uint64_t hashes[MOST_HASHES];
    size_t count;
};

enum lane hash_chunks(struct order *); /* its step */
