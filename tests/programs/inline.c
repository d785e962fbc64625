/* `read` and `write` as inline system calls, which check that the registers come through as they do on the kernel. */
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __AVX__
#define WIDTH 32
#else
#define WIDTH 16
#endif
typedef long vector __attribute__((vector_size(WIDTH)));

static inline __attribute__((always_inline)) long call(long number, long fd, const void *buffer, long length)
{
    const vector pattern = ~(vector){ fd, length };
    register vector kept __asm__("xmm0") = pattern;
    register long r8 __asm__("r8") = ~fd, r10 __asm__("r10") = ~length;
    long first = fd, third = length;
    char carry;
    __asm__ volatile("stc; mov %k[number], %%eax; syscall; setc %[carry]"
                     : "=&a"(number), [carry] "=q"(carry), "+x"(kept), "+r"(r8), "+r"(r10), "+D"(first), "+d"(third)
                     : [number] "r"(number), "S"(buffer)
                     : "rcx", "r11", "memory");
    const vector after = kept;
    if (!carry || r8 != ~fd || r10 != ~length || first != fd || third != length || memcmp(&after, &pattern, WIDTH))
        abort();
    return number;
}

ssize_t read(int fd, void *buffer, size_t length) { return call(SYS_read, fd, buffer, length); }

ssize_t write(int fd, const void *buffer, size_t length) { return call(SYS_write, fd, buffer, length); }
