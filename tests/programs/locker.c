/* Has the program that it is linked into lock its memory at its start, with the flags that the variable LOCK holds.
 * It prints the outcome, and then whether each kind of its memory is locked. In between, it goes on in a child if the
 * variable FORK is set, and gives up root if DROP is. */
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static char data[1 << 16];

static void show(const char *name, const void *address)
{
    FILE *maps = fopen("/proc/self/smaps", "r");
    char line[512];
    uintptr_t start, end;
    int is_inside = 0;
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%lx-%lx", &start, &end) == 2)
            is_inside = start <= (uintptr_t)address && (uintptr_t)address < end;
        else if (is_inside && strncmp(line, "VmFlags:", 8) == 0 && strstr(line, " lo "))
            printf(" %s%s", name, strstr(line, " lf ") ? "-on-fault" : "");
    fclose(maps);
}

static void *map(void)
{
    void *pages = mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
        abort();
    return pages;
}

__attribute__((constructor)) static void lock(void)
{
    void *earlier = map();
    int error = mlockall(atoi(getenv("LOCK"))) ? errno : 0;
    int status;
    if (getenv("FORK") && fork() && wait(&status) > 0)
        _exit(status != 0);
    if (getenv("DROP") && setuid(65534))
        abort();
    printf("%d", error);
    show("code", lock);
    show("library", stdout);
    show("data", data + sizeof data / 2);
    show("stack", &error);
    show("earlier", earlier);
    show("later", map());
    fflush(stdout);
}
