/* Makes every call of sidelane_direct.h, well and badly. It is both C and C++.
 *
 * Arguments: the interface, this host's address and the peer's. The peer echoes TCP and UDP on port 7, has nothing on
 * port 8, and connects to our port 9 once it has read "listening", to have a word echoed.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <sidelane_direct.h>

#define EXPECT(call, value) expect(__LINE__, #call, (long)(call), (long)(value))
#define ADDRESS(address) (const struct sockaddr *)&(address), sizeof(address)

enum { STOP = -1000 };

static sidelane_stack *stack;
/* The latest event, with copies of what it pointed to. */
static sidelane_event latest;
static char text[64], reason[200];
static struct sockaddr_in sender;

static void expect(int line, const char *call, long got, long wanted)
{
    if (got != wanted) {
        fprintf(stderr, "line %d: %s gave %ld and not %ld: %s\n", line, call, got, wanted, sidelane_error());
        exit(1);
    }
}

static int keep(sidelane_stack *same, const sidelane_event *event, void *argument)
{
    EXPECT(same == stack && argument == &latest, 1);
    EXPECT(sidelane_stack_poll(same, keep, argument), -EBUSY);
    EXPECT(sidelane_stack_wait(same, 0), -EBUSY);
    EXPECT(sidelane_stack_close(same), -EBUSY);
    EXPECT(strcmp(sidelane_stack_mode(same), "tc"), 0);
    latest = *event;
    snprintf(text, sizeof text, "%.*s", (int)event->len, event->len ? (const char *)event->bytes : "");
    snprintf(reason, sizeof reason, "%s", event->reason ? event->reason : "");
    if (event->from)
        memcpy(&sender, event->from, sizeof sender);
    return STOP;
}

/* The kind of the next event, which must be of `socket`. */
static int next(sidelane_socket socket)
{
    int result;
    while ((result = sidelane_stack_poll(stack, keep, &latest)) == 0)
        EXPECT(sidelane_stack_wait(stack, 1000000), 0);
    EXPECT(result, STOP);
    EXPECT(latest.socket, socket);
    return latest.kind;
}

static int echoes(sidelane_socket stream, const char *word)
{
    return next(stream) == SIDELANE_DATA && strcmp(text, word) == 0;
}

static void fill(void *bytes, size_t len, void *word)
{
    EXPECT(sidelane_socket_close(stack, 1), -EBUSY);
    memcpy(bytes, word, len);
}

static struct sockaddr_in at(const char *host, int port)
{
    struct sockaddr_in address;
    memset(&address, 0, sizeof address);
    address.sin_family = AF_INET;
    address.sin_port = htons(port);
    EXPECT(inet_pton(AF_INET, host, &address.sin_addr), 1);
    return address;
}

static void connecting(struct sockaddr_in echo, struct sockaddr_in closed)
{
    sidelane_socket stream, other;
    sidelane_prepared *message;
    struct sockaddr_storage peer;
    char word[] = "filled";
    EXPECT(sidelane_tcp_connect(stack, (const struct sockaddr *)&echo, sizeof echo - 1, &stream), -EINVAL);
    EXPECT(sidelane_tcp_connect(stack, ADDRESS(echo), NULL), -EINVAL);
    EXPECT(sidelane_tcp_connect(stack, ADDRESS(closed), &other), 0);
    EXPECT(next(other) == SIDELANE_FAILED && latest.error == ECONNREFUSED, 1);

    EXPECT(sidelane_tcp_connect(stack, ADDRESS(echo), &stream), 0);
    EXPECT(sidelane_socket_set_context(stack, stream, word), 0);
    EXPECT(next(stream) == SIDELANE_CONNECTED && latest.context == word && latest.fd == -1, 1);
    EXPECT(sidelane_tcp_send(stack, other, "gone", 4), -ENOTCONN);
    EXPECT(sidelane_tcp_peer_address(stack, stream, &peer) || memcmp(&peer, &echo, sizeof echo), 0);
    EXPECT(sidelane_tcp_warm(stack, stream, 4), 1);
    EXPECT(sidelane_tcp_send(stack, stream, NULL, 4), -EINVAL);
    EXPECT(sidelane_tcp_send(stack, stream, "sent", 4) == 4 && echoes(stream, "sent"), 1);
    EXPECT(sidelane_tcp_send_with(stack, stream, (size_t)-1, fill, word), -EINVAL);
    EXPECT(sidelane_tcp_send_with(stack, stream, 6, fill, word) == 0 && echoes(stream, word), 1);
    EXPECT(sidelane_prepared_new("BUY 000", 7, &message), 0);
    EXPECT(sidelane_prepared_patch(message, 5, "250", 3), -EINVAL);
    EXPECT(sidelane_prepared_patch(message, 4, "250", 3), 0);
    EXPECT(sidelane_tcp_set_paused(stack, stream, 1) || sidelane_tcp_send_prepared(stack, stream, message), 0);
    for (int round = 0; round < 20; round++)
        EXPECT(sidelane_stack_wait(stack, 1000000) || sidelane_stack_poll(stack, keep, &latest), 0);
    EXPECT(sidelane_tcp_set_paused(stack, stream, 0) == 0 && echoes(stream, "BUY 250"), 1);
    sidelane_prepared_free(message);
    EXPECT(sidelane_tcp_hand_back(stack, stream), -EOPNOTSUPP);
    EXPECT(sidelane_tcp_shutdown(stack, stream) == 0 && next(stream) == SIDELANE_FINISHED, 1);
    EXPECT(sidelane_socket_close(stack, stream), 0);
    EXPECT(sidelane_socket_close(stack, stream), -ENOTCONN);
}

