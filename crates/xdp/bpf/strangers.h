// Whether a group's datagram may be owed to a socket that the agent has not seen.
//
// No event tells of a bind. So the kernel's own list of a port's sockets is looked at for each datagram, and compared with
// what it was before the agent last listed them. Without `SEES_KERNEL` that cannot be done, and every datagram may be owed.
#pragma once
#include "kernel.h"

struct port {
    // The address of the port's bucket in the table of UDP sockets, and its signature. Zero matches none.
    u64 bucket, signature;
};

// `groups/watch.rs` mirrors it.
struct watch {
    // It holds until this time, so a stalled agent keeps nothing from the kernel.
    u64 until;
    // What `sidelane_survey` is asked about, and its answer.
    u64 port, surveyed;
    struct port ports[65536];
};

struct {
    MAP(MAP_ARRAY, MMAPABLE, 1, u32, struct watch);
} watches SECTION(".maps");

#ifdef SEES_KERNEL
// The loader finds these fields in the running kernel's own description of its types.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct udp_hslot {
    int count;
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

// A bind adds to the bucket's count, and as a rule becomes its first socket.
INLINE u64 signature(u64 bucket) {
    struct {
        u64 first;
        u32 count;
    } head;
    if (bpf_probe_read_kernel(&head, sizeof head, (void *)bucket)) return 0;
    return (head.first + ((u64)head.count << 40)) | 1;
}

INLINE u64 bucket_of(struct __sk_buff *context, u16 port) {
    struct net_device *device = device_of(context);
    struct net *net = READ(device->nd_net.net);
    struct udp_table *table = READ(net->ipv4.udp_table);
    u64 index = (port + READ(net->hash_mix)) & READ(table->mask);
    return (u64)READ(table->hash) + index * __builtin_preserve_type_info(*(struct udp_hslot *)0, 1);
}

INLINE bool may_be_owed(struct __sk_buff *skb, u16 number) {
    struct watch *watch = entry(&watches, 0);
    if (!watch) return 1;
    struct port *port = &watch->ports[number];
    u64 known = READ_ONCE(port->signature);
    if (!known) return 1;
    if (signature(port->bucket) != known) {
        // A socket may go and another take its address, so a change is not forgotten.
        __sync_val_compare_and_swap(&port->signature, known, 0);
        return 1;
    }
    // The sockets of a macvlan's or an ipvlan's namespace are in other buckets.
    struct net_device *device = device_of(skb);
    return READ(device->rx_handler) || bpf_ktime_get_coarse_ns() > READ_ONCE(watch->until);
}
#else
INLINE u64 signature(u64 bucket) { return 0; }
INLINE u64 bucket_of(struct __sk_buff *context, u16 port) { return 0; }
INLINE bool may_be_owed(struct __sk_buff *skb, u16 number) { return 1; }
#endif

// It is attached nowhere. The agent runs it before it lists a port's sockets.
SECTION("classifier")
int sidelane_survey(struct __sk_buff *skb) {
    struct watch *watch = entry(&watches, 0);
    if (!watch) return 0;
    u16 number = watch->port;
    u64 bucket = bucket_of(skb, number);
    watch->ports[number].bucket = bucket;
    watch->surveyed = signature(bucket);
    return 0;
}
