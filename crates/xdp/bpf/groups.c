// The programs for multicast, in every mode. All of an agent's interfaces share them, so a socket can have groups on each.
//
// `sidelane_groups`, at tcx ingress, gives each member of a group its datagrams, by the group ring or its lane's own. The
// kernel gets a datagram too unless every socket that is owed it has had a copy. `sidelane_member`, the filter of each
// member's socket, then keeps it from those that have. `groups/tables.rs` mirrors the keys and the values.
#include "board.h"
#include "strangers.h"

// A lane that has members has a post: one index into `rings`, `bells` and `boards`.
enum { RINGS = 1024, READERS = 64, CHANNELS = 65536 };
#include "group_ring.h"
#include "wakeup.h"

// A group and a port on an interface. Addresses are as IPv6 has them. A source or its port that is zero stands for any.
struct __attribute__((aligned(8))) channel {
    struct address6 group, source;
    u32 interface;
    u16 port, source_port;
};

struct reader {
    u32 cookie;
    u16 post, latch;
};

enum { OPEN = 1, HAS_OUTSIDER = 2, HAS_SOURCES = 4, WANTS_TIME = 8, WANTS_HARDWARE_TIME = 16, SHARES = 32 };

struct audience {
    u32 count, flags;
    // Of its key and all that it uses.
    u64 sum;
    // In the order of their posts.
    struct reader readers[READERS];
};

// By channel. If that has sources, those that differ from the rest have their own.
struct {
    MAP(MAP_HASH, NO_PREALLOC, CHANNELS, struct channel, struct audience);
} audiences SECTION(".maps");

// The audience that a CPU is serving. Which readers have room set aside, have that for a pointer, get the datagram, or
// sleep, and their rings' states.
struct draft {
    // The flow that the audience is known to be open to, and in which edition of the tables.
    struct channel flow;
    u64 edition;
    struct audience audience;
    u64 reserved, pointed, served, asleep, states[READERS], vouched;
    struct sharing sharing;
};

enum { DRAFTS = 16 };

struct {
    MAP(MAP_PERCPU_ARRAY, 0, DRAFTS, u32, struct draft);
} drafts SECTION(".maps");

// The agent counts it up after each edit of the tables.
struct {
    MAP(MAP_ARRAY, MMAPABLE, 1, u32, u64);
} editions SECTION(".maps");

// Whether the host's policy would pass a source's datagrams, where the audience is not open to all.
struct {
    MAP(MAP_HASH, NO_PREALLOC, CHANNELS, struct channel, u32);
} verdicts SECTION(".maps");

// The flows that lack a verdict, for the agent.
struct {
    ATTRIBUTE(type, MAP_RINGBUF);
    ATTRIBUTE(max_entries, 65536);
} questions SECTION(".maps");

// This host's IPv4 addresses, which the kernel refuses as sources.
struct {
    MAP(MAP_HASH, NO_PREALLOC, CHANNELS, u32, u32);
} locals SECTION(".maps");

// By socket cookie.
struct {
    MAP(MAP_HASH, NO_PREALLOC, LATCHES, u64, struct reader);
} members SECTION(".maps");

struct {
    MAP(MAP_ARRAY_OF_MAPS, 0, RINGS, u32, u32);
    struct {
        MAP(MAP_ARRAY, MMAPABLE, 1, u32, struct board);
    } *values[];
} boards SECTION(".maps");

// The socket that the agent is giving datagrams back to.
struct {
    MAP(MAP_SOCKETS, 0, 1, u32, u32);
} targets SECTION(".maps");

// Who has had a copy of a datagram that is on its way through the kernel. It stays on its CPU meanwhile, and fewer
// than `RECEIPTS` others pass the ingress program before it has arrived.
struct receipt {
    u32 priority, interface, count, cookies[READERS];
    u64 served;
};

// A datagram's priority has the number of its receipt, or says that its audience's latches have counted it.
enum { RECEIPTS = 128, SERVED = 0x51df0000, COUNTED = INJECTED + 3 };

