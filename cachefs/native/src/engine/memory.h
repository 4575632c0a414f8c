/* Memory for bytes on their way. A page that is new costs more than copying it, so some is kept. */
#pragma once
#include "../common.h"

#define BUFFER_BYTES ((1 << 20) + 4096)

/* Whole pages of its own. What was given back last is taken first. NULL: out of memory. */
char *memory_take(size_t size);
void memory_give(char *, size_t size);
static inline char *buffer_take(void) { return memory_take(BUFFER_BYTES); }
static inline void buffer_give(char *buffer) { memory_give(buffer, BUFFER_BYTES); }

void memory_keep(bool keeps); /* for the engine: none is kept while it has no workers */
void memory_start_anew(void); /* in the child of a fork */
