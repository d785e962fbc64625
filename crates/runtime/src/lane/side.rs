//! An epoll set of a lane's UDP sockets, for what the kernel still delivers to them. A lane of pipes has a second, for its bells.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;

use rustix::event::epoll::{CreateFlags, create};
use rustix::io::Errno;
use sidelane_flow::Time;
use sidelane_lane::{SlotKey, ready};

use crate::os::private::PrivateFd;
use crate::os::sys::{self, Event};
use crate::policy::kernel_interval;

pub(crate) struct Side {
    pub(super) set: PrivateFd,
    /// When it is next looked at.
    pub(super) due: Time,
    /// When it last had something.
    heard: Time,
    pub(super) sockets: usize,
}

impl Side {
    /// It is made with the lane, as the background thread must take no descriptor.
    pub(crate) fn new() -> Result<Self, Errno> {
        Ok(Self { set: PrivateFd::new(create(CreateFlags::CLOEXEC)?), due: Time::NEVER, heard: Time(0), sockets: 0 })
    }

    pub(super) fn add(&mut self, fd: RawFd, events: u32, key: SlotKey, now: Time) -> Result<(), Errno> {
        let event = Event { events: events | libc::EPOLLET as u32, data: key as u64 };
        sys::epoll_ctl(self.set.number(), libc::EPOLL_CTL_ADD, fd, event)?;
        (self.sockets, self.due) = (self.sockets + 1, now);
        Ok(())
    }

    pub(super) fn remove(&mut self, fd: RawFd) {
        let _ = sys::epoll_ctl(self.set.number(), libc::EPOLL_CTL_DEL, fd, Event::default());
        self.sockets -= 1;
    }

    /// Has it looked at now, and often for a while.
    pub(super) fn hasten(&mut self, now: Time) {
        (self.due, self.heard) = (now, now);
    }

    /// Whether a settling should look. That is early, so that it is less likely to fall between a frame and its answer.
    #[inline]
    pub(super) fn is_nearly_due(&self, now: Time) -> bool {
        self.sockets > 0 && now + kernel_interval(self.heard, now) / 2 >= self.due
    }

    /// The sockets to which the kernel has delivered something, and whether each has an error. If their arrivals `are_told` in
    /// another way too, those do not make the looks more frequent.
    pub(super) fn look(&mut self, now: Time, are_told: bool) -> impl Iterator<Item = (SlotKey, bool)> + use<> {
        let mut events = [MaybeUninit::uninit(); 32];
        let count = sys::epoll_wait(self.set.number(), &mut events, None).unwrap_or(0);
        let news = if are_told && count < events.len() { 0 } else { count };
        self.heard = if news > 0 { now } else { self.heard };
        self.due = match (self.sockets, news) {
            (0, _) => Time::NEVER,
            (_, 0) => now + 2 * kernel_interval(self.heard, now),
            _ => now,
        };
        // SAFETY: the kernel has written the first `count` events.
        let events = events.into_iter().take(count).map(|event| unsafe { event.assume_init() });
        events.map(|Event { events, data }| (data as SlotKey, events & ready::ALWAYS != 0))
    }
}
