// The programs of the `tc` mode: `sidelane_copy`, at tcx ingress, copies frames into their lanes' mapped rings.
//
// sidelane-ring's `mapped.rs` has the format. A client can write all of its ring, which can cost it only its own frames.
#include "mute.h"
#include "offloads.h"

enum { LINE = 64, RING_LINES = 16384, MAX_RECEIVE = 14 + 40 + 65535 };

// The ring's state: the lines in use, whether the reader wants the bell rung, and from bit 16 the next free line.
enum { USED = 0x7fff, ASLEEP = 0x8000, HEAD_SHIFT = 16 };

// How often a writer may lose the race for the state before the ring counts as full.
enum { ATTEMPTS = 32 };

// A record's flags: whether the kernel would skip its checksum, and from bit 16 the size to which it would split it.
enum { VERIFIED = 1, SIZE_SHIFT = 16 };

struct record {
    u64 tag;
    u32 len, flags;
    u8 frame[];
};

enum { FIRST_BYTES = LINE - sizeof(struct record) };

struct ring {
    u64 state, salt, apart[14];
    u8 lines[RING_LINES][LINE];
    // A record that starts near the end goes on here.
    u8 spill[65536 + 2 * LINE];
};

struct {
    MAP(MAP_ARRAY_OF_MAPS, 0, LANES, u32, u32);
    struct {
        MAP(MAP_ARRAY, MMAPABLE, 1, u32, struct ring);
    } *values[];
} rings SECTION(".maps");

struct {
    MAP(MAP_ARRAY_OF_MAPS, 0, LANES, u32, u32);
    struct {
        ATTRIBUTE(type, MAP_RINGBUF);
        ATTRIBUTE(max_entries, 65536);
    } *values[];
} bells SECTION(".maps");

INLINE u64 lines_for(u64 len) { return (sizeof(struct record) + len + LINE - 1) / LINE; }

// Takes `lines` of the ring, and gives the state from before. The same step takes the reader's wish for the bell, so
// that either it sees these lines before it sleeps or we see its wish.
INLINE bool reserve(struct ring *ring, u64 lines, u64 *before) {
    u64 state = READ_ONCE(ring->state);
#pragma nounroll
    for (int i = 0; i < ATTEMPTS && (state & USED) + lines <= RING_LINES; i++) {
        *before = state;
        state = __sync_val_compare_and_swap(&ring->state, state, (state & ~(u64)ASLEEP) + (lines << HEAD_SHIFT | lines));
        if (state == *before) return 1;
    }
    return 0;
}

INLINE struct record *record_at(struct ring *ring, u64 position) { return (void *)ring->lines[position % RING_LINES]; }

INLINE void publish(struct ring *ring, struct record *record, u64 position, u32 len, u32 flags) {
    record->len = len;
    record->flags = flags;
    u64 tag = position ^ ring->salt;
#ifdef ORDERED_STORES
    BARRIER();
    READ_ONCE(record->tag) = tag;
#else
    __sync_lock_test_and_set(&record->tag, tag);
#endif
}

// Each datagram of a merged packet becomes a frame of its own, as it was or would have been on a wire.
struct split {
    u64 position;
    u32 headers, size, payload, is_stamped;
};

enum {
    UDP4_HEADERS = sizeof(struct ethernet) + sizeof(struct ipv4) + sizeof(struct transport),
    UDP6_HEADERS = sizeof(struct ethernet) + sizeof(struct ipv6) + sizeof(struct transport),
};

// Not inlined and not static, so that the verifier goes through it once rather than for each datagram.
__attribute__((noinline)) int copy_datagram(struct __sk_buff *skb, struct ring *ring, struct split *split, u32 index) {
    if (!ring || !split) return 0;
    bool is_ipv4 = split->headers == UDP4_HEADERS;
    u64 headers = is_ipv4 ? UDP4_HEADERS : UDP6_HEADERS, start = index * split->size, left = split->payload - start;
    u64 len = left < split->size ? left : split->size;
    u64 position = split->position + index * lines_for(headers + split->size);
    struct record *record = record_at(ring, position);
    bpf_skb_load_bytes(skb, 0, record->frame, headers);
    if (is_in_range(&len, MAX_RECEIVE - UDP6_HEADERS))
        bpf_skb_load_bytes(skb, headers + start, record->frame + headers, len);
    fit_headers(record->frame + sizeof(struct ethernet), is_ipv4, index, len);
    if (split->is_stamped) stamp(record->frame);
    publish(ring, record, position & ~0ull >> HEAD_SHIFT, headers + len, VERIFIED);
    return 0;
}

