//! Which of the two XDP programs runs in generic mode.
//!
//! Generic XDP copies most packets before the program sees them. For a program that takes packets in pieces it builds
//! a new buffer and frees the old one first, which delays each by about 80 ns. For any other it reallocates the packet
//! in one piece, which costs a stream of large ones a quarter of its rate. So the traffic decides.

use std::os::fd::{AsFd, OwnedFd};

use crate::link::Link;

/// For how many looks the program for pieces stays after the last large packet.
const MEMORY: u32 = 100;

pub(crate) struct Variants {
    linear: OwnedFd,
    in_pieces: OwnedFd,
    /// The looks that are left to the program for pieces. Zero while the linear one runs.
    left: u32,
}

impl Variants {
    /// For a link that runs `linear`.
    pub fn new(linear: OwnedFd, in_pieces: OwnedFd) -> Self {
        Self { linear, in_pieces, left: 0 }
    }

    /// Follows a look at whether there has been a large packet since the last.
    pub fn review(&mut self, link: &Link, has_seen_large: bool) {
        let left = if has_seen_large { MEMORY } else { self.left.saturating_sub(1) };
        let program = if left == 0 { &self.linear } else { &self.in_pieces };
        // Either gives the same results, so a failure only means another try.
        if (left == 0) == (self.left == 0) || link.replace(program.as_fd()).is_ok() {
            self.left = left;
        }
    }
}
