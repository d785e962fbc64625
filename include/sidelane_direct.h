/* sidelane's direct level for C and C++: a TCP and UDP stack on one interface, owned and polled by one thread.
 *
 *     cc gateway.c $(pkg-config --cflags --libs sidelane-direct)
 *
 * Nothing happens between polls, so poll every few milliseconds or sleep in sidelane_stack_wait. A stack has no lock:
 * one thread at a time may use it. A forked child may only close it.
 *
 * Connecting, listening and binding work in user space and SKIP THE HOST'S FIREWALL. To keep that, let the kernel
 * connect or accept, and adopt the connection.
 *
 * A call that fails returns a negative errno, and sidelane_error tells the cause and the remedy. A null pointer where
 * none is allowed gives -EINVAL. A socket that has ended, or is of the wrong kind, gives -ENOTCONN.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef SIDELANE_DIRECT_H
#define SIDELANE_DIRECT_H

#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sidelane_stack sidelane_stack;
typedef struct sidelane_prepared sidelane_prepared;

/* Names a stream, a listener or a UDP port of one stack. It is never 0, and is not used again for another. */
typedef uint64_t sidelane_socket;

/* Later releases may add kinds, which a handler is to ignore. */
enum sidelane_event_kind {
    /* sidelane_tcp_connect has succeeded. */
    SIDELANE_CONNECTED = 1,
    /* The listener has one more connection for sidelane_tcp_accept. */
    SIDELANE_ACCEPTABLE,
    /* `bytes` are the next of a stream, and count as read. Those that come in order are still in their frame. */
    SIDELANE_DATA,
    /* `bytes` are a datagram from `from`. */
    SIDELANE_DATAGRAM,
    /* A stream that did not take all of a send has room again. */
    SIDELANE_WRITABLE,
    /* The peer will send no more. The stream can still send, and must be closed. */
    SIDELANE_FINISHED,
    /* The stream was refused, reset or timed out, as `error` says, and has ended. */
    SIDELANE_FAILED,
    /* An adopted stream has ended here, for `reason`. It goes on in the kernel with all its bytes as `fd`, which the
     * handler now owns, and may adopt again. */
    SIDELANE_HANDED_BACK
};

/* It and all that it points to last until the handler returns. What its kind does not name is null, 0, or -1 for `fd`. */
typedef struct sidelane_event {
    int kind;
    /* A positive errno. */
    int error;
    sidelane_socket socket;
    /* What sidelane_socket_set_context was given. */
    void *context;
    const void *bytes;
    size_t len;
    const struct sockaddr *from;
    socklen_t from_len;
    int fd;
    const char *reason;
} sidelane_event;

/* It may make any call on the stack but to poll, wait on or close it, which give -EBUSY. It returns 0, or a negative
 * value that ends the poll. It must not throw or jump out. */
typedef int (*sidelane_handler)(sidelane_stack *stack, const sidelane_event *event, void *argument);

/* It writes all `len` bytes of a message, and makes no call on the stack. */
typedef void (*sidelane_filler)(void *bytes, size_t len, void *argument);

/* Why this thread's latest failed call did. The text lasts until its next call into this library. */
const char *sidelane_error(void);

/* Attaches to an interface. That takes root, or an agent that admits the user. */
int sidelane_stack_open(const char *interface, sidelane_stack **stack);
/* Closes every socket, and waits up to a second for the peers to acknowledge what was sent. Null is allowed. */
int sidelane_stack_close(sidelane_stack *stack);
/* Takes in frames, runs the timers, and gives each event to the handler. It never waits for the network. Returns the
 * number of events or the handler's negative value. Any other error means that the agent or the interface has gone. */
int sidelane_stack_poll(sidelane_stack *stack, sidelane_handler handler, void *argument);
/* Sleeps until a poll may have work, for at most so long. Waking takes far longer than a spin on the poll. */
int sidelane_stack_wait(sidelane_stack *stack, uint64_t nanoseconds);
/* "zero-copy", "copy" or "tc", or null on failure. */
const char *sidelane_stack_mode(sidelane_stack *stack);

/* Gives the socket's events a pointer of the caller's. */
int sidelane_socket_set_context(sidelane_stack *stack, sidelane_socket socket, void *context);
int sidelane_socket_local_address(sidelane_stack *stack, sidelane_socket socket, struct sockaddr_storage *address);
/* Ends a socket of any kind. Later polls deliver what a stream has queued, and a listener resets those that wait. */
int sidelane_socket_close(sidelane_stack *stack, sidelane_socket socket);