struct {
    MAP(MAP_PERCPU_ARRAY, 0, RECEIPTS, u32, struct receipt);
} receipts SECTION(".maps");

struct {
    MAP(MAP_PERCPU_ARRAY, 0, 1, u32, u32);
} serials SECTION(".maps");

// A hash map may give a replaced value's memory to another key at once. So an audience is used only as a copy whose
// sum is right. Returns 1 for that, 0 if there is none, and -1 if it has just been replaced.
__attribute__((noinline)) int find_audience(struct channel *key, struct audience *copy) {
    struct audience *audience = key ? bpf_map_lookup_elem(&audiences, key) : 0;
    if (!audience || !copy) return 0;
    u32 count = copy->count = READ_ONCE(audience->count);
    u64 sum = (u64)(copy->flags = READ_ONCE(audience->flags)) << 32 | count;
    for (u32 i = 0; i < sizeof *key / sizeof(u64); i++) sum = mix(sum, ((u64 *)key)[i]);
    for (u32 i = 0; i < READERS && i < count; i++)
        sum = mix(sum, ((u64 *)copy->readers)[i] = READ_ONCE(((u64 *)audience->readers)[i]));
    return sum == READ_ONCE(audience->sum) ? 1 : -1;
}

// Sets room aside for a reader, or else counts the datagrams on its latch. No record is begun after the reader has closed
// that latch and then found its rings empty: one that meets the closing is to be made void.
INLINE int book(struct __sk_buff *skb, struct draft *draft, struct parcel *parcel, u32 index) {
    struct reader reader = draft->audience.readers[index % READERS];
    struct board *board = inner(&boards, reader.post);
    struct ring *ring = inner(&rings, reader.post);
    if (!board || !ring) return 0;
    u32 *latch = &board->latches[reader.latch], *pending = &board->copies[reader.latch].pending, count = parcel->datagrams ?: 1;
    u64 bit = 1ull << index % READERS, *state = &draft->states[index % READERS];
    if (parcel->is_noted && !READ_ONCE(*latch)) {
        // Only an addition whose result is used is a barrier on every processor.
        u32 before = __sync_fetch_and_add(pending, count);
        OPAQUE(before);
        enum way way = way_to(ring, reader.post, &draft->sharing);
        bool is_reserved = way != FOLLOWED && reserve(ring, way == POINTED ? 1 : lines_of(skb, parcel), state);
        if (is_reserved) draft->reserved |= bit;
        if (is_reserved && way == POINTED) {
            draft->pointed |= bit;
            seat_anew(reader.post, *state, &draft->sharing);
        }
        if ((is_reserved || way == FOLLOWED) && !READ_ONCE(*latch)) {
            if (way == FOLLOWED) follow(ring, reader.post, reader.latch, &draft->sharing);
            draft->served |= bit;
            return 0;
        }
        __sync_fetch_and_add(pending, -count);
    }
    close_latch(latch, count);
    return 0;
}

__attribute__((noinline)) int book_apart(struct __sk_buff *skb, struct draft *draft, struct parcel *parcel, u32 index) {
    return draft && parcel ? book(skb, draft, parcel, index) : 0;
}

__attribute__((noinline)) int serve(struct __sk_buff *skb, struct draft *draft, struct parcel *parcel, u32 index) {
    index %= READERS;
    if (!draft || !parcel || !(draft->reserved >> index & 1)) return 0;
    struct reader *reader = &draft->audience.readers[index];
    struct ring *ring = inner(&rings, reader->post);
    if (!ring) return 0;
    parcel->note.latch = draft->served >> index & 1 ? reader->latch : NOBODY;
    if (draft->pointed >> index & 1)
        point(ring, draft->states[index], &draft->sharing, reader->post, parcel->note.latch);
    else
        fill(skb, ring, parcel, draft->states[index]);
    draft->asleep |= (u64)!!(draft->states[index] & ASLEEP) << index;
    return 0;
}

// Notes that a reader's filter will not see what it has had a copy of.
INLINE void settle(struct reader *reader, u32 count) {
    struct board *board = inner(&boards, reader->post);
    if (board) __sync_fetch_and_add(&board->copies[reader->latch].pending, -count);
}

