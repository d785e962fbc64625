/* sidelane's extensions to the socket calls, for C and C++.
 *
 * There is nothing to link. Each function finds the preload library at its first call, and returns 0 if the program
 * runs without it. None changes errno. All may be called from any thread, though the first call of each in a source
 * file must not be made in a signal handler.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef SIDELANE_H
#define SIDELANE_H

#include <dlfcn.h>
#include <errno.h>
#include <string.h>

typedef int (*sidelane_call_)(int);

static inline int sidelane_absent_(int fd)
{
    (void)fd;
    return 0;
}

/* A weak symbol would be simpler, but the linker fixes it at null in an executable that is not position-independent. */
static inline sidelane_call_ sidelane_find_(sidelane_call_ *cache, const char *name)
{
    sidelane_call_ call = __atomic_load_n(cache, __ATOMIC_RELAXED);
    if (!call) {
        int saved = errno;
        /* Null is RTLD_DEFAULT, whose name needs _GNU_SOURCE. */
        void *symbol = dlsym(NULL, name);
        call = sidelane_absent_;
        if (symbol)
            memcpy(&call, &symbol, sizeof call);
        __atomic_store_n(cache, call, __ATOMIC_RELAXED);
        errno = saved;
    }
    return call;
}

/* 1 if the preload library is loaded, whether or not it can accelerate. */
static inline int sidelane_is_present(void)
{
    static sidelane_call_ cache;
    return sidelane_find_(&cache, "sidelane_v1_is_accelerated") != sidelane_absent_;
}

/* 1 if fd is a socket whose traffic bypasses the kernel at this moment. `sidelane status` says why one does not. */
static inline int sidelane_is_accelerated(int fd)
{
    static sidelane_call_ cache;
    return sidelane_find_(&cache, "sidelane_v1_is_accelerated")(fd);
}

/* Brings what a send on fd touches into this core's caches, and sends no data. Call it now and then from the thread
 * that will send, while it waits for something to say. Returns 1 if fd is accelerated; else it does nothing.
 */
static inline int sidelane_warm(int fd)
{
    static sidelane_call_ cache;
    return sidelane_find_(&cache, "sidelane_v1_warm")(fd);
}

#endif
