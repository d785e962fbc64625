//! Preferred busy polling: the thread that waits runs the NIC's driver, in place of an interrupt.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, recv};

use crate::lane::{Lane, Queue};

impl<F: AsFd> Lane<F> {
    /// Whether any queue `has_frames`, if need be after a run of the driver.
    #[inline(always)]
    pub fn finds(&self, has_frames: impl Fn(&Queue) -> bool) -> bool {
        self.queues.iter().any(&has_frames)
            || (self.grant.busy_polls && self.run_driver() && self.queues.iter().any(&has_frames))
    }

    /// Has the driver take what the NIC holds, after a look that found the rings empty. Gives whether it did.
    ///
    /// The first such look after a frame is spared, since the answer to that frame has yet to go out.
    #[inline(never)]
    pub fn run_driver(&self) -> bool {
        let read = self.queues.iter().fold(0, |sum: u32, queue| sum.wrapping_add(queue.cursor.load(Relaxed)));
        if self.read_at_last_look.load(Relaxed) != read {
            self.read_at_last_look.store(read, Relaxed);
            return false;
        }
        // A queue that has never had a frame for this lane keeps its interrupt, and costs no system call.
        let own = self.grant.layout.tx_place(self.grant.lane).0;
        for ((queue, socket), number) in self.queues.iter().zip(&self.sockets).zip(0..) {
            if number == own || queue.cursor.load(Relaxed) != 0 {
                // AF_XDP ignores `PEEK`. It protects a socket that the application has just put at this number.
                // The call fails only on a link that is down.
                let _ = recv(socket, &mut [0u8; 0], RecvFlags::DONTWAIT | RecvFlags::PEEK);
            }
        }
        true
    }
}

/// Wakes a zero-copy driver for a socket that prefers busy polling.
///
/// A send on such a socket wakes nothing: it runs the NAPI that the socket was bound with. That sends no frame if the
/// driver transmits from another NAPI, as virtio-net does, or has since replaced it. A poll always wakes the driver.
#[inline(never)]
pub(crate) fn rouse(socket: BorrowedFd<'_>) {
    let _ = poll(&mut [PollFd::new(&socket, PollFlags::OUT)], Some(&Timespec::default()));
}
