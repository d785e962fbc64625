// The headers on the wire. Their fields are in the network's byte order.
#pragma once
#include "kernel.h"

enum { ETHERTYPE_IPV4 = 0x0800, ETHERTYPE_IPV6 = 0x86dd };
enum { HOP_BY_HOP = 0, ICMP = 1, TCP = 6, UDP = 17, ROUTING = 43, FRAGMENT = 44, ICMPV6 = 58, DESTINATION = 60 };
enum { ICMP_UNREACHABLE = 3, ICMP_TIME_EXCEEDED = 11, ICMP_PARAMETER_PROBLEM = 12, ICMPV6_FIRST_INFORMATIONAL = 128 };
enum { IPV4_PLAIN = 0x45, IPV4_MORE_FRAGMENTS = 0x2000, IPV4_OFFSET = 0x1fff, IPV6_OFFSET = 0xfff8 };

enum { VLAN_ID = 0xfff, TCP_HEADER = 20, TCP_CHECKSUM = 16, UDP_CHECKSUM = 6 };

// The priority of the packets that the agent gives to its own host, and of those among them that are addressed to a group
// and meant for one socket. sidelane-linux mirrors them.
enum { INJECTED = 0x51de1a9e, AIMED = INJECTED + 2 };

// How many IPv6 extension headers are searched for the ports.
enum { EXTENSIONS = 6 };

struct ethernet {
    u16 destination[3], source[3], type;
};

struct ipv4 {
    u8 version_and_length, traffic_class;
    u16 length, id, fragment;
    u8 hop_limit, protocol;
    u16 checksum;
    u32 source, destination;
};

struct address6 {
    u32 words[4];
};

struct ipv6 {
    u32 version_and_label;
    u16 payload_length;
    u8 next, hop_limit;
    struct address6 source, destination;
};

struct extension {
    u8 next, length;
    u16 fragment;
};

// The first eight bytes of any transport header. Only UDP has the last two fields.
struct transport {
    u16 source, destination, length, checksum;
};

INLINE u32 ipv4_header_length(const struct ipv4 *ip) { return (ip->version_and_length & 15) * 4; }

INLINE bool is_extension(u8 protocol) {
    return protocol == HOP_BY_HOP || protocol == ROUTING || protocol == FRAGMENT || protocol == DESTINATION;
}

INLINE u32 extension_length(u8 protocol, const struct extension *header) {
    return protocol == FRAGMENT ? 8 : (header->length + 1) * 8;
}

INLINE u16 fold(u64 sum) {
    sum = (sum & 0xffffffff) + (sum >> 32);
    for (int i = 0; i < 3; i++) sum = (sum & 0xffff) + (sum >> 16);
    return sum;
}

// The transport header after an IPv4 header. A later fragment has none.
INLINE struct transport *transport4(struct ipv4 *ip, void *end) {
    if ((void *)(ip + 1) > end || ip->fragment & net16(IPV4_OFFSET)) return 0;
    struct transport *header = (void *)ip + ipv4_header_length(ip);
    return (void *)(header + 1) > end ? 0 : header;
}

// Whether a packet has no options, is no fragment, and has lengths that agree. A sender of packets above 64 KB leaves
// the length zero.
INLINE bool is_plain4(const struct ipv4 *ip, const struct transport *header) {
    if (ip->version_and_length != IPV4_PLAIN || ip->fragment & net16(IPV4_MORE_FRAGMENTS) || !ip->length) return 0;
    return ip->protocol != UDP || net16(header->length) + sizeof *ip == net16(ip->length);
}

INLINE bool is_plain6(const struct ipv6 *ip, const struct transport *header, u32 protocol) {
    return ip->next == protocol && ip->payload_length && (protocol != UDP || header->length == ip->payload_length);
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
