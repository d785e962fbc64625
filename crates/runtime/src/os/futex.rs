//! A lock in one word, written over any futex so that loom can check it.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use rustix::thread::futex;

const FREE: u32 = 0;
const HELD: u32 = 1;
/// It is held, and a thread may be asleep.
const AWAITED: u32 = 2;

/// A word that starts at zero, and on which threads can sleep.
pub(crate) trait Futex {
    fn replace(&self, value: u32, order: Ordering) -> u32;
    /// Acquires if it succeeds.
    fn replace_if(&self, old: u32, new: u32) -> bool;
    /// Sleeps if the word has `value`. It may wake for no reason.
    fn wait(&self, value: u32);
    fn wake_one(&self);

    #[inline(always)]
    fn try_lock(&self) -> bool {
        self.replace_if(FREE, HELD)
    }

    /// A thread that has slept cannot know whether others still do, so it holds the lock as awaited.
    fn lock(&self) {
        while self.replace(AWAITED, Acquire) != FREE {
            self.wait(AWAITED);
        }
    }

    /// One step both lets go and looks for sleepers. After a plain store, the look could come first.
    #[inline(always)]
    fn unlock(&self) {
        if self.replace(FREE, Release) == AWAITED {
            self.wake_one();
        }
    }
}

impl Futex for AtomicU32 {
    #[inline(always)]
    fn replace(&self, value: u32, order: Ordering) -> u32 {
        self.swap(value, order)
    }

    #[inline(always)]
    fn replace_if(&self, old: u32, new: u32) -> bool {
        self.compare_exchange(old, new, Acquire, Relaxed).is_ok()
    }

    fn wait(&self, value: u32) {
        let _ = futex::wait(self, futex::Flags::PRIVATE, value, None);
    }

    #[cold]
    fn wake_one(&self) {
        let _ = futex::wake(self, futex::Flags::PRIVATE, 1);
    }
}
