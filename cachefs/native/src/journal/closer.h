/* The process that closes the daemon's descriptors after its death. */
#pragma once
#include "../common.h"

#include <sys/types.h>

/* Starts a process that shares our descriptors, and so is the one to close them after our death.
 * Just before, it writes a byte to `report`. Returns its pid, or -1. */
pid_t closer_start(int report);
