//! One socket's membership of one epoll set.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use rustix::io::{Errno, fcntl_dupfd_cloexec};

use super::kernel_set::Operation;
use super::lane_set::LaneSet;
use super::set::{ItemKey, Member, ONE_SHOT, Set};
use crate::os::sys::{self, Event};

pub(crate) struct Registration<S> {
    pub(crate) epoll: Arc<Set<S>>,
    pub(crate) fd: RawFd,
    pub(crate) event: Event,
    pub(crate) state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    /// It is in the kernel's set.
    Kernel,
    /// The runtime reports it.
    Item(ItemKey),
    /// A one-shot event has been reported. The kernel cannot be given that state, so it is in neither set.
    Spent,
}

impl<S: Member> Registration<S> {
    /// Whether it is a one-shot of which only the kernel knows if it has fired.
    pub(crate) fn is_opaque(&self) -> bool {
        self.state == State::Kernel && self.event.events & ONE_SHOT != 0
    }

    /// Moves a one-shot out of the kernel's set, if it can be known whether it has fired.
    pub(crate) fn take_from_kernel(&mut self, socket: &Arc<S>) -> bool {
        let armed = self.epoll.kernel.take_one_shot(self.fd);
        armed
            .inspect(|armed| {
                self.state = State::Item(self.epoll.insert(socket.clone(), LaneSet::EMPTY, self.event, *armed))
            })
            .is_some()
    }

    /// Puts it into the kernel's set. If its own descriptor is closed, a passing duplicate of `open` stands in.
    pub(crate) fn give_to_kernel(&self, open: &[RawFd]) -> Result<(), Errno> {
        let add = |fd| self.epoll.kernel.tell(fd, Operation::Add(self.event));
        match open.first() {
            Some(other) if !open.contains(&self.fd) => {
                add(fcntl_dupfd_cloexec(sys::borrow(*other), self.fd)?.as_raw_fd())
            }
            _ => add(self.fd),
        }
    }
}
