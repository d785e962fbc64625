//! A lane's way out, and the copies of its frames that `sidelane dump` asks for.

use std::io::IoSlice;

use sidelane_flow::note::as_on_link;
use sidelane_flow::{Flow, Time};
use sidelane_lane::Stamp;
use sidelane_linux::packet::{ACK, Segment};
use sidelane_linux::routing::LOOPBACK;
use sidelane_ring::Transmitter;
use sidelane_stack::{Wire, framed, udp_packet};
use sidelane_stats::{Mapped, Tap};

use super::stamp;
use crate::os::private::PrivateFd;
use crate::stats;

pub(crate) struct Egress {
    pub(super) tx: Transmitter<PrivateFd>,
    interface: u32,
    /// The Ethernet address of the interface, which a stamp takes the place of.
    pub(crate) address: [u8; 6],
    /// Set for the length of one send.
    pub(super) is_rehearsal: bool,
    /// Present while frames are captured.
    tap: Option<Mapped<Tap>>,
}

impl Egress {
    pub(super) fn new(tx: Transmitter<PrivateFd>, interface: u32) -> Self {
        Self { tx, interface, address: [0; 6], is_rehearsal: false, tap: None }
    }

    /// Starts or stops capturing, as the stats file says.
    #[inline]
    pub(super) fn follow_capture(&mut self, lane: usize, now: Time) {
        if stats::is_captured(now) != self.tap.is_some() {
            self.toggle_capture(lane);
        }
    }

    #[cold]
    fn toggle_capture(&mut self, lane: usize) {
        self.tap = if self.tap.is_some() { None } else { stats::tap(lane) };
    }

    /// Captures the first `len` bytes of `parts` as the segments that would have carried them, numbered by a pipe's `positions`.
    #[inline(always)]
    pub(super) fn capture_piped(&self, flow: &Flow, positions: (u64, u64), parts: &[IoSlice<'_>], len: usize) {
        #[cold]
        fn push(tap: &Tap, flow: &Flow, (head, tail): (u64, u64), parts: &[IoSlice<'_>], len: usize) {
            const SEGMENT: usize = 32 << 10;
            let bytes = Vec::from_iter(parts.iter().flat_map(|part| part.iter().copied()).take(len));
            for (payload, sequence) in bytes.chunks(SEGMENT).zip((head..).step_by(SEGMENT)) {
                let (sequence, acknowledgement) = (sequence as u32, tail as u32);
                let segment = Segment { sequence, acknowledgement, flags: ACK, window: u16::MAX, echo: None, payload };
                tap.push_now(LOOPBACK, true, &framed(Default::default(), &segment.packet(flow)));
            }
        }
        self.tap.as_ref().inspect(|tap| push(tap, flow, positions, parts, len));
    }

    /// Captures a datagram that has gone into a pipe.
    #[inline(always)]
    pub(super) fn capture_datagram(&self, flow: &Flow, class: u8, parts: &[IoSlice<'_>]) {
        #[cold]
        fn push(tap: &Tap, flow: &Flow, class: u8, parts: &[IoSlice<'_>]) {
            let payload = Vec::from_iter(parts.iter().flat_map(|part| part.iter().copied()));
            tap.push_now(LOOPBACK, true, &framed(Default::default(), &udp_packet(flow.reversed(), class, &payload)));
        }
        self.tap.as_ref().inspect(|tap| push(tap, flow, class, parts));
    }

    #[cold]
    fn capture_unstamped(&self, tap: &Tap, frame: &[u8]) {
        as_on_link(frame, self.address, |frame| tap.push_now(self.interface, false, frame));
    }
}

impl sidelane_lane::Port for Egress {
    #[inline(always)]
    fn kick(&mut self) {
        self.tx.kick();
    }

    #[inline]
    fn capture_received(&self, frame: &[u8]) {
        if let Some(tap) = &self.tap {
            self.capture_unstamped(tap, frame);
        }
    }

    fn arrival(&self, frame: &[u8]) -> Option<Stamp> {
        stamp::of(frame)
    }
}

impl Wire for Egress {
    #[inline(always)]
    fn is_rehearsal(&self) -> bool {
        self.is_rehearsal
    }

    #[inline(always)]
    fn transmit(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.tx.push_or_rehearse(
            len,
            #[inline(always)]
            |frame| {
                fill(frame);
                if let Some(tap) = self.tap.as_ref().filter(|_| !self.is_rehearsal) {
                    tap.push_now(self.interface, true, frame);
                }
            },
            self.is_rehearsal,
        )
    }
}
