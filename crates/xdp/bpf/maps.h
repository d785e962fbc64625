// The maps of every mode. `steering.rs` mirrors the keys and the route.
#pragma once
#include "board.h"
#include "wire.h"

enum { FLOWS = 65536 };

struct key4 {
    u32 remote, local;
    u16 remote_port, local_port;
    u32 protocol;
} __attribute__((aligned(8), may_alias));

struct key6 {
    struct address6 remote, local;
    u16 remote_port, local_port;
    u32 protocol;
} __attribute__((aligned(8), may_alias));

enum { MUTED = 1, RAW = 2, STAMPED = 4, NOTED = 8, CONTESTED = 16 };

struct route {
    u16 latch, lane, flags, mac[3];
} __attribute__((aligned(4)));

struct {
    MAP(MAP_ARRAY, MMAPABLE, 1, u32, struct board);
} boards SECTION(".maps");

struct {
    MAP(MAP_HASH, NO_PREALLOC, FLOWS, struct key4, struct route);
} flows4 SECTION(".maps");

struct {
    MAP(MAP_HASH, NO_PREALLOC, FLOWS, struct key6, struct route);
} flows6 SECTION(".maps");

// The agent counts it up after each edit of the flow maps. It is not on the board, where a client could hold it back
// and go on getting the frames of a flow that has become another's.
struct {
    MAP(MAP_ARRAY, 0, 1, u32, u64);
} editions SECTION(".maps");

// By latch: the kernel's address of a UDP socket whose port others may bind too.
struct {
    MAP(MAP_ARRAY, 0, LATCHES, u32, u64);
} owners SECTION(".maps");

// What the flow maps said of a key in one edition of theirs.
struct memo {
    // Odd while the rest is written. On a real-time kernel, one run of a program can preempt another on its CPU.
    u64 sequence;
    u64 edition;
    // The key's words. One of IPv4 has two.
    u64 key[5];
    u16 words, is_steered;
    struct route route;
};

enum { MEMOS = 64 };

struct {
    MAP(MAP_PERCPU_ARRAY, 0, MEMOS, u32, struct memo);
} memos SECTION(".maps");

// A lane's number plus one, or zero: for each EtherType, for each IP protocol, and for all frames. The last three entries
// say whether any of those has ever been set, whether the flow maps may hold whole ports, whose peer is all zeros, and
// whether they may hold a noted flow. `filters.rs` mirrors the indices.
enum { FILTER_PROTOCOLS = 65536, FILTER_ALL = FILTER_PROTOCOLS + 256, FILTER_ANY, FILTER_PORTS, FILTER_NOTED };

struct {
    MAP(MAP_ARRAY, 0, FILTER_NOTED + 1, u32, u32);
} filters SECTION(".maps");
