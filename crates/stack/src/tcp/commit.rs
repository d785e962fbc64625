//! Stores to a connection's checkpoint, which must be valid wherever the program dies.
//!
//! | what | is committed before |
//! |---|---|
//! | bytes, and then the queue's longer span | a frame carries or acknowledges them, or their send returns |
//! | the queue's shorter span | the space is reused, or the read returns |
//! | the number after a segment, its window's edge and its timestamp | the frame is in the wire's hands |
//! | the peer's FIN | it is acknowledged |
//!
//! The agent reads only after the writer has stopped, and a stopped thread's stores are all visible. So the order has
//! only the compiler to fear, as with a signal handler, and costs no instruction.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, compiler_fence};

#[inline(always)]
pub(super) fn commit(word: &AtomicU32, value: u32) {
    in_order(|| word.store(value, Relaxed));
}

#[inline(always)]
pub(super) fn commit_long(word: &AtomicU64, value: u64) {
    in_order(|| word.store(value, Relaxed));
}

#[inline(always)]
fn in_order(store: impl FnOnce()) {
    instant();
    store();
    instant();
}

#[inline(always)]
fn instant() {
    compiler_fence(SeqCst);
    #[cfg(test)]
    super::tests::death::instant();
}