__attribute__((noinline)) int write_receipt(struct __sk_buff *skb, struct audience *audience, u64 served) {
    u32 *serial = entry(&serials, 0);
    if (!serial || !audience) return 0;
    u32 priority = SERVED | (__sync_fetch_and_add(serial, 1) & 0xffff), count = audience->count;
    struct receipt *receipt = entry(&receipts, priority % RECEIPTS);
    if (!receipt) return 0;
    receipt->priority = skb->priority = priority;
    receipt->interface = skb->ifindex;
    receipt->count = count;
    receipt->served = served;
    for (u32 i = 0; i < READERS && i < count; i++) receipt->cookies[i] = audience->readers[i].cookie;
    return 0;
}

// Each loop over the readers has a function of its own. The verifier would go through a second for each end of the first.
__attribute__((noinline)) int book_all(struct __sk_buff *skb, struct draft *draft, struct parcel *parcel) {
    for (u32 i = 0; draft && i < READERS && i < READ_ONCE(draft->audience.count); i++) book_apart(skb, draft, parcel, i);
    return 0;
}

// An atomic operation would wait for the stores before it. With none between them, the rings' lines are fetched together.
__attribute__((noinline)) int fill_all(struct __sk_buff *skb, struct draft *draft, struct parcel *parcel) {
    for (u32 i = 0; draft && i < READERS && READ_ONCE(draft->reserved) >> i; i++) serve(skb, draft, parcel, i);
    return 0;
}

// Returns the marks of the wake-up sockets.
__attribute__((noinline)) int wake_all(struct __sk_buff *skb, struct draft *draft, bool is_spent) {
    u32 marks = 0;
    for (u32 i = 0; draft && i < READERS && READ_ONCE(draft->asleep) >> i; i++)
        if (draft->asleep >> i & 1) marks = wake(skb, draft->audience.readers[i].post, draft->states[i], is_spent, marks);
    return marks;
}

__attribute__((noinline)) int settle_all(struct audience *audience, u32 count) {
    for (u32 i = 0; audience && i < READERS && i < READ_ONCE(audience->count); i++) settle(&audience->readers[i], count);
    return 0;
}

// A parcel without a note is only counted.
__attribute__((noinline)) int serve_all(struct __sk_buff *skb, struct draft *draft, struct parcel *parcel, u32 port) {
    if (!draft || !parcel) return TCX_NEXT;
    struct audience *audience = &draft->audience;
    draft->reserved = draft->pointed = draft->served = draft->asleep = draft->sharing.position = 0;
    if (audience->count == 1) {
        // Where the kernel guards returns against speculation, each one on the way to the reader costs 15 ns.
        book(skb, draft, parcel, 0);
        serve(skb, draft, parcel, 0);
    } else {
        if (audience->flags & SHARES && parcel->is_noted && !parcel->datagrams && skb->len <= MAX_SHARED)
            begin_sharing(&draft->sharing, audience->readers[0].post, skb->len, audience->count);
        book_all(skb, draft, parcel);
        if (draft->sharing.position) write_shared(skb, &draft->sharing, parcel);
        fill_all(skb, draft, parcel);
        if (draft->sharing.position) end_sharing();
    }
    bool is_spent = 0;
    if (!parcel->is_noted) {
        skb->priority = COUNTED;
    } else if (may_be_owed(skb, port, draft->vouched) || audience->flags & HAS_OUTSIDER ||
               draft->served != ~0ull >> (64 - audience->count)) {
        write_receipt(skb, audience, draft->served);
    } else {
        settle_all(audience, parcel->datagrams ?: 1);
        is_spent = 1;
    }
    u32 marks = unlikely(draft->asleep) ? wake_all(skb, draft, is_spent) : 0;
    return is_spent ? consume(skb, marks) : TCX_NEXT;
}

INLINE struct address6 mapped(u32 address) {
    struct address6 mapped = {{0, 0, 0, address}};
    ((u16 *)mapped.words)[5] = 0xffff;
    return mapped;
}

