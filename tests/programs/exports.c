/* Functions that the preload library has too. Each does its work by another way in, and says that it was called. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t __read(int, void *, size_t);

int sigaction(int signal, const struct sigaction *new, struct sigaction *old)
{
    __typeof__(sigaction) *next = dlsym(RTLD_NEXT, "__sigaction");
    if (signal == SIGUSR1 && new && new->sa_handler == SIG_IGN)
        puts("own sigaction");
    return next(signal, new, old);
}

ssize_t read(int fd, void *buffer, size_t length) { return __read(fd, buffer, length); }

ssize_t write(int fd, const void *buffer, size_t length) { return syscall(SYS_write, fd, buffer, length); }

int close(int fd) { return syscall(SYS_close, fd); }

/* The preload library may have started by now, or not. */
__attribute__((constructor)) static void start(void)
{
    sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = SIG_IGN }, NULL);
    fflush(stdout);
}
