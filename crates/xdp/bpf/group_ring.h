// Writing a datagram once for several lanes. sidelane-ring's `group.rs` says how they read it.
//
// One program at a time writes. Whoever cannot, and any lane that cannot be served so, gets a copy in its own ring.
#pragma once
#include "ring.h"

// A lane's seat is its post. Each seat holds `PINS` blocks and each stream one, so a stream that has let go finds one free.
enum { SEATS = 32, PINS = 3, BLOCKS = SEATS * (PINS + 1), BLOCK_LINES = 256, GROUP_LINES = BLOCKS * BLOCK_LINES };
enum { MAX_SHARED = 2048 };

// Its tag is its position. The frame is followed by its note, and that by a latch for each of the `seats`.
struct shared_record {
    u64 tag;
    u32 seats;
    u16 len;
    u8 lines, flags;
    u8 frame[];
};

// In a lane's own ring, in the place of a frame.
struct pointer {
    u64 position, pin;
    u32 seat, latch;
};

// A position is the number of a line, below a serial number that each use of a block has.
struct group_ring {
    // It is odd while a program writes.
    u64 sequence;
    u64 serial;
    // Where each stream goes on. An audience uses that of its first seat.
    u64 heads[SEATS];
    // Each is a block's number plus one, or zero.
    u8 pins[SEATS][PINS];
    u8 holders[BLOCKS];
    u8 apart[16];
    u8 lines[GROUP_LINES][LINE];
    // Only the verifier cannot tell that no record leaves its block.
    u8 spill[2 * MAX_SHARED];
};

struct {
    MAP(MAP_ARRAY_OF_MAPS, 0, 1, u32, u32);
    struct {
        MAP(MAP_ARRAY, MMAPABLE, 1, u32, struct group_ring);
    } *values[];
} group_rings SECTION(".maps");

// The record that a CPU is about to write, unless its position is zero.
struct sharing {
    u64 position;
    u32 stream, lines;
    // The seats that get it, and those of them that come to it without a pointer.
    u32 seated, following;
    u32 count;
    u16 latches[SEATS];
};

INLINE u32 block_of(u64 position) {
    u64 block = position / BLOCK_LINES % BLOCKS;
    OPAQUE(block);
    return block % BLOCKS;
}

// Gives a stream the first free block, so that few are in use and stay in the caches.
__attribute__((noinline)) int renew(u32 stream) {
    struct group_ring *ring = inner(&group_rings, 0);
    if (!ring) return 0;
    u64 *head = &ring->heads[stream % SEATS], block = 0;
    if (*head) ring->holders[block_of(*head)]--;
    while (block < BLOCKS - 1 && ring->holders[block]) block++;
    ring->holders[block]++;
    *head = ++ring->serial * GROUP_LINES + block * BLOCK_LINES;
    return 0;
}

// Finds room for a frame of `len` bytes to so many readers, unless another program is writing. `end_sharing` must follow.
__attribute__((noinline)) int begin_sharing(struct sharing *sharing, u32 stream, u32 len, u32 readers) {
    struct group_ring *ring = inner(&group_rings, 0);
    if (!ring || !sharing) return 0;
    u64 sequence = READ_ONCE(ring->sequence) & ~1ull, *head = &ring->heads[stream % SEATS];
    if (__sync_val_compare_and_swap(&ring->sequence, sequence, sequence + 1) != sequence) return 0;
    sharing->lines = lines_for(len + sizeof(struct note) + readers * sizeof(u16));
    // A reader goes on to look at the line after the last record, which must be of the same block.
    if (!*head || *head % BLOCK_LINES + sharing->lines >= BLOCK_LINES) renew(stream);
    sharing->position = *head;
    sharing->stream = stream;
    sharing->seated = sharing->following = sharing->count = 0;
    return 0;
}

// How a lane gets a datagram.
enum way { COPIED, FOLLOWED, POINTED };

