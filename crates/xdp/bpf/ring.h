// Writing frames into mapped rings, of which there are `RINGS`.
//
// sidelane-ring's `mapped.rs` has the format. A client can write all of its ring, which can cost others no frame.
#pragma once
#include "offloads.h"

enum { LINE = 64, RING_LINES = 16384, MAX_RECEIVE = 14 + 40 + 65535 };

// The ring's state: the lines in use, whether a reader sleeps on the bell or polls the wake-up socket too, and from bit
// 17 the next free line.
enum { USED = 0x7fff, ON_BELL = 0x8000, ON_SOCKET = 0x10000, ASLEEP = ON_BELL | ON_SOCKET, HEAD_SHIFT = 17 };

// How often a writer may lose the race for the state before the ring counts as full.
enum { ATTEMPTS = 32 };

// A record's flags: whether the kernel would skip its checksum, whether it only points into the group ring, and from bit
// 16 the size to which the kernel would split it.
enum { VERIFIED = 1, POINTER = 2, SIZE_SHIFT = 16 };

struct record {
    u64 tag;
    u32 len, flags;
    u8 frame[];
};

enum { FIRST_BYTES = LINE - sizeof(struct record) };

// What its wake-up socket takes, how many packets it has been sent, and the count at which it has no more room.
struct wakeups {
    u32 interface, mark, sent, limit;
};

// Its reader's place in the group ring: whether it has that mapped, the ring's state and its own position after the last
// record that it was given, and how many blocks it has been pointed into.
struct seat {
    u64 is_taken, state, next, pin;
};

struct ring {
    u64 state, salt;
    struct wakeups wakeups;
    struct seat seat;
    // Which of those blocks the reader has got to.
    u64 pin_in_use;
    u64 apart[7];
    u8 lines[RING_LINES][LINE];
    // A record that starts near the end goes on here.
    u8 spill[65536 + 2 * LINE];
};

struct {
    MAP(MAP_ARRAY_OF_MAPS, 0, RINGS, u32, u32);
    struct {
        MAP(MAP_ARRAY, MMAPABLE, 1, u32, struct ring);
    } *values[];
} rings SECTION(".maps");

INLINE u64 lines_for(u64 len) { return (sizeof(struct record) + len + LINE - 1) / LINE; }

INLINE u64 after_reserving(u64 state, u64 lines) { return (state & ~(u64)ASLEEP) + (lines << HEAD_SHIFT | lines); }

// Takes `lines` of the ring, and gives the state from before. The same step takes the reader's wish for the bell, so
// that either it sees these lines before it sleeps or we see its wish.
INLINE bool reserve(struct ring *ring, u64 lines, u64 *before) {
    u64 state = READ_ONCE(ring->state);
#pragma nounroll
    for (int i = 0; i < ATTEMPTS && (state & USED) + lines <= RING_LINES; i++) {
        *before = state;
        state = __sync_val_compare_and_swap(&ring->state, state, after_reserving(state, lines));
        if (state == *before) return 1;
    }
    return 0;
}

INLINE struct record *record_at(struct ring *ring, u64 position) { return (void *)ring->lines[position % RING_LINES]; }

// Stores a word after all that came before.
INLINE void release(u64 *place, u64 word) {
#ifdef ORDERED_STORES
    BARRIER();
    READ_ONCE(*place) = word;
#else
    __sync_lock_test_and_set(place, word);
#endif
}

INLINE void publish(struct ring *ring, struct record *record, u64 position, u32 len, u32 flags) {
    record->len = len;
    record->flags = flags;
    release(&record->tag, position ^ ring->salt);
}

// Copies a frame of `len` bytes, which are at `most` so many. The reader keeps taking the first line, so of a long frame
// that is written last, in one go with its tag. For two lines the second call costs more than that saves.
INLINE void copy_frame(struct __sk_buff *skb, u8 *to, u64 len, u64 most) {
    u64 rest = len - FIRST_BYTES, all = len;
    if (is_in_range(&all, FIRST_BYTES + LINE)) {
        bpf_skb_load_bytes(skb, 0, to, all);
    } else if (is_in_range(&rest, most - FIRST_BYTES)) {
        bpf_skb_load_bytes(skb, FIRST_BYTES, to + FIRST_BYTES, rest);
        bpf_skb_load_bytes(skb, 0, to, FIRST_BYTES);
    }
}

// Writes the time over the destination address: 45 bits of nanoseconds above three ones, least significant byte first.
// No address of a steered frame begins so. Unlike the monotonic clock, TAI is whole seconds from the time of day.
INLINE void stamp(u8 *destination) {
    u64 word = bpf_ktime_get_tai_ns() << 3 | 7;
    for (int i = 0; i < 6; i++) destination[i] = word >> 8 * i;
}

// What follows a noted frame. sidelane-flow's `note.rs` mirrors it.
struct note {
    u64 time, hardware_time;
    u32 interface, latch;
};

// The first byte of a noted frame, with which no address of a steered one begins, and the latch of one that is void.
enum { NOTE_MARK = 5, NOBODY = ~0u };

