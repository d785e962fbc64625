// Whose an arriving packet is, in any mode.
#pragma once
#include "owners.h"

// A packet, as far as it has been read.
struct packet {
    struct route route;
    u32 protocol;
    // How many datagrams the kernel may make of it, beyond one.
    u32 more;
    bool is_steered;
    // It is an ICMP error about the flow.
    bool error;
    // Only the kernel can make sense of it.
    bool unusual;
};

// What became of a packet that was meant for a lane.
enum outcome { DELIVERED, FULL, UNFIT, ANOTHERS };

INLINE u32 filter(u32 index) {
    u32 *holder = entry(&filters, index);
    return holder ? *holder : 0;
}

// The route of a flow, or else that of its local port. Both functions spoil the key's remote half.
INLINE struct route *look_up4(struct key4 *key) {
    struct route *route = bpf_map_lookup_elem(&flows4, key);
    if (route || !filter(FILTER_PORTS)) return route;
    key->remote = key->remote_port = 0;
    return bpf_map_lookup_elem(&flows4, key);
}

INLINE struct route *look_up6(struct key6 *key) {
    struct route *route = bpf_map_lookup_elem(&flows6, key);
    if (route || !filter(FILTER_PORTS)) return route;
    key->remote = (struct address6){};
    key->remote_port = 0;
    return bpf_map_lookup_elem(&flows6, key);
}

// As those, for a key of either size. Hashing takes 35 ns, so the answer is kept until the agent next edits the maps.
INLINE bool find(void *key, u32 size, struct transport *ports, struct route *found) {
    u32 mix = ports->source ^ ports->destination;
    u64 *words = key, count = size / 8, *latest = entry(&editions, 0);
    struct memo *memo = entry(&memos, (mix ^ mix >> 8) % MEMOS);
    if (!memo || !latest) return 0;
    u64 edition = READ_ONCE(*latest), sequence = READ_ONCE(memo->sequence) & ~1ull;
    BARRIER();
    u64 difference = (memo->edition ^ edition) | (memo->words ^ count);
    for (u32 i = 0; i < count; i++) difference |= memo->key[i] ^ words[i];
    bool is_steered = memo->is_steered;
    *found = memo->route;
    BARRIER();
    if (!unlikely(difference | (READ_ONCE(memo->sequence) ^ sequence))) return is_steered;

    bool is_ours = __sync_val_compare_and_swap(&memo->sequence, sequence, sequence + 1) == sequence;
    if (is_ours)
        for (u32 i = 0; i < count; i++) memo->key[i] = words[i];
    // This adds nothing. It makes the lookup depend on the edition, so that no processor can read that later.
    words[0] += edition >> 63;
    struct route *route = size == sizeof(struct key4) ? look_up4(key) : look_up6(key);
    if (route) *found = *route;
    if (is_ours) {
        memo->edition = edition;
        memo->words = count;
        memo->is_steered = !!route;
        memo->route = *found;
        BARRIER();
        READ_ONCE(memo->sequence) = sequence + 2;
    }
    return route;
}

// The route of the flow on which this host sent a packet.
INLINE bool find_sent4(struct ipv4 *ip, struct transport *header, struct route *found) {
    struct key4 key = {ip->destination, ip->source, header->destination, header->source, ip->protocol};
    return find(&key, sizeof key, header, found);
}

INLINE bool find_sent6(struct ipv6 *ip, struct transport *header, u32 protocol, struct route *found) {
    struct key6 key = {ip->destination, ip->source, header->destination, header->source, protocol};
    return find(&key, sizeof key, header, found);
}

// No flow has a group for its local address. Looking for one would delay a feed, and push the other flows out of the memos.
INLINE void classify4(struct packet *packet, struct ipv4 *ip, void *end) {
    struct transport *header = transport4(ip, end);
    if (!header) return;
    packet->protocol = ip->protocol;
    packet->unusual = !is_plain4(ip, header);
    if (*(u8 *)&ip->destination >> 4 == 0xe) return;
    if (packet->protocol == TCP || packet->protocol == UDP) {
        struct key4 key = {ip->source, ip->destination, header->source, header->destination, packet->protocol};
        packet->is_steered = find(&key, sizeof key, header, &packet->route);
    } else if (packet->protocol == ICMP) {
        u8 type = *(u8 *)header;
        if (type != ICMP_UNREACHABLE && type != ICMP_TIME_EXCEEDED && type != ICMP_PARAMETER_PROBLEM) return;
        struct ipv4 *quoted = (void *)(header + 1);
        if (!(header = transport4(quoted, end))) return;
        packet->protocol = quoted->protocol;
        packet->error = 1;
        packet->is_steered = find_sent4(quoted, header, &packet->route);
    }
}

