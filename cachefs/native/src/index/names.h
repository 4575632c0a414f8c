/* The names whose lookups the threads may answer. */
#pragma once
#include "../common.h"

#define MAX_BUSY_FOLDERS 4096
struct folder_use { uint64_t folder, lookups; };

/* Their lock comes before that of the delegations. */
void name_offer(uint64_t folder, const char *, uint64_t node);
uint64_t name_take_back(uint64_t folder, const char *, double *seconds);
uint64_t name_look_up(const struct fuse_in_header *, struct attributes *, double *seconds);
void names_each_lent(void (*visit)(void *, uint64_t node), void *);
size_t names_take_busy(struct folder_use[MAX_BUSY_FOLDERS]);
/* Python answers this thread's lookups until its next open. */
void names_relay_for(uint32_t thread);
void names_note_open(uint32_t thread);