// How an skb becomes records.
struct parcel {
    u64 position;
    // Each datagram of a merged packet becomes a frame of its own, as it was or would have been on a wire.
    u32 datagrams, headers, size, payload;
    u32 flags;
    u16 is_stamped, is_noted;
    struct note note;
};

enum {
    UDP4_HEADERS = sizeof(struct ethernet) + sizeof(struct ipv4) + sizeof(struct transport),
    UDP6_HEADERS = sizeof(struct ethernet) + sizeof(struct ipv6) + sizeof(struct transport),
};

// Has a plain UDP packet with a `gso_size` split. Returns false if only the kernel can tell how.
INLINE bool split(struct __sk_buff *skb, struct parcel *parcel) {
    parcel->headers = skb->protocol == net16(ETHERTYPE_IPV4) ? UDP4_HEADERS : UDP6_HEADERS;
    parcel->size = skb->gso_size;
    parcel->payload = skb->len - parcel->headers;
    parcel->datagrams = count_datagrams(skb, parcel->payload);
    return parcel->datagrams;
}

// Has a note follow each frame. Returns false if there is no room for that, or if the driver has left an address in the
// place of the time, as igc does.
INLINE bool add_note(struct __sk_buff *skb, struct parcel *parcel, bool wants_time, bool wants_hardware_time) {
    parcel->is_noted = 1;
    parcel->note.time = wants_time ? bpf_ktime_get_tai_ns() : 0;
    parcel->note.hardware_time = wants_hardware_time ? skb->hwtstamp : 0;
    parcel->note.interface = skb->ifindex;
    return skb->len <= MAX_RECEIVE - sizeof parcel->note && (long long)parcel->note.hardware_time >= 0;
}

INLINE u64 lines_with_note(const struct parcel *parcel, u64 len) {
    return lines_for(len + (parcel->is_noted ? sizeof parcel->note : 0));
}

INLINE u64 lines_of(struct __sk_buff *skb, const struct parcel *parcel) {
    if (!unlikely(parcel->datagrams)) return lines_with_note(parcel, skb->len);
    u64 whole = parcel->datagrams - 1, last = parcel->payload - whole * parcel->size;
    return whole * lines_with_note(parcel, parcel->headers + parcel->size) + lines_with_note(parcel, parcel->headers + last);
}

// Begins a record for a frame of `len` bytes. Its last line comes first, as the reader keeps taking the first.
INLINE struct record *begin(struct ring *ring, const struct parcel *parcel, u64 position, u64 len) {
    struct record *record = record_at(ring, position);
    if (unlikely(parcel->is_noted) && is_in_range(&len, MAX_RECEIVE - sizeof parcel->note))
        *(struct note *)(record->frame + len) = parcel->note;
    return record;
}

// Ends one whose frame has been copied.
INLINE void seal(struct ring *ring, const struct parcel *parcel, u64 position, u64 len, u32 flags) {
    struct record *record = record_at(ring, position);
    if (unlikely(parcel->is_stamped)) stamp(record->frame);
    if (unlikely(parcel->is_noted)) {
        len += sizeof parcel->note;
        record->frame[0] = NOTE_MARK;
        if (parcel->note.latch == NOBODY) ((struct ethernet *)record->frame)->type = 0;
    }
    publish(ring, record, position, len, flags);
}

// Not inlined and not static, so that the verifier goes through it once rather than for each datagram.
__attribute__((noinline)) int copy_datagram(struct __sk_buff *skb, struct ring *ring, struct parcel *parcel, u32 index) {
    if (!ring || !parcel) return 0;
    bool is_ipv4 = parcel->headers == UDP4_HEADERS;
    u64 headers = is_ipv4 ? UDP4_HEADERS : UDP6_HEADERS, start = index * parcel->size, left = parcel->payload - start;
    u64 len = left < parcel->size ? left : parcel->size;
    u64 position = (parcel->position + index * lines_with_note(parcel, headers + parcel->size)) & ~0ull >> HEAD_SHIFT;
    struct record *record = begin(ring, parcel, position, headers + len);
    bpf_skb_load_bytes(skb, 0, record->frame, headers);
    if (is_in_range(&len, MAX_RECEIVE - UDP6_HEADERS))
        bpf_skb_load_bytes(skb, headers + start, record->frame + headers, len);
    fit_headers(record->frame + sizeof(struct ethernet), is_ipv4, index, len);
    seal(ring, parcel, position, headers + len, VERIFIED);
    return 0;
}

// Fills the lines that were taken from a ring in this `state`. Its reader may then have to be woken.
INLINE void fill(struct __sk_buff *skb, struct ring *ring, struct parcel *parcel, u64 state) {
    u64 position = state >> HEAD_SHIFT, len = skb->len;
    if (unlikely(parcel->datagrams)) {
        parcel->position = position;
        for (u32 index = 0; index < SEGMENTS && index < parcel->datagrams; index++) copy_datagram(skb, ring, parcel, index);
    } else {
        copy_frame(skb, begin(ring, parcel, position, len)->frame, len, MAX_RECEIVE);
        seal(ring, parcel, position, len, parcel->flags);
    }
}

INLINE void *inner(void *maps, u32 index) {
    void *array = entry(maps, index);
    return array ? entry(array, 0) : 0;
}
