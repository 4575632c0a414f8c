/* The hash of a chunk: XXH3 with 64 bits, as `hash_of` in cache/entry.py. */
#pragma once
#include "../common.h"

uint64_t hash_of(const void *data, size_t size);
uint64_t hash_with_avx2(const void *data, size_t size); /* for `hash_of` alone */