// Reads a datagram's flow, unless its source is one that the kernel refuses on any host. Only the kernel can make sense of one
// that is not plain.
INLINE bool read_flow(struct __sk_buff *skb, struct channel *flow, bool *is_plain) {
    void *start = (void *)(long)skb->data + sizeof(struct ethernet), *end = (void *)(long)skb->data_end;
    struct transport *header;
    if (skb->protocol == net16(ETHERTYPE_IPV4)) {
        struct ipv4 *ip = start;
        if (!(header = transport4(ip, end)) || ip->protocol != UDP) return 0;
        u32 source = ip->source;
        u8 first = *(u8 *)&source;
        if (!first || first == 127 || first >= 224) return 0;
        *is_plain = is_plain4(ip, header);
        flow->group = mapped(ip->destination);
        flow->source = mapped(source);
    } else if (skb->protocol == net16(ETHERTYPE_IPV6)) {
        struct ipv6 *ip = start;
        u32 protocol;
        if (!(header = transport6(ip, end, &protocol)) || protocol != UDP) return 0;
        if (*(u8 *)&ip->destination != 0xff || *(u8 *)&ip->source == 0xff || !ip->source.words[0]) return 0;
        *is_plain = is_plain6(ip, header, protocol);
        flow->group = ip->destination;
        flow->source = ip->source;
    } else {
        return 0;
    }
    flow->interface = skb->ifindex;
    flow->port = header->destination;
    flow->source_port = header->source;
    return 1;
}

enum finding { UNHEARD, UNJUDGED, ADMITTED };

// Gives a draft the audience of a flow. That takes three hashes, so the answer is kept for as long as this `edition` lasts.
__attribute__((noinline)) enum finding look_up(struct __sk_buff *skb, struct draft *draft, struct channel *flow, u64 edition) {
    if (!draft || !flow) return UNHEARD;
    struct audience *audience = &draft->audience;
    // The top bit adds nothing. It makes the lookups depend on the edition, so that no processor can read that later.
    struct channel key = {flow->group, {}, flow->interface + (edition >> 63), flow->port};
    u32 source = flow->source.words[3] + (edition >> 63);
    draft->flow.interface = 0;
    if (find_audience(&key, audience) <= 0) return UNHEARD;
    if (skb->protocol == net16(ETHERTYPE_IPV4) && bpf_map_lookup_elem(&locals, &source)) return UNHEARD;
    key.source = flow->source;
    if (unlikely(audience->flags & HAS_SOURCES) && find_audience(&key, audience) < 0) return UNHEARD;
    if (!audience->count) return UNHEARD;
    key.source_port = flow->source_port;
    if (unlikely(!(audience->flags & OPEN))) {
        u32 *verdict = bpf_map_lookup_elem(&verdicts, &key);
        if (!verdict) bpf_ringbuf_output(&questions, &key, sizeof key, 0);
        if (!verdict || !*verdict) return verdict ? UNHEARD : UNJUDGED;
    }
    draft->flow = key;
    draft->edition = edition;
    return ADMITTED;
}

// The kernel looks for no other receiver of a datagram that has its socket.
INLINE int aim(struct __sk_buff *skb) {
    struct bpf_sock *target = entry(&targets, 0);
    if (!target) return TCX_NEXT;
    long error = bpf_sk_assign(skb, target, 0);
    bpf_sk_release(target);
    struct watch *watch = entry(&watches, 0);
    if (watch && !error) __sync_fetch_and_add(&watch->hits, 1);
    return error ? TCX_DROP : TCX_NEXT;
}

