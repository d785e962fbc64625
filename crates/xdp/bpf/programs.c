// The programs of an interface: `sidelane_steer` or `sidelane_linear` at XDP, and `sidelane_mute` at tcx egress.
#include "maps.h"

// The kernel lends `bpf_probe_read_kernel` only to programs whose licence is compatible with the GPL.
char licence[] SECTION("license") = "Dual MIT/GPL";

// Set by the loader: whether datagrams can arrive merged, as in generic mode, and the kernel's BTF can tell.
const volatile u32 detect_merging = 0;

// The bytes that a frame takes of a packet, the longest packet that a client joins, and a full Ethernet frame.
enum { FRAME_PAYLOAD = 2048 - 256, MAX_RECEIVE = 14 + 40 + 65535, FULL_FRAME = 1514 };

// A longer packet is dear to make in one piece.
enum { LARGE = 4096 };

// A packet of a steered flow.
struct packet {
    struct route *route;
    u32 protocol;
    // It is an ICMP error about the flow.
    bool error;
    // Only the kernel can make sense of it.
    bool unusual;
};

// Whether the sender's UDP_SEGMENT packed several datagrams behind this header. Only the skb knows. `sum` is that of
// the two addresses, as 32-bit words.
INLINE bool is_merged(struct xdp_md *context, const struct transport *udp, u64 sum) {
    if (!detect_merging) return 0;
    // A sender that merges leaves the pseudo-header's sum in the checksum field. Merging by GRO does not always, but
    // is seldom forwarded to us, so it is looked for only in packets that are too long to be one.
    sum += net16(UDP) + udp->length;
    sum = (sum & 0xffffffff) + (sum >> 32);
    for (int i = 0; i < 3; i++) sum = (sum & 0xffff) + (sum >> 16);
    if (sum != udp->checksum && net16(udp->length) <= FULL_FRAME) return 0;

    struct xdp_buff *buffer = (void *)context;
    void *start;
    u32 size;
    u16 segment;
    if (bpf_probe_read_kernel(&start, sizeof start, &buffer->data_hard_start)) return 1;
    if (bpf_probe_read_kernel(&size, sizeof size, &buffer->frame_sz)) return 1;
    struct skb_shared_info *shared = start + size - ((kernel_sizeof(struct skb_shared_info) + 63) & ~63);
    return bpf_probe_read_kernel(&segment, sizeof segment, &shared->gso_size) || segment;
}

// The transport header after an IPv4 header. A later fragment has none.
INLINE struct transport *transport4(struct ipv4 *ip, void *end) {
    if ((void *)(ip + 1) > end || ip->fragment & net16(IPV4_OFFSET)) return 0;
    struct transport *header = (void *)ip + ipv4_header_length(ip);
    return (void *)(header + 1) > end ? 0 : header;
}

// The transport header after an IPv6 header and its extensions. A later fragment has none.
INLINE struct transport *transport6(struct ipv6 *ip, void *end, u32 *protocol) {
    if ((void *)(ip + 1) > end) return 0;
    void *at = ip + 1;
    u8 next = ip->next;
    for (int i = 0; i < EXTENSIONS && unlikely(is_extension(next)); i++) {
        struct extension *header = at;
        if ((void *)(header + 1) > end || (next == FRAGMENT && header->fragment & net16(IPV6_OFFSET))) return 0;
        at += extension_length(next, header);
        next = header->next;
    }
    *protocol = next;
    return at + sizeof(struct transport) > end ? 0 : at;
}

