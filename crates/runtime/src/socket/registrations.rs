//! A socket's membership of epoll sets, which follows it between the kernel and a lane.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use sidelane_flow::Reason;

use super::{Record, Socket, ready};
use crate::lane::LaneSet;
use crate::os::sys;
use crate::wait::epoll::{Epoll, Event, ItemKey, ONE_SHOT, Operation};

const EXCLUSIVE: u32 = libc::EPOLLEXCLUSIVE as u32;
/// What the kernel lets go with `EPOLLEXCLUSIVE`.
const WITH_EXCLUSIVE: u32 =
    EXCLUSIVE | ready::ALWAYS | (libc::EPOLLIN | libc::EPOLLOUT | libc::EPOLLWAKEUP | libc::EPOLLET) as u32;

pub(super) struct Registration {
    epoll: Arc<Epoll>,
    fd: RawFd,
    event: Event,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// It is in the kernel's set.
    Kernel,
    /// The runtime reports it.
    Item(ItemKey),
    /// A one-shot event has been reported. The kernel cannot be given that state, so it is in neither set.
    Spent,
}

impl Registration {
    /// Whether it is a one-shot of which only the kernel knows if it has fired.
    fn is_opaque(&self) -> bool {
        self.state == State::Kernel && self.event.events & ONE_SHOT != 0
    }

    /// Moves a one-shot out of the kernel's set, if it can be known whether it has fired.
    fn take_from_kernel(&mut self, socket: &Arc<Socket>) -> bool {
        let armed = self.epoll.take_one_shot(self.fd);
        armed
            .inspect(|armed| {
                self.state = State::Item(self.epoll.insert(socket.clone(), LaneSet::EMPTY, self.event, *armed))
            })
            .is_some()
    }

    /// Puts it into the kernel's set. If its own descriptor is closed, a passing duplicate of `open` stands in.
    fn give_to_kernel(&self, open: &[RawFd]) -> Result<(), Errno> {
        let add = |fd| self.epoll.tell_kernel(fd, Operation::Add(self.event));
        match open.first() {
            Some(other) if !open.contains(&self.fd) => {
                add(fcntl_dupfd_cloexec(sys::borrow(*other), self.fd)?.as_raw_fd())
            }
            _ => add(self.fd),
        }
    }
}

impl Record {
    fn position(&mut self, epoll: &Arc<Epoll>, fd: RawFd) -> Option<usize> {
        self.registrations.retain(|entry| !entry.epoll.is_closed());
        self.registrations.iter().position(|entry| entry.fd == fd && Arc::ptr_eq(&entry.epoll, epoll))
    }
}

impl Socket {
    /// `epoll_ctl` on `epoll` for this socket's descriptor `fd`.
    pub fn control(self: &Arc<Self>, epoll: &Arc<Epoll>, fd: RawFd, operation: Operation) -> Result<(), Errno> {
        if epoll.has_escaped() {
            self.hand_back(Reason::UnusualEpoll);
        }
        let mut record = self.record.lock();
        if record.deferred && !matches!(operation, Operation::Add(_)) {
            // The application is about to say what the one-shot is to be, so what it was no longer matters.
            if let Some(entry) = record.position(epoll, fd).map(|at| &mut record.registrations[at])
                && entry.is_opaque()
            {
                epoll.tell_kernel(fd, Operation::Delete)?;
                entry.state = State::Spent;
            }
            record.deferred = false;
            let peer = record.ripe.take();
            drop(record);
            self.try_promotion_here(peer);
            record = self.record.lock();
        }
        let (position, outside) = (record.position(epoll, fd), record.outside);
        let Some(at) = position else {
            let state = match (operation, outside) {
                (Operation::Add(event), Some(_))
                    if event.events & EXCLUSIVE != 0 && event.events & !WITH_EXCLUSIVE != 0 =>
                {
                    return Err(Errno::INVAL);
                }
                (Operation::Add(event), Some(lanes)) => {
                    self.registered.store(true, SeqCst);
                    State::Item(epoll.insert(self.clone(), lanes, event, true))
                }
                (Operation::Modify(event), Some(_)) if event.events & EXCLUSIVE != 0 => return Err(Errno::INVAL),
                (_, Some(_)) => return Err(Errno::NOENT),
                (_, None) => epoll.tell_kernel(fd, operation).map(|()| State::Kernel)?,
            };
            if let Operation::Add(event) | Operation::Modify(event) = operation {
                record.registrations.push(Registration { epoll: epoll.clone(), fd, event, state });
            }
            return Ok(());
        };
        let entry = &mut record.registrations[at];
        match (operation, entry.state) {
            (_, State::Kernel) => epoll.tell_kernel(fd, operation)?,
            (Operation::Add(_), _) => return Err(Errno::EXIST),
            (Operation::Modify(event), _) if (event.events | entry.event.events) & EXCLUSIVE != 0 => {
                return Err(Errno::INVAL);
            }
            (Operation::Modify(event), State::Item(key)) => epoll.notify(key, u32::MAX, Some(event)),
            (Operation::Modify(event), State::Spent) => {
                epoll.tell_kernel(fd, Operation::Add(event))?;
                entry.state = State::Kernel;
            }
            (Operation::Delete, State::Item(key)) => _ = epoll.remove(key),
            (Operation::Delete, State::Spent) => {}
        }
        match operation {
            Operation::Add(event) | Operation::Modify(event) => entry.event = event,
            Operation::Delete => _ = record.registrations.swap_remove(at),
        }
        Ok(())
    }

