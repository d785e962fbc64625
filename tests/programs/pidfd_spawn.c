/* The two functions of glibc 2.39, for any glibc. Like its own, these start the child by a call that passes no hook. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SPAWN(name, inner)                                                                                          \
    int name(int *pidfd, const char *file, const posix_spawn_file_actions_t *actions,                               \
             const posix_spawnattr_t *attributes, char *const *arguments, char *const *environment)                 \
    {                                                                                                               \
        pid_t child;                                                                                                \
        __typeof__(inner) *spawn = dlsym(RTLD_NEXT, #inner);                                                        \
        int error = spawn(&child, file, actions, attributes, arguments, environment);                               \
        *pidfd = error ? -1 : syscall(SYS_pidfd_open, child, 0);                                                    \
        return error;                                                                                               \
    }

SPAWN(pidfd_spawn, posix_spawn)
SPAWN(pidfd_spawnp, posix_spawnp)
