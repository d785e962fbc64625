// What the kernel knows of an skb beyond its bytes: whether its checksum is settled, and whether it is many datagrams.
#pragma once
#include "wire.h"

// The most headers that are ever read: those of an ICMPv6 error, with room for extensions.
enum { HEADERS = 256 };

// The most datagrams that `UDP_SEGMENT` or GRO puts in one packet.
enum { SEGMENTS = 128 };

INLINE u32 ip_header_length(struct __sk_buff *skb) {
    return skb->protocol == net16(ETHERTYPE_IPV4) ? sizeof(struct ipv4) : sizeof(struct ipv6);
}

// Some drivers leave all but the Ethernet header in pages. Pulling copies a cloned skb, so plain headers that are in
// reach are left alone.
INLINE void reach_headers(struct __sk_buff *skb) {
    void *data = (void *)(long)skb->data, *end = (void *)(long)skb->data_end, *ip = data + sizeof(struct ethernet);
    u64 linear = (u64)skb->data_end - skb->data, len = skb->len, wanted = HEADERS;
    if (linear >= len) return;
    u32 protocol = 0;
    if (skb->protocol == net16(ETHERTYPE_IPV4)) {
        struct ipv4 *header = ip;
        if ((void *)(header + 1) <= end && header->version_and_length == IPV4_PLAIN) protocol = header->protocol;
    } else if (skb->protocol == net16(ETHERTYPE_IPV6)) {
        struct ipv6 *header = ip;
        if ((void *)(header + 1) <= end) protocol = header->next;
    } else {
        return;
    }
    if (protocol == TCP || protocol == UDP)
        wanted = sizeof(struct ethernet) + ip_header_length(skb) + (protocol == TCP ? TCP_HEADER : sizeof(struct transport));
    if (linear < wanted) bpf_skb_pull_data(skb, len < wanted ? len : wanted);
}

// The sum of a plain packet's pseudo-header, which is what an unfinished checksum holds.
INLINE u16 pseudo_sum4(const struct ipv4 *ip) {
    return fold((u64)ip->source + ip->destination + net16(ip->protocol) + net16(net16(ip->length) - sizeof *ip));
}

INLINE u16 pseudo_sum6(const struct ipv6 *ip) {
    u64 sum = net16(ip->next) + ip->payload_length;
    for (int i = 0; i < 4; i++) sum += (u64)ip->source.words[i] + ip->destination.words[i];
    return fold(sum);
}

// Whether the checksum field at `offset` of a plain packet's transport header holds just that.
INLINE bool looks_unfinished(struct __sk_buff *skb, u32 offset) {
    void *ip = (void *)(long)skb->data + sizeof(struct ethernet), *end = (void *)(long)skb->data_end;
    if (skb->protocol == net16(ETHERTYPE_IPV4)) {
        u16 *field = ip + sizeof(struct ipv4) + offset;
        return (void *)(field + 1) <= end && *field == pseudo_sum4(ip);
    }
    u16 *field = ip + sizeof(struct ipv6) + offset;
    return (void *)(field + 1) <= end && *field == pseudo_sum6(ip);
}

// Whether the kernel would take a plain TCP or UDP packet without adding up its checksum.
INLINE bool is_verified(struct __sk_buff *skb, u32 protocol) {
    // GRO merges only what it has checked.
    if (skb->gso_size || bpf_csum_level(skb, CSUM_LEVEL_QUERY) >= 0) return 1;
    if (protocol == TCP ? !looks_unfinished(skb, TCP_CHECKSUM) : !looks_unfinished(skb, UDP_CHECKSUM)) return 0;
    // A packet that still belongs to its sender's socket has crossed no wire.
    struct bpf_sock *sender = skb->sk;
    if (sender && (sender->family == AF_INET || sender->family == AF_INET6)) return 1;
    // No field tells `CHECKSUM_PARTIAL`, but this helper changes the checksum of every other packet.
    u32 offset = sizeof(struct ethernet) + ip_header_length(skb) + (protocol == TCP ? TCP_CHECKSUM : UDP_CHECKSUM);
    u16 before, after;
    if (bpf_skb_load_bytes(skb, offset, &before, 2) || bpf_l4_csum_replace(skb, offset, 0, 1, 2)) return 0;
    if (!bpf_skb_load_bytes(skb, offset, &after, 2) && after == before) return 1;
    bpf_skb_store_bytes(skb, offset, &before, 2, 0);
    return 0;
}

// How many datagrams the kernel would make of a UDP packet that has a `gso_size`, or zero if only it can tell.
INLINE u32 count_datagrams(struct __sk_buff *skb, u32 payload) {
    u32 size = skb->gso_size, count = (payload + size - 1) / size;
    if (count != skb->gso_segs || count > SEGMENTS) return 0;
    // The packet may instead be one datagram that is yet to be fragmented, or a tunnel's, whose size is that of the
    // segments within. Asked for a tunnel with a header that cannot fit, the helper refuses each with its own error.
    u64 impossible = ADJ_ROOM_FIXED_GSO | ADJ_ROOM_ENCAP_IPV4 | 1ull << ADJ_ROOM_ENCAP_L2_SHIFT;
    return bpf_skb_adjust_room(skb, 0, ADJ_ROOM_NET, impossible | ADJ_ROOM_NO_CSUM_RESET) == -EINVAL ? count : 0;
}

// Gives the headers of the packet at `ip` the lengths of its datagram number `index`, which has `payload` bytes. Its
// checksum is left unfinished, so that it can be given back to the kernel.
INLINE void fit_headers(void *ip, bool is_ipv4, u32 index, u32 payload) {
    u16 length = sizeof(struct transport) + payload;
    if (is_ipv4) {
        struct ipv4 *header = ip;
        u16 total = net16(sizeof *header + length), id = net16(net16(header->id) + index);
        // RFC 1624, so that a header which was damaged stays so.
        header->checksum = ~fold((u64)(u16)~header->checksum + (u16)~header->length + total + (u16)~header->id + id);
        header->length = total;
        header->id = id;
        struct transport *udp = (void *)(header + 1);
        udp->length = net16(length);
        if (udp->checksum) udp->checksum = pseudo_sum4(header);
    } else {
        struct ipv6 *header = ip;
        struct transport *udp = (void *)(header + 1);
        header->payload_length = udp->length = net16(length);
        udp->checksum = pseudo_sum6(header);
    }
}
