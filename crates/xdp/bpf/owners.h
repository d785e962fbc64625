// Keeps to the kernel's choice among the UDP sockets of a port. No event tells of a bind or a connect, so the kernel is
// asked for each datagram.
#pragma once
#include "maps.h"

// The lengths of `struct bpf_sock_tuple`, which has both addresses and both ports as a plain packet does.
enum { TUPLE4 = 12, TUPLE6 = 36 };
#define THIS_NAMESPACE (~0ull)

INLINE struct bpf_sock *receiver(void *context, void *tuple, bool is_ipv4, void *end) {
    if (is_ipv4) return tuple + TUPLE4 > end ? 0 : bpf_sk_lookup_udp(context, tuple, TUPLE4, THIS_NAMESPACE, 0);
    return tuple + TUPLE6 > end ? 0 : bpf_sk_lookup_udp(context, tuple, TUPLE6, THIS_NAMESPACE, 0);
}

// Whether the kernel would give a plain datagram to the socket that has this latch.
INLINE bool is_for_owner(void *context, struct ethernet *ethernet, void *end, u32 latch) {
    u64 *owner = entry(&owners, latch);
    if (!owner || (void *)(ethernet + 1) > end) return 0;
    struct bpf_sock *socket = ethernet->type == net16(ETHERTYPE_IPV4)
                                  ? receiver(context, &((struct ipv4 *)(ethernet + 1))->source, 1, end)
                                  : receiver(context, &((struct ipv6 *)(ethernet + 1))->source, 0, end);
    if (!socket) return 0;
    u64 is_owner = (u64)socket == READ_ONCE(*owner);
    OPAQUE(is_owner);
    bpf_sk_release(socket);
    return is_owner;
}

// What follows the Ethernet header of the frame that `sidelane_own` is run on. `owners.rs` mirrors it.
struct claim {
    u16 is_ipv4, latch;
    u8 tuple[TUPLE6];
};

// It is attached nowhere. The agent runs it to note the socket that gets a flow now, or zero.
SECTION("classifier")
int sidelane_own(struct __sk_buff *skb) {
    struct claim *claim = (void *)(long)skb->data + sizeof(struct ethernet);
    void *end = (void *)(long)skb->data_end;
    if ((void *)(claim + 1) > end) return 0;
    u64 *owner = entry(&owners, claim->latch);
    if (!owner) return 0;
    struct bpf_sock *socket = receiver(skb, claim->tuple, claim->is_ipv4, end);
    READ_ONCE(*owner) = (u64)socket;
    if (socket) bpf_sk_release(socket);
    return 0;
}
