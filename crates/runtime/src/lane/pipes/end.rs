//! What the end of any pipe has.

use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use sidelane_ring::pipe::{Latch, Pipe, Way};

use crate::os::private::PrivateFd;

pub(super) const NOTHING: u64 = u64::MAX;
/// A peer rings when it is asked to. One whose rings outlast so many reads is left.
const MOST_RINGS: usize = 64;

/// What a thread that spins can look at without the lane's lock.
pub(crate) struct End {
    pipe: Pipe,
    is_second: bool,
    /// The head that the socket's readiness is up to date with.
    pub(super) seen: AtomicU64,
    /// The tail at which it is writable again, if it is not.
    pub(super) awaited: AtomicU64,
    /// That of a UDP socket.
    pub(super) latch: Option<Arc<OwnLatch>>,
}

impl End {
    pub(crate) fn new(pipe: Pipe, is_second: bool) -> Self {
        Self { pipe, is_second, seen: 0.into(), awaited: NOTHING.into(), latch: None }
    }

    /// Tells the other end that this one reads the pipe from now on.
    pub(super) fn join(&self) {
        self.incoming().await_bytes();
        self.outgoing().join();
    }

    #[inline(always)]
    pub(crate) fn outgoing(&self) -> Way<'_> {
        self.pipe.way(self.is_second)
    }

    #[inline(always)]
    pub(crate) fn incoming(&self) -> Way<'_> {
        self.pipe.way(!self.is_second)
    }

    #[inline(always)]
    pub(crate) fn has_news(&self) -> bool {
        let awaited = self.awaited.load(Relaxed);
        self.incoming().head().0 != self.seen.load(Relaxed)
            || (awaited != NOTHING && self.outgoing().tail() >= awaited)
            || self.latch.as_ref().is_some_and(|own| own.latch.count().load(Relaxed) != own.seen.load(Relaxed))
    }
}

/// The latch of one of this process's sockets.
pub(crate) struct OwnLatch {
    latch: Latch,
    /// The count that has been followed up.
    seen: AtomicU32,
}

impl OwnLatch {
    pub(crate) fn new(latch: Latch) -> Self {
        Self { latch, seen: 0.into() }
    }

    /// Whether the kernel has been given a datagram since the last call.
    #[inline]
    pub(super) fn take_news(&self) -> bool {
        let (count, seen) = (self.latch.count().load(Relaxed), self.seen.load(Relaxed));
        self.seen.store(count, Relaxed);
        count != seen && count != 0
    }
}

impl AsRef<AtomicU32> for OwnLatch {
    fn as_ref(&self) -> &AtomicU32 {
        self.latch.count()
    }
}

/// It leads to the other end, which writes to it for a sleeper, and closes it when it leaves.
pub(crate) struct PipeBell(PrivateFd);

impl PipeBell {
    pub(crate) fn new(socket: OwnedFd) -> Self {
        Self(PrivateFd::new(socket))
    }

    pub(crate) fn number(&self) -> RawFd {
        self.0.number()
    }

    #[inline(never)]
    pub(crate) fn ring(&self) {
        // One that is full has been rung already.
        let _ = rustix::net::send(&self.0, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Takes the rings that have come. Returns false if the other end has gone, which may give no event of its own.
    pub(super) fn silence(&self) -> bool {
        let hear = |_| rustix::net::recv(&self.0, &mut [0; 64], RecvFlags::DONTWAIT).map(|(len, _)| len);
        (0..MOST_RINGS).map(hear).find(|heard| !matches!(heard, Ok(1..))) == Some(Err(Errno::AGAIN))
    }
}
