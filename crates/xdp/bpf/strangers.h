// Whether a group's datagram may be owed to a socket that the agent has not seen.
//
// No event tells of a bind. So the kernel's own list of a port's sockets is looked at for each datagram, and compared with
// what it was before the agent last listed them. Without `SEES_KERNEL` that cannot be done, and every datagram may be owed.
#pragma once
#include "kernel.h"

struct port {
    // The addresses of the port's bucket in the table of UDP sockets and of its last node, and its signature. Zero matches none.
    u64 bucket, last, signature;
};

// `groups/watch.rs` mirrors it.
struct watch {
    // It holds until this time, so a stalled agent keeps nothing from the kernel.
    u64 until;
    // What `sidelane_survey` is asked about, the node that it has got to, and its answer.
    u64 port, node, surveyed;
    // How many aimed datagrams have been given their socket.
    u64 hits;
    struct port ports[65536];
};

struct {
    MAP(MAP_ARRAY, MMAPABLE, 1, u32, struct watch);
} watches SECTION(".maps");

// The signature for which a port's audiences are complete. It is to be read before them.
INLINE u64 vouched(u64 number) {
    struct watch *watch = entry(&watches, 0);
    // Linux 6.12 knows no bounds of a swapped number.
    OPAQUE(number);
    return watch ? READ_ONCE(watch->ports[number & 0xffff].signature) : 0;
}

INLINE u64 mix(u64 sum, u64 word) { return (sum ^ sum >> 29 ^ word) * 0x9e3779b97f4a7c15; }

#ifdef SEES_KERNEL
// The loader finds these fields in the running kernel's own description of its types.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct udp_hslot {
    int count;
};

struct hlist_node {
    struct hlist_node *next, **pprev;
};

struct sock_common {
    u32 skc_hash;
    struct {
        long long counter;
    } skc_cookie;
    struct hlist_node skc_node;
};

struct udp_table {
    struct udp_hslot *hash;
    u32 mask;
};

struct netns_ipv4 {
    struct udp_table *udp_table;
};

struct net {
    u32 hash_mix;
    struct netns_ipv4 ipv4;
};

struct net_device {
    void *rx_handler;
    struct {
        struct net *net;
    } nd_net;
};

struct sk_buff {
    struct net_device *dev;
};
#pragma clang attribute pop

#define READ(field)                                                                                                    \
    ({                                                                                                                 \
        typeof(field) value;                                                                                           \
        bpf_probe_read_kernel(&value, sizeof value, &(field));                                                         \
        value;                                                                                                         \
    })

// The verifier knows the context as an `__sk_buff`. As a number it is the address of the kernel's own.
INLINE struct net_device *device_of(struct __sk_buff *context) {
    struct sk_buff *skb = (void *)context;
    OPAQUE(skb);
    struct net_device *device = READ(skb->dev);
    return device;
}

// What tells the socket with this node from one that takes over its memory, and where it is in its list. Listing a socket
// gives it a cookie.
INLINE u64 identity(u64 node, u64 *next) {
    u64 words[16];
    struct sock_common *socket = (void *)words;
    if (bpf_probe_read_kernel(words, sizeof words, (void *)(node - __builtin_preserve_field_info(socket->skc_node, 0))))
        return 0;
    *next = (u64)socket->skc_node.next;
    return mix(mix(mix(node, socket->skc_hash), socket->skc_cookie.counter), (u64)socket->skc_node.pprev);
}

// A bind makes a socket the first of its bucket, or the last.
INLINE u64 signature(struct port *port) {
    struct {
        u64 first;
        u32 count;
    } head;
    u64 last = port->last, next = 0;
    if (bpf_probe_read_kernel(&head, sizeof head, (void *)port->bucket)) return 0;
    u64 sum = mix(head.count, identity(head.first, &next));
    if (last != head.first) sum = mix(sum, identity(last, &next));
    return next ? 0 : sum | 1;
}

// Both a bucket and a node begin with the address of the next node.
INLINE u64 after(u64 place) {
    u64 next;
    bpf_probe_read_kernel(&next, sizeof next, (void *)place);
    return next;
}

INLINE u64 bucket_of(struct __sk_buff *context, u16 port) {
    struct net_device *device = device_of(context);
    struct net *net = READ(device->nd_net.net);
    struct udp_table *table = READ(net->ipv4.udp_table);
    u64 index = (port + READ(net->hash_mix)) & READ(table->mask);
    return (u64)READ(table->hash) + index * __builtin_preserve_type_info(*(struct udp_hslot *)0, 1);
}

// Not inlined, or its room on the stack would count against what its caller calls.
__attribute__((noinline)) int may_be_owed(struct __sk_buff *skb, u32 number, u64 known) {
    struct watch *watch = entry(&watches, 0);
    if (!watch) return 1;
    struct port *port = &watch->ports[(u16)number];
    if (!known || READ_ONCE(port->signature) != known) return 1;
    if (signature(port) != known) {
        // A socket may go and another take its address, so a change is not forgotten.
        __sync_val_compare_and_swap(&port->signature, known, 0);
        return 1;
    }
    // The sockets of a macvlan's or an ipvlan's namespace are in other buckets.
    struct net_device *device = device_of(skb);
    return READ(device->rx_handler) || bpf_ktime_get_coarse_ns() > READ_ONCE(watch->until);
}
#else
INLINE u64 signature(struct port *port) { return 0; }
INLINE u64 after(u64 place) { return 0; }
INLINE u64 bucket_of(struct __sk_buff *context, u16 port) { return 0; }
INLINE bool may_be_owed(struct __sk_buff *skb, u16 number, u64 known) { return 1; }
#endif

// It is attached nowhere. The agent runs it before it lists a port's sockets, and again until it has got to the last node.
SECTION("classifier")
int sidelane_survey(struct __sk_buff *skb) {
    enum { STEPS = 64 };
    struct watch *watch = entry(&watches, 0);
    if (!watch) return 0;
    u16 number = watch->port;
    struct port *port = &watch->ports[number];
    port->bucket = bucket_of(skb, number);
    u64 node = watch->node ?: after(port->bucket), next = 0;
    for (int i = 0; i < STEPS && (next = after(node)); i++) node = next;
    watch->node = next;
    port->last = node;
    watch->surveyed = signature(port);
    return 0;
}
