//! A port's arriving frames, made what a wire would have had.

use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;

use sidelane_flow::Mode;
use sidelane_ring::{Grant, Lent, Receiver};
use sidelane_stack::{Splitter, finish_checksum};

pub(super) struct Input {
    pub(super) rx: Receiver<OwnedFd>,
    splitter: Splitter,
    is_tc: bool,
    /// Whether any frame may have an unfinished checksum, with no word of it from the kernel.
    has_unfinished_checksums: bool,
}

impl Input {
    pub(super) fn new(rx: Receiver<OwnedFd>, grant: &Grant) -> Self {
        let (is_tc, has_unfinished_checksums) = (grant.mode == Mode::Tc, grant.unfinished_checksums);
        Self { rx, splitter: Splitter::default(), is_tc, has_unfinished_checksums }
    }

    /// Whether a merged packet has left the ring, and has frames to give.
    #[inline]
    pub(super) fn has_pieces(&self) -> bool {
        self.splitter.has_frame()
    }

    #[inline]
    pub(super) fn next_frame(&mut self) -> Option<Bytes<'_>> {
        if !self.splitter.has_frame() {
            let mut frame = self.rx.lend()?;
            if frame.segment_size == 0 || !self.splitter.start(&frame, frame.segment_size) {
                if self.is_tc || self.has_unfinished_checksums {
                    let is_vouched_for = frame.is_verified || self.has_unfinished_checksums;
                    finish_checksum(&mut frame, is_vouched_for);
                }
                return Some(Bytes::Whole(frame));
            }
        }
        self.splitter.next_frame().map(Bytes::Piece)
    }
}

/// Where a frame lies.
pub(super) enum Bytes<'a> {
    /// In the memory that it arrived in.
    Whole(Lent<'a, OwnedFd>),
    /// In the splitter.
    Piece(&'a mut [u8]),
}

impl Deref for Bytes<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Whole(frame) => frame,
            Self::Piece(frame) => frame,
        }
    }
}

impl DerefMut for Bytes<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Whole(frame) => frame,
            Self::Piece(frame) => frame,
        }
    }
}
