/* Giving a worker the rights of the user for whom it calls the source. */
#pragma once
#include "engine.h"

int identity_note_own(void); /* before any worker starts. Returns 0 or an errno, as does the next */
int identity_assume(const struct identity *);
void identity_forget(void); /* at the end of a thread */