INLINE u32 filter(u32 index) {
    u32 *entry = bpf_map_lookup_elem(&filters, &index);
    return entry ? *entry : 0;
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
INLINE struct route *find(struct xdp_md *context, struct board *board, void *key, u32 size, struct transport *ports) {
    u64 *words = key, count = size / 8, edition = READ_ONCE(board->edition);
    u32 mix = ports->source ^ ports->destination, queue = context->rx_queue_index;
    u32 place = queue * MEMOS_PER_QUEUE + (mix ^ mix >> 8 ^ mix >> 11) % MEMOS_PER_QUEUE;
    struct memo *memo = bpf_map_lookup_elem(&memos, &place);
    if (memo) {
        u64 difference = (memo->edition ^ edition) | (memo->words ^ count);
        for (u32 i = 0; i < count; i++) difference |= memo->key[i] ^ words[i];
        if (!unlikely(difference)) return memo->is_steered ? &memo->route : 0;
        memo->edition = edition;
        memo->words = count;
        for (u32 i = 0; i < count; i++) memo->key[i] = words[i];
    }
    // This adds nothing. It makes the lookup depend on the edition, so that no processor can read that later.
    words[0] += edition >> 63;
    struct route *route = size == sizeof(struct key4) ? look_up4(key) : look_up6(key);
    if (memo && (memo->is_steered = !!route)) memo->route = *route;
    return route;
}

INLINE struct packet classify4(struct xdp_md *context, struct board *board, struct ipv4 *ip, void *end) {
    struct packet packet = {};
    struct transport *header = transport4(ip, end);
    if (!header) return packet;
    packet.protocol = ip->protocol;
    // A sender of packets above 64 KB leaves the length zero.
    packet.unusual = ip->version_and_length != IPV4_PLAIN || ip->fragment & net16(IPV4_MORE_FRAGMENTS) || !ip->length;
    if (packet.protocol == TCP || packet.protocol == UDP) {
        struct key4 key = {ip->source, ip->destination, header->source, header->destination, packet.protocol};
        packet.route = find(context, board, &key, sizeof key, header);
        if (packet.route && packet.protocol == UDP && !packet.unusual)
            packet.unusual = net16(header->length) + sizeof *ip != net16(ip->length) ||
                             is_merged(context, header, (u64)ip->source + ip->destination);
    } else if (packet.protocol == ICMP) {
        u8 type = *(u8 *)header;
        if (type != ICMP_UNREACHABLE && type != ICMP_TIME_EXCEEDED && type != ICMP_PARAMETER_PROBLEM) return packet;
        struct ipv4 *quoted = (void *)(header + 1);
        if (!(header = transport4(quoted, end))) return packet;
        packet.protocol = quoted->protocol;
        packet.error = 1;
        struct key4 key = {quoted->destination, quoted->source, header->destination, header->source, packet.protocol};
        packet.route = find(context, board, &key, sizeof key, header);
    }
    return packet;
}

INLINE struct packet classify6(struct xdp_md *context, struct board *board, struct ipv6 *ip, void *end) {
    struct packet packet = {};
    struct transport *header = transport6(ip, end, &packet.protocol);
    if (!header) return packet;
    packet.unusual = ip->next != packet.protocol || !ip->payload_length;
    if (packet.protocol == TCP || packet.protocol == UDP) {
        struct key6 key = {ip->source, ip->destination, header->source, header->destination, packet.protocol};
        packet.route = find(context, board, &key, sizeof key, header);
        if (packet.route && packet.protocol == UDP && !packet.unusual) {
            u64 sum = 0;
            for (int i = 0; i < 4; i++) sum += (u64)ip->source.words[i] + key.local.words[i];
            packet.unusual = header->length != ip->payload_length || is_merged(context, header, sum);
        }
    } else if (packet.protocol == ICMPV6 && *(u8 *)header < ICMPV6_FIRST_INFORMATIONAL) {
        struct ipv6 *quoted = (void *)(header + 1);
        if (!(header = transport6(quoted, end, &packet.protocol))) return packet;
        packet.error = 1;
        struct key6 key = {quoted->destination, quoted->source, header->destination, header->source, packet.protocol};
        packet.route = find(context, board, &key, sizeof key, header);
    }
    return packet;
}

// Redirects a packet to its lane's socket on this queue. The kernel drops what a ring has no room for: TCP sends
// that again, but nobody does a datagram.
INLINE bool redirect(struct xdp_md *context, struct board *board, u64 len, u32 lane, bool may_drop) {
    u64 queue = context->rx_queue_index;
    if (unlikely(queue >= QUEUES || len > MAX_RECEIVE)) return 0;
    struct gauge *gauge = &board->gauges[lane][queue];
    u32 descriptors = unlikely(len > FRAME_PAYLOAD) ? ((u32)len + FRAME_PAYLOAD - 1) / FRAME_PAYLOAD : 1;
    u32 count = __sync_fetch_and_add(&gauge->redirected, descriptors) + descriptors;
    if (!may_drop && unlikely((int)(READ_ONCE(gauge->limit) - count) < 0))
        board->lanes[lane].refused = 1;
    else if (bpf_redirect_map(&sockets, lane * QUEUES + queue, XDP_PASS) == XDP_REDIRECT)
        return 1;
    __sync_fetch_and_add(&gauge->redirected, -descriptors);
    return 0;
}

// Writes the time over the destination address: 45 bits of nanoseconds above three ones, least significant byte first.
// No address of a steered frame begins so. Unlike the monotonic clock, TAI is whole seconds from the time of day.
INLINE void stamp(struct ethernet *ethernet) {
    u64 word = bpf_ktime_get_tai_ns() << 3 | 7;
    for (int i = 0; i < 6; i++) ((u8 *)ethernet->destination)[i] = word >> 8 * i;
}

// Gives a frame of no steered flow to the lane with the narrowest filter for it.
INLINE int capture(struct xdp_md *context, struct ethernet *ethernet, void *end) {
    void *ip = ethernet + 1;
    u32 holder = 0, type = net16(ethernet->type);
    if (ip + sizeof(struct ipv4) <= end) {
        if (type == ETHERTYPE_IPV4) holder = filter(FILTER_PROTOCOLS + ((struct ipv4 *)ip)->protocol);
        if (type == ETHERTYPE_IPV6) holder = filter(FILTER_PROTOCOLS + ((struct ipv6 *)ip)->next);
    }
    if (!holder && !(holder = filter(type)) && !(holder = filter(FILTER_ALL))) return XDP_PASS;
    // No datagram of such a lane heeds the gauge, so it is not counted. The kernel drops what the ring has no room for.
    u32 queue = context->rx_queue_index;
    return queue < QUEUES ? bpf_redirect_map(&sockets, (holder - 1) * QUEUES + queue, XDP_PASS) : XDP_PASS;
}

INLINE int steer(struct xdp_md *context, u64 len) {
    struct ethernet *ethernet = (void *)(long)context->data;
    void *end = (void *)(long)context->data_end, *ip = ethernet + 1;
    u32 first = 0;
    struct board *board = bpf_map_lookup_elem(&boards, &first);
    if (!board || ip > end) return XDP_PASS;
    if (unlikely(len > LARGE) && !board->has_seen_large) board->has_seen_large = 1;
    struct packet packet = {};
    if (ethernet->type == net16(ETHERTYPE_IPV4))
        packet = classify4(context, board, ip, end);
    else if (ethernet->type == net16(ETHERTYPE_IPV6))
        packet = classify6(context, board, ip, end);
    if (!packet.route) return capture(context, ethernet, end);

    u32 lane = packet.route->lane % LANES;
    u32 *latch = &board->latches[packet.route->latch % LATCHES];
    u16 *to = ethernet->destination, *mac = packet.route->mac;
    bool ours = !((to[0] ^ mac[0]) | (to[1] ^ mac[1]) | (to[2] ^ mac[2]));
    // The kernel would answer a segment for a port that it only holds with a reset.
    u8 flags = packet.route->flags;
    if (ours && flags & RAW) return redirect(context, board, len, lane, 1) ? XDP_REDIRECT : XDP_DROP;
    bool latched = packet.protocol == UDP && !packet.error && (READ_ONCE(*latch) || flags & DIVERTED);
    bool may_drop = packet.protocol == TCP && !packet.error;
    if (ours && !latched && !packet.unusual && redirect(context, board, len, lane, may_drop)) {
        if (unlikely(flags & STAMPED)) stamp(ethernet);
        return XDP_REDIRECT;
    }

    // A latch that wraps must not open.
    if (__sync_fetch_and_add(latch, 1) == ~0u) __sync_fetch_and_add(latch, 1);
    if (packet.protocol == TCP) __sync_fetch_and_add(&board->lanes[lane].missed, 1);
    return XDP_PASS;
}

SECTION("xdp.frags")
int sidelane_steer(struct xdp_md *context) {
    return steer(context, bpf_xdp_get_buff_len(context));
}

// The same for packets in one piece, as generic XDP makes them for a program that takes no others. `variants.rs` has
// the reason.
SECTION("xdp")
int sidelane_linear(struct xdp_md *context) {
    return steer(context, (u64)context->data_end - context->data);
}

// At egress the headers may lie outside the skb's linear part, so they are copied out.
#define LOAD(skb, offset, place) (bpf_skb_load_bytes(skb, offset, &(place), sizeof(place)) == 0)

INLINE struct route *outgoing4(struct __sk_buff *skb) {
    struct ipv4 ip;
    struct transport tcp;
    if (!LOAD(skb, sizeof(struct ethernet), ip) || ip.protocol != TCP || ip.fragment & net16(IPV4_OFFSET)) return 0;
    if (!LOAD(skb, sizeof(struct ethernet) + ipv4_header_length(&ip), tcp)) return 0;
    struct key4 key = {ip.destination, ip.source, tcp.destination, tcp.source, TCP};
    return bpf_map_lookup_elem(&flows4, &key);
}

INLINE struct route *outgoing6(struct __sk_buff *skb) {
    struct ipv6 ip;
    struct transport tcp;
    if (!LOAD(skb, sizeof(struct ethernet), ip)) return 0;
    u32 offset = sizeof(struct ethernet) + sizeof ip;
    u8 next = ip.next;
    for (int i = 0; i < EXTENSIONS && is_extension(next); i++) {
        struct extension header;
        if (!LOAD(skb, offset, header) || (next == FRAGMENT && header.fragment & net16(IPV6_OFFSET))) return 0;
        offset += extension_length(next, &header);
        next = header.next;
    }
    if (next != TCP || !LOAD(skb, offset, tcp)) return 0;
    struct key6 key = {ip.destination, ip.source, tcp.destination, tcp.source, TCP};
    return bpf_map_lookup_elem(&flows6, &key);
}

SECTION("classifier")
int sidelane_mute(struct __sk_buff *skb) {
    struct route *route = 0;
    if (unlikely(skb->priority == LOOP_ONLY)) return TCX_DROP;
    if (skb->vlan_present) return TCX_NEXT;
    if (skb->protocol == net16(ETHERTYPE_IPV4))
        route = outgoing4(skb);
    else if (skb->protocol == net16(ETHERTYPE_IPV6))
        route = outgoing6(skb);
    return route && route->flags & MUTED ? TCX_DROP : TCX_NEXT;
}