/* Begins to connect, with TCP_NODELAY. SIDELANE_CONNECTED or SIDELANE_FAILED follows. */
int sidelane_tcp_connect(sidelane_stack *stack, const struct sockaddr *peer, socklen_t len, sidelane_socket *stream);
/* Listens on one of the host's addresses. Port 0 chooses a free one, and a backlog of 0 means 128. */
int sidelane_tcp_listen(sidelane_stack *stack, const struct sockaddr *local, socklen_t len, unsigned backlog,
                        sidelane_socket *listener);
/* -EAGAIN if no connection waits. */
int sidelane_tcp_accept(sidelane_stack *stack, sidelane_socket listener, sidelane_socket *stream);
/* Takes over a connection that the kernel has made, and owns `fd` from then on. After a failure it is still the
 * caller's. Nothing else may use the socket meanwhile. Set TCP_NODELAY first. */
int sidelane_tcp_adopt(sidelane_stack *stack, int fd, sidelane_socket *stream);
/* Gives an adopted stream back to the kernel, and returns its descriptor. -EOPNOTSUPP for any other stream. */
int sidelane_tcp_hand_back(sidelane_stack *stack, sidelane_socket stream);
int sidelane_tcp_peer_address(sidelane_stack *stack, sidelane_socket stream, struct sockaddr_storage *address);
/* Returns how many bytes the stream's buffer took. If not all, SIDELANE_WRITABLE follows. */
ssize_t sidelane_tcp_send(sidelane_stack *stack, sidelane_socket stream, const void *bytes, size_t len);
/* Sends a whole message, which `fill` writes in the frame itself if it can leave at once. -EAGAIN if the buffer has no
 * room for all of it, and then SIDELANE_WRITABLE follows. -EINVAL if it never will. */
int sidelane_tcp_send_with(sidelane_stack *stack, sidelane_socket stream, size_t len, sidelane_filler fill, void *argument);
/* Sends a whole prepared message, or fails as sidelane_tcp_send_with does. */
int sidelane_tcp_send_prepared(sidelane_stack *stack, sidelane_socket stream, const sidelane_prepared *message);
/* Goes through a send of `len` bytes and sends nothing, which warms the caches. 1 if such a send would leave at once. */
int sidelane_tcp_warm(sidelane_stack *stack, sidelane_socket stream, size_t len);
/* Holds back the stream's SIDELANE_DATA, or lets it come again. The peer stops once the window is full. */
int sidelane_tcp_set_paused(sidelane_stack *stack, sidelane_socket stream, int is_paused);
/* Sends the end of the stream behind what is queued. An adopted stream is handed back to be read. */
int sidelane_tcp_shutdown(sidelane_stack *stack, sidelane_socket stream);
/* Ends a stream with a reset. What is queued is lost. */
int sidelane_tcp_abort(sidelane_stack *stack, sidelane_socket stream);

/* Takes a UDP port on one of the host's addresses. Port 0 chooses a free one. */
int sidelane_udp_bind(sidelane_stack *stack, const struct sockaddr *local, socklen_t len, sidelane_socket *port);
/* Joins a multicast group, and takes what is sent to this port of it: by one source, or by any if that is NULL. Closing
 * the port leaves the group. */
int sidelane_udp_join(sidelane_stack *stack, const struct sockaddr *group, const struct sockaddr *source, socklen_t len,
                      sidelane_socket *port);
/* The first datagram to each peer waits for the agent to find its path. -EAGAIN if the ring is full. */
int sidelane_udp_send_to(sidelane_stack *stack, sidelane_socket port, const void *bytes, size_t len,
                         const struct sockaddr *peer, socklen_t peer_len);

/* A copy of a message, whose checksum is worked out now and kept up as fields are patched in. */
int sidelane_prepared_new(const void *bytes, size_t len, sidelane_prepared **message);
/* Overwrites `len` bytes at `offset`. -EINVAL if they reach beyond the message. */
int sidelane_prepared_patch(sidelane_prepared *message, size_t offset, const void *bytes, size_t len);
/* Null is allowed. */
void sidelane_prepared_free(sidelane_prepared *message);

#ifdef __cplusplus
}
#endif

#endif
