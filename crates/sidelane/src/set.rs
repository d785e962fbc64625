//! An epoll set that the runtime follows. It is what a `Poller`, a mio `Poll` and a tokio reactor wait on.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use sidelane_runtime::{Epoll, Event, Limit, Pollable, Stop, epoll};

use crate::process::Membership;

/// It must be dropped before its descriptor is closed.
pub(crate) struct Set {
    pub(crate) epoll: Arc<Epoll>,
    fd: RawFd,
    _membership: Membership,
}

impl Set {
    /// Follows the new set `fd`.
    pub(crate) fn new(fd: RawFd) -> Self {
        let epoll = Epoll::new(fd);
        Self { _membership: Membership::new(Pollable::Epoll(epoll.clone())), epoll, fd }
    }

    #[inline]
    pub(crate) fn wait(&self, reports: &mut Reports, timeout: Option<Duration>) -> io::Result<()> {
        // SAFETY: the wait writes as many events as it says.
        let outcome = unsafe { reports.fill(|room| epoll::wait(&self.epoll, self.fd, room, Limit::after(timeout))) };
        outcome.map_err(|stop| match stop {
            Stop::Errno(errno) => errno.into(),
            Stop::Interrupted(_) | Stop::Kernel(_) => io::ErrorKind::Interrupted.into(),
        })
    }
}

impl Drop for Set {
    fn drop(&mut self) {
        epoll::closing(&self.epoll, self.fd);
    }
}

/// The events of one wait.
pub(crate) struct Reports(Vec<Event>);

impl Reports {
    /// Room for at least one.
    pub(crate) fn with_capacity(capacity: usize) -> Self {
        Self(Vec::with_capacity(capacity.max(1)))
    }

    /// Replaces the events.
    ///
    /// # Safety
    /// `wait` must have written as many as it returns, from the start of its room.
    #[inline]
    pub(crate) unsafe fn fill<E>(
        &mut self,
        wait: impl FnOnce(&mut [MaybeUninit<Event>]) -> Result<usize, E>,
    ) -> Result<(), E> {
        self.0.clear();
        let len = wait(self.0.spare_capacity_mut())?;
        // SAFETY: the caller says so.
        unsafe { self.0.set_len(len) };
        Ok(())
    }

    #[inline]
    pub(crate) fn as_slice(&self) -> &[Event] {
        &self.0
    }
}
