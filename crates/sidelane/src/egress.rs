//! The way out of a stack or a port, and the stats file in which `sidelane status` and `sidelane dump` see it.

use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use sidelane_flow::note::as_on_link;
use sidelane_ring::{Lent, Transmitter};
use sidelane_runtime::now;
use sidelane_stack::Wire;
use sidelane_stats::{Ledger, Level, Port};

use crate::lease::Lease;

/// How soon a sleeper kicks a device again that was too busy to take its frames.
const BUSY_PAUSE: Duration = Duration::from_micros(50);

pub(crate) struct Egress {
    tx: Transmitter<OwnedFd>,
    pub(crate) is_rehearsal: bool,
    pub(crate) ledger: Ledger,
}

impl Egress {
    pub(crate) fn new(level: Level, lease: &Lease, tx: Transmitter<OwnedFd>) -> Self {
        let port = Port { interface: lease.lane.interface, mode: lease.grant.mode, why: lease.grant.why };
        let fd = lease.watch.socket().map_or(-1, AsRawFd::as_raw_fd);
        Self { tx, is_rehearsal: false, ledger: Ledger::open(level, port, fd) }
    }

    /// Queues a received frame.
    #[inline]
    pub(crate) fn forward(&mut self, frame: Lent<'_, OwnedFd>) -> bool {
        // A frame is captured only once it is sure to leave, and by then one that is not copied is the kernel's.
        if self.ledger.is_capturing() { self.forward_copy(&frame) } else { frame.forward(&mut self.tx) }
    }

    #[cold]
    fn forward_copy(&mut self, frame: &[u8]) -> bool {
        self.transmit(frame.len(), |copy| copy.copy_from_slice(frame))
    }

    #[inline(always)]
    pub(crate) fn kick(&mut self) {
        self.tx.kick();
    }

    /// Frees the frames that have left, and starts or stops capturing.
    #[inline]
    pub(crate) fn tidy(&mut self) {
        self.tx.reap();
        self.follow_capture();
    }

    #[inline]
    pub(crate) fn follow_capture(&mut self) {
        self.ledger.follow_capture(now);
    }

    /// Whether the device has left frames in the ring at the last kick.
    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        self.tx.unsent()
    }

    /// How much of `limit` may be slept before the next kick is due.
    pub(crate) fn sleep_limit(&self, limit: Duration) -> Duration {
        if self.is_busy() { limit.min(BUSY_PAUSE) } else { limit }
    }
}

impl sidelane_lane::Port for Egress {
    #[inline(always)]
    fn kick(&mut self) {
        self.kick();
    }

    #[inline(always)]
    fn capture_received(&self, frame: &[u8]) {
        if self.ledger.is_capturing() {
            as_on_link(frame, [0; 6], |frame| self.ledger.capture(false, frame));
        }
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
                if self.ledger.is_capturing() && !self.is_rehearsal {
                    self.ledger.capture(true, frame);
                }
            },
            self.is_rehearsal,
        )
    }
}
