/* Has the program that it is linked into lock all the memory that it maps from its start on. */
#include <stdlib.h>
#include <sys/mman.h>

__attribute__((constructor)) static void lock(void)
{
    if (mlockall(MCL_FUTURE))
        abort();
}
