// The programs of the `zero-copy` and `copy` modes: `sidelane_steer` redirects frames to their lanes' AF_XDP sockets.
//
// It takes no packet in pieces. Drivers treat the host's own packets differently for a program that does.
#include "mute.h"

enum { XDP_LANES = 32, IS_BESIDE_XDP = 1 };
#include "copy.h"
#include "times.h"

// Set by the loader: the longest frame that fits in the UMEM.
const volatile u32 longest = 0;

struct gauge {
    u32 redirected, apart[31], limit, rest[31];
};

// Both are indexed by lane * QUEUES + queue.
struct {
    MAP(MAP_ARRAY, MMAPABLE, XDP_LANES * QUEUES, u32, struct gauge);
} gauges SECTION(".maps");

struct {
    MAP(MAP_XSK, 0, XDP_LANES * QUEUES, u32, u32);
} sockets SECTION(".maps");

// Nothing is ever redirected into a full ring: ixgbe would end its receive loop there without advancing.
INLINE enum outcome redirect(struct xdp_md *context, struct board *board, const struct route *route) {
    u64 queue = context->rx_queue_index, len = (u64)context->data_end - context->data;
    if (unlikely(route->flags & NOTED)) len += sizeof(struct note);
    u32 number = route->lane;
    u32 index = number * QUEUES + queue;
    struct gauge *gauge = entry(&gauges, index);
    if (unlikely(!gauge || queue >= QUEUES || len > longest)) return UNFIT;
    struct lane *lane = &board->lanes[number % LANES];
    // Only this queue's own NAPI writes the count.
    u32 count = gauge->redirected + 1;
    if (unlikely((int)(READ_ONCE(gauge->limit) - count) < 0)) {
        lane->refused = 1;
        return FULL;
    }
    if (bpf_redirect_map(&sockets, index, XDP_PASS) != XDP_REDIRECT) return UNFIT;
    gauge->redirected = count;
    u64 *busy = &lane->busy[queue / 64], bit = 1ull << queue % 64;
    if (unlikely(!(READ_ONCE(*busy) & bit))) __sync_fetch_and_or(busy, bit);
    return DELIVERED;
}

// Loads one of the frame's bounds into a whole register. The compiler may copy half of one, which is no pointer to the
// verifier.
#define BOUND(context, field)                                                                                          \
    ({                                                                                                                 \
        void *bound;                                                                                                   \
        asm("%0 = *(u32 *)(%1 + %2)" : "=r"(bound) : "r"(context), "i"(__builtin_offsetof(struct xdp_md, field)));     \
        bound;                                                                                                         \
    })

// Not inlined and not static, or Linux 6.12 would verify it for each way to classify a packet: ten times the work.
__attribute__((noinline)) int deliver(struct xdp_md *context, struct board *board, const struct packet *packet) {
    struct ethernet *ethernet = BOUND(context, data);
    void *end = BOUND(context, data_end);
    if (!board || !packet || (void *)(ethernet + 1) > end) return XDP_PASS;
    u16 *to = ethernet->destination;
    const u16 *mac = packet->route.mac;
    bool is_ours = !packet->is_steered || !((to[0] ^ mac[0]) | (to[1] ^ mac[1]) | (to[2] ^ mac[2]));
    enum outcome outcome = UNFIT;
    if (is_ours && is_for_lane(board, packet))
        outcome = is_anothers(context, ethernet, end, packet) ? ANOTHERS : redirect(context, board, &packet->route);
    if (outcome != DELIVERED) return leave(board, packet, outcome, is_ours) ? XDP_PASS : XDP_DROP;
    if (unlikely((packet->route.flags & (STAMPED | NOTED)) == STAMPED)) stamp((u8 *)to);
    return XDP_REDIRECT;
}

// The same for a noted flow, which `sidelane_copy` takes where the driver tells XDP no times.
__attribute__((noinline)) int deliver_noted(struct xdp_md *context, struct board *board, const struct packet *packet) {
    struct note note = {.interface = context->ingress_ifindex};
    if (!packet || read_time(context, &note.hardware_time) == UNBOUND) return XDP_PASS;
    if (packet->route.flags & STAMPED) note.time = bpf_ktime_get_tai_ns();
    int action = deliver(context, board, packet);
    if (action == XDP_REDIRECT) append_note(context, &note);
    return action;
}

SECTION("xdp")
int sidelane_steer(struct xdp_md *context) {
    struct ethernet *ethernet = (void *)(long)context->data;
    void *end = (void *)(long)context->data_end;
    struct packet packet = {};
    if ((void *)(ethernet + 1) > end || !classify(&packet, ethernet, end)) return XDP_PASS;
    struct board *board = entry(&boards, 0);
    return unlikely(packet.route.flags & NOTED) ? deliver_noted(context, board, &packet) : deliver(context, board, &packet);
}
