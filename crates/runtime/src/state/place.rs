//! Where a socket's state is, in one word.
//!
//! A socket leaves the kernel only while no thread is inside a system call on it. The word counts those threads, so
//! one compare-and-swap both checks for them and keeps others out. It enters and leaves a lane under that lane's lock, and is
//! switching only while the link to the agent is locked. While a switch does nothing but wait for the agent, it may
//! [admit](Whereabouts::admitting) calls that do not wait.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use rustix::thread::{Timespec, futex, nanosleep};

use super::lane_set::MOST_LANES;

const KERNEL: u64 = 0;
const SWITCHING: u64 = 1;
const LANE: u64 = 2;
const WRECKED: u64 = 3;
const LENT: u64 = 4;
const ADMITTING: u64 = 5;
const TAG: u64 = 7;
const ONE: u64 = 8;
/// How often a switch naps for the calls that it has admitted, and for how long.
const NAPS: (u32, Timespec) = (20, Timespec { tv_sec: 0, tv_nsec: 50_000 });

/// Whether a thread may be asleep on [`ENDS`]. There is one switch at a time, so all sockets share the two.
static IS_AWAITED: AtomicBool = AtomicBool::new(false);
/// Counts the ends of switches that were awaited.
static ENDS: AtomicU32 = AtomicU32::new(0);

#[derive(Clone, Copy)]
pub(crate) enum Place {
    Kernel,
    Switching,
    /// In the lane with this number, at this slot.
    Lane(usize, usize),
    /// So it was in the parent, when that forked. It must be [recalled](crate::loan) before it is used.
    Lent(usize, usize),
    /// The connection ended where the kernel could not be told.
    Wrecked,
}

impl Place {
    #[inline(always)]
    fn of(word: u64) -> Self {
        let rest = (word / ONE) as usize;
        match word & TAG {
            LANE => Self::Lane(rest % MOST_LANES, rest / MOST_LANES),
            LENT => Self::Lent(rest % MOST_LANES, rest / MOST_LANES),
            KERNEL => Self::Kernel,
            SWITCHING | ADMITTING => Self::Switching,
            _ => Self::Wrecked,
        }
    }
}

#[derive(Default)]
pub(crate) struct Whereabouts(AtomicU64);

impl Whereabouts {
    pub(crate) const fn new() -> Self {
        Self(AtomicU64::new(KERNEL))
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> Place {
        Place::of(self.0.load(SeqCst))
    }

    /// Takes the lane and key that `other` has now, or else says the kernel.
    #[inline]
    pub(crate) fn follow(&self, other: &Self) {
        let word = Some(other.0.load(Relaxed)).filter(|word| word & TAG == LANE).unwrap_or(KERNEL);
        if self.0.load(Relaxed) != word {
            self.0.store(word, Relaxed);
        }
    }

    /// For the holder of the link. A socket that is put in the kernel has no visitors but those that its switch has admitted.
    pub(crate) fn set(&self, place: Place) {
        let word = match place {
            Place::Kernel => KERNEL,
            Place::Switching => SWITCHING,
            Place::Lane(lane, key) => LANE + ONE * (key * MOST_LANES + lane) as u64,
            Place::Lent(lane, key) => LENT + ONE * (key * MOST_LANES + lane) as u64,
            Place::Wrecked => WRECKED,
        };
        let admitted = |old: u64| if (word, old & TAG) == (KERNEL, SWITCHING) { old & !TAG } else { 0 };
        let _ = self.0.fetch_update(SeqCst, SeqCst, |old| Some(word + admitted(old)));
        if IS_AWAITED.swap(false, SeqCst) {
            ENDS.fetch_add(1, SeqCst);
            let _ = futex::wake(&ENDS, futex::Flags::PRIVATE, i32::MAX as u32);
        }
    }

    /// Returns once the socket is not switching. The link's lock would also make it wait for the switches that follow.
    #[cold]
    pub(crate) fn await_end(&self) {
        loop {
            let seen = ENDS.load(SeqCst);
            IS_AWAITED.store(true, SeqCst);
            if !matches!(self.get(), Place::Switching) {
                return;
            }
            let _ = futex::wait(&ENDS, futex::Flags::PRIVATE, seen, None);
        }
    }

    /// Counts a visitor, if the socket is in the kernel.
    #[inline]
    pub(crate) fn arrive(&self) -> bool {
        self.0.fetch_update(SeqCst, SeqCst, |word| (word & TAG == KERNEL).then_some(word + ONE)).is_ok()
    }

    /// Counts a visitor that will not wait, if the socket's switch admits those just now.
    pub(crate) fn arrive_meanwhile(&self) -> bool {
        self.0.fetch_update(SeqCst, SeqCst, |word| (word & TAG == ADMITTING).then_some(word + ONE)).is_ok()
    }

    /// Admits them for as long as `ask` takes, for whoever has claimed the socket. [`Self::await_visitors`] must follow.
    pub(crate) fn admitting<R>(&self, ask: impl FnOnce() -> R) -> R {
        self.0.fetch_xor(SWITCHING ^ ADMITTING, SeqCst);
        let answer = ask();
        self.0.fetch_xor(SWITCHING ^ ADMITTING, SeqCst);
        answer
    }

    /// Returns false if one has yet to leave after a millisecond. The switch must then end in the kernel.
    pub(crate) fn await_visitors(&self) -> bool {
        (0..NAPS.0).any(|_| {
            let is_alone = self.0.load(SeqCst) == SWITCHING;
            (!is_alone).then(|| nanosleep(&NAPS.1));
            is_alone
        })
    }

    /// A fork from a signal handler may have cleared the count under its own thread's visit.
    #[inline]
    pub(crate) fn depart(&self) {
        let counts = |word: u64| matches!(word & TAG, KERNEL | SWITCHING | ADMITTING);
        let _ = self.0.fetch_update(SeqCst, SeqCst, |word| word.checked_sub(ONE).filter(|_| counts(word)));
    }

    /// Starts a switch, if the socket is in the kernel and has no visitors.
    pub(crate) fn claim(&self) -> bool {
        self.0.compare_exchange(KERNEL, SWITCHING, SeqCst, SeqCst).is_ok()
    }
}
