// The NIC's time of arrival under native XDP.
#pragma once
#include "ring.h"

// What `read_time` gives in a program that is not bound to its device. `bound.rs` looks for this number.
enum { UNBOUND = -0x51de };

// Leaves the time as it is if the frame has none. The loader makes the instruction a call of the driver's
// `bpf_xdp_metadata_rx_timestamp`, so it has a call's registers.
INLINE long read_time(struct xdp_md *context, u64 *time) {
    register long result asm("r0");
    register void *first asm("r1") = context, *second asm("r2") = time;
    asm volatile("%0 = %3" : "=r"(result), "+r"(first), "+r"(second) : "i"(UNBOUND) : "r3", "r4", "r5", "memory");
    return result;
}

enum { PIECE = 128, PIECES = 4096 / PIECE };

// Puts a note behind a frame. A full zero-copy frame may not grow at its end, so it moves into its headroom, if it has any.
// Not inlined and not static, so that the verifier goes through its loop once.
__attribute__((noinline)) int append_note(struct xdp_md *context, const struct note *note) {
    u32 len = bpf_xdp_get_buff_len(context);
    u32 shift = bpf_xdp_adjust_head(context, -(int)sizeof *note) ? 0 : sizeof *note;
    if (!note || (!shift && bpf_xdp_adjust_tail(context, sizeof *note))) return 0;
    u8 piece[PIECE] = {};
#pragma nounroll
    for (u32 at = 0; at < PIECES * PIECE && at < len; at += PIECE) {
        u64 size = len - at < PIECE ? len - at : PIECE;
        if (!is_in_range(&size, PIECE)) break;
        bpf_xdp_load_bytes(context, shift + at, piece, size);
        if (!at) piece[0] = NOTE_MARK;
        bpf_xdp_store_bytes(context, at, piece, size);
    }
    bpf_xdp_store_bytes(context, len, note, sizeof *note);
    return 0;
}
