/* The same hash at twice the speed, for the processors that can run it. */
#include "hash.h"

#ifdef __x86_64__
#pragma GCC target("avx2")
#define XXH_INLINE_ALL
#include <xxhash.h>

uint64_t hash_with_avx2(const void *data, size_t size) { return XXH3_64bits(data, size); }
#endif
