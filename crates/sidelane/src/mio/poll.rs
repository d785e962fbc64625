//! mio's epoll set, followed by the runtime.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, io};

use mio::Registry;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use sidelane_runtime::Epoll;

use super::event::Events;
use crate::process;
use crate::set::Set;

static POLLS: Mutex<Vec<Listed>> = Mutex::new(Vec::new());

/// How a [`Poll`] is found from its registry.
struct Listed {
    epoll: Arc<Epoll>,
    fd: RawFd,
    /// It is in no other set, and is never ready.
    mark: OwnedFd,
}

/// As [`mio::Poll`]. While one of its sockets is in a lane, a poll spins as the profile says.
pub struct Poll {
    set: Set,
    poll: mio::Poll,
}

impl Poll {
    /// One with no sources.
    pub fn new() -> io::Result<Self> {
        process::ensure_started()?;
        let (poll, mark) = (mio::Poll::new()?, eventfd(0, EventfdFlags::CLOEXEC)?);
        epoll::add(poll.registry(), &mark, EventData::new_u64(0), EventFlags::empty())?;
        let set = Set::new(poll.as_raw_fd());
        polls().push(Listed { epoll: set.epoll.clone(), fd: poll.as_raw_fd(), mark });
        Ok(Self { set, poll })
    }

    /// Where sources are registered, both this crate's and any other.
    pub fn registry(&self) -> &Registry {
        self.poll.registry()
    }

    /// Waits until a source has an event or `timeout` has passed. A signal does not end the wait.
    #[inline]
    pub fn poll(&mut self, events: &mut Events, timeout: Option<Duration>) -> io::Result<()> {
        events.clear();
        self.set.wait(&mut events.reports, timeout).map(|()| events.translate())
    }
}

impl Drop for Poll {
    fn drop(&mut self) {
        polls().retain(|listed| listed.fd != self.poll.as_raw_fd());
    }
}

impl fmt::Debug for Poll {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.poll.fmt(f)
    }
}

/// The set behind `registry`, if that is a [`Poll`]'s.
pub(super) fn set_of(registry: &Registry) -> Option<Arc<Epoll>> {
    let polls = polls();
    // A clone of a registry has another descriptor, so only the kernel knows.
    let has_mark =
        |it: &&Listed| epoll::modify(registry.as_fd(), &it.mark, EventData::new_u64(0), EventFlags::empty()).is_ok();
    let listed = polls.iter().find(|it| it.fd == registry.as_raw_fd()).or_else(|| polls.iter().find(has_mark));
    listed.map(|listed| listed.epoll.clone())
}

fn polls() -> MutexGuard<'static, Vec<Listed>> {
    POLLS.lock().unwrap_or_else(PoisonError::into_inner)
}
