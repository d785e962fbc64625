//! How a forked child gets a socket that its parent has in a lane.
//!
//! A fork moves nothing. A child that comes to use such a socket sends its place to the parent, whose background
//! thread hands it back. The parent only peeks at a request until it has done that, so the child knows by its own send
//! queue when it is served, and no descriptor has to pass. Nor can it wait for a parent that has died.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socketpair};
use sidelane_lane::SlotKey;

use crate::gate::Epoch;
use crate::os::private::PrivateFd;
use crate::os::{clock, sys};

/// The most places in one request. Each is two words, and two more have the epoch and the need.
const PLACES: usize = 2048;
const WORD: usize = size_of::<u64>();
/// The pauses of a child that waits double between these.
const PAUSES: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(5));

/// A lane, and a socket's place in it.
type Slot = (usize, SlotKey);

/// What a child wants a socket for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Use,
    /// It stays open for a program that most likely has no use for it.
    Exec,
}

/// The parent's end, which all of its children and theirs write to.
pub(crate) struct Inbox {
    ours: PrivateFd,
    theirs: Option<PrivateFd>,
    /// The first epoch after the latest fork.
    pub(crate) forked_at: Epoch,
}

impl Inbox {
    pub(crate) fn open() -> Result<Self, Errno> {
        let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok(Self { ours: PrivateFd::new(ours), theirs: Some(PrivateFd::new(theirs)), forked_at: Epoch::UNKNOWN })
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.ours.number()
    }

    /// The oldest request: places, and the epoch before which their sockets were promoted. It stays until it is
    /// [done](Inbox::done).
    pub(crate) fn peek(&self) -> Option<(Vec<Slot>, Epoch, Need)> {
        let mut bytes = [0; (2 * PLACES + 2) * WORD];
        let (len, _) = recv(&self.ours, &mut bytes, RecvFlags::PEEK | RecvFlags::DONTWAIT).ok()?;
        let mut words: Vec<_> = bytes[..len].as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect();
        let need = if words.pop() == Some(Need::Exec as u64) { Need::Exec } else { Need::Use };
        let epoch = Epoch(words.pop().unwrap_or(0));
        Some((words.as_chunks().0.iter().map(|&[lane, key]| (lane as usize, key as SlotKey)).collect(), epoch, need))
    }

    pub(crate) fn done(&self) {
        let _ = recv(&self.ours, &mut [0; 1], RecvFlags::DONTWAIT);
    }

    /// Tells every child that no socket is left in a lane, which a mere close would not tell from death.
    pub(crate) fn close(self) {
        let _ = send(&self.ours, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Takes the child's end out of the child's copy.
    pub(crate) fn lender(&mut self) -> Option<Arc<Lender>> {
        Some(Arc::new(Lender { outbox: self.theirs.take()?, epoch: self.forked_at }))
    }
}

/// The process that had a socket in a lane when it forked.
pub(crate) struct Lender {
    outbox: PrivateFd,
    epoch: Epoch,
}

impl Lender {
    pub(crate) fn fd(&self) -> RawFd {
        self.outbox.number()
    }

    /// Has it hand back the sockets that it had at these places. Returns false if it has died without doing so.
    pub(crate) fn recall(&self, places: &[Slot], need: Need) -> bool {
        for places in places.chunks(PLACES) {
            let words =
                places.iter().flat_map(|&(lane, key)| [lane as u64, key as u64]).chain([self.epoch.0, need as u64]);
            let bytes: Vec<_> = words.flat_map(u64::to_ne_bytes).collect();
            while send(&self.outbox, &bytes, SendFlags::NOSIGNAL) == Err(Errno::INTR) {}
        }
        let mut pause = PAUSES.0;
        while sys::output_queue(self.fd()) > 0 {
            clock::sleep(pause);
            pause = (2 * pause).min(PAUSES.1);
        }
        sys::events(self.fd()) == 0 || ioctl_fionread(&self.outbox).is_ok_and(|len| len > 0)
    }
}