INLINE bool is_in_block(const struct seat *seat, const struct sharing *sharing) {
    return seat->next / BLOCK_LINES == sharing->position / BLOCK_LINES;
}

// A lane follows from one record to the next for as long as nothing happens in its own ring: a frame there, or its sleep.
INLINE enum way way_to(struct ring *ring, u32 post, const struct sharing *sharing) {
    struct seat *seat = &ring->seat;
    if (!sharing->position || post >= SEATS || sharing->seated >> post & 1 || !READ_ONCE(seat->is_taken)) return COPIED;
    if (seat->next == sharing->position && seat->state == READ_ONCE(ring->state)) return FOLLOWED;
    return is_in_block(seat, sharing) || seat->pin + 1 - READ_ONCE(ring->pin_in_use) < PINS ? POINTED : COPIED;
}

// Seats come in ascending order.
INLINE void follow(struct ring *ring, const u32 post, u16 latch, struct sharing *sharing) {
    sharing->seated |= 1u << post % SEATS;
    sharing->following |= 1u << post % SEATS;
    sharing->latches[sharing->count++ % SEATS] = latch;
    ring->seat.next += sharing->lines;
}

// Follows the taking of a line for a pointer from a lane's ring in this `state`. A new block takes its oldest one's pin.
__attribute__((noinline)) int seat_anew(u32 post, u64 state, struct sharing *sharing) {
    struct group_ring *group = inner(&group_rings, 0);
    struct ring *ring = inner(&rings, post);
    if (!group || !ring || !sharing) return 0;
    if (!is_in_block(&ring->seat, sharing)) {
        u64 slot = ++ring->seat.pin % PINS, block = block_of(sharing->position);
        OPAQUE(slot);
        if (slot >= PINS) return 0;
        u8 *pin = &group->pins[post % SEATS][slot];
        if (*pin) group->holders[(u8)(*pin - 1) % BLOCKS]--;
        group->holders[block]++;
        *pin = block + 1;
    }
    sharing->seated |= 1u << post % SEATS;
    ring->seat.next = sharing->position + sharing->lines;
    ring->seat.state = after_reserving(state, 1);
    return 0;
}

__attribute__((noinline)) int write_shared(struct __sk_buff *skb, struct sharing *sharing, struct parcel *parcel) {
    struct group_ring *ring = inner(&group_rings, 0);
    u64 len = skb->len;
    if (!ring || !sharing || !parcel || !sharing->seated || !is_in_range(&len, MAX_SHARED)) return 0;
    struct shared_record *record = (void *)ring->lines[sharing->position % GROUP_LINES];
    // A reader looks there next, and must not take an old payload for a record.
    *(u64 *)ring->lines[(sharing->position + sharing->lines) % GROUP_LINES] = 0;
    u16 *latches = (void *)(record->frame + len + sizeof parcel->note);
    for (u32 i = 0; i < SEATS && i < sharing->count; i++) latches[i] = sharing->latches[i];
    *(struct note *)(record->frame + len) = parcel->note;
    copy_frame(skb, record->frame, len, MAX_SHARED);
    record->frame[0] = NOTE_MARK;
    record->seats = sharing->following;
    record->len = len + sizeof parcel->note;
    record->lines = sharing->lines;
    record->flags = parcel->flags;
    release(&record->tag, sharing->position);
    ring->heads[sharing->stream % SEATS] += sharing->lines;
    return 0;
}

// Fills the line that was taken from a lane's ring in this `state`. The record that it points to is whole.
INLINE void point(struct ring *ring, u64 state, const struct sharing *sharing, u32 post, u32 latch) {
    struct record *record = record_at(ring, state >> HEAD_SHIFT);
    *(struct pointer *)record->frame = (struct pointer){sharing->position, ring->seat.pin, post, latch};
    publish(ring, record, state >> HEAD_SHIFT, sizeof(struct pointer), POINTER);
}

INLINE void end_sharing(void) {
    struct group_ring *ring = inner(&group_rings, 0);
    if (ring) release(&ring->sequence, ring->sequence + 1);
}
