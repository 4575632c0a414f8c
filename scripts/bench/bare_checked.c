/* bare_store.c, with the call on the source that tells whether a file changed during its read. */
#define CHECKS_STAMPS true
#include "bare_store.c"
