/* A client of an echo server, written for Onload. It warms before each order, and prints what it is told. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>

enum { WARM = 0x400, ONE_PACKET = 0x20000, ROUNDS = 500 };

struct onload_stat { int stack; char *name; int endpoint, state; };
int onload_is_present(void), onload_fd_stat(int, struct onload_stat *), onload_fd_check_feature(int, int);
int onload_thread_set_spin(int, int), onload_thread_get_spin(unsigned *);
int onload_set_stackname(int, int, const char *), onload_zc_send(void *, int, int);

static void warm(int fd)
{
    struct iovec parts[] = { { "dum", 3 }, { "my", 2 } };
    struct mmsghdr message = { .msg_hdr = { .msg_iov = parts, .msg_iovlen = 2 } };
    assert(send(fd, "dummy", 5, WARM) == 5 && sendto(fd, "dummy", 5, WARM | MSG_MORE, NULL, 0) == 5);
    assert(sendmsg(fd, &message.msg_hdr, WARM) == 5 && sendmmsg(fd, &message, 1, WARM) == 1 && message.msg_len == 5);
}

/* Whether a receive that times out goes to sleep. */
static int sleeps(int fd, int spins)
{
    struct rusage before, after;
    unsigned kinds;
    assert(onload_thread_set_spin(0, spins) == 0 && onload_thread_get_spin(&kinds) == 0 && !kinds == !spins);
    assert(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ .tv_usec = 2000 }, sizeof(struct timeval)) == 0);
    getrusage(RUSAGE_THREAD, &before);
    for (int round = 0; round < 20; round++)
        assert(recv(fd, &kinds, 1, 0) == -1 && errno == EAGAIN);
    getrusage(RUSAGE_THREAD, &after);
    return after.ru_nvcsw - before.ru_nvcsw >= 15;
}

static void trade(int type, struct sockaddr_in server)
{
    int fd = socket(AF_INET, type, 0), warms = onload_fd_check_feature(fd, 0) > 0;
    struct onload_stat stat = { 0 };
    assert(connect(fd, (struct sockaddr *)&server, sizeof server) == 0);
    for (int round = 0, echo = -1; round < ROUNDS; round++) {
        if (warms)
            warm(fd);
        assert(send(fd, &round, sizeof round, 0) == sizeof round);
        assert(recv(fd, &echo, sizeof echo, ONE_PACKET) == sizeof echo && echo == round);
        /* This also waits for a promotion that is due. */
        if (round == 9)
            printf("accelerated %d, ", onload_fd_stat(fd, &stat));
    }
    free(stat.name);
    if (warms)
        printf("sleeps %d%d, ", sleeps(fd, 0), sleeps(fd, 1));
}

int main(int argc, char **argv)
{
    assert(argc == 3);
    struct sockaddr_in server = { AF_INET, htons(atoi(argv[2])), { inet_addr(argv[1]) }, { 0 } };
    assert(onload_set_stackname(1, 2, "orders") == 0 && onload_zc_send(NULL, 0, 0) == -ENOSYS);
    assert(send(-1, "", 0, WARM) == -1 && errno == EBADF && send(1, "", 0, WARM) == -1 && errno == ENOTSOCK);
    trade(SOCK_STREAM, server);
    trade(SOCK_DGRAM, server);
    printf("present %d\n", onload_is_present());
}
