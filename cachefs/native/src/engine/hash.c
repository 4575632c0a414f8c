/* xxHash picks its instructions when it is compiled, so x86-64 gets it twice. */
#include "hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

uint64_t hash_of(const void *data, size_t size) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) return hash_with_avx2(data, size);
#endif
    return XXH3_64bits(data, size);
}
