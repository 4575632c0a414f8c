/* Which files are known to have no capabilities. */
#pragma once
#include "../common.h"

void capabilities_note_none(uint64_t node);
void capabilities_forget(uint64_t node);
/* Whether a request for "security.capability", with room for `size` bytes, needs no Python. */
bool capabilities_are_absent(uint64_t node, uint32_t size);