INLINE void classify6(struct packet *packet, struct ipv6 *ip, void *end) {
    struct transport *header = transport6(ip, end, &packet->protocol);
    if (!header) return;
    packet->unusual = !is_plain6(ip, header, packet->protocol);
    if (*(u8 *)&ip->destination == 0xff) return;
    if (packet->protocol == TCP || packet->protocol == UDP) {
        struct key6 key = {ip->source, ip->destination, header->source, header->destination, packet->protocol};
        packet->is_steered = find(&key, sizeof key, header, &packet->route);
    } else if (packet->protocol == ICMPV6 && *(u8 *)header < ICMPV6_FIRST_INFORMATIONAL) {
        struct ipv6 *quoted = (void *)(header + 1);
        if (!(header = transport6(quoted, end, &packet->protocol))) return;
        packet->error = 1;
        packet->is_steered = find_sent6(quoted, header, packet->protocol, &packet->route);
    }
}

// The number plus one of the lane with the narrowest filter for a frame, or zero.
INLINE u32 capturer(struct ethernet *ethernet, void *end) {
    if (!filter(FILTER_ANY)) return 0;
    void *ip = ethernet + 1;
    u32 holder = 0, type = net16(ethernet->type);
    if (ip + sizeof(struct ipv4) <= end) {
        if (type == ETHERTYPE_IPV4) holder = filter(FILTER_PROTOCOLS + ((struct ipv4 *)ip)->protocol);
        if (type == ETHERTYPE_IPV6) holder = filter(FILTER_PROTOCOLS + ((struct ipv6 *)ip)->next);
    }
    return holder ?: filter(type) ?: filter(FILTER_ALL);
}

// Returns whether the frame is of a steered flow or of a captured class. The latter gets a raw route.
INLINE bool classify(struct packet *packet, struct ethernet *ethernet, void *end) {
    if (ethernet->type == net16(ETHERTYPE_IPV4))
        classify4(packet, (void *)(ethernet + 1), end);
    else if (ethernet->type == net16(ETHERTYPE_IPV6))
        classify6(packet, (void *)(ethernet + 1), end);
    if (packet->is_steered) return 1;
    u32 holder = capturer(ethernet, end);
    packet->route.lane = holder - 1;
    packet->route.flags = RAW;
    return holder;
}

// Whether its lane may have a packet that is addressed to this host.
INLINE bool is_for_lane(struct board *board, const struct packet *packet) {
    if (packet->route.flags & RAW) return 1;
    if (packet->unusual) return 0;
    if (packet->protocol != UDP || packet->error) return 1;
    return !READ_ONCE(board->latches[packet->route.latch]);
}

// Whether a packet that is fit for its lane belongs to another socket by now.
INLINE bool is_anothers(void *context, struct ethernet *ethernet, void *end, const struct packet *packet) {
    return unlikely(packet->route.flags & CONTESTED) && !packet->error &&
           !is_for_owner(context, ethernet, end, packet->route.latch);
}

// Counts a packet that its lane did not get. Returns whether the kernel is to have it, and else it is dropped.
INLINE bool leave(struct board *board, const struct packet *packet, enum outcome outcome, bool is_ours) {
    if (outcome == ANOTHERS) return 1;
    struct lane *lane = &board->lanes[packet->route.lane % LANES];
    // The kernel would answer a segment for a port that it only holds with a reset. TCP sends again what a full ring
    // loses, but nobody does a datagram.
    bool is_raw = packet->route.flags & RAW, is_segment = packet->protocol == TCP && !packet->error;
    if (is_ours && (is_raw || (outcome == FULL && is_segment))) {
        __sync_fetch_and_add(&lane->dropped, 1);
        return 0;
    }
    close_latch(&board->latches[packet->route.latch], 1 + packet->more);
    if (packet->protocol == TCP) __sync_fetch_and_add(&lane->missed, 1);
    return 1;
}
