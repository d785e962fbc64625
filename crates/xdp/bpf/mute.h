// `sidelane_mute`, the tcx egress program of every mode.
#pragma once
#include "steer.h"

// Only a socket of this host is ever muted, and it puts its headers in the skb's linear part.
SECTION("classifier")
int sidelane_mute(struct __sk_buff *skb) {
    if (skb->vlan_present) return TCX_NEXT;
    void *ip = (void *)(long)skb->data + sizeof(struct ethernet), *end = (void *)(long)skb->data_end;
    struct transport *header;
    // clang tests the flags even where nothing was found, and the verifier refuses to read what was never written.
    struct route route = {};
    if (skb->protocol == net16(ETHERTYPE_IPV4)) {
        if (!(header = transport4(ip, end)) || ((struct ipv4 *)ip)->protocol != TCP) return TCX_NEXT;
        return find_sent4(ip, header, &route) && route.flags & MUTED ? TCX_DROP : TCX_NEXT;
    }
    u32 protocol;
    if (skb->protocol != net16(ETHERTYPE_IPV6) || !(header = transport6(ip, end, &protocol))) return TCX_NEXT;
    return protocol == TCP && find_sent6(ip, header, TCP, &route) && route.flags & MUTED ? TCX_DROP : TCX_NEXT;
}
