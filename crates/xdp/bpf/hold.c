// `sidelane_hold`, a socket filter that keeps a UDP socket's arrivals back while older datagrams are put into its queue, and
// `sidelane_backdate`, which gives those their own times again.
//
// `hold.rs` mirrors the gate and the record.
#include "wire.h"

#define OPEN (1ull << 63)
enum { FROM_NETWORK_HEADER = 1 };

struct gate {
    // How many datagrams it has taken, and whether it is open.
    u64 state;
    // It opens by itself at this time, in case its keeper has died.
    u64 until;
    // The time of arrival of the datagram that is being put in, or zero.
    u64 time;
};

struct record {
    u64 time;
    u32 len, interface, segment_size;
    u8 ip[sizeof(struct ipv6)];
    u8 datagram[];
};

struct {
    MAP(MAP_ARRAY, MMAPABLE, 1, u32, struct gate);
} gates SECTION(".maps");

struct {
    ATTRIBUTE(type, MAP_RINGBUF);
    ATTRIBUTE(max_entries, 4 << 20);
} held SECTION(".maps");

// The verifier wants the `room` of a record to be a constant.
INLINE bool keep(struct __sk_buff *skb, u64 room) {
    struct record *record = bpf_ringbuf_reserve(&held, __builtin_offsetof(struct record, datagram) + room, 0);
    if (!record) return 0;
    u64 len = skb->len;
    *record = (struct record){bpf_ktime_get_ns(), len, skb->ingress_ifindex, skb->gso_size};
    if (skb->protocol == net16(ETHERTYPE_IPV4))
        bpf_skb_load_bytes_relative(skb, 0, record->ip, sizeof(struct ipv4), FROM_NETWORK_HEADER);
    else
        bpf_skb_load_bytes_relative(skb, 0, record->ip, sizeof(struct ipv6), FROM_NETWORK_HEADER);
    if (is_in_range(&len, room)) bpf_skb_load_bytes(skb, 0, record->datagram, len);
    bpf_ringbuf_submit(record, RB_NO_WAKEUP);
    return 1;
}

INLINE bool is_put_in(struct __sk_buff *skb) { return skb->priority == INJECTED || skb->priority == AIMED; }

// At the loopback interface's tcx ingress.
SECTION("classifier")
int sidelane_backdate(struct __sk_buff *skb) {
    struct gate *gate = is_put_in(skb) ? entry(&gates, 0) : 0;
    if (gate && gate->time) skb->tstamp = gate->time;
    return TCX_NEXT;
}

// The kernel shows it each datagram from its UDP header on, whole and with its checksum verified.
SECTION("socket")
int sidelane_hold(struct __sk_buff *skb) {
    struct gate *gate = entry(&gates, 0);
    if (!gate || is_put_in(skb) || bpf_ktime_get_ns() > READ_ONCE(gate->until)) return ACCEPT;
    if (__sync_fetch_and_add(&gate->state, 1) & OPEN) return ACCEPT;
    if (!(skb->len <= 192 ? keep(skb, 192) : skb->len <= 1536 ? keep(skb, 1536) : keep(skb, 65536)))
        __sync_fetch_and_add(&gate->state, -1);
    return DROP;
}
