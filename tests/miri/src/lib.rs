//! The runtime's own source files for its locks, bells and places, with stand-ins for their neighbours.
//!
//! They are private to the runtime, most of which makes system calls that Miri does not have. `cargo xtask miri` runs
//! the races here under many schedules and a weak memory model, where a lost wake-up shows as a deadlock.
#![cfg(test)]
#![allow(dead_code, reason = "the runtime uses more of these files than the races do")]

#[path = "../../../crates/runtime/src/os/bell.rs"]
mod bell;
#[path = "../../../crates/runtime/src/os/futex.rs"]
mod futex;
#[path = "../../../crates/runtime/src/state/lane_set.rs"]
mod lane_set;
#[path = "../../../crates/runtime/src/os/lock.rs"]
mod lock;
#[path = "../../../crates/runtime/src/state/place.rs"]
mod place;
mod races;

/// A descriptor that stays where the kernel put it.
mod private {
    use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

    pub struct PrivateFd(OwnedFd);

    impl PrivateFd {
        pub fn new(fd: OwnedFd) -> Self {
            Self(fd)
        }

        pub fn number(&self) -> RawFd {
            self.0.as_raw_fd()
        }
    }

    impl AsFd for PrivateFd {
        fn as_fd(&self) -> BorrowedFd<'_> {
            self.0.as_fd()
        }
    }
}
