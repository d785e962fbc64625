/* An echo server for one connection. A message of one byte has it take the step that its second argument names. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <liburing.h>
#include <netinet/in.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* Each step sends this. */
static const char DONE[] = "done";

static void by_ring(int fd, void *library)
{
    __typeof__(io_uring_queue_init) *init = dlsym(library, "io_uring_queue_init");
    __typeof__(io_uring_submit_and_wait) *submit = dlsym(library, "io_uring_submit_and_wait");
    struct io_uring ring;
    assert(init(2, &ring, 0) == 0);
    io_uring_prep_send(io_uring_get_sqe(&ring), fd, DONE, 4, 0);
    assert(submit(&ring, 1) == 1 && ring.cq.cqes[0].res == 4);
}

/* Only this program's run path leads to the library. */
static void by_plugin(int fd)
{
    void *plugin = dlopen("plugin.so", RTLD_NOW);
    assert(plugin && ((__typeof__(write) *)dlsym(plugin, "write"))(fd, DONE, 4) == 4);
    assert(dlclose(plugin) == 0);
}

/* That copy of the C library passes no hook. */
static void by_namespace(int fd)
{
    void *libc = dlmopen(LM_ID_NEWLM, "libc.so.6", RTLD_NOW);
    assert(libc && ((__typeof__(write) *)dlsym(libc, "write"))(fd, DONE, 4) == 4);
}

static void by_child(int fd, const char *function)
{
    __typeof__(posix_spawn) *spawn = dlsym(RTLD_DEFAULT, function);
    posix_spawn_file_actions_t actions;
    int pidfd, status;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, fd, STDOUT_FILENO);
    assert(spawn(&pidfd, "/usr/bin/printf", &actions, NULL, (char *[]){ "printf", (char *)DONE, NULL }, environ) == 0);
    assert(wait(&status) > 0 && status == 0);
}

/* One of the connection's numbers becomes a file's. */
static void by_reopening(int fd)
{
    FILE *stream = fopen("/dev/null", "w");
    struct stat file;
    int number = fileno(stream);
    assert(dup2(fd, number) == number && write(number, DONE, 4) == 4 && freopen("file", "w", stream) == stream);
    assert(write(number, "filed", 5) == 5 && stat("file", &file) == 0 && file.st_size == 5);
}

static void take(const char *step, int fd)
{
    if (!strcmp(step, "ring"))
        by_ring(fd, dlopen("liburing.so.2", RTLD_NOW));
    else if (!strcmp(step, "plugin"))
        by_plugin(fd);
    else if (!strcmp(step, "namespace"))
        by_namespace(fd);
    else if (!strcmp(step, "freopen"))
        by_reopening(fd);
    else
        by_child(fd, step);
}

int main(int argc, char **argv)
{
    assert(argc == 3);
    struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(atoi(argv[1])) };
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    assert(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 && listen(listener, 1) == 0);

    int connection = accept(listener, NULL, NULL);
    char buffer[4096];
    ssize_t length;
    while ((length = read(connection, buffer, sizeof buffer)) > 0)
        if (length == 1)
            take(argv[2], connection);
        else
            assert(write(connection, buffer, length) == length);
    return length < 0;
}
