// What the programs share with user space: `steering.rs` mirrors the keys and the route, and sidelane-ring the board.
#pragma once
#include "wire.h"

enum { LANES = 32, QUEUES = 64, LATCHES = 65536, FLOWS = 65536 };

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

enum { MUTED = 1, RAW = 2, STAMPED = 4, DIVERTED = 8 };

// The priority of the datagrams that the agent loops back to a group's subscribers. sidelane-linux mirrors it.
enum { LOOP_ONLY = 0x51de1a9e };

struct route {
    u32 latch;
    u8 lane, flags;
    u16 mac[3];
};

struct lane {
    u32 missed, refused, rest[30];
};

struct gauge {
    u32 redirected, apart[31], limit, rest[31];
};

// The start of the board. A ledger for each queue follows, which only user space reads.
struct board {
    struct lane lanes[LANES];
    struct gauge gauges[LANES][QUEUES];
    u32 latches[LATCHES];
    u64 edition;
    u32 apart[30], has_seen_large, rest[31];
};

enum { LEDGER_BYTES = 24704 };

#define FLOW_MAP(name, key)                       \
    struct {                                      \
        ATTRIBUTE(type, MAP_HASH);                \
        ATTRIBUTE(map_flags, NO_PREALLOC);        \
        ATTRIBUTE(max_entries, FLOWS);            \
        ATTRIBUTE(key_size, sizeof(key));         \
        ATTRIBUTE(value_size, sizeof(struct route)); \
    } name SECTION(".maps")

FLOW_MAP(flows4, struct key4);
FLOW_MAP(flows6, struct key6);

// What the flow maps said of a key in one edition of theirs.
struct memo {
    u64 edition;
    // The key's words. One of IPv4 has two.
    u64 key[5];
    u16 words, is_steered;
    struct route route;
};

// Each CPU has some for each queue, so no two runs of the program ever share one.
enum { MEMOS_PER_QUEUE = 8 };

struct {
    ATTRIBUTE(type, MAP_PERCPU_ARRAY);
    ATTRIBUTE(max_entries, QUEUES * MEMOS_PER_QUEUE);
    ATTRIBUTE(key_size, 4);
    ATTRIBUTE(value_size, sizeof(struct memo));
} memos SECTION(".maps");

// A lane's number plus one, or zero: for each EtherType, for each IP protocol, and for all frames. The last entry says
// whether the flow maps may hold whole ports, whose peer is all zeros. `filters.rs` mirrors the indices.
enum { FILTER_PROTOCOLS = 65536, FILTER_ALL = FILTER_PROTOCOLS + 256, FILTER_PORTS };

struct {
    ATTRIBUTE(type, MAP_ARRAY);
    ATTRIBUTE(max_entries, FILTER_PORTS + 1);
    ATTRIBUTE(key_size, 4);
    ATTRIBUTE(value_size, 4);
} filters SECTION(".maps");

// Indexed by lane * QUEUES + queue.
struct {
    ATTRIBUTE(type, MAP_XSK);
    ATTRIBUTE(max_entries, LANES * QUEUES);
    ATTRIBUTE(key_size, 4);
    ATTRIBUTE(value_size, 4);
} sockets SECTION(".maps");

struct {
    ATTRIBUTE(type, MAP_ARRAY);
    ATTRIBUTE(map_flags, MMAPABLE);
    ATTRIBUTE(max_entries, 1);
    ATTRIBUTE(key_size, 4);
    ATTRIBUTE(value_size, sizeof(struct board) + QUEUES * LEDGER_BYTES);
} boards SECTION(".maps");
