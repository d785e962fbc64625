// Waking the readers of mapped rings. `wakeup.rs` says why and how a packet that has been copied is used for that.
#pragma once
#include "ring.h"

enum { ETHERTYPE_8021AD = 0x88a8, RESERVED_VLAN = 4095 };

struct {
    MAP(MAP_ARRAY_OF_MAPS, 0, RINGS, u32, u32);
    struct {
        ATTRIBUTE(type, MAP_RINGBUF);
        ATTRIBUTE(max_entries, 65536);
    } *values[];
} bells SECTION(".maps");

// Keeps a packet from the host's protocols. The second tag pushes the first into the frame, which makes that its type.
INLINE bool retype(struct __sk_buff *skb) {
    return !bpf_skb_vlan_push(skb, net16(ETHERTYPE_8021AD), RESERVED_VLAN) &&
           !bpf_skb_vlan_push(skb, net16(ETHERTYPE_8021AD), RESERVED_VLAN);
}

// Wakes the reader of a ring that was in a sleeping `state`. If the packet `is_spent`, it may be left to do that: the
// result is the `marks` of the wake-up sockets that it was to reach, and the reader's own.
__attribute__((noinline)) int wake(struct __sk_buff *skb, u32 number, u64 state, bool is_spent, u32 marks) {
    struct ring *ring = inner(&rings, number);
    void *bell = entry(&bells, number);
    if (!ring || !bell) return marks;
    struct wakeups *wakeups = &ring->wakeups;
    bool has_room = (int)(READ_ONCE(wakeups->limit) - READ_ONCE(wakeups->sent)) > 0;
    bool is_quick = is_spent && !(state & ON_BELL) && has_room && wakeups->interface == skb->ifindex;
    if (is_quick && !marks) is_quick = retype(skb);
    bpf_ringbuf_output(bell, &state, sizeof state, is_quick ? RB_NO_WAKEUP : RB_FORCE_WAKEUP);
    if (!is_quick) return marks;
    __sync_fetch_and_add(&wakeups->sent, 1);
    return marks | wakeups->mark;
}

// The verdict on a spent packet. tcx has none for one that was consumed: it takes `TC_ACT_STOLEN` for "next".
INLINE int consume(struct __sk_buff *skb, u32 marks) {
    if (!unlikely(marks)) return TCX_DROP;
    skb->mark = marks;
    return TCX_PASS;
}