SECTION("classifier")
int sidelane_groups(struct __sk_buff *skb) {
    if (skb->pkt_type != PACKET_MULTICAST) return unlikely(skb->priority == AIMED) ? aim(skb) : TCX_NEXT;
    if (skb->vlan_present && skb->vlan_tci & VLAN_ID) return TCX_NEXT;
    reach_headers(skb);
    struct channel flow;
    bool is_plain;
    if (!read_flow(skb, &flow, &is_plain)) return TCX_NEXT;
    struct draft *draft = entry(&drafts, mix(flow.interface << 16 | flow.port, flow.group.words[3]) / (~0ull / DRAFTS + 1));
    if (!draft) return TCX_NEXT;
    struct audience *audience = &draft->audience;
    u64 signature = draft->vouched = vouched(net16(flow.port)), same = signature;
    OPAQUE(same);
    // The index is zero. It depends on the signature, so that no processor can read the edition first.
    u64 *latest = entry(&editions, signature ^ same);
    if (!latest) return TCX_NEXT;
    u64 edition = READ_ONCE(*latest), difference = draft->edition ^ edition;
    for (u32 i = 0; i < sizeof flow / sizeof(u64); i++) difference |= ((u64 *)&flow)[i] ^ ((u64 *)&draft->flow)[i];
    if (difference) {
        enum finding finding = look_up(skb, draft, &flow, edition);
        if (finding == UNHEARD) return TCX_NEXT;
        if (finding == UNJUDGED) is_plain = 0;
    }
    struct parcel parcel = {};
    if (is_plain && unlikely(skb->gso_size)) is_plain = split(skb, &parcel);
    if (is_plain && add_note(skb, &parcel, audience->flags & WANTS_TIME, audience->flags & WANTS_HARDWARE_TIME)) {
        parcel.flags = is_verified(skb, UDP) ? VERIFIED : 0;
    } else {
        parcel.is_noted = 0;
        parcel.datagrams = skb->gso_segs;
    }
    return serve_all(skb, draft, &parcel, net16(flow.port));
}

// At tcx egress. But on the loopback interface, an aimed datagram is the copy of one that is sent, which must not leave.
SECTION("classifier")
int sidelane_withhold(struct __sk_buff *skb) {
    enum { LOOPBACK = 1 };
    return unlikely(skb->priority == AIMED) && skb->ifindex != LOOPBACK ? TCX_DROP : TCX_NEXT;
}

enum fate { UNKNOWN, IS_COUNTED, IS_SERVED };

INLINE enum fate fate(struct __sk_buff *skb, u32 cookie) {
    u32 priority = skb->priority;
    if (priority == COUNTED) return IS_COUNTED;
    struct receipt *receipt = entry(&receipts, priority % RECEIPTS);
    if (!receipt || receipt->priority != priority || receipt->interface != skb->ingress_ifindex) return UNKNOWN;
    for (u32 i = 0; i < READERS && i < receipt->count; i++)
        if (receipt->cookies[i] == cookie) return receipt->served >> i & 1 ? IS_SERVED : IS_COUNTED;
    return UNKNOWN;
}

// It also has the latch count all else that enters the socket, so that its reader keeps the order of arrival.
SECTION("socket")
int sidelane_member(struct __sk_buff *skb) {
    u64 cookie = bpf_get_socket_cookie(skb);
    enum fate known = fate(skb, cookie);
    struct reader *reader = known == IS_COUNTED ? 0 : bpf_map_lookup_elem(&members, &cookie);
    struct board *board = reader ? inner(&boards, reader->post) : 0;
    if (board) {
        u16 latch = reader->latch;
        u32 count = skb->gso_size && skb->gso_segs ? skb->gso_segs : 1;
        if (known == IS_SERVED) {
            __sync_fetch_and_add(&board->copies[latch].filtered, 1);
            __sync_fetch_and_add(&board->copies[latch].pending, -count);
        } else {
            close_latch(&board->latches[latch], count);
        }
    }
    return known == IS_SERVED ? DROP : ACCEPT;
}

__attribute__((noinline)) int tell_post(u32 post) {
    struct board *board = inner(&boards, post);
    if (board) __sync_fetch_and_add(&board->changes, 1);
    return 0;
}

// The filter of a netlink socket that hears of this host's joins. It runs within the call that joins, so a sender in a
// lane knows before its next datagram that a copy may be owed.
SECTION("socket")
int sidelane_joins(struct __sk_buff *skb) {
    for (u32 post = 0; post < RINGS; post++) tell_post(post);
    return DROP;
}