static void adopting(struct sockaddr_in echo)
{
    sidelane_socket stream;
    char word[8];
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    EXPECT(sidelane_tcp_adopt(stack, -1, &stream), -EBADF);
    EXPECT(sidelane_tcp_adopt(stack, fd, &stream) < 0 && fcntl(fd, F_GETFD) >= 0, 1);
    EXPECT(connect(fd, ADDRESS(echo)) || sidelane_tcp_adopt(stack, fd, &stream), 0);
    EXPECT(sidelane_tcp_send(stack, stream, "lane", 4) == 4 && echoes(stream, "lane"), 1);
    EXPECT(sidelane_tcp_hand_back(stack, stream), fd);
    EXPECT(write(fd, "kernel", 6) == 6 && read(fd, word, sizeof word) == 6, 1);
    EXPECT(sidelane_tcp_adopt(stack, fd, &stream) || sidelane_tcp_shutdown(stack, stream), 0);
    EXPECT(next(stream) == SIDELANE_HANDED_BACK && latest.fd == fd && strstr(reason, "closed"), 1);
    EXPECT(read(fd, word, sizeof word) || close(fd), 0);
}

static void datagrams(struct sockaddr_in any_port, struct sockaddr_in echo)
{
    sidelane_socket port, twin;
    struct sockaddr_storage local;
    EXPECT(sidelane_udp_bind(stack, ADDRESS(any_port), &port) || sidelane_socket_local_address(stack, port, &local), 0);
    EXPECT(sidelane_udp_bind(stack, ADDRESS(local), &twin), -EADDRINUSE);
    EXPECT(sidelane_tcp_send(stack, port, "kind", 4), -ENOTCONN);
    EXPECT(sidelane_udp_send_to(stack, port, "tick", 4, ADDRESS(echo)), 0);
    EXPECT(next(port) == SIDELANE_DATAGRAM && latest.from_len == sizeof echo, 1);
    EXPECT(strcmp(text, "tick") || memcmp(&sender, &echo, sizeof echo) || sidelane_socket_close(stack, port), 0);

    struct sockaddr_in group = echo;
    EXPECT(sidelane_udp_join(stack, (struct sockaddr *)&group, NULL, sizeof group, &port), -EINVAL);
    group.sin_addr.s_addr = htonl(0xef120001);
    EXPECT(sidelane_udp_join(stack, (struct sockaddr *)&group, ADDRESS(echo), &port), 0);
    EXPECT(sidelane_udp_join(stack, (struct sockaddr *)&group, NULL, sizeof group, &twin), -EADDRINUSE);
    EXPECT(sidelane_socket_close(stack, port), 0);
}

static void listening(struct sockaddr_in local)
{
    sidelane_socket listener, stream;
    EXPECT(sidelane_tcp_listen(stack, ADDRESS(local), 0, &listener), 0);
    EXPECT(sidelane_tcp_accept(stack, listener, &stream), -EAGAIN);
    puts("listening");
    fflush(stdout);
    EXPECT(next(listener) == SIDELANE_ACCEPTABLE && sidelane_tcp_accept(stack, listener, &stream) == 0, 1);
    EXPECT(next(stream) == SIDELANE_DATA && sidelane_tcp_send(stack, stream, text, latest.len) > 0, 1);
    EXPECT(next(stream) == SIDELANE_DATA && sidelane_tcp_abort(stack, stream) == 0, 1);
    EXPECT(sidelane_socket_close(stack, listener), 0);
}

int main(int argc, char **argv)
{
    EXPECT(argc, 4);
    EXPECT(sidelane_stack_open("eth9", &stack) == -ENODEV && strstr(sidelane_error(), "eth9"), 1);
    EXPECT(sidelane_stack_open(NULL, &stack), -EINVAL);
    EXPECT(sidelane_stack_poll(NULL, keep, NULL), -EINVAL);
    EXPECT(sidelane_stack_open(argv[1], &stack), 0);
    EXPECT(sidelane_stack_poll(stack, NULL, NULL), -EINVAL);
    connecting(at(argv[3], 7), at(argv[3], 8));
    adopting(at(argv[3], 7));
    datagrams(at(argv[2], 0), at(argv[3], 7));
    listening(at(argv[2], 9));
    EXPECT(sidelane_stack_close(stack) || sidelane_stack_close(NULL), 0);
    return 0;
}
