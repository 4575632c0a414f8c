/* Standing in for a function of libc. Each hook calls the next library's function of its name. */
#pragma once
#include "changes.h"
#include "opens.h"

#include <dlfcn.h>

/* A machine that builds the library must not give it needs that an older container cannot meet. */
#if defined(__GLIBC__) && defined(__x86_64__)
__asm__(".symver dlsym,dlsym@GLIBC_2.2.5\n.symver dlerror,dlerror@GLIBC_2.2.5");
#elif defined(__GLIBC__) && defined(__aarch64__)
__asm__(".symver dlsym,dlsym@GLIBC_2.17\n.symver dlerror,dlerror@GLIBC_2.17");
#endif

struct next {
    const char *name;
    void *_Atomic function;
};

/* Set once the constructor has found all of them. Another library's constructor may come first. */
extern _Atomic bool hooks_are_ready;

static inline void *next_function(struct next *next) {
    if (!hooks_are_ready && !next->function) next->function = dlsym(RTLD_NEXT, next->name);
    return next->function;
}

/* The name is given to the assembler, since libc's headers rename and inline these functions. */
#define HOOK(type, name, ...)                                                            \
    __attribute__((section("next_functions"), used,                                      \
                   aligned(16))) static struct next next_##name = {#name, NULL};         \
    __attribute__((visibility("default"))) type hook_##name(__VA_ARGS__) __asm__(#name); \
    type hook_##name(__VA_ARGS__)

#define NEXT(name) ((__typeof__(&hook_##name))next_function(&next_##name))

/* For a function that libc may lack, or that an allocator calls as it starts: dlsym allocates. */
#define NEXT_OR(name, arguments, system_call) \
    (hooks_are_ready && next_##name.function ? NEXT(name) arguments : with_errno(system_call))

/* Takes the result of a call that changes a file's attributes, with its AT_ flags. */
static inline int changed(int result, int folder, const char *path, int flags) {
    if (!result && view_count) note_changed(folder, path ? path : "", flags, false);
    return result;
}

static inline bool may_name_a_loan(const char *path) {
    return view_count && path && (starts_with(path, "/proc/") || starts_with(path, "/dev/")) &&
           (strstr(path, "/fd/") || !strcmp(path, "/dev/stdin"));
}

/* In the rest of the block, `path` is the real file's if it was a name of a loan. A compiler that
 * saw the bound would always take that much stack. */
#define LEAD_BACK(path)                                                       \
    volatile size_t room_for_##path = may_name_a_loan(path) ? PATH_BYTES : 1; \
    char real_##path[room_for_##path];                                        \
    if (sizeof real_##path > 1 && find_loan_behind(path, real_##path)) path = real_##path