// The same, or Linux 6.12 would go through it for each way to classify a packet: ten times the work.
__attribute__((noinline)) enum outcome copy(struct __sk_buff *skb, const struct packet *packet) {
    if (!packet) return UNFIT;
    if (is_anothers(skb, (void *)(long)skb->data, (void *)(long)skb->data_end, packet)) return ANOTHERS;
    void *array = entry(&rings, packet->route.lane);
    struct ring *ring = array ? entry(array, 0) : 0;
    if (unlikely(!ring || skb->len > MAX_RECEIVE)) return UNFIT;
    bool is_plain = !packet->unusual && !packet->error && (packet->protocol == TCP || packet->protocol == UDP);
    bool is_stamped = packet->route.flags & STAMPED;
    u64 state;
    struct split split;
    u64 count = 0;
    if (unlikely(skb->gso_size && is_plain && packet->protocol == UDP)) {
        u32 headers = skb->protocol == net16(ETHERTYPE_IPV4) ? UDP4_HEADERS : UDP6_HEADERS;
        split = (struct split){0, headers, skb->gso_size, skb->len - headers, is_stamped};
        count = count_datagrams(skb, split.payload);
        // The kernel gets nothing of a raw route, so its lane has to split the packet.
        if (!count && !(packet->route.flags & RAW)) return UNFIT;
    }
    if (unlikely(count)) {
        u64 last = split.payload - (count - 1) * split.size;
        if (!reserve(ring, (count - 1) * lines_for(split.headers + split.size) + lines_for(split.headers + last), &state))
            return FULL;
        split.position = state >> HEAD_SHIFT;
        for (u32 index = 0; index < SEGMENTS && index < count; index++) copy_datagram(skb, ring, &split, index);
    } else {
        u32 flags = is_plain && is_verified(skb, packet->protocol) ? VERIFIED : 0;
        // UDP without a count is one datagram, which the kernel would fragment.
        if (unlikely(skb->gso_size) && (packet->protocol != UDP || skb->gso_segs)) flags |= skb->gso_size << SIZE_SHIFT;
        u64 len = skb->len;
        if (unlikely(!is_in_range(&len, MAX_RECEIVE))) return UNFIT;
        if (!reserve(ring, lines_for(len), &state)) return FULL;
        struct record *record = record_at(ring, state >> HEAD_SHIFT);
        // The reader keeps taking the first line, so that is written last and in one go with its tag.
        u64 rest = len - FIRST_BYTES;
        if (is_in_range(&rest, MAX_RECEIVE - FIRST_BYTES)) {
            bpf_skb_load_bytes(skb, FIRST_BYTES, record->frame + FIRST_BYTES, rest);
            bpf_skb_load_bytes(skb, 0, record->frame, FIRST_BYTES);
        } else {
            bpf_skb_load_bytes(skb, 0, record->frame, len);
        }
        if (unlikely(is_stamped)) stamp(record->frame);
        publish(ring, record, state >> HEAD_SHIFT, len, flags);
    }
    void *bell;
    if (unlikely(state & ASLEEP) && (bell = entry(&bells, packet->route.lane)))
        bpf_ringbuf_output(bell, &state, sizeof state, RB_FORCE_WAKEUP);
    return DELIVERED;
}

SECTION("classifier")
int sidelane_copy(struct __sk_buff *skb) {
    // A tagged frame is a VLAN device's, and a looped-back datagram has no Ethernet header.
    u32 kind = skb->pkt_type;
    if (unlikely(kind == PACKET_LOOPBACK || (skb->vlan_present && skb->vlan_tci & VLAN_ID))) return TCX_NEXT;
    reach_headers(skb);
    struct ethernet *ethernet = (void *)(long)skb->data;
    void *end = (void *)(long)skb->data_end;
    struct board *board = entry(&boards, 0);
    struct packet packet = {};
    if (!board || (void *)(ethernet + 1) > end || !classify(&packet, ethernet, end)) return TCX_NEXT;

    // The kernel's own verdict, since a bond may receive on the addresses of its ports.
    bool is_ours = !packet.is_steered || kind == PACKET_HOST || (packet.protocol == UDP && kind != PACKET_OTHERHOST);
    enum outcome outcome = is_ours && is_for_lane(board, &packet) ? copy(skb, &packet) : UNFIT;
    // tcx has no verdict for a packet that was consumed: it takes `TC_ACT_STOLEN` for "next".
    if (outcome == DELIVERED) return TCX_DROP;
    if (packet.protocol == UDP && skb->gso_segs) packet.more = skb->gso_segs - 1;
    return leave(board, &packet, outcome, is_ours) ? TCX_NEXT : TCX_DROP;
}