    pub(super) fn notify_registrations(&self, events: u32) {
        for entry in &self.record.lock().registrations {
            if let State::Item(key) = entry.state {
                entry.epoll.notify(key, events, None);
            }
        }
    }

    /// Takes the socket out of the kernel's sets, which would report the states that a freeze passes through.
    pub(crate) fn leave_kernel_sets(self: &Arc<Self>) -> Result<(), Reason> {
        let mut record = self.record.lock();
        record.registrations.retain(|entry| !entry.epoll.is_closed());
        // What holds now is reported until the switch ends, since no call can read or write before then.
        let shown = ready::IN | ready::OUT | ready::OUT_BAND | ready::PEER_CLOSED;
        self.readiness.store(sys::events_among(self.fd(), shown as i16), SeqCst);
        let Record { registrations, fds, deferred, .. } = &mut *record;
        // The kernel keeps a registration whose descriptor is closed, and nothing can name it any more.
        let is_nameless = |entry: &Registration| entry.state == State::Kernel && !fds.contains(&entry.fd);
        if registrations.iter().any(|entry| entry.epoll.has_escaped() || is_nameless(entry)) {
            return Err(Reason::UnusualEpoll);
        }
        // Asking the kernel about a one-shot costs as much as the set is large, so the next arming is waited for first.
        let mut opaque = registrations.iter_mut().filter(|entry| entry.is_opaque());
        let may_ask = *deferred;
        *deferred = !opaque.all(|entry| may_ask && entry.take_from_kernel(self));
        if *deferred {
            return Err(Reason::InUse);
        }
        self.registered.store(!record.registrations.is_empty(), SeqCst);
        record.outside = Some(LaneSet::EMPTY);
        for entry in record.registrations.iter_mut().filter(|entry| !matches!(entry.state, State::Item(_))) {
            entry.state = State::Item(match entry.state {
                // Failure means that somebody has changed the set behind our back.
                State::Kernel => {
                    entry.epoll.take_over(self.clone(), entry.fd, entry.event).map_err(|_| Reason::UnusualEpoll)?
                }
                _ => entry.epoll.insert(self.clone(), LaneSet::EMPTY, entry.event, false),
            });
        }
        Ok(())
    }

    /// Has the waiters of its sets drive `lanes` from now on.
    pub(crate) fn move_items(&self, lanes: LaneSet) {
        let mut record = self.record.lock();
        record.outside = Some(lanes);
        for entry in &record.registrations {
            if let State::Item(key) = entry.state {
                entry.epoll.rehome(key, lanes);
            }
        }
    }

    pub(crate) fn return_to_kernel_sets(&self) {
        let mut record = self.record.lock();
        record.outside = None;
        let Record { registrations, fds, .. } = &mut *record;
        for entry in registrations {
            if let State::Item(key) = entry.state {
                let added = entry.epoll.remove(key) && entry.give_to_kernel(fds).is_ok();
                entry.state = if added { State::Kernel } else { State::Spent };
            }
        }
        self.registered.store(false, SeqCst);
    }

    pub(super) fn forget_registrations(&self) {
        let registrations = std::mem::take(&mut self.record.lock().registrations);
        for entry in registrations {
            if let State::Item(key) = entry.state {
                entry.epoll.remove(key);
            }
        }
    }
}
