// The words that the programs, the agent and the clients of one interface share. sidelane-ring mirrors them.
#pragma once
#include "kernel.h"

enum { LANES = 512, QUEUES = 256, LATCHES = 65536 };

struct lane {
    u32 missed, refused, tenancy, dropped;
    u64 busy[QUEUES / 64], recent[QUEUES / 64], rest[6];
};

struct copies {
    u32 pending, filtered;
};

struct board {
    struct lane lanes[LANES];
    u32 latches[LATCHES];
    struct copies copies[LATCHES];
    u32 changes, rest[31];
};

// Counts datagrams that go to the kernel. A latch that wraps must not open.
INLINE void close_latch(u32 *latch, u32 count) {
    if (__sync_fetch_and_add(latch, count) == -count) __sync_fetch_and_add(latch, 1);
}
