//! A ring of captured frames, from one lane to one reader. The lane never waits: what does not fit is counted.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Four mebibytes.
const WORDS: usize = 1 << 19;
const OUTBOUND: u64 = 1 << 31;

/// A record is its length, direction and interface in one word, its time in the next, and then the frame.
#[repr(C)]
pub struct Tap {
    written: AtomicU64,
    dropped: AtomicU64,
    apart: [AtomicU64; 14],
    read: AtomicU64,
    words: [AtomicU64; WORDS],
}

/// What is known of a frame beside its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Captured {
    /// The index of its interface.
    pub interface: u32,
    /// Whether it was sent rather than received.
    pub outbound: bool,
    /// When the lane handled it, since the Unix epoch.
    pub time: Duration,
}

impl Tap {
    fn word(&self, index: u64) -> &AtomicU64 {
        &self.words[index as usize % WORDS]
    }

    /// Adds a frame, if there is room.
    pub fn push(&self, about: Captured, frame: &[u8]) {
        let (start, len) = (self.written.load(Relaxed), 2 + frame.len().div_ceil(8) as u64);
        if start.wrapping_sub(self.read.load(Acquire)).saturating_add(len) > WORDS as u64 {
            self.dropped.fetch_add(1, Relaxed);
            return;
        }
        let header = u64::from(about.interface) << 32 | (u64::from(about.outbound) * OUTBOUND) | frame.len() as u64;
        let body = frame.chunks(8).map(|bytes| bytes.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte)));
        for (word, at) in [header, about.time.as_nanos() as u64].into_iter().chain(body).zip(0..) {
            self.word(start.wrapping_add(at)).store(word, Relaxed);
        }
        self.written.store(start.wrapping_add(len), Release);
    }

    /// Adds a frame that is being handled now.
    #[cold]
    pub fn push_now(&self, interface: u32, outbound: bool, frame: &[u8]) {
        let time = Duration::try_from(clock_gettime(ClockId::Realtime)).unwrap_or_default();
        self.push(Captured { interface, outbound, time }, frame);
    }

    /// Takes the oldest frame into `frame`.
    pub fn pop(&self, frame: &mut Vec<u8>) -> Option<Captured> {
        let start = self.read.load(Relaxed);
        let held = self.written.load(Acquire).wrapping_sub(start);
        if held == 0 {
            return None;
        }
        let word = |at: u64| self.word(start.wrapping_add(at)).load(Relaxed);
        let (header, bytes) = (word(0), word(0) % OUTBOUND);
        let len = 2 + bytes.div_ceil(8);
        if len > held || held > WORDS as u64 {
            self.skip_all();
            return None;
        }
        frame.clear();
        frame.extend((2..len).flat_map(|at| word(at).to_le_bytes()).take(bytes as usize));
        let time = Duration::from_nanos(word(1));
        self.read.store(start.wrapping_add(len), Release);
        Some(Captured { interface: (header >> 32) as u32, outbound: header & OUTBOUND != 0, time })
    }

    /// Forgets what an earlier reader has left.
    pub fn skip_all(&self) {
        self.read.store(self.written.load(Acquire), Release);
    }

    /// How many frames have not fitted since the last call.
    pub fn take_dropped(&self) -> u64 {
        self.dropped.swap(0, Relaxed)
    }
}
