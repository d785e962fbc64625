//! `poll`, on which `ppoll`, `select` and `pselect` are built.

use std::sync::Arc;

use libc::pollfd;
use sidelane_lane::ready;

use super::epoll;
use super::pause::{Awaited, Limit, Wait, Woken, block};
use crate::entry::{Interrupted, Stop, visit_or_lanes};
use crate::os::bell::{Bell, Signal};
use crate::os::clock::now;
use crate::os::sys;
use crate::state::lane_set::LaneSet;
use crate::state::set::Member;
use crate::state::socket::{Epoll, Socket};
use crate::thread;
use crate::visit::Visit;

/// What a descriptor stands for, if the runtime follows it.
#[derive(Clone)]
pub enum Pollable {
    /// A TCP or UDP socket.
    Socket(Arc<Socket>),
    /// An epoll set.
    Epoll(Arc<Epoll>),
}

impl Pollable {
    pub(crate) fn signal(&self) -> &Signal {
        match self {
            Self::Socket(socket) => &socket.signal,
            Self::Epoll(epoll) => &epoll.signal,
        }
    }
}

struct Followed {
    index: usize,
    object: Pollable,
    seen: u32,
    /// Keeps a socket in the kernel while the kernel is asked about it.
    visit: Option<Visit>,
}

impl Followed {
    fn is_queued(&self) -> bool {
        matches!(&self.object, Pollable::Socket(socket) if socket.is_queued())
    }
}

struct Polling {
    followed: Vec<Followed>,
    /// The caller's entries, with those that a lane answers for left out.
    kernel: Vec<pollfd>,
    asks_kernel: bool,
}

impl Awaited for Polling {
    #[inline]
    fn has_changed(&self) -> bool {
        self.followed.iter().any(|entry| entry.object.signal().count() != entry.seen)
    }

    fn each_signal(&self, visit: &mut dyn FnMut(&Signal)) {
        self.followed.iter().for_each(|entry| visit(entry.object.signal()));
    }

    fn kernel_fds(&self) -> &[pollfd] {
        if self.asks_kernel { &self.kernel } else { &[] }
    }
}

impl Polling {
    /// Finds out who answers for each entry. Returns the lanes, and whether an entry has gone to the kernel.
    fn sort(&mut self, entries: &[pollfd]) -> (LaneSet, bool) {
        let (mut lanes, mut moved) = (LaneSet::EMPTY, false);
        for entry in &mut self.followed {
            entry.seen = entry.object.signal().count();
            match &entry.object {
                _ if entry.visit.is_some() => {}
                Pollable::Epoll(set) => {
                    epoll::recall(set);
                    lanes |= set.lanes();
                }
                Pollable::Socket(socket) => match visit_or_lanes(socket) {
                    Ok(visit) => {
                        (entry.visit, self.kernel[entry.index].fd, moved) = (Some(visit), entries[entry.index].fd, true)
                    }
                    Err(its) => (lanes, self.kernel[entry.index].fd) = (lanes | its, -1),
                },
            }
        }
        self.asks_kernel = self.kernel.iter().any(|entry| entry.fd >= 0);
        (lanes, moved)
    }

    /// Ends the visits that would keep the background thread from a promotion. The kernel is still asked about those
    /// sockets during a pause, but only to end it.
    fn make_way(&mut self) {
        self.followed.iter_mut().filter(|entry| entry.is_queued()).for_each(|entry| entry.visit = None);
    }

    /// Writes every entry's events, and returns how many have any.
    fn report(&self, entries: &mut [pollfd]) -> usize {
        for (entry, answer) in entries.iter_mut().zip(&self.kernel) {
            entry.revents = answer.revents;
        }
        for followed in self.followed.iter().filter(|entry| entry.visit.is_none()) {
            let events = match &followed.object {
                Pollable::Socket(socket) => socket.readiness(),
                Pollable::Epoll(epoll) => u32::from(epoll.has_events()) * ready::IN,
            };
            let entry = &mut entries[followed.index];
            entry.revents |= events as i16 & (entry.events | libc::POLLERR | libc::POLLHUP);
        }
        entries.iter().filter(|entry| entry.revents != 0).count()
    }
}

/// Waits as `ppoll` does. `followed` gives the entries that the runtime follows, by index.
///
/// It never answers [`Stop::Kernel`].
pub fn poll(
    entries: &mut [pollfd],
    followed: impl IntoIterator<Item = (usize, Pollable)>,
    limit: Limit,
) -> Result<usize, Stop> {
    let followed = followed.into_iter().map(|(index, object)| Followed { index, object, seen: 0, visit: None });
    let kernel = entries.iter().map(|entry| pollfd { revents: 0, ..*entry }).collect();
    let mut polling = Polling { followed: followed.collect(), kernel, asks_kernel: false };
    let mut wait = Wait::new(limit, now());
    let mut woken = Woken::Kernel;
    loop {
        let (lanes, moved) = polling.sort(entries);
        wait.drive(lanes);
        let only_sockets = || polling.followed.iter().all(|entry| entry.visit.is_some() && !entry.is_queued());
        let asked = if wait.now < limit.deadline
            && only_sockets()
            && let Some((bell, fd)) = Bell::borrow()
        {
            // The visits keep every socket in the kernel, so one system call does. The bell is for cancellation.
            polling.kernel.push(sys::readable(fd));
            wait.forget_lanes();
            let asked = block(thread::current(), limit, |timeout, mask| sys::ppoll(&mut polling.kernel, timeout, mask));
            if polling.kernel.pop().is_some_and(|fd| fd.revents != 0) {
                bell.silence();
            }
            asked
        } else if polling.asks_kernel && (moved || woken != Woken::Lane) {
            sys::ppoll(&mut polling.kernel, &sys::NO_TIME.into(), None)
        } else {
            Ok(0)
        };
        if let Some(errno) = asked.err().filter(|errno| *errno != rustix::io::Errno::INTR) {
            return Err(errno.into());
        }
        if asked.is_ok_and(|count| count > 0) {
            thread::current().kernel_heard.set(wait.now);
        }
        match polling.report(entries) {
            0 if woken == Woken::TimedOut => return Ok(0),
            0 => wait.refresh(),
            ready => return Ok(ready),
        }
        polling.make_way();
        woken = wait.pause(lanes, &polling);
        match woken {
            Woken::Interrupted => return Err(Stop::Interrupted(Interrupted { restartable: false })),
            Woken::TimedOut if limit.deadline.0 == 0 => return Ok(0),
            _ => {}
        }
    }
}
