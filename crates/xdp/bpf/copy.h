// `sidelane_copy`, at tcx ingress, copies frames into their lanes' mapped rings. If it `IS_BESIDE_XDP`, it takes only the
// noted flows, on a driver that gives its times only to an skb.
#pragma once
#include "steer.h"

enum { RINGS = LANES };
#include "wakeup.h"

// Not inlined and not static, or Linux 6.12 would go through it for each way to classify a packet: ten times the work.
__attribute__((noinline)) enum outcome copy(struct __sk_buff *skb, const struct packet *packet, u64 *state) {
    if (!packet || !state) return UNFIT;
    if (is_anothers(skb, (void *)(long)skb->data, (void *)(long)skb->data_end, packet)) return ANOTHERS;
    struct ring *ring = inner(&rings, packet->route.lane);
    if (unlikely(!ring || skb->len > MAX_RECEIVE)) return UNFIT;
    bool is_plain = !packet->unusual && !packet->error && (packet->protocol == TCP || packet->protocol == UDP);
    struct parcel parcel = {};
    if (unlikely(packet->route.flags & NOTED)) {
        if (!add_note(skb, &parcel, packet->route.flags & STAMPED, 1)) return UNFIT;
    } else {
        parcel.is_stamped = packet->route.flags & STAMPED;
    }
    // The kernel gets nothing of a raw route, so its lane has to split the packet.
    if (unlikely(skb->gso_size && is_plain && packet->protocol == UDP) && !split(skb, &parcel) && !(packet->route.flags & RAW))
        return UNFIT;
    parcel.flags = is_plain && is_verified(skb, packet->protocol) ? VERIFIED : 0;
    // UDP without a count is one datagram, which the kernel would fragment.
    if (unlikely(skb->gso_size) && (packet->protocol != UDP || skb->gso_segs)) parcel.flags |= skb->gso_size << SIZE_SHIFT;
    u64 before;
    if (!reserve(ring, lines_of(skb, &parcel), &before)) return FULL;
    fill(skb, ring, &parcel, before);
    *state = before;
    return DELIVERED;
}

SECTION("classifier")
int sidelane_copy(struct __sk_buff *skb) {
    // A tagged frame is a VLAN device's, and a looped-back datagram has no Ethernet header.
    u32 kind = skb->pkt_type;
    if (unlikely(kind == PACKET_LOOPBACK || (skb->vlan_present && skb->vlan_tci & VLAN_ID))) return TCX_NEXT;
    if (IS_BESIDE_XDP && !filter(FILTER_NOTED)) return TCX_NEXT;
    reach_headers(skb);
    struct ethernet *ethernet = (void *)(long)skb->data;
    void *end = (void *)(long)skb->data_end;
    struct board *board = entry(&boards, 0);
    struct packet packet = {};
    if (!board || (void *)(ethernet + 1) > end || !classify(&packet, ethernet, end)) return TCX_NEXT;
    if (IS_BESIDE_XDP && !(packet.route.flags & NOTED)) return TCX_NEXT;

    // The kernel's own verdict, since a bond may receive on the addresses of its ports.
    bool is_ours = !packet.is_steered || kind == PACKET_HOST || (packet.protocol == UDP && kind != PACKET_OTHERHOST);
    u64 state = 0;
    enum outcome outcome = is_ours && is_for_lane(board, &packet) ? copy(skb, &packet, &state) : UNFIT;
    if (outcome == DELIVERED) {
        if (!unlikely(state & ASLEEP)) return TCX_DROP;
        // A macvlan may take any frame but those of this host's own flows.
        return consume(skb, wake(skb, packet.route.lane, state, packet.is_steered && kind == PACKET_HOST, 0));
    }
    if (packet.protocol == UDP && skb->gso_segs) packet.more = skb->gso_segs - 1;
    return leave(board, &packet, outcome, is_ours) ? TCX_NEXT : TCX_DROP;
}
